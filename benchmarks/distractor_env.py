"""A continuous-action env whose observation is mostly distractors."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from effectwrap.core.types import Array, Env, Info

_DISTRACTOR_SIZE = 3  # dimensions per distractor type
_PROBE_ACTION_COUNT = 5


class DistractorEnv(gym.Env[Array, Array]):
    """Appends white noise, random walks and sine waves to an env's flat observation."""

    def __init__(self, source: str | Callable[[], Env]) -> None:
        self._inner_env: Any = source() if callable(source) else gym.make(source)
        size = gym.spaces.flatdim(self._inner_env.observation_space)
        self.action_space = self._inner_env.action_space
        self.observation_space = spaces.Box(-np.inf, np.inf, (size + 3 * _DISTRACTOR_SIZE,))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self._walks = self.np_random.normal(size=_DISTRACTOR_SIZE)
        self._phases = self.np_random.uniform(0, 2 * np.pi, _DISTRACTOR_SIZE)
        self._observation, info = self._inner_env.reset(seed=int(self.np_random.integers(2**31)))
        return self._get_observation(), info

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Info]:
        self._snapshot = self._observation, np.array(vars(self._inner_env.unwrapped).get("state"))
        self._observation, reward, terminated, truncated, info = self._inner_env.step(action)
        self._walks += 0.1 * self.np_random.normal(size=_DISTRACTOR_SIZE)
        self._phases += np.linspace(0.1, 0.3, _DISTRACTOR_SIZE)
        return self._get_observation(), reward, terminated, truncated, info

    def controlled_mask(self) -> Array:
        """Eq. 2's mask of classic control, by replaying the last step with other actions."""
        previous_observation, state = self._snapshot
        clone, outcomes = deepcopy(self._inner_env.unwrapped), []
        for action in np.linspace(
            clone.action_space.low, clone.action_space.high, _PROBE_ACTION_COUNT
        ):
            clone.state = state.copy()
            outcomes.append(clone.step(action)[0])
        mask = (self._observation != previous_observation) & (
            np.array(outcomes) != self._observation
        ).any(0)
        return np.pad(mask, (0, 3 * _DISTRACTOR_SIZE))

    def _get_observation(self) -> Array:
        noise = self.np_random.normal(size=_DISTRACTOR_SIZE)
        return np.concatenate(
            [self._observation, noise, self._walks, np.sin(self._phases)], dtype=np.float32
        )
