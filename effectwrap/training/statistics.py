"""Running statistics. `get_arrays` exposes their state for checkpoints to read and overwrite."""

from types import EllipsisType

import numpy as np

from effectwrap.core.types import Array

CLIP_LIMIT = 8.0
_EPSILON = 1e-30


class RunningMean:
    """A weighted mean, which becomes exponential once the total weight reaches `window_size`."""

    def __init__(self, shape: tuple[int, ...] = (), window_size: float = np.inf) -> None:
        self.mean, self.weight = np.zeros(shape), np.zeros(shape)
        self.window_size = window_size

    def update(self, total: Array | float, weight: Array | float) -> None:
        """Add a batch, given as its weighted sum and the sum of its weights."""
        if not self.mean.ndim:  # Python floats are ten times faster than 0-d arrays
            mean, new_weight = self.mean.item(), self.weight.item() + weight
            self.mean[()] = mean + (total - weight * mean) / max(new_weight, _EPSILON)
            self.weight[()] = min(new_weight, self.window_size)
            return
        self.weight += weight
        self.mean += (total - weight * self.mean) / np.maximum(self.weight, _EPSILON)
        np.minimum(self.weight, self.window_size, out=self.weight)

    def reset(self, mask: Array | EllipsisType = ...) -> None:
        """Discard all data of the entries that `mask` selects."""
        self.mean[mask] = self.weight[mask] = 0

    def get_arrays(self, prefix: str) -> dict[str, Array]:
        """Return references to the state arrays, with keys that start with `prefix`."""
        return {f"{prefix}.mean": self.mean, f"{prefix}.weight": self.weight}


class FeatureScales:
    """Normalization statistics for features and their per-step changes.

    The scale of a change is computed over nonzero changes only, so that a rare event has
    magnitude 1 after normalization.
    """

    def __init__(self, *shape: int) -> None:
        self._value, self._variance = RunningMean(shape), RunningMean(shape)
        self._squared_change = RunningMean(shape)

    def update(self, values: Array, changes: Array) -> None:
        """Add a batch of (rows, *shape) values and changes."""
        # Chan's parallel algorithm, which is numerically stable when the mean dwarfs the variance.
        count, mean = len(values), values.mean(0, dtype=np.float64)
        prior_count = self._value.weight
        correction = np.square(mean - self.mean) * count * prior_count / (count + prior_count)
        self._variance.update(np.square(values - mean).sum(0) + correction, count)
        self._value.update(mean * count, count)
        squares = np.square(changes, dtype=np.float64)
        self._squared_change.update(squares.sum(0), (changes != 0).sum(0))

    def reset_features(self, mask: Array) -> None:
        """Discard all data of the features that `mask` selects."""
        for mean in (self._value, self._variance, self._squared_change):
            mean.reset(mask)

    @property
    def mean(self) -> Array:
        """Each feature's mean."""
        return self._value.mean

    @property
    def std(self) -> Array:
        """Each feature's standard deviation; 1 while it has not varied."""
        return _compute_scale(self._variance.mean)

    @property
    def rms_change(self) -> Array:
        """Each feature's root mean square nonzero change; 1 while it has not changed."""
        return _compute_scale(self._squared_change.mean)

    @property
    def change_rate(self) -> Array:
        """The fraction of steps in which each feature changed."""
        return np.asarray(self._squared_change.weight / np.maximum(self._value.weight, 1))

    def normalize_changes(self, changes: Array, steps: int = 1) -> Array:
        """Divide `changes` by `rms_change`, and clip them to `steps * CLIP_LIMIT`."""
        limit = CLIP_LIMIT * steps
        normalized: Array = (changes / self.rms_change).clip(-limit, limit)
        return normalized.astype(np.float32)

    def get_arrays(self, prefix: str) -> dict[str, Array]:
        """Return references to the state arrays, with keys that start with `prefix`."""
        return {
            **self._value.get_arrays(f"{prefix}.value"),
            **self._variance.get_arrays(f"{prefix}.variance"),
            **self._squared_change.get_arrays(f"{prefix}.squared_change"),
        }


def _compute_scale(squares: Array) -> Array:
    return np.asarray(np.sqrt(np.where(squares > _EPSILON, squares, 1.0)))
