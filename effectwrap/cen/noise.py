"""Estimates a camera's sensor noise, so that noise does not count as change."""

import numpy as np

from effectwrap.core.types import Array
from effectwrap.training.jit import jit

_SAMPLE_SIZE = 256  # values in each frame
_WINDOW_SIZE = 64  # steps whose noise levels are stored
_MEASURE_INTERVAL = 16  # calls between measurements, once the window is full
_LEVEL_QUANTILE = 0.1  # not the minimum, because a blank frame has no noise
_TOLERANCE_FACTOR = 2.5  # scales the 90th percentile of Gaussian noise to 4 standard deviations
_MAX_RELATIVE_TOLERANCE = 0.1  # of the frame's peak; larger variation is signal
_CHUNK_SIZE = 32  # values that are compared with vector instructions
_GOLDEN_RATIO_FRACTION = 0.6180339887  # a stride that aliases with no row or tile size


class SensorNoise:
    """Detects variation that is small, differs between adjacent pixels, and is in most steps."""

    def __init__(self) -> None:
        self.tolerance = np.zeros((), np.float32)
        """The largest difference that counts as noise. It is 0 for a noiseless image."""
        self._levels = np.zeros(_WINDOW_SIZE)
        self._level_count = np.zeros((), np.int64)
        self._call_count = 0

    def update(self, before: Array, after: Array) -> None:
        """Update `tolerance` from consecutive frames of shape (batch, height, width, channels)."""
        self._call_count += 1
        if self._level_count >= _WINDOW_SIZE and self._call_count % _MEASURE_INTERVAL:
            return
        old, new = (np.ascontiguousarray(f).reshape(len(f), -1) for f in (before, after))
        for level in _measure_levels(old, new, after.shape[-1])[:_WINDOW_SIZE]:
            self._levels[self._level_count % _WINDOW_SIZE] = level
            self._level_count += 1
        levels = np.sort(self._levels[: self._level_count])
        tolerance = _TOLERANCE_FACTOR * levels[int(_LEVEL_QUANTILE * len(levels))]
        is_noise = tolerance and tolerance <= _MAX_RELATIVE_TOLERANCE * float(np.abs(new).max())
        self.tolerance[()] = tolerance if is_noise else 0

    def get_statistics(self, prefix: str) -> dict[str, Array]:
        """Return the state arrays by checkpoint key, without copying them."""
        return {
            f"{prefix}.tolerance": self.tolerance,
            f"{prefix}.levels": self._levels,
            f"{prefix}.measured": self._level_count,
        }


@jit
def is_change(before: float, after: float, tolerance: float) -> bool:
    """Return whether `before` and `after`, which may be unsigned, differ by over `tolerance`."""
    return max(before, after) - min(before, after) > tolerance


@jit
def find_changed_indices(before: Array, after: Array, tolerance: float, out: Array) -> int:
    """Write the indices at which two flat frames differ to `out`, and return their number."""
    count = 0
    for start in range(0, len(after), _CHUNK_SIZE):
        if start + _CHUNK_SIZE <= len(after):
            differs = False
            for offset in range(_CHUNK_SIZE):  # an unsigned index needs no check for wraparound
                differs |= before[np.uint64(start + offset)] != after[np.uint64(start + offset)]
            if not differs:
                continue
        for index in range(start, min(start + _CHUNK_SIZE, len(after))):
            out[count] = index
            count += is_change(before[index], after[index], tolerance)
    return count


@jit
def _measure_levels(before: Array, after: Array, channels: int) -> Array:
    """Return each step's 90th percentile of the difference between adjacent pixels' changes."""
    size = before.shape[1] - channels
    levels, differences = np.zeros(len(before)), np.zeros(_SAMPLE_SIZE)
    for row in range(len(before) if size > 0 else 0):
        for sample in range(_SAMPLE_SIZE):
            index = int(sample * _GOLDEN_RATIO_FRACTION % 1 * size)
            change = np.float64(after[row, index]) - before[row, index]
            adjacent = np.float64(after[row, index + channels]) - before[row, index + channels]
            differences[sample] = abs(change - adjacent) / np.sqrt(2)
        if np.count_nonzero(differences) > _SAMPLE_SIZE // 10:
            levels[row] = np.sort(differences)[-_SAMPLE_SIZE // 10]
    return levels
