"""Tasks whose hidden variable changes the optimal action, so state feedback is insufficient."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmarks.robustness.envs import AppendTrueVariables
from effectwrap import InterventionCurriculum, Variable, make
from effectwrap.core.types import Array, Env, Info


class Thruster(gym.Env[Array, Array]):
    """A 2D point mass, penalized by its distance from the origin. `angle` rotates its thrust."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    action_space = spaces.Box(-1, 1, (2,))
    angle = 0.0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self._position, self._velocity = complex(*self.np_random.uniform(-1, 1, 2)), 0j
        return self._get_observation(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Info]:
        thrust = complex(*action.clip(-1, 1)) * np.exp(1j * self.angle)
        self._velocity = 0.8 * self._velocity + 0.2 * thrust
        self._position += 0.2 * self._velocity
        return self._get_observation(), -abs(self._position), False, False, {}

    def _get_observation(self) -> Array:
        return np.array([self._position, self._velocity], np.complex64).view(np.float32)


@dataclass(frozen=True)
class Task:
    """An env with one hidden variable. `encode_value` maps its value to the oracle's input."""

    make_base_env: Callable[[], Env]
    variable: Variable
    steps: int
    encode_value: Callable[[Any], Array]
    change_step: int
    """The step at which the variable is resampled, in the test of a mid-episode change."""

    def make_env(self, *, oracle: bool) -> Env:
        env = InterventionCurriculum(self.make_base_env(), variables=[self.variable])
        if not oracle:
            return env
        return AppendTrueVariables(
            env, lambda values: self.encode_value(np.hstack([*values.values()]))
        )


def discretize_thrust(thruster: Env) -> Env:
    """Give DQN five actions: no thrust, or full thrust in either direction along either axis."""
    thrusts = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)], np.float32)
    return gym.wrappers.TransformAction(thruster, thrusts.__getitem__, spaces.Discrete(5))


TASKS = {
    "Thruster": Task(
        lambda: gym.wrappers.TimeLimit(Thruster(), 60),
        Variable("angle", a=(-0.8 * np.pi, 0.8 * np.pi), b=(0.8 * np.pi, 1.2 * np.pi)),
        100_000,
        lambda angle: np.hstack([np.cos(angle), np.sin(angle)]),
        change_step=10,
    ),
    "InvertedPendulum": Task(
        partial(make, "InvertedPendulum-v5", max_episode_steps=200),
        Variable("motor", a={"choice": [-1, 1]}, b={"choice": [-0.6, 0.6]}),
        50_000,
        np.sign,
        change_step=20,
    ),
}
