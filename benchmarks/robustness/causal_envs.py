"""Envs whose causal graph is known, and envs whose variable shows only under the right actions."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from effectwrap import Variable
from effectwrap.core.types import Array, Info

Edges = set[tuple[str, str]]


class RandomGraph(gym.Env[Array, Array]):
    """Each feature relaxes toward a nonlinear function of two others, with noise."""

    action_space = spaces.Box(-1, 1, (3,))
    causal_variables = Variable("gain", (0.5, 1.5)), Variable("unused", (0, 1))
    gain, unused = 1.0, 0.0

    def __init__(self, size: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.feature_names = [f"x{index}" for index in range(size)]
        offsets = np.array([1 + rng.choice(size - 1, 2, replace=False) for _ in range(size)])
        self._parents = (np.arange(size)[:, None] + offsets).T % size
        self._weights = rng.choice([-1, 1], (2, size)) * rng.uniform(0.5, 1.5, (2, size))

    def get_true_edges(self) -> Edges:
        """Return the graph of the dynamics."""
        names = self.feature_names
        edges = {(names[i], names[j]) for j in range(len(names)) for i in (j, *self._parents[:, j])}
        return edges | {(f"action[{i}]", names[i]) for i in range(3)} | {("gain", names[0])}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self._state = self.np_random.normal(size=len(self.feature_names))
        return self._state.copy(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Info]:
        first, second = self._weights * self._state[self._parents]
        targets = np.tanh(first) + np.sin(second) * (1 + first / 2).clip(0, 2)
        targets[:3] += action * [self.gain, 1, 1]
        self._state = self.np_random.normal(0.7 * self._state + 0.3 * targets, 0.2)
        return self._state.copy(), 0.0, False, False, {}


class DistantBlock(gym.Env[Array, Array]):
    """A hand moves in a plane. A block's `mass` shows only while the hand pushes it."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = spaces.Box(-1, 1, (2,))
    causal_variables = (Variable("mass", (0.5, 2.0)),)
    mass = 1.0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self._state = self.np_random.normal([0, 0, 0.7, 0.4], 0.03).reshape(2, 2)
        return self._state.flatten(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Info]:
        hand, block = self._state
        hand += 0.1 * action.clip(-1, 1)
        if np.linalg.norm(block - hand) < 0.25:
            block += 0.04 * action.clip(-1, 1) / self.mass
        return self._state.flatten(), 0.0, False, False, {}


class SpeedLimit(gym.Env[Array, Array]):
    """A cart whose governor's `limit` shows only at speeds that need a sustained push."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))
    causal_variables = (Variable("limit", (0.6, 1.2)),)
    limit = 1.0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self._speed = self.np_random.normal(0, 0.1, 1)
        return self._speed.copy(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Info]:
        self._speed = 0.97 * self._speed + 0.1 * action.clip(-1, 1)
        self._speed -= 0.5 * (self._speed - self._speed.clip(-self.limit, self.limit))
        return self._speed.copy(), 0.0, False, False, {}
