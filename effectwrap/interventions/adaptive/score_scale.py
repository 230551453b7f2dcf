"""Normalizes success flags, and returns of any magnitude, to one scale."""

import math
from collections.abc import Collection, Mapping

HISTORY_KEYS = ("first", "outside", "recent")
"""The first results inside the ranges, the latest outside them, and the latest of either kind."""


def compute_score(
    result: float, histories: Mapping[str, Collection[float]], is_return: bool
) -> float:
    """Map a baseline result to 0, and a success or the 90th percentile of recent returns to 1.

    The baseline comes from the agent's first results, or from those outside the ranges if they are
    lower. An agent that is no better than either, such as a random one, scores 0 at most. The
    score is not clipped, so that a rare large loss still lowers the mean.
    """
    baseline = min(_compute_upper_bound(histories[key]) for key in ("first", "outside"))
    if is_return:
        best = sorted(histories["recent"])[len(histories["recent"]) * 9 // 10]
    else:  # without the cap, an agent that starts as an expert could never exceed the baseline
        baseline, best = min(baseline, 0.5), 1
    return (result - baseline) / (best - baseline) if best > baseline else 0


def _compute_upper_bound(results: Collection[float]) -> float:
    """Return the mean plus three standard errors, so that noise does not count as improvement."""
    if (count := len(results)) < 2:
        return math.inf
    mean = math.fsum(results) / count
    return mean + 3 * math.dist(results, [mean] * count) / math.sqrt(count * (count - 1))
