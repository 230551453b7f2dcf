"""The standard form of the task's reward, and the default bonus that is added to it."""

import io

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import A2C, SAC
from stable_baselines3.common.vec_env import DummyVecEnv

from effectwrap import ControlledEffectBonus, make, metrics, set_mode, vector
from effectwrap.core.transitions import StepOutcome
from effectwrap.exploration.rewards import DEFAULT_SCALE, RewardNormalizer
from effectwrap.sb3 import VecControlledEffectBonus
from tests.toys import FAST_SETTINGS, Walker, run_random_steps

SHAPE = STEP_COUNT, ENV_COUNT = 1500, 4
RNG = np.random.default_rng(0)
ACTIONS = RNG.uniform(-1, 1, (*SHAPE, 2))
DISTANCES = np.abs(1 + 0.05 * RNG.normal(size=SHAPE).cumsum(0))
INDICES = np.arange(STEP_COUNT * ENV_COUNT).reshape(SHAPE)
GOALS, DEATHS, SUBGOALS = INDICES % 500 == 403, INDICES % 70 == 1, INDICES % 90 == 2
NEVER = np.zeros(SHAPE, bool)
CONTROL_COSTS = {
    "square": np.square(ACTIONS).sum(2),
    "absolute": np.abs(ACTIONS).sum(2),
    "clipped": np.square(ACTIONS.clip(-0.5, 0.5)).sum(2),
    "one joint": np.abs(ACTIONS[..., 0]),
    "some moves": RNG.integers(2, size=SHAPE),
}


def normalize(rewards, terminated=NEVER):
    normalizer = RewardNormalizer(ENV_COUNT)
    steps = zip(np.broadcast_to(rewards, SHAPE), terminated, ACTIONS, strict=True)
    return np.array(
        [
            normalizer.normalize(StepOutcome(reward, end, end, NEVER[0], []), actions, learn=True)
            for reward, end, actions in steps
        ]
    )


def shift_potential(rewards, cost, terminated):
    """Add a cost per step that the absorbing state after a termination also pays."""
    return rewards - cost * (1 + 99 * terminated)


@settings(max_examples=20)
@given(st.floats(-6, 6), st.tuples(*[st.sampled_from([0, 0.01, 1])] * 5).filter(any))
def test_standard_rewards_are_invariant_to_a_factor(exponent, weights):
    parts = [GOALS, -1 * DEATHS, -CONTROL_COSTS["square"], -DISTANCES, -np.ones(SHAPE)]
    rewards, terminated = np.tensordot(weights, parts, 1), GOALS | DEATHS
    actual, expected = (normalize(k * rewards, terminated)[8:] for k in (10**exponent, 1))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("cost", [0.01, 1, -3])
@pytest.mark.parametrize(
    "rewards", [1.0 * GOALS - DEATHS, GOALS - DISTANCES], ids=["sparse", "dense"]
)
def test_standard_rewards_are_invariant_to_a_constant_potential(cost, rewards):
    terminated = GOALS | DEATHS
    actual = normalize(shift_potential(rewards, cost, terminated), terminated)
    np.testing.assert_allclose(actual[256:], normalize(rewards, terminated)[256:], 1e-3, 1e-2)


def test_time_cost_that_a_goal_ends_equals_a_goal_reward():
    np.testing.assert_allclose(normalize(-1.0, GOALS), GOALS)


def test_reward_for_survival_is_only_rescaled_until_there_is_a_gain():
    np.testing.assert_allclose(normalize(5.0, DEATHS), 1)
    standard = normalize(5.0 + 1000 * GOALS, DEATHS)[-500:]
    np.testing.assert_allclose(standard, (GOALS - 495 / 1000 * DEATHS)[-500:])


@pytest.mark.parametrize(
    "other_rewards",
    [0.1 * SUBGOALS, -100.0 * DEATHS, 1000.0 * (INDICES == 7)],
    ids=["subgoal", "penalty", "outlier"],
)
def test_unit_is_the_goal_despite_other_rewards(other_rewards):
    rewards = 5 * (GOALS + other_rewards)
    np.testing.assert_allclose(normalize(rewards, GOALS)[-500:], rewards[-500:] / 5)


