"""Normalizes continuous actions by their observed range, if it is far from the declared one."""

import numpy as np
from gymnasium import spaces

from effectwrap.cen.views import MAX_SCALE_RATIO
from effectwrap.core.types import Array
from effectwrap.spaces.actions import ActionEncoder
from effectwrap.training.statistics import CLIP_LIMIT


class ActionRange:
    """An interval per encoded action dimension, which CEN maps to [-1, 1].

    CEN's alternative actions span that interval. It is initially the declared range.
    """

    def __init__(self, encoder: ActionEncoder) -> None:
        self._is_continuous = isinstance(encoder.space, spaces.Box)
        self._center = np.zeros(encoder.size, np.float32)
        self._radius = np.ones(encoder.size, np.float32)
        self.update_normalization()

    def normalize(self, actions: Array) -> Array:
        """Map (batch, size) encoded actions to the network's inputs."""
        if self._is_identity:
            return actions
        normalized: Array = ((actions - self._center) / self._radius).clip(-CLIP_LIMIT, CLIP_LIMIT)
        return normalized

    def refit(self, actions: Array) -> None:
        """Adopt the range of `actions` where it differs from ours by over `MAX_SCALE_RATIO`."""
        if not self._is_continuous:
            return
        low, high = np.quantile(actions, [0.01, 0.99], 0)
        radius, extent = (high - low) / 2, np.maximum(high - self._center, self._center - low)
        is_too_wide = MAX_SCALE_RATIO * radius < self._radius
        is_stale = (radius > 0) & (is_too_wide | (extent > MAX_SCALE_RATIO * self._radius))
        self._center[is_stale] = (low + radius)[is_stale]
        self._radius[is_stale] = radius[is_stale]
        self.update_normalization()

    def update_normalization(self) -> None:
        """Update derived state. Call it after writing to the `get_statistics` arrays."""
        self._is_identity = not self._center.any() and bool((self._radius == 1).all())

    def get_statistics(self) -> dict[str, Array]:
        """Return the state arrays by checkpoint key, without copying them."""
        if not self._is_continuous:
            return {}
        return {"actions.center": self._center, "actions.radius": self._radius}
