"""Blame for the delayed effects of earlier actions, and its ground truth."""

from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from effectwrap import ControlledEffectBonus, make, save
from effectwrap.envs.kickball import DRIFTER
from effectwrap.evaluation import delayed_truth, draw_blame
from effectwrap.exploration.images import DELAYED_COLOR
from effectwrap.offline import iterate_steps
from effectwrap.sb3 import VecControlledEffectBonus
from tests.toys import run_random_vec_steps

STAY = 0


def create_scripted_policy(*actions):
    remaining = iter(actions)
    return lambda _: next(remaining, STAY)


@pytest.fixture(scope="module")
def checkpoint_path(tmp_path_factory):
    env = VecControlledEffectBonus(DummyVecEnv([lambda: make("Kickball")] * 8))
    run_random_vec_steps(env, 2500)
    save(env, path := tmp_path_factory.mktemp("kickball") / "state.safetensors")
    return path


@pytest.mark.slow
def test_kicked_ball_gets_delayed_blame_and_drifters_do_not(checkpoint_path):
    env = ControlledEffectBonus(
        make("Kickball"), checkpoint=checkpoint_path, record=True, frozen=True
    )
    is_ball_blamed, is_drifter_blamed = [], []
    for step in delayed_truth(env, 120, max_lag=6, seed=7):
        is_ball_blamed += step.info["delayed_blame"][step.controlled & ~step.by_lag[0]].tolist()
        is_drifter_blamed += step.info["blame"][DRIFTER][step.changed[DRIFTER]].tolist()
        assert not step.controlled[DRIFTER].any()
        one_step_mask = env.explain(step.observation, step.action, step.next_observation).mask
        assert not (step.info["delayed_blame"] & ~step.info["blame"]).any()
        assert not (step.info["delayed_blame"] & one_step_mask).any()
    assert np.mean(is_ball_blamed) > 0.4
    assert np.mean(is_drifter_blamed) < 0.05


@pytest.mark.parametrize(("max_lag", "is_shown"), [(8, True), (0, False)])
@pytest.mark.slow
def test_figure_shows_delayed_blame_unless_max_lag_is_zero(checkpoint_path, max_lag, is_shown):
    settings = {"checkpoint": checkpoint_path, "max_lag": max_lag, "record": True, "frozen": True}
    env = ControlledEffectBonus(make("Kickball"), settings)
    steps = list(islice(iterate_steps(env, seed=7), 40))
    figure = draw_blame(env, steps, steps=40)
    masks = np.array([axes.images[0].get_array() for axes in figure.axes[4::5]])
    expected = [
        step.info["delayed_blame"].any(0) & ~env.explain(*step[:3]).mask.any(0) for step in steps
    ]
    np.testing.assert_array_equal(np.isclose(masks, DELAYED_COLOR).all(-1), expected)
    assert np.any(expected) == is_shown


class ActionHistory(gym.Env):
    """Observes the last four actions, and a counter."""

    observation_space, action_space = gym.spaces.Box(0, 99, (5,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.observation = np.zeros(5, np.float32)
        return self.observation, {}

    def step(self, action):
        self.observation = np.float32([action, *self.observation[:3], self.observation[4] + 1])
        return self.observation, 0.0, False, False, {}


def test_ground_truth_reports_the_lag_of_each_change():
    *_, last = delayed_truth(
        ActionHistory(), 8, max_lag=3, policy=create_scripted_policy(*[0, 1] * 4)
    )
    # Each change is between the values of two consecutive actions, so it depends on both.
    assert last.by_lag.tolist() == (np.eye(4, 5) + np.eye(4, 5, -1) > 0).tolist()
    assert last.controlled.tolist() == [True] * 4 + [False]


def test_airborne_motion_is_attributed_to_the_jump_action():
    env = make("MZR", repeat_action_probability=0.0, noop_max=0)
    *_, last = delayed_truth(env, 5, max_lag=4, policy=create_scripted_policy(0, 1))
    assert [row.any() for row in last.by_lag[:4]] == [False, False, False, True]
    assert not last.controlled[55:].any()  # the skull rolls there
    assert last.changed[55:].any()


def test_ground_truth_rejects_nondeterministic_and_continuous_action_envs():
    with pytest.raises(ValueError, match="repeat_action_probability=0"):
        list(delayed_truth(make("MZR"), 50, max_lag=0))
    with pytest.raises(ValueError, match="Discrete"):
        delayed_truth(make("Pendulum-v1"))
