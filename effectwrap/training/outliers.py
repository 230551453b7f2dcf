"""Outlier detection, which keeps corrupt observations out of statistics and gradients."""

import numpy as np

from effectwrap.core.types import Array

_TAIL_FRACTION = 0.01  # excluded at each end of the interquantile range
_MIN_MARGIN = 30.0  # in interquantile ranges
_EXCESS_FACTOR = 5.0  # margin as a multiple of the excess at the tail quantile
_MAX_SAMPLED_VALUES = 2**21


class OutlierBounds:
    """Lower and upper bounds per feature or channel, outside which a value is an outlier.

    They are based on quantiles, because a single outlier would permanently shift a moment.
    """

    def __init__(self, rows: Array, num_envs: int) -> None:
        """`rows` is (count, ..., features). All `num_envs` envs may emit an outlier at once."""
        stride = -(-len(rows) // max(_MAX_SAMPLED_VALUES // rows[0].size, 64))
        lows, highs = (extreme.astype(float) for extreme in _compute_extrema(rows[::stride]))
        tail = min(max(int(_TAIL_FRACTION * len(lows)), num_envs + 1), len(lows) // 4)
        low, high = np.sort(lows, 0)[tail], np.sort(highs, 0)[-1 - tail]
        width = high - low
        # A feature with zero range, such as a rare flag, falls back on the others' median range.
        unit = np.maximum(width, np.median(width[width > 0]) / 10 if width.any() else np.inf)
        # With many heavy-tailed features, such as contact forces, most rows exceed some range.
        tail_excess = np.sort((np.maximum(low - lows, highs - high) / unit).max(1))[-1 - tail]
        margin = max(_MIN_MARGIN, _EXCESS_FACTOR * tail_excess) * unit
        self._low, self._high = low - margin, high + margin

    def contains(self, rows: Array) -> Array:
        """Return a mask of the rows whose values are all within the bounds."""
        lows, highs = _compute_extrema(rows)
        inside: Array = ((lows >= self._low) & (highs <= self._high)).all(1)
        return inside


def _compute_extrema(rows: Array) -> tuple[Array, Array]:
    if rows.ndim == 2:
        return rows, rows
    by_channel = np.ascontiguousarray(rows.reshape(len(rows), -1, rows.shape[-1]).swapaxes(1, 2))
    return by_channel.min(2), by_channel.max(2)
