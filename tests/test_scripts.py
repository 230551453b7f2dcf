"""The output of the examples and of the standalone benchmarks, with small budgets."""

import importlib
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from stable_baselines3 import PPO

from benchmarks.baselines.adm import Adm, sparsemax
from benchmarks.baselines.dense_cen import DenseCen
from benchmarks.distractor_env import DistractorEnv
from effectwrap import StandalonePolicy, StateArchive, evaluate_protocols
from effectwrap.evaluation import ground_truth

pytestmark = pytest.mark.slow
THESIS_OPTIONS = "--shrink 250000 --protocols P5"


@pytest.fixture
def example_runner(tmp_path, monkeypatch, capsys):
    """A function that runs an example in this process, to avoid importing torch again."""

    def run_example(script, options):
        monkeypatch.syspath_prepend("examples")
        monkeypatch.setattr(sys, "argv", [script, *options.split(), "--output", str(tmp_path)])
        runpy.run_path(f"examples/{script}", run_name="__main__")
        return capsys.readouterr().out

    return run_example


@pytest.fixture
def saved_figures(monkeypatch):
    """Each Matplotlib figure that the test saves, by file name."""
    figures, savefig = {}, Figure.savefig

    def record_figure(figure, path, **kwargs):
        figures[Path(path).name] = figure
        savefig(figure, path, **kwargs)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    return figures


@pytest.fixture
def trained_models(monkeypatch):
    """Each PPO model that the test trains."""
    models, learn = [], PPO.learn

    def record_model(model, *args, **kwargs):
        models.append(model)
        return learn(model, *args, **kwargs)

    monkeypatch.setattr(PPO, "learn", record_model)
    return models


def assert_image_not_blank(path):
    """Require colored pixels, because empty axes and their labels are grayscale."""
    with Image.open(path) as image:
        assert image.width > 500
        pixels = np.asarray(image.convert("RGB"))
    assert np.count_nonzero(np.ptp(pixels, axis=-1) > 40) > 50


def get_curves(figure):
    """Return the (x, y) points of each line on the first axes, by label."""
    return {line.get_label(): line.get_xydata() for line in figure.axes[0].get_lines()}


def get_bar_heights(figure):
    return [bar.get_height() for bar in figure.axes[0].patches]


def load_protocol_means(task_directory, run_names):
    """Return each run's stored mean on P5, checking that it is a fractional success."""
    paths = [task_directory / name / "protocols.json" for name in run_names]
    means = [json.loads(path.read_text())["P5"]["mean"] for path in paths]
    assert all(0 <= mean <= 1 for mean in means)
    return means


def test_demo_plots_task_returns_and_animates_blame(example_runner, saved_figures, tmp_path):
    example_runner("demo.py", "--steps 2048 --atari-steps 128")
    curves = get_curves(saved_figures["learning_curves.png"])
    assert set(curves) == {"PPO", "PPO with the bonus"}
    for curve in curves.values():
        step, task_return = curve[-1]
        assert step == 2048
        assert 0 <= task_return <= 1
    assert_image_not_blank(tmp_path / "learning_curves.png")
    assert_image_not_blank(tmp_path / "blame.gif")
    with Image.open(tmp_path / "blame.gif") as animation:
        assert animation.n_frames > 1


def test_pretrain_reports_same_f1_from_its_checkpoint(example_runner, tmp_path):
    options = "--env KeyDoor --steps 300 --updates 20 --held-out 20"
    output = example_runner("pretrain.py", options)
    scores = re.search(r"controlled: F1 (\S+); every changed pixel (\S+)", output)
    assert 0 <= float(scores[1]) <= 1
    assert 0 < float(scores[2]) < 1  # the spiders move, but are not controlled
    assert_image_not_blank(tmp_path / "KeyDoor.png")
    checkpoint = tmp_path / "KeyDoor.safetensors"
    assert example_runner("pretrain.py", f"{options} --checkpoint {checkpoint}") == output


@pytest.mark.parametrize(
    ("task", "options", "variants"),
    [
        ("Pushing", "", ["no_intervene", "intervene", "counterfactual", "iterated"]),
        ("Stacking2", "--task Stacking2 --variants iterated", ["iterated"]),
    ],
)
def test_thesis_variants_prints_stores_and_plots_same_scores(
    task, options, variants, example_runner, saved_figures, tmp_path
):
    output = example_runner("thesis_variants.py", f"{THESIS_OPTIONS} {options}")
    means = load_protocol_means(tmp_path / task, variants)
    printed_means = [float(mean) for mean in re.findall(r"P5 +([\d.]+)", output)]
    assert printed_means == pytest.approx(means, abs=1e-3)
    assert get_bar_heights(saved_figures[f"{task}_bars.png"]) == pytest.approx(means)
    assert_image_not_blank(tmp_path / f"{task}_bars.png")
    assert_image_not_blank(tmp_path / f"{task}_radar.png")


def test_thesis_transfer_trains_picking_on_pushing_representation(
    example_runner, saved_figures, tmp_path
):
    example_runner("thesis_transfer.py", THESIS_OPTIONS)
    recipe = json.loads((tmp_path / "Picking/transfer/recipe.json").read_text())
    assert Path(recipe["transfer_from"]).is_relative_to(tmp_path / "Pushing/iterated")
    means = load_protocol_means(tmp_path / "Picking", ["intervene", "transfer"])
    assert get_bar_heights(saved_figures["Picking_transfer.png"]) == pytest.approx(means)
    assert_image_not_blank(tmp_path / "Picking_transfer.png")


