"""The thesis's recipe, at a small budget."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from effectwrap import evaluate_protocols
from effectwrap.thesis import recipe as recipes
from effectwrap.thesis.presets import PRESETS, TABLE_3_2
from effectwrap.thesis.recipe import Recipe, representation_of, train

pytestmark = pytest.mark.slow
SMALL_RECIPE = Recipe(steps=90, period=30, refresh_from=60, pairs=2, updates=2)


@pytest.fixture(autouse=True)
def small_sac_batches(monkeypatch):
    monkeypatch.setitem(TABLE_3_2, "learning_starts", 20)
    monkeypatch.setitem(TABLE_3_2, "batch_size", 16)


def test_resumed_run_equals_continuous_run(tmp_path, monkeypatch):
    continuous = train(SMALL_RECIPE, tmp_path / "continuous", progress=False)
    assert continuous.get_env().component.learner.updates == 4  # pretraining, and one refresh

    def save_or_interrupt(model, path):
        if model.num_timesteps == 60:
            raise KeyboardInterrupt
        save_replay_buffer(model, path)

    save_replay_buffer = recipes.SAC.save_replay_buffer
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(recipes.SAC, "save_replay_buffer", save_or_interrupt)
        train(SMALL_RECIPE, tmp_path / "interrupted", progress=False)
    assert representation_of(tmp_path / "interrupted").parent.name == "30"

    resumed = train(SMALL_RECIPE, tmp_path / "interrupted", progress=False)
    assert (resumed.num_timesteps, resumed.replay_buffer.size()) == (90, 90)
    torch.testing.assert_close(
        resumed.policy.state_dict(), continuous.policy.state_dict(), rtol=0, atol=0
    )
    assert [path.parent.name for path in tmp_path.glob("interrupted/*/replay.pkl")] == ["90"]


def test_parallel_run_equals_serial_run(tmp_path):
    recipe = replace(SMALL_RECIPE, variant="inferred", task="Picking", steps=40)
    serial, parallel = (
        train(recipe, tmp_path / str(flag), parallel=flag, progress=False) for flag in (False, True)
    )
    parallel.get_env().close()
    torch.testing.assert_close(
        parallel.policy.state_dict(), serial.policy.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("task", ["Pushing", "Picking", "Stacking2"])
def test_randomized_blocks_start_on_the_floor(task):
    env = recipes._build_curriculum(Recipe(task, "randomized", preset="cpu"))
    starts = []
    for seed in range(8):
        env.reset(seed=seed)
        scene = env.unwrapped._scene
        starts.append(scene.get_states(scene.blocks, "cartesian_position"))
        env.step(np.zeros(9))  # an episode with no step is not counted
    x, _, heights = np.transpose(starts)
    assert len(np.unique(x[0].round(4))) == 7  # two episodes keep the default layout
    assert heights.max() < 0.04


def test_each_variant_extends_the_previous_one(tmp_path):
    counts = {}
    for variant in recipes.VARIANTS:
        model = train(replace(SMALL_RECIPE, variant=variant), tmp_path / variant, progress=False)
        observations = model.replay_buffer.observations[:90, 0]
        goals, constants = (
            {row.tobytes() for row in observations[:, s]} for s in (slice(45, 56), slice(56, None))
        )
        counts[variant] = observations.shape[1], len(goals), len(constants)
    assert list(counts.values()) == [(56, 1, 1), (56, 3, 1), (88, 3, 1), (88, 3, 2)]


def test_directory_with_other_contents_is_rejected(tmp_path):
    recipe = replace(SMALL_RECIPE, variant="intervene", steps=1)
    train(recipe, tmp_path / "run", progress=False)
    with pytest.raises(ValueError, match="contains a run with seed=0, not 1"):
        train(replace(recipe, seed=1), tmp_path / "run")
    with pytest.raises(ValueError, match="contains other files"):
        train(recipe, tmp_path)


def test_default_budget_matches_thesis():
    recipe = Recipe(task="stacking2", agent="sac")
    assert (recipe.task, recipe.steps, recipe.period, recipe.refresh_from) == (
        "Stacking2",
        7e6,
        5e5,
        1.5e6,
    )
    assert recipe.shrunk(1000).period == 500


def test_schedule_path_in_version_0_2_checkpoints_unpickles():
    assert pickle.loads(b"ceffectwrap.recipe\n_constant\n.")(0.5, 1.0) == 0.5


@pytest.mark.parametrize("variant", ["inferred", "iterated"])
def test_cpu_preset_restores_statistics_and_evaluates_with_its_task_options(
    variant, tmp_path, monkeypatch
):
    sac_options = PRESETS["cpu"].sac_options | {"learning_starts": 60}
    preset = replace(PRESETS["cpu"], env_count=2, sac_options=sac_options)
    monkeypatch.setitem(PRESETS, "cpu", preset)
    recipe = replace(SMALL_RECIPE, variant=variant, preset="CPU")
    first, reloaded = (train(recipe, tmp_path, progress=False) for _ in range(2))
    assert reloaded.get_vec_normalize_env().obs_rms.count > 90
    scores = [
        evaluate_protocols(model, recipe.make_task(episode_steps=9), protocols="P5", episodes=2)
        for model in (first, reloaded)
    ]
    assert scores[0]["P5"].returns == scores[1]["P5"].returns
    task = recipe.make_task()
    assert task.reset()[0][0] == task.step(task.action_space.sample())[0][0] == 1
    assert task.unwrapped.episode_steps == 208
    with pytest.raises(ValueError, match="needs the preset 'thesis'"):
        replace(recipe, agent="PPO")
