"""Encodes actions as float vectors, and lists the alternative actions that blame compares."""

import itertools
import math
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from effectwrap.core.types import Action, Array, Space
from effectwrap.spaces.parts import OneHotEncoder, is_finite
from effectwrap.training.jit import jit

MAX_ALTERNATIVES = 32
MAX_ACTION_VALUES = 2**14
_CLIP_LIMIT = 10


class ActionEncoder:
    """One-hot encodes discrete actions, and scales bounded continuous ones to [-1, 1]."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self._one_hot: OneHotEncoder | None = None
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            self._one_hot = OneHotEncoder("action", space)
            self.size = self._one_hot.size
        elif isinstance(space, spaces.MultiBinary):
            self.size = math.prod(space.shape)
            self._center, self._radius = np.full(self.size, 0.5), np.full(self.size, 0.5)
        elif isinstance(space, spaces.Box):
            self.size = math.prod(space.shape)
            low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
            bounded = (low > -1e30) & (high < 1e30) & (low < high)
            low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
            self._center, self._radius = (low + high) / 2, (high - low) / 2
        else:
            raise ValueError(
                f"The action has an unsupported space, {type(space).__name__}. Use Discrete, "
                "MultiDiscrete, MultiBinary or Box, e.g. via gymnasium.wrappers.TransformAction."
            )
        if self.size > MAX_ACTION_VALUES:
            raise ValueError(
                f"The action takes {self.size:,} values to encode, and the limit is "
                f"{MAX_ACTION_VALUES:,}. Factor it into a MultiDiscrete, or use a Box."
            )

    def encode(self, actions: Action) -> Array:
        """Encode a batch of actions as a (batch, size) float32 array."""
        values = np.asarray(actions, np.float64)
        values = values.reshape(len(values), -1)
        if values.shape[1] != math.prod(self.space.shape or ()) or not is_finite(values):
            raise ValueError(
                f"The action {values[0].tolist()} must be finite and fit its space, {self.space}. "
                "If it is NaN, the agent has diverged: lower its learning rate."
            )
        if self._one_hot:
            return self._one_hot.encode(values)
        return _scale_actions(values, self._center, self._radius)

    def encode_tensor(self, actions: torch.Tensor) -> torch.Tensor:
        """Encode a (batch, values) float tensor like `encode`, using only ONNX operators."""
        if self._one_hot:
            return self._one_hot.encode_tensor(actions)
        center, radius = (torch.tensor(x).float() for x in (self._center, self._radius))
        return ((actions - center) / radius).clamp(-_CLIP_LIMIT, _CLIP_LIMIT)

    def get_alternatives(self) -> Array:
        """Return all actions encoded, or a stratified sample of `MAX_ALTERNATIVES` of them."""
        if self._one_hot:
            counts, starts = self._one_hot.counts, self._one_hot.starts
        elif isinstance(self.space, spaces.MultiBinary):
            counts, starts = np.full(self.size, 2), np.zeros(self.size, int)
        else:
            return np.asarray(2 * _sample_latin_hypercube(self.size) - 1, np.float32)
        if math.prod(counts.tolist()) <= MAX_ALTERNATIVES:
            return self.encode(starts + list(itertools.product(*map(range, counts))))
        return self.encode(starts + np.floor(_sample_latin_hypercube(len(counts)) * counts))

    def describe(self) -> str:
        """Return a signature that is equal for action spaces that can share a network."""
        sizes = self._one_hot.counts.tolist() if self._one_hot else [self.size]
        return f"{type(self.space).__name__} {sizes}"


@jit
def _scale_actions(values: Array, center: Array, radius: Array) -> Array:
    scaled = np.empty(values.shape, np.float32)
    for row in range(len(values)):
        for column in range(len(center)):
            value = (values[row, column] - center[column]) / radius[column]
            scaled[row, column] = min(max(value, -_CLIP_LIMIT), _CLIP_LIMIT)
    return scaled


def parse_action_sequence(probe: Any, space: Any) -> Array:
    """Return the `actions` of a probe, or a sequence of actions, as an array of `space`'s dtype."""
    values = np.asarray(getattr(probe, "actions", probe))
    is_shaped = values.ndim and values.dtype.kind in "fiub" and values.size
    if is_shaped and values.size == len(values) * math.prod(space.shape):
        actions: Array = values.reshape(-1, *space.shape).astype(space.dtype)
        if np.allclose(actions.ravel(), values.ravel()) and all(x in space for x in actions):
            return actions
    raise ValueError(
        f"probe must be from find_probe, or a sequence of actions in {space}, not {probe!r}."
    )


def build_neutral_action(space: Any) -> Any:
    """Return the valid action nearest to zero, or a discrete space's first action."""
    if isinstance(space, spaces.Box):
        return np.clip(np.zeros(space.shape, space.dtype), space.low, space.high)
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, space.dtype)
    return deepcopy(space.start)


def _sample_latin_hypercube(dimensions: int) -> Array:
    # The seed is fixed because saved networks are centered on exactly these points.
    midpoints = (np.arange(MAX_ALTERNATIVES) + 0.5) / MAX_ALTERNATIVES
    return np.random.default_rng(0).permuted(np.tile(midpoints[:, None], dimensions), axis=0)