def test_mzr_searches_and_trains_along_the_path(example_runner, trained_models, tmp_path):
    example_runner("mzr.py", "--game ALE/SpaceInvaders-v5 --search-steps 600 --steps 128 --envs 1")
    (model,) = trained_models
    assert model.rollout_buffer.rewards.max() > 0
    assert StateArchive.load(tmp_path / "mzr_archive").best_returns[0] >= 5
    assert_image_not_blank(tmp_path / "mzr_search.png")
    assert Image.open(tmp_path / "mzr_path.gif").n_frames > 10


def test_own_env_probe_decodes_slope(example_runner, tmp_path):
    output = example_runner("own_env.py", "--steps 256 --episodes 20")
    scores = {
        name: [float(score) for score in re.findall(r"(\S+) \(", row)]
        for name, row in re.findall(r"(\w+), R²(.*)", output)
    }
    assert set(scores) == {"mass", "slope"}
    assert np.isfinite(scores["mass"]).all()
    assert min(scores["slope"]) > 0.9
    assert_image_not_blank(tmp_path / "puck_probe.png")
    assert_image_not_blank(tmp_path / "puck_what_if.png")


def test_robust_cheetah_plots_return_against_mass(
    example_runner, saved_figures, tmp_path, monkeypatch
):
    monkeypatch.setattr(gym.spec("HalfCheetah-v5"), "max_episode_steps", 50)
    example_runner("robust_cheetah.py", "--steps 0 --episodes 2")
    nominal, randomized, *_ = get_curves(saved_figures["cheetah_robustness.png"]).values()
    for masses, returns in (nominal.T, randomized.T):
        assert (masses.min(), masses.max()) == pytest.approx((0.5, 6))
        assert np.isfinite(returns).all()
        assert np.ptp(returns) > 0
    assert_image_not_blank(tmp_path / "cheetah_robustness.png")


def test_off_policy_plots_pendulum_returns(example_runner, saved_figures, tmp_path, monkeypatch):
    monkeypatch.setattr(gym.spec("Pendulum-v1"), "max_episode_steps", 10)  # so that episodes end
    example_runner("off_policy.py", "--pretraining 80 --steps 160")
    steps, returns = get_curves(saved_figures["off_policy.png"])["SAC"].T
    assert steps[-1] == 160
    assert ((returns > -163) & (returns < 0)).all()  # each reward is in [-16.3, 0]
    assert_image_not_blank(tmp_path / "off_policy.png")


def test_agent_reloaded_in_new_process_scores_same(example_runner, trained_models, tmp_path):
    example_runner("reload.py", "train --steps 1")
    options = ["evaluate", "--episodes", "2", "--output", tmp_path]
    output = subprocess.check_output([sys.executable, "examples/reload.py", *options], text=True)
    (model,) = trained_models
    expected = evaluate_protocols(model, "CartPole-v1", episodes=2, progress=False)
    assert output.splitlines()[:-1] == str(expected).splitlines()
    assert_image_not_blank(tmp_path / "cartpole_protocols.png")


def test_saved_and_onnx_policies_score_same_as_trained_model(example_runner, trained_models):
    output = example_runner("deploy.py", "--steps 1")
    saved_return, onnx_return = map(float, re.findall(r": (-[\d.]+)", output))
    (model,) = trained_models
    expected = importlib.import_module("deploy").run_episode(StandalonePolicy(model))
    assert saved_return == pytest.approx(expected, abs=0.06)  # printed to one decimal place
    assert saved_return == pytest.approx(onnx_return, abs=1)


def test_plain_torch_loop_improves_return(example_runner, saved_figures, tmp_path):
    output = example_runner("plain_torch.py", "--steps 13000")
    first_return, last_return = map(int, re.findall(r"\d+", output)[:2])
    assert last_return > 1.3 * first_return
    curve = get_curves(saved_figures["plain_torch.png"])["REINFORCE"]
    assert curve[[0, -1], 1] == pytest.approx([first_return, last_return], abs=0.5)
    assert_image_not_blank(tmp_path / "plain_torch.png")


def test_distractors_change_but_are_not_controlled():
    (example,) = ground_truth(DistractorEnv("MountainCarContinuous-v0"), 1)
    assert example.changed.all()
    assert example.masks["controlled"].tolist() == [True] * 2 + [False] * 9


def test_sparsemax_matches_closed_form():
    assert sparsemax(torch.tensor([[1.0, 0.5, -1.0]])).tolist() == [[0.75, 0.25, 0.0]]


@pytest.mark.parametrize("baseline", [DenseCen, Adm])
def test_baseline_loss_decreases(baseline):
    torch.manual_seed(0)
    model = baseline(5)
    batch = torch.rand(2, 3, 64, 64), torch.tensor([0, 3]), torch.rand(2, 3, 64, 64)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    initial_loss = model.compute_loss(*batch).item()
    for _ in range(5):
        optimizer.zero_grad()
        model.compute_loss(*batch).backward()
        optimizer.step()
    assert model.compute_loss(*batch) < initial_loss
    assert model.compute_saliency(*batch).shape == (2, 64, 64)
