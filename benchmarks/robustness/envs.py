"""A hidden action reversal, and wrappers that append the baselines' extra observations."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from effectwrap import Variable
from effectwrap.core.types import Action, Array, Env, Info, Observation, Step

REVERSED = Variable("reversed", a=(0, 1), b=(0, 1), whole=True)


class ReversibleAction(gym.ActionWrapper[Any, Any, Any]):
    """Reverses the action while `env.unwrapped.reversed` is set."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        vars(env.unwrapped)[REVERSED.name] = 0

    def action(self, action: Action) -> Any:
        if not getattr(self.unwrapped, REVERSED.name):
            return action
        space = self.action_space
        return space.n - 1 - action if isinstance(space, spaces.Discrete) else -action


class _AppendFeatures(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, size: int) -> None:
        super().__init__(env)
        self._features = np.zeros(size)
        length = spaces.flatdim(env.observation_space) + size
        self.observation_space = spaces.Box(-np.inf, np.inf, (length,))

    def step(self, action: Action) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._append_features(observation), reward, terminated, truncated, info

    def _append_features(self, observation: Array) -> Array:
        return np.concatenate([observation, self._features], dtype=np.float32)


class AppendLastAction(_AppendFeatures):
    """Appends the last action, which a policy with memory needs to identify the dynamics."""

    def __init__(self, env: Env) -> None:
        super().__init__(env, spaces.flatdim(env.action_space))

    def reset(self, **options: Any) -> tuple[Observation, Info]:
        observation, info = self.env.reset(**options)
        self._features[:] = 0
        return self._append_features(observation), info

    def step(self, action: Action) -> Step:
        self._features = np.array(spaces.flatten(self.action_space, action))
        return super().step(action)


class AppendTrueVariables(_AppendFeatures):
    """Appends `encode_values` of the variables' active values."""

    def __init__(self, env: Env, encode_values: Callable[[dict[str, Any]], Array]) -> None:
        self._encode_values = encode_values
        self._values = dict(env.reset(seed=0)[1]["intervention"])
        super().__init__(env, len(encode_values(self._values)))

    def reset(self, **options: Any) -> tuple[Observation, Info]:
        observation, info = self.env.reset(**options)
        self._update_features(info)
        return self._append_features(observation), info

    def step(self, action: Action) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._update_features(info)
        return self._append_features(observation), reward, terminated, truncated, info

    def _update_features(self, info: Info) -> None:
        if "intervention" in info:
            self._values |= info["intervention"]
            self._features = self._encode_values(self._values)


def normalize_variables(variables: list[Variable], values: dict[str, Any]) -> Array:
    """Concatenate `values`, rescaled so that space A maps to [-1, 1]."""
    low, high = (
        np.hstack([variable.range("A")[side] for variable in variables]) for side in (0, 1)
    )
    return np.asarray(
        2 * (np.hstack([values[variable.name] for variable in variables]) - low) / (high - low) - 1
    )
