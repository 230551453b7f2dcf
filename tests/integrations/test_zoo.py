"""rl-zoo3's train and enjoy commands, with the configuration in examples/."""

import runpy
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import yaml
from stable_baselines3 import PPO

from effectwrap.causalcf.representation import Representation
from effectwrap.checkpoint.files import read_checkpoint
from effectwrap.sb3.hooks import get_agent_state

pytestmark = pytest.mark.slow
CONFIG_PATH = Path("examples/zoo.yml").resolve()
COMMON_ARGUMENTS = ["--algo", "ppo", "--env", "Pendulum-v1"]


@pytest.fixture
def zoo(monkeypatch):
    """A function that runs a command and returns the representations that the agent observed."""
    representations, append = [], Representation.transform_observations

    def record_append(self, *args):
        representations.extend([self] * (self not in representations))
        return append(self, *args)

    def run_command(name, *options):
        representations.clear()
        monkeypatch.setattr(sys, "argv", [name, *COMMON_ARGUMENTS, *map(str, options)])
        runpy.run_module(f"rl_zoo3.{name}", run_name="__main__")
        return list(representations)

    monkeypatch.setattr(Representation, "transform_observations", record_append)
    # Importing rl_zoo3 replaces TimeLimit in these modules; monkeypatch restores it afterwards.
    for module in (gym.wrappers, gym.wrappers.common):
        monkeypatch.setattr(module, "TimeLimit", module.TimeLimit)
    return run_command


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")
@pytest.mark.parametrize("with_callback", [True, False])
def test_training_evaluation_and_enjoy_share_one_representation(zoo, tmp_path, with_callback):
    entry = yaml.safe_load(CONFIG_PATH.read_text())
    entry["Pendulum-v1"] |= {"n_steps": 16, "n_epochs": 1, "normalize": not with_callback}
    if not with_callback:
        del entry["Pendulum-v1"]["callback"]
    (config := tmp_path / "zoo.yml").write_text(yaml.safe_dump(entry))
    budget = ["-n", 128, "--eval-freq", 128, "--eval-episodes", 1]
    training, evaluation = zoo("train", "--conf-file", config, "-f", tmp_path, *budget)
    assert training.learner.updates > 0 and training.settings.size == 8
    assert not evaluation.is_learning and evaluation.identity == training.identity
    for options in ([], ["--load-best"]):
        (replayed,) = zoo("enjoy", "-f", tmp_path, "--no-render", "-n", 50, *options)
        assert not replayed.is_learning and replayed.identity == training.identity
    if with_callback:
        (saved,) = tmp_path.glob("ppo/*/best_model.effectwrap.safetensors")
        assert set(read_checkpoint(saved)) == {"cen", "causalcf", "curriculum"}
    (agent,) = tmp_path.glob("ppo/*/Pendulum-v1.zip")
    resumed, _ = zoo("train", "--conf-file", config, "-f", tmp_path, "-i", agent, *budget)
    assert resumed.learner.transitions == 256
    agent_state = get_agent_state(
        PPO.load(next(tmp_path.glob("ppo/*_2/Pendulum-v1.zip")))
    ).get_entries()
    assert agent_state["cen"][0].description["transitions"] == 256
    assert agent_state["curriculum"][0].description["episodes"] == 2
