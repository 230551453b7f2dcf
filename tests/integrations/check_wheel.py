"""Checks the installed wheel on a Python without ale-py. `make test-newest` runs this script.

It is no pytest module, because that environment has only the wheel and its dependencies.
"""

import contextlib
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO

import effectwrap
from effectwrap import CausalRepWrapper, ControlledEffectBonus, load, make, metrics, save

STEP_COUNT = 1536


def build_env():
    return CausalRepWrapper(ControlledEffectBonus(make("CartPole-v1")))


def check_import_location():
    assert Path(effectwrap.__file__).is_relative_to(sysconfig.get_path("purelib"))


def check_missing_ale_error():
    assert find_spec("ale_py") is None
    try:
        make("MZR")
    except gym.error.DependencyNotInstalled as error:
        assert "ale-py" in str(error) and "under Python 3.14" in str(error), error
    else:
        raise AssertionError("make('MZR') succeeded without ale-py.")


def check_training():
    env = build_env()
    model = PPO("MlpPolicy", env, n_steps=512, n_epochs=1, seed=0, device="cpu").learn(STEP_COUNT)
    results = metrics(env)
    assert results["cen_updates"] > 0 and results["causalcf_updates"] > 0, results
    assert np.isfinite(list(results.values())).all(), results
    # CartPole's own reward is 1 for every step, and its own observation has 4 values.
    assert model.rollout_buffer.rewards.max() > 1
    assert model.rollout_buffer.observations[..., 4:].std() > 0

    save(env, "state.safetensors")
    load(restored := build_env(), "state.safetensors")
    for name in ("cen_updates", "causalcf_updates"):
        assert metrics(restored)[name] == results[name]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        check_import_location()
        check_missing_ale_error()
        check_training()
    print("The wheel trains both wrappers without ale-py.")
