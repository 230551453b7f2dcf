"""KeyDoor and MountainCar with other rewards or distractors, and DeepSea."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers

from effectwrap import make
from effectwrap.core.types import Action, Array, Env, Info
from effectwrap.envs.keydoor import AGENT, KEY


class RemoteTV(gym.Wrapper[Array, Any, Array, Any]):
    """Adds an action that keeps the agent still and fills the planes' top row with random bits."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._noise_action = gym.spaces.flatdim(env.action_space)
        self.action_space = spaces.Discrete(self._noise_action + 1)

    def reset(self, **kwargs: Any) -> tuple[Array, Info]:
        observation, info = self.env.reset(**kwargs)
        self._noise_row = observation[:, 0].copy()
        return observation, info

    def step(self, action: Action) -> Any:
        if action == self._noise_action:
            self._noise_row[:] = self.np_random.integers(2, size=self._noise_row.shape)
        observation, *outcome = self.env.step(action % self._noise_action)
        observation[:, 0] = self._noise_row
        return observation, *outcome


def _make_reward_scaled_keydoor(reward_scale: float, step_reward: float) -> Env:
    return wrappers.TransformReward(
        make("KeyDoor"), lambda reward: reward_scale * float(reward) + step_reward
    )


class KeyDoorWithEvents(gym.Wrapper[Array, Any, Array, Any]):
    """KeyDoor with a reward for the key, and optionally a cell that ends the episode with -1."""

    def __init__(self, key_reward: float = 0, trap: tuple[int, int] | None = None) -> None:
        super().__init__(make("KeyDoor"))
        self._key_reward, self._trap = key_reward, trap

    def reset(self, **kwargs: Any) -> tuple[Array, Info]:
        self._has_key = False
        return self.env.reset(**kwargs)

    def step(self, action: Action) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        had_key, self._has_key = self._has_key, not observation[KEY].any()
        if self._trap and observation[AGENT][self._trap]:
            return observation, -1.0, True, False, info
        reward = float(reward) + self._key_reward * (self._has_key and not had_key)
        return observation, reward, terminated, truncated, info


KEYDOOR_REWARDS: dict[str, Callable[[], Env]] = {
    "pays-100": partial(_make_reward_scaled_keydoor, 100, 0),
    "pays-0.01": partial(_make_reward_scaled_keydoor, 0.01, 0),
    "costs-1": partial(_make_reward_scaled_keydoor, 1, -1),
    "subgoal": partial(KeyDoorWithEvents, key_reward=0.1),
    "death": partial(KeyDoorWithEvents, trap=(3, 3)),
}


class DeepSea(gym.Env[Array, Any]):
    """Osband et al. (2019). Each step moves down a row, and left or right. Right has a small cost.

    Only moving right at every step is rewarded. The action that moves right varies by cell.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._right_actions = np.random.default_rng(size).integers(2, size=(size, size))
        self.observation_space = spaces.Box(0, 1, (size, size))
        self.action_space = spaces.Discrete(2)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self._row = self._column = 0
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, Info]:
        moves_right = bool(action == self._right_actions[self._row, self._column])
        self._row, self._column = self._row + 1, max(self._column + 2 * moves_right - 1, 0)
        success = self._column == self._size
        reward = success - moves_right * 0.01 / self._size
        return (
            self._get_observation(),
            reward,
            self._row == self._size,
            False,
            {"is_success": success},
        )

    def _get_observation(self) -> Array:
        grid = np.zeros((self._size, self._size), np.float32)
        if self._row < self._size:
            grid[self._row, self._column] = 1
        return grid


class MountainCarWithSuccess(gym.Wrapper[Array, Any, Array, Any]):
    """MountainCar with `info["is_success"]`."""

    def step(self, action: Action) -> Any:
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return observation, reward, terminated, truncated, {"is_success": terminated}


def make_rescaled_car() -> Env:
    """Make MountainCar with observations in [-1, 1]. The raw velocity is too small for a policy."""
    return wrappers.RescaleObservation(
        MountainCarWithSuccess(make("MountainCar-v0")), np.float32(-1), np.float32(1)
    )
