"""The exploration bonus on small envs: what it rewards."""

import zlib
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers import FlattenObservation
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.exploration.minigrid_envs import make_minigrid
from effectwrap import ControlledEffectBonus, collect, fit_cen, freeze, make, save, vector
from effectwrap.cen.losses import compute_effect_loss
from effectwrap.sb3 import VecControlledEffectBonus
from tests.exploration.helpers import collect_bonuses
from tests.toys import FAST_SETTINGS, Walker, run_random_steps, run_random_vec_steps

STAY, LEFT, RIGHT, UP, DOWN = range(5)


def test_effect_loss_matches_equation_6():
    normal, controlled, perceived = torch.tensor([[[1.0, 0.0]], [[1.0, 1.0]], [[3.0, 0.0]]])
    # Errors of the sum: -1 and 1. Of the normal branch alone: -2 and 0.
    assert compute_effect_loss(normal, controlled, perceived, 0.5, torch.ones(2)).tolist() == [
        1 + 0.5 * 2
    ]


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.slow
def test_noise_dimensions_are_not_blamed_and_the_mean_bonus_is_near_scale(continuous):
    env = ControlledEffectBonus(Walker(continuous), scale=0.5, width=32)
    steps = run_random_steps(env, 2500)
    assert 0.2 < np.mean([step[4]["intrinsic_reward"] for step in steps[500:]]) < 0.75
    observation, _ = env.reset()
    masks, changes = [], []
    for _ in range(200):
        action = env.action_space.sample()
        after, _, _, truncated, _ = env.step(action)
        masks.append(env.explain(observation, action, after).mask)
        changes.append(after != observation)
        observation = env.reset()[0] if truncated else after
    errors = np.array(masks) != (np.array(changes) & [True, True, False, False])
    assert errors.mean(0).max() < 0.05  # the worst dimension's error rate


def test_bonus_is_clipped_to_max_bonus_times_scale():
    env = ControlledEffectBonus(
        make("KeyDoor", spiders=0), FAST_SETTINGS, blame="none", scale=0.5, max_bonus=7
    )
    collect_bonuses(env, [RIGHT] + [STAY] * 100)
    assert collect_bonuses(env, [DOWN]).tolist() == [3.5]


@pytest.mark.slow
def test_flattened_grid_rewards_new_states_and_not_new_paths():
    env = ControlledEffectBonus(FlattenObservation(make("KeyDoor", spiders=0)), width=64)
    run_random_steps(env, 4000)
    freeze(env)
    # The last step reaches, by another path, a cell that was already visited.
    *_, new_cell, visited_cell = collect_bonuses(env, [DOWN, DOWN, RIGHT, UP, LEFT])
    assert new_cell > 0 == visited_cell


def test_blame_is_learned_from_a_nearly_deterministic_policy():
    rng = np.random.default_rng(0)

    def select_action(observation):
        return zlib.crc32(observation[:2].tobytes()) % 4 if rng.random() < 0.87 else rng.integers(4)

    data = collect(Walker(), 3000, policy=select_action, progress=False)
    model = fit_cen(data, 300, width=32, progress=False)
    for action, move in enumerate([(1, 0), (-1, 0), (0, 1), (0, -1)]):
        explanation = model.explain(np.zeros(4), action, np.array([*move, 1, 1]))
        assert explanation.mask.tolist() == [*map(bool, move), False, False]


@pytest.mark.slow
def test_discrete_observation_is_explained_and_rewarded():
    env = ControlledEffectBonus(make("CliffWalking-v1", max_episode_steps=30), width=32)
    steps = run_random_steps(env, 2000)
    start, above, up = 36, 24, 0
    explanation = env.explain(start, up, above)
    assert explanation.mask
    assert explanation.controlled < 0
    assert any(step[4]["intrinsic_reward"] for step in steps[-100:])


@pytest.mark.slow
def test_noisy_tv_with_an_egocentric_view_is_not_rewarded_and_masks_no_revisit(tmp_path):
    make_env = partial(make_minigrid, "DoorKey-8x8-v0", tv=True)
    trained = VecControlledEffectBonus(DummyVecEnv([make_env] * 8))
    run_random_vec_steps(trained, 1500)
    save(trained, tmp_path / "cen")
    env = ControlledEffectBonus(make_env(), checkpoint=tmp_path / "cen", frozen=True)
    turn, wait = 0, 6
    assert not collect_bonuses(env, [wait] * 100).any()
    spinning = collect_bonuses(env, [turn] * 40)
    assert spinning[:3].all()
    assert not spinning[4:].any()


@pytest.mark.parametrize(
    ("env_id", "low", "high"),
    [
        ("MountainCarContinuous-v0", 100, 1000),  # so that the bonus outweighs its control cost
        ("Pendulum-v1", 0.5, 10),
        ("Reacher-v5", 0.1, 5),
        ("CartPole-v1", 0.99, 1.01),  # its reward for survival
    ],
)
def test_reward_unit_on_real_envs_across_automatic_resets(env_id, low, high):
    env = vector.ControlledEffectBonus(gym.make_vec(env_id, 2, "sync"), FAST_SETTINGS)
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(250):
        env.step(env.action_space.sample())
    assert low < env.component.get_metrics()["reward_unit"] < high
