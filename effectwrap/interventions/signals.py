"""Delay, noise and bias between an agent and any env."""

from collections import deque
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from effectwrap.core.types import Action, Observation, Space
from effectwrap.interventions.builtin import BuiltinVariable, Domain
from effectwrap.interventions.variables import Variable
from effectwrap.spaces.actions import build_neutral_action

DELAY_NAMES = "action_delay", "observation_delay"
SIGNAL_NAMES = (*DELAY_NAMES, "action_noise", "observation_noise", "observation_bias")
_MAX_DELAY = 1000
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_NOISE_RANGES = np.array([(0, 0.1), (0.1, 0.3)])  # spaces A and B, per half of the action range
_OBSERVATION_NOISE_SCALE = 0.2  # multiplies _NOISE_RANGES


class SignalPerturbations:
    """Applies the active delay and noise to actions and observations."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self._observation_space, self._action_space = observation_space, action_space
        self._values: dict[str, Any] = {}
        self._queues: dict[str, deque[Any]] = {}
        """For each delay: the latest values, newest first."""

    def build_variable(self, name: str) -> BuiltinVariable:
        """Build one of `SIGNAL_NAMES`, with ranges scaled to the action or observation space."""
        is_observation = name.startswith("observation")
        space = self._observation_space if is_observation else self._action_space
        boxes = _find_boxes(space)
        is_supported = boxes if is_observation else isinstance(space, _ARRAY_SPACES)
        if not (is_supported or name == "observation_delay"):
            raise ValueError(
                f"{name!r} does not support the space {space}. Write a wrapper that applies it, "
                "and declare a Variable on that wrapper."
            )
        a: Any
        b: Any
        if name in DELAY_NAMES:
            self._queues.setdefault(name, deque(maxlen=_MAX_DELAY + 1))
            (a, b), domain = ((0, 2), (3, 5)), Domain(0, _MAX_DELAY)
        elif not boxes:  # the noise is the probability of a random action
            (a, b), domain = _NOISE_RANGES, Domain(0, 1)
        else:
            unit = _compute_half_range(boxes[0])
            if is_observation:
                unit = _OBSERVATION_NOISE_SCALE * (
                    unit if all(box.dtype == np.uint8 for box in boxes) else 1
                )
            shapes = ((), space.shape) if isinstance(space, spaces.Box) else ((),)
            (a, b), domain = np.round(unit * _NOISE_RANGES, 12), Domain(0, shapes=shapes)
            if name == "observation_bias":  # each sensor of a vector has its own
                ones = np.ones(shapes[-1] if len(shapes[-1]) == 1 else ())
                a, b = ([(end * ones).tolist() for end in ends] for ends in ((-a[1], a[1]), b))
                domain = Domain(shapes=shapes)
        apply, is_integer = partial(self._set_value, name), name in DELAY_NAMES
        return BuiltinVariable(Variable(name, a, b, apply, default=0, whole=is_integer), domain)

    def begin_episode(self) -> None:
        """Discard the queued values."""
        for queue in self._queues.values():
            queue.clear()

    def transform_action(self, action: Action, rng: np.random.Generator) -> Action:
        """Return the action that the env executes, after delay and noise."""
        space = self._action_space
        if "action_delay" in self._queues:
            action = self._delay_value("action_delay", action, build_neutral_action(space))
        if (noise := self._values.get("action_noise")) is None:
            return action
        if isinstance(space, spaces.Box):
            return _add_noise(action, space, 0, noise, rng)
        start = build_neutral_action(space)
        is_random = rng.random(np.shape(start)) < noise
        action = np.where(is_random, start + rng.integers(_count_choices(space)), action)
        return action.astype(space.dtype)[()]

    def transform_observation(
        self, observation: Observation, rng: np.random.Generator
    ) -> Observation:
        """Return the observation that the agent receives: delayed, and then biased and noisy."""
        if "observation_delay" in self._queues:
            observation = self._delay_value("observation_delay", observation, None)
        bias, noise = (self._values.get(f"observation_{name}") for name in ("bias", "noise"))
        if bias is None and noise is None:
            return observation
        mean, std = (0 if value is None else value for value in (bias, noise))
        return _add_noise(observation, self._observation_space, mean, std, rng)

    def _delay_value(self, name: str, value: Any, initial_value: Any) -> Any:
        """Before the delay has passed, return `initial_value`, or else the episode's first."""
        queue, delay = self._queues[name], self._values.get(name) or 0
        queue.appendleft(deepcopy(value))
        if delay >= len(queue) and initial_value is not None:
            return initial_value
        return deepcopy(queue[min(delay, len(queue) - 1)])

    def _set_value(self, name: str, _env: object, value: Any) -> None:
        self._values[name] = value if np.any(value) else None


def _find_boxes(space: Space) -> list[spaces.Box]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        members = space.values() if isinstance(space, spaces.Dict) else space.spaces
        return [box for member in members for box in _find_boxes(member)]
    return [space] if isinstance(space, spaces.Box) and space.dtype != bool else []


def _compute_half_range(box: spaces.Box) -> float:
    """Return half of the narrowest bounded element's range, or 1 if none is bounded."""
    half_ranges = (box.high.astype(float) / 2 - box.low / 2)[box.bounded_below & box.bounded_above]
    return float(min(half_ranges[half_ranges > 0], default=1))


def _add_noise(value: Any, space: Space, mean: Any, std: Any, rng: np.random.Generator) -> Any:
    """Add Gaussian noise to each Box in `space`, clipped to its bounds."""
    if isinstance(space, spaces.Dict):
        return {
            **value,
            **{key: _add_noise(value[key], s, mean, std, rng) for key, s in space.items()},
        }
    if isinstance(space, spaces.Tuple):
        return tuple(
            _add_noise(v, s, mean, std, rng) for v, s in zip(value, space.spaces, strict=True)
        )
    if not isinstance(space, spaces.Box) or space.dtype == bool:
        return value
    noisy = value + mean + std * rng.standard_normal(space.shape)
    if space.dtype.kind != "f":  # stochastic rounding, so that a small std has an effect
        noisy = np.floor(noisy + rng.random(space.shape))
    # Bounds that the env's own value exceeds are wrong, and clipping to them would bias the noise.
    has_valid_bounds = (space.low <= value) & (value <= space.high) | (space.dtype.kind != "f")
    clipped = np.clip(noisy, np.minimum(space.low, value), np.maximum(space.high, value))
    noisy = np.where(has_valid_bounds, clipped, noisy)
    return np.asarray(noisy, space.dtype)


def _count_choices(space: Any) -> Any:
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 2)
    return space.n if isinstance(space, spaces.Discrete) else space.nvec
