"""Ground truth for blame masks, pixel F1, and attribute probes."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from effectwrap import make
from effectwrap.evaluation import AtariProbe, Example, controlled_by_mode, ground_truth, mask_f1
from effectwrap.evaluation.masks.probes import SparseEffect, probe_f1


@pytest.mark.parametrize(
    "build_env",
    [
        lambda: make("MZR", repeat_action_probability=0.0),
        lambda: make("ALE/Breakout-v5", repeat_action_probability=0.0, grayscale=False),
        lambda: gym.make("ALE/Freeway-v5", repeat_action_probability=0.0),
    ],
)
@pytest.mark.slow
def test_atari_probe_predicts_the_next_frame(build_env):
    env = build_env()
    probe = AtariProbe(env)
    env.reset(seed=0)
    action_dependent_steps = 0
    for action in np.random.default_rng(0).integers(env.action_space.n, size=25):
        frames = probe.next_frames()
        observation = env.step(action)[0]
        np.testing.assert_array_equal(
            frames[action], observation[-1] if probe.stacked else observation
        )
        action_dependent_steps += (frames != frames[0]).any()
    assert action_dependent_steps


def test_atari_probe_does_not_modify_a_game_with_sticky_actions():
    probed_env, reference_env = make("ALE/Freeway-v5"), make("ALE/Freeway-v5")
    probe = AtariProbe(probed_env)
    probed_env.reset(seed=0), reference_env.reset(seed=0)
    for action in np.random.default_rng(0).integers(3, size=100):
        probe.next_frames()
        np.testing.assert_array_equal(probed_env.step(action)[0], reference_env.step(action)[0])


def test_freeway_ground_truth_marks_the_chicken_and_not_the_cars():
    examples = list(ground_truth(make("ALE/Freeway-v5"), 30))
    columns = np.flatnonzero(
        np.any([example.masks["controllable"] for example in examples], (0, 1))
    )
    assert 20 <= columns.min() < columns.max() <= 30
    scores = mask_f1(lambda before, _, after: after[-1] != before[-1], examples)
    assert scores["controlled"].recall == 1
    assert scores["mode"].f1 == scores["mode"].every_changed_pixel < 0.3


@given(arrays(np.int16, (5, 6), elements=st.integers(-2, 2)), st.integers(0, 4))
def test_mode_is_the_most_frequent_effect_with_ties_broken_by_magnitude(effects, action):
    modes = [
        min(column, key=lambda v: (-column.count(v), abs(v), v)) for column in effects.T.tolist()
    ]
    assert controlled_by_mode(effects, action).tolist() == (effects[action] - modes).tolist()


def test_mask_f1_pools_pixel_counts_over_steps():
    def build_example(predicted, truth, light):
        predicted, truth, light = np.array([predicted, truth, light], bool)
        return Example(
            predicted, 0, None, np.ones(4, bool), {"controlled": truth}, {"light": light}
        )

    examples = [
        build_example([1, 1, 0, 0], [1, 0, 0, 0], [0] * 4),
        build_example([1, 0, 0, 0], [1, 1, 1, 0], [0, 0, 1, 0]),
    ]
    scores = mask_f1(lambda predicted, *_: predicted, examples)
    pooled = scores["controlled"]
    assert (pooled.f1, pooled.precision, pooled.recall) == (4 / 7, 2 / 3, 2 / 4)
    assert (pooled.every_changed_pixel, pooled.steps) == (8 / 12, 2)
    assert (scores["light"].f1, scores["light"].steps) == (0, 1)


def test_unsupported_envs_and_invalid_masks_are_rejected():
    with pytest.raises(ValueError, match="controlled_mask"):
        ground_truth(make("CartPole-v1"))
    with pytest.raises(ValueError, match="Remove any wrapper"):
        AtariProbe(gym.wrappers.ResizeObservation(gym.make("ALE/Pong-v5"), (8, 8)))
    with pytest.raises(ValueError, match="must be boolean with shape"):
        mask_f1(lambda *_: np.zeros(3), ground_truth(make("KeyDoor"), 1))


def test_attribute_probe_uses_only_masked_pixels():
    rng = np.random.default_rng(0)
    effects = rng.choice([-1.0, 1.0], (3000, 2, 2, 1))
    mask = np.array([[True, False], [False, False]])[..., None]
    masked = [SparseEffect.of(effect, mask) for effect in effects]
    assert probe_f1(masked, effects[:, 0, 0, 0]) == 1
    assert probe_f1(masked, effects[:, 1, 1, 0]) < 0.6
