"""Outliers, large offsets and lossy casts do not corrupt training."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from hypothesis import given
from hypothesis import strategies as st

from effectwrap import CausalRepWrapper, ControlledEffectBonus
from effectwrap.training.outliers import OutlierBounds
from tests.toys import FAST_SETTINGS, Noise, Walker, make_learner_stack, run_random_steps


class OutlierInjector(gym.ObservationWrapper):
    def __init__(self, env, outlier_steps, index, value):
        super().__init__(env)
        self.outlier_steps, self.index, self.value, self.count = outlier_steps, index, value, 0

    def observation(self, observation):
        self.count += 1
        if self.count in self.outlier_steps:
            observation = observation.copy()
            observation[self.index] = self.value
        return observation


@pytest.mark.parametrize("outlier_steps", [[1], [3], [100], [100, 101], [50, 250]])
@pytest.mark.parametrize("value", [65535, -1e30])
@pytest.mark.slow
def test_outliers_do_not_change_feature_scales(outlier_steps, value):
    def compute_scales(outlier_steps):
        env = make_learner_stack(
            OutlierInjector(Walker(), outlier_steps, 0, value), learning_starts=32, train_every=8
        )
        run_random_steps(env, 300)
        all_scales = env.component.learner.scales, env.env.component.learner.views[0].scales
        return np.concatenate([np.ravel([scales.std, scales.rms_change]) for scales in all_scales])

    np.testing.assert_allclose(compute_scales(outlier_steps), compute_scales([]), rtol=0.5)


def test_outlier_pixel_does_not_change_the_channel_range():
    depth = Noise(spaces.Box(0, 5, (20, 20, 1)))
    env = ControlledEffectBonus(
        OutlierInjector(depth, [20], (3, 4, 0), 65535), FAST_SETTINGS, train_every=1
    )
    run_random_steps(env, 80)
    assert env.component.learner.views[0].channel_range == pytest.approx(5, abs=0.1)


@given(st.integers(0, 99), st.floats(0.001, 0.5), st.floats(-6, 6))
def test_rare_flags_and_distribution_tails_are_not_outliers(seed, rate, exponent):
    rng = np.random.default_rng(seed)
    columns = [rng.random(500) < rate, rng.exponential(size=500), rng.normal(size=500)]
    rows = np.transpose(columns) * 10**exponent
    assert OutlierBounds(rows, 1).contains(rows).all()
    assert not OutlierBounds(rows, 1).contains(np.full((1, 3), 1e4 * 10**exponent)).any()


def test_sparse_contact_forces_are_not_outliers():
    rng = np.random.default_rng(0)
    forces = 500 * rng.random((2000, 40)) * (rng.random((2000, 40)) < 0.003)
    rows = np.hstack([rng.normal(size=(2000, 10)), forces])
    assert OutlierBounds(rows, 1).contains(rows).all()
    rows[7, 0] = 65535
    assert np.flatnonzero(~OutlierBounds(rows, 1).contains(rows)).tolist() == [7]


def test_persistent_range_increase_is_learned():
    env = CausalRepWrapper(walker := Walker(), FAST_SETTINGS, train_every=4)
    run_random_steps(env, 100)
    walker.speed = 1e4
    run_random_steps(env, 200)
    assert env.component.learner.scales.rms_change[0, 0] > 1e3


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.slow
def test_large_observation_offset_does_not_change_outputs(dtype):
    def compute_outputs(offset):
        space = spaces.Box(-np.inf, np.inf, (4,), dtype)
        shifted = TransformObservation(Walker(), lambda o: offset + o.astype(float) / 256, space)
        steps = run_random_steps(
            make_learner_stack(shifted, {"scale": 1}, learning_rate=0.02, train_every=4), 200
        )
        return steps[-1][0][4:], np.mean([step[4]["intrinsic_reward"] > 0 for step in steps])

    (near, near_bonus_rate), (far, far_bonus_rate) = compute_outputs(0), compute_outputs(5e6)
    np.testing.assert_allclose(far, near, atol=0.02)
    assert far_bonus_rate == pytest.approx(near_bonus_rate, abs=0.1) and far_bonus_rate > 0.3


@pytest.mark.parametrize("wrapper", [ControlledEffectBonus, CausalRepWrapper])
@pytest.mark.parametrize(
    ("space", "transform"),
    [
        (spaces.Box(0, 255, (24, 24, 3), np.uint8), lambda o: o / 255),
        (spaces.Box(0, 255, (24, 24, 3), np.uint8), lambda o: o.astype(int) + 300),
        (spaces.Discrete(5), lambda o: o + 0.5),
    ],
)
def test_lossy_cast_is_rejected(wrapper, space, transform):
    run_random_steps(
        wrapper(TransformObservation(Noise(space), np.float32, space), FAST_SETTINGS), 2
    )
    with pytest.raises(ValueError, match="a cast would erase it"):
        wrapper(TransformObservation(Noise(space), transform, space), FAST_SETTINGS).reset()