def test_death_costs_a_tenth_until_there_is_a_goal():
    np.testing.assert_allclose(normalize(-7.0 * DEATHS, DEATHS), -0.1 * DEATHS)


@pytest.mark.parametrize("seed", range(5))
def test_heavy_tailed_gains_are_not_inflated(seed):
    distances = np.random.default_rng(seed).uniform(0, 500, SHAPE) ** 0.5
    rewards = np.where(INDICES % 50 == 7, np.exp(-distances), 0)
    assert normalize(rewards).max() < 1.3


@pytest.mark.parametrize("cost_name", CONTROL_COSTS)
@pytest.mark.parametrize("step_cost", [0, 1])
def test_bonus_exceeds_a_control_cost_until_there_is_a_goal(cost_name, step_cost):
    rewards = -CONTROL_COSTS[cost_name] - step_cost
    assert 0 < -normalize(rewards)[-500:].mean() < DEFAULT_SCALE / 5
    goals = normalize(rewards + 100 * GOALS, GOALS)[-500:][GOALS[-500:]]
    np.testing.assert_allclose(goals, 1, atol=0.05)


@pytest.mark.parametrize("control_weight", [0, 1])
def test_dense_cost_stays_far_above_the_bonus(control_weight):
    standard = normalize(-DISTANCES - control_weight * CONTROL_COSTS["square"])
    assert standard[-500:].std() > 30 * DEFAULT_SCALE


def test_baseline_is_fitted_on_a_full_sample_after_an_early_load():
    def run(normalizer, steps):
        for step in steps:
            outcome = StepOutcome(-DISTANCES[step], NEVER[0], NEVER[0], NEVER[0], [])
            normalizer.normalize(outcome, ACTIONS[step], learn=True)

    run(source := RewardNormalizer(ENV_COUNT), range(255))
    for name, array in (loaded := RewardNormalizer(ENV_COUNT)).get_arrays().items():
        array[...] = source.get_arrays()[name]
    run(loaded, range(255, 600))
    assert loaded.get_arrays()["rewards.state"][0] == pytest.approx(
        -np.median(DISTANCES[255:511]), 0.01
    )


class Corridor(gym.Env):
    """Action 1 moves towards a goal at cell 4, and action 2 ends the episode as a failure."""

    observation_space, action_space = gym.spaces.Box(-1, 4, (1,)), gym.spaces.Discrete(3)

    def __init__(self, goal_reward=1.0, step_reward=0.0):
        self.goal_reward, self.step_reward = goal_reward, step_reward

    def reset(self, *, seed=None, options=None):
        self.cell = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.cell = -1 if action == 2 else self.cell + action
        reward = self.step_reward + self.goal_reward * (self.cell == 4)
        return np.float32([self.cell]), reward, self.cell in (-1, 4), False, {}


def run_episode(env, actions):
    env.reset()
    return [env.step(action) for action in actions][-1]


def test_goal_earns_the_forgone_bonus_and_a_failure_earns_none():
    env = ControlledEffectBonus(Corridor(goal_reward=7), FAST_SETTINGS, blame="none", gamma=0.9)
    assert run_episode(env, [1, 2])[-1]["intrinsic_reward"] == 0
    _, reward, *_, info = run_episode(env, [1] * 4)
    assert 9 * DEFAULT_SCALE < info["intrinsic_reward"] < 12 * DEFAULT_SCALE
    assert (info["extrinsic_reward"], info["episode"]["r"]) == (7, 7)
    assert reward == info["total_reward"] == pytest.approx(1 + info["intrinsic_reward"])
    set_mode(env, "eval")
    assert run_episode(env, [1] * 4)[1] == 7


def test_failure_earns_no_bonus_under_a_reward_for_survival():
    env = ControlledEffectBonus(Corridor(0, 5), FAST_SETTINGS, blame="none")
    _, reward, *_, info = run_episode(env, [1, 2])
    assert (reward, info["intrinsic_reward"]) == (1, 0)


