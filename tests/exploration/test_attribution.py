"""Which changes are rewarded in envs that also change independently of the action."""

import lzma
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from effectwrap import ControlledEffectBonus, freeze, load, make
from effectwrap.sb3 import VecControlledEffectBonus
from tests.toys import run_random_steps, run_random_vec_steps

STAY, LEFT, RIGHT, SWITCH_CHANNEL = range(4)


class Ring(gym.Env):
    """Eight cells in a ring, a flag for wind that overrides the action, and a noisy TV."""

    action_space = spaces.Discrete(4)

    def __init__(self, wind=0.0, slip=0.0, sample_noise=None):
        self.wind, self.slip, self.sample_noise = wind, slip, sample_noise
        self.observation_space = spaces.Box(-9, 9, (21,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count, self.is_windy, self.screen = 0, 0, False, np.zeros(12)
        return self._get_observation(), {}

    def step(self, action):
        rng, was_windy = self.np_random, self.is_windy
        move = (0, -1, 1, 0)[action] * (-1 if rng.random() < self.slip else 1)
        self.position = (self.position + (1 if was_windy else move)) % 8
        self.is_windy, self.step_count = rng.random() < self.wind, self.step_count + 1
        if action == SWITCH_CHANNEL and self.sample_noise:
            self.screen = self.sample_noise(rng)
        info = {"wind": was_windy, "action": action}
        return self._get_observation(), 0.0, False, self.step_count == 20, info

    def _get_observation(self):
        return np.concatenate([np.eye(8)[self.position], [self.is_windy], self.screen], dtype="f")


def train_and_collect_infos(**env_kwargs):
    env = VecControlledEffectBonus(
        DummyVecEnv([lambda: Ring(**env_kwargs)] * 8), record=True, width=64
    )
    env.seed(0)
    env.reset()
    actions = np.random.default_rng(0).integers(4, size=(1500, 8))
    return [info for action in actions for info in env.step(action)[3]][-2000:]


def compute_mean_bonus(infos, predicate):
    return np.mean([info["intrinsic_reward"] for info in infos if predicate(info)])


@pytest.mark.slow
def test_moves_caused_by_observable_wind_are_not_blamed_or_rewarded():
    infos = train_and_collect_infos(wind=0.3)
    assert np.mean([info["blame"].any() for info in infos if info["wind"]]) < 0.03
    bonus_without_wind = compute_mean_bonus(infos, lambda info: not info["wind"])
    assert compute_mean_bonus(infos, lambda info: info["wind"]) < 0.03 * bonus_without_wind


@pytest.mark.parametrize(
    "sample_noise",
    [lambda rng: rng.integers(2, size=12), lambda rng: rng.normal(size=12) * (np.arange(12) < 2)],
)
@pytest.mark.slow
def test_action_triggered_noise_is_not_rewarded_but_stochastic_moves_are(sample_noise):
    infos = train_and_collect_infos(sample_noise=sample_noise, slip=0.3)
    moves = [info for info in infos if info["action"] in (LEFT, RIGHT)]
    noise_bonus = compute_mean_bonus(infos, lambda info: info["action"] == SWITCH_CHANNEL)
    assert noise_bonus < 0.01 * compute_mean_bonus(moves, bool)
    assert np.mean([info["blame"][:8].any() for info in moves]) > 0.9
    assert 0.2 < np.mean([info["novelty"] > 0 for info in moves]) < 0.6  # revisits are detected


@pytest.mark.parametrize("name", ["KeyDoor", "Pendulum-v1", "ALE/SpaceInvaders-v5"])
@pytest.mark.slow
def test_bonus_is_nonzero_throughout_the_first_steps(name):
    bonuses = [
        step[4]["intrinsic_reward"]
        for step in run_random_steps(ControlledEffectBonus(make(name)), 200)
    ]
    assert np.count_nonzero(np.reshape(bonuses, (4, 50)), 1).min() > 5


class Dot(gym.Env):
    """A white pixel in a tall image, which moves up or down between row 0 and `max_row`."""

    observation_space, action_space = spaces.Box(0, 255, (24, 2), np.uint8), spaces.Discrete(2)

    def __init__(self, max_row):
        self.max_row = max_row

    def reset(self, *, seed=None, options=None):
        self.row = 0
        return self.step(0)[0], {}

    def step(self, action):
        self.row = np.clip(self.row + 2 * action - 1, 0, self.max_row)
        frame = np.zeros((24, 2), np.uint8)
        frame[self.row] = 255
        return frame, 0.0, False, False, {}


@pytest.mark.parametrize(
    ("name", "make_env", "actions"),
    [
        ("maze", lambda: make("KeyDoor", spiders=0), [4] * 3 + [2] * 7),
        ("dot", lambda: Dot(23), [1] * 10),
    ],
)
def test_format_1_migration_keeps_novelty_low_for_visited_states(name, make_env, actions, tmp_path):
    """Each fixture's agent acted randomly, and never reached the last states of `actions`."""
    compressed = Path(f"tests/fixtures/format_1_{name}.safetensors.xz").read_bytes()
    (tmp_path / "state").write_bytes(lzma.decompress(compressed))
    load(env := ControlledEffectBonus(make_env(), width=16, record=True), tmp_path / "state")
    freeze(env)
    env.reset(seed=0)
    novelties = [env.step(action)[4]["novelty"] for action in actions]
    assert 0 < max(novelties[:5]) < 0.3
    assert max(novelties[5:]) == 1


@pytest.mark.parametrize(("wind", "min_updates", "max_updates"), [(0, 50, 115), (1, 400, 420)])
@pytest.mark.slow
def test_warmup_is_extended_up_to_a_limit_while_nothing_is_blamed(wind, min_updates, max_updates):
    settings = {"width": 32, "warmup_updates": 100, "learning_rate": 0.01, "train_every": 1000}
    env = VecControlledEffectBonus(DummyVecEnv([lambda: Ring(wind=wind)] * 8), settings)
    run_random_vec_steps(env, 1200)
    assert min_updates <= env.component.learner.updates <= max_updates
