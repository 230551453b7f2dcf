"""Bootstrap confidence intervals."""

from collections.abc import Callable

import numpy as np

from effectwrap.core.types import Array


def compute_bootstrap_interval(
    statistic: Callable[[Array], float], sample_size: int, resample_count: int
) -> tuple[float, float]:
    """Return the 95% percentile interval of `statistic(resampled indices)`, from a fixed seed."""
    rng = np.random.default_rng(0)
    resamples = (rng.integers(sample_size, size=sample_size) for _ in range(resample_count))
    low, high = np.quantile(list(map(statistic, resamples)), (0.025, 0.975))
    return float(low), float(high)