@pytest.mark.parametrize("rewards", [(1, 0), (0, -1)], ids=["gains", "costs"])
def test_bonus_vanishes_once_the_task_is_solved(rewards):
    env = ControlledEffectBonus(Corridor(*rewards), FAST_SETTINGS, blame="none")
    for _ in range(300):
        run_episode(env, [1] * 4)
    assert 0 <= env.scale < DEFAULT_SCALE / 50


@pytest.mark.parametrize(("level_count", "expected"), [(2, 7 / 8), (256, (7 / 8) ** 32)])
def test_camera_bonus_yields_to_a_goal_that_chance_reaches(level_count, expected):
    rng, space = np.random.default_rng(0), gym.spaces.Box(0, 255, (8, 8, 1), np.uint8)
    camera = gym.wrappers.TransformObservation(
        Corridor(), lambda _: rng.integers(level_count, size=space.shape, dtype=np.uint8), space
    )
    env = ControlledEffectBonus(camera, FAST_SETTINGS, blame="none")
    for episode in range(64):
        run_episode(env, [1] * 4 if episode % 8 == 4 else [2])
    assert env.scale == pytest.approx(expected * DEFAULT_SCALE)
    for _ in range(1000):
        run_episode(env, [2])
    assert env.scale > 0.75 * DEFAULT_SCALE


def test_all_forms_give_the_same_rewards_under_a_time_cost():
    def make_env():
        return gym.wrappers.TimeLimit(Corridor(0, -1), 5)

    options, actions = FAST_SETTINGS | {"blame": "none"}, [1] * 4 + [0] * 5
    single = ControlledEffectBonus(make_env(), options)
    expected = [run_episode(single, actions[:4])[1], run_episode(single, actions[4:])[1]]
    assert expected == [pytest.approx(1.3, abs=0.01), 0]
    (venv := VecControlledEffectBonus(DummyVecEnv([make_env]), options)).reset()
    rewards = [venv.step(np.array([action]))[1][0] for action in actions]
    assert [rewards[3], rewards[-1]] == pytest.approx(expected)
    envs = SyncVectorEnv([make_env], autoreset_mode=AutoresetMode.NEXT_STEP)
    (envs := vector.ControlledEffectBonus(envs, options)).reset()
    rewards = [envs.step(np.array([action]))[1][0] for action in [1, *actions]]
    assert [rewards[3], rewards[4], rewards[-1]] == pytest.approx([expected[0], 0, expected[1]])


def test_explicit_scale_leaves_the_task_reward_unchanged():
    env = ControlledEffectBonus(make("Pendulum-v1"), FAST_SETTINGS, scale=0.5)
    for _, reward, *_, info in run_random_steps(env, 50):
        assert reward == pytest.approx(info["extrinsic_reward"] + info["intrinsic_reward"])


def test_training_is_invariant_to_the_reward_design():
    def train(goal_reward, step_reward):
        env = gym.wrappers.TransformAction(
            Corridor(goal_reward, step_reward), lambda a: a % 2, None
        )
        model = A2C("MlpPolicy", ControlledEffectBonus(env, FAST_SETTINGS), gamma=0.9, seed=0)
        return model.learn(100).policy.parameters_to_vector()

    expected = train(1, 0)
    np.testing.assert_allclose(train(0.01, 0), expected, atol=1e-4)
    np.testing.assert_allclose(train(0, -1), expected, atol=1e-4)


def test_agent_supplies_gamma_and_the_size_of_a_goal():
    def make_env():
        env = gym.wrappers.TransformReward(Walker(continuous=True), lambda reward: 0.0)
        return ControlledEffectBonus(env, FAST_SETTINGS)

    SAC("MlpPolicy", make_env(), gamma=0.9, buffer_size=99).learn(10).save(file := io.BytesIO())
    SAC.load(file, env := make_env())
    assert env.component.normalizer.gamma == 0.9
    assert metrics(env)["cen_scale"] == pytest.approx(100 * DEFAULT_SCALE)
