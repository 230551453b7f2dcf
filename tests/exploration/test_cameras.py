"""Cameras that move, that are noisy, and that are large."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.exploration.camera_envs import MyWayHome, NoisyCamera
from effectwrap import ControlledEffectBonus, collect, fit_cen, load, make, save
from effectwrap.cen.downscaling import Downscaler, compute_downscale_factors
from effectwrap.spaces.layout import Layout
from effectwrap.spaces.parts import Wrapping
from tests.toys import run_random_steps


def collect_novelties(env, actions):
    return np.array([env.step(action)[4]["novelty"] for action in actions])


def test_novelty_decays_while_turning_in_place_and_returns_in_new_states(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # ViZDoom creates a directory
    with ControlledEffectBonus(MyWayHome(), record=True, width=32) as env:
        env.reset(seed=0)
        turning = collect_novelties(env, [MyWayHome.TURN_LEFT] * 300) > 0
        walking = collect_novelties(env, [2] * 20) > 0
    assert turning[:20].mean() > 0.5
    assert turning[200:].mean() < 0.05
    assert walking.any()


def add_observation_noise(env, perturb):
    rng, space = np.random.default_rng(0), env.observation_space
    return gym.wrappers.TransformObservation(env, lambda x: perturb(x, rng).astype(x.dtype), space)


@pytest.mark.parametrize(
    "perturb",
    [
        lambda frame, rng: frame,
        lambda frame, rng: frame + rng.integers(-2, 3, frame.shape),
        lambda frame, rng: (frame + rng.normal(0, 1.5, frame.shape)).round().clip(0, 255),
    ],
)
def test_sensor_noise_is_filtered_and_motion_is_detected(perturb):
    maze = make("KeyDoor", observation="pixels", spiders=0)
    env = ControlledEffectBonus(add_observation_noise(maze, perturb), record=True, blame="none")
    env.reset(seed=0)
    errors = [
        (env.step(action)[4]["blame"] != maze.unwrapped.controlled_mask()).sum()
        for action in np.random.default_rng(0).integers(5, size=60)
    ]
    assert np.mean(errors[20:]) < 5  # of 13,500 values


def test_symbols_resampled_at_every_step_are_not_classified_as_sensor_noise():
    def perturb(planes, rng):
        return np.where(
            np.arange(6)[:, None, None] < 3, rng.integers(100, size=(6, 12, 15)), planes
        )

    env = ControlledEffectBonus(
        add_observation_noise(make("KeyDoor"), perturb), record=True, blame="none"
    )
    assert any(step[4]["blame"][5].any() for step in run_random_steps(env, 40)[20:])


@pytest.mark.slow
def test_large_frame_is_downscaled_and_masks_keep_the_original_size():
    env = ControlledEffectBonus(NoisyCamera(pans=False), record=True)
    before = env.reset(seed=0)[0]
    after, *_, info = env.step(2)
    assert info["blame"][200:240, :20].all()  # the pixels that the square vacated
    assert info["blame"].mean() < 0.02
    assert env.explain(before, 2, after).controlled.shape == before.shape
    assert env.component.scorer.elements.starts[-1] <= 2**15


def test_checkpoint_overrides_the_downscale_factor(tmp_path):
    def make_env():
        return make("KeyDoor", observation="pixels")

    data = collect(make_env(), 100, progress=False)
    full = fit_cen(data, 30, image_values=None, width=16, progress=False)
    save(full, tmp_path / "full")
    env = ControlledEffectBonus(make_env(), image_values=2000, width=16, record=True)
    before = env.reset(seed=0)[0]
    load(env, tmp_path / "full")
    after = env.step(2)[0]
    np.testing.assert_array_equal(
        *(model.explain(before, 2, after).normal for model in (env, full))
    )
    fit_cen(data, 1, image_values=2000, width=16, checkpoint=tmp_path / "full", progress=False)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(16, 60), st.integers(16, 60), st.integers(3, 3000))
def test_downscaling_averages_blocks_and_respects_the_size_limit(height, width, limit):
    layout = Layout(gym.spaces.Box(0, 1, (height, width, 3)), Wrapping())
    (factor,) = factors = compute_downscale_factors(layout, limit)
    frames = np.random.default_rng(0).random((2, 1, height, width, 3), np.float32)
    (downscaled,) = (downscaler := Downscaler(layout, factors)).downscale([frames])
    assert downscaled[0].size <= limit
    last_block = frames[1, 0, (height - 1) // factor * factor :, (width - 1) // factor * factor :]
    np.testing.assert_allclose(
        downscaler.upscale([downscaled])[0][1, 0, -1, -1], last_block.mean((0, 1)), 1e-4
    )
