"""The shortcuts of CEN's inference give the results of the plain computation."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from stable_baselines3.common.vec_env import DummyVecEnv

from effectwrap import ControlledEffectBonus, make
from effectwrap.cen import blame, patching, predictor
from effectwrap.exploration import attribution
from effectwrap.sb3 import VecControlledEffectBonus
from tests.toys import FAST_SETTINGS, Noise, run_random_steps, run_random_vec_steps

SIDES = st.integers(1, 13)


@given(SIDES, SIDES, st.integers(1, 3), st.integers(1, 4))
def test_patches_equal_those_of_a_padded_frame(height, width, channels, size):
    rng, padding = np.random.default_rng(0), 2
    before = rng.integers(4, size=(height, width, channels), dtype=np.uint8)
    frames = np.stack([before, np.where(rng.random(before.shape) < 0.05, 0, before)])
    rows, columns = -(-height // size), -(-width // size)
    padded = np.pad(np.float32(frames), [(0, 0), (0, -height % size), (0, -width % size), (0, 0)])
    old, new = padded.reshape(2, rows, size, columns, size, channels).swapaxes(2, 3)
    pooled = patching.pool_patches(frames, np.array([0]), size)
    np.testing.assert_allclose(pooled[0], old.mean((2, 3)))
    changed = patching.find_changed_patches(frames[:1], frames[1:], size, 0.0)
    np.testing.assert_array_equal(changed[0], (old != new).any((2, 3, 4)))

    side, patches = size + 2 * padding, np.arange(rows * columns)
    scales = np.ones(side * channels, np.float32), 1.0, 0.0, (size, padding, 0)
    context, effect, _ = patching.extract_patches(
        frames, np.array([[0, 1]]), 0 * patches, patches, pooled, *scales
    )
    bordered = np.pad(padded[0], [(padding, padding), (padding, padding), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(bordered, (side, side, channels))
    np.testing.assert_array_equal(context.ravel(), windows[::size, ::size].ravel())
    np.testing.assert_array_equal(effect.ravel(), (new - old).ravel())


def test_large_batch_on_a_device_gives_the_same_predictions():
    env = ControlledEffectBonus(Noise(spaces.Box(0, 255, (20, 20, 1), np.uint8)), FAST_SETTINGS)
    first, second = (step[0] for step in run_random_steps(env, 40)[-2:])
    learner, action = env.component.learner, env.action_space.sample()
    expected = env.explain(first, action, second).normal
    learner.predictor.device_forward = learner._forward
    actual = env.explain(first, action, second).normal
    assert np.abs(expected).max() > 1
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.slow
def test_skipping_familiar_distractors_keeps_the_blame(monkeypatch):
    def select_and_count(*arguments):
        rows, elements, is_required = select_predictions(*arguments)
        masks.append(is_required)
        return rows, elements, is_required

    env = VecControlledEffectBonus(DummyVecEnv([lambda: make("KeyDoor")] * 8), record=True)
    run_random_vec_steps(env, 2000)
    select_predictions, masks = attribution._select_predictions, []
    monkeypatch.setattr(attribution, "_select_predictions", select_and_count)
    before, missed_count, blamed_count = env.reset(), 0, 0
    for actions in np.random.default_rng(0).integers(env.action_space.n, size=(50, 8)):
        after, _, dones, infos = env.step(actions)
        expected = env.explain(before, actions, after).mask[~dones]
        missed_count += np.sum(expected & ~np.array([info["blame"] for info in infos])[~dones])
        before, blamed_count = after, blamed_count + expected.sum()
    assert np.concatenate(masks).mean() < 0.6
    assert missed_count < 0.05 * blamed_count


@given(st.integers(0, 5), st.integers(1, 4), st.integers(1, 9))
def test_each_action_is_decoded_as_in_training(token_count, alternative_count, element_count):
    rng = np.random.default_rng(0)
    normal, controlled = np.float32(rng.normal(size=(2, token_count, 12)).clip(0))
    codes, alternatives, weight = (
        np.float32(rng.normal(size=shape))
        for shape in ((3, 12), (alternative_count, 12), (12, 2 * element_count))
    )
    rows = rng.integers(3, size=token_count)
    actual = predictor._decode_actions(normal, controlled, codes, alternatives, rows, weight)
    for token, row in enumerate(rows):
        latents = normal[token] + controlled[token] * np.vstack([codes[row], alternatives])
        np.testing.assert_allclose(actual[token].ravel(), (latents @ weight).ravel(), atol=1e-4)


@given(st.floats(width=32, allow_nan=False))
def test_sigmoid_is_accurate(x):
    assert blame._sigmoid(np.float32(x)) == pytest.approx(expit(x), abs=1e-5)
