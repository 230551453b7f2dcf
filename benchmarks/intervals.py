"""Bootstrap confidence intervals over seeds."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from effectwrap.core.types import Array

_RESAMPLE_COUNT = 10_000


def bootstrap_means(strata: Sequence[Any], seed: int = 0) -> Array:
    """Return bootstrap samples of the mean of the strata's means. Each stratum is (seeds, ...)."""
    rng = np.random.default_rng(seed)
    means = [
        np.asarray(runs, float)[rng.integers(len(runs), size=(_RESAMPLE_COUNT, len(runs)))].mean(1)
        for runs in strata
    ]
    samples: Array = np.mean(means, 0)
    return samples


def compute_interval(samples: Array) -> Array:
    """Return the 95% percentile interval of bootstrap `samples`."""
    interval: Array = np.percentile(samples, [2.5, 97.5], axis=0)
    return interval


def is_significantly_greater(higher: Sequence[float], lower: Sequence[float]) -> bool:
    """Return whether the confidence interval of `higher`'s mean lies entirely above `lower`'s."""
    return bool(
        compute_interval(bootstrap_means([higher]))[0]
        > compute_interval(bootstrap_means([lower]))[1]
    )


def format_interval(mean: float, samples: Array, digits: int = 2) -> str:
    """Format as "mean (low to high)", omitting the interval if both bounds round to the mean."""
    mean_text, low, high = (
        f"{round(value, digits) + 0.0:.{digits}f}" for value in (mean, *compute_interval(samples))
    )
    return mean_text if low == high == mean_text else f"{mean_text} ({low} to {high})"


def format_pooled_mean(strata: Sequence[Sequence[float]], digits: int = 2) -> str:
    """Format the mean over tasks, with an interval that resamples the seeds within each task."""
    mean = float(np.mean([np.mean(runs) for runs in strata]))
    return format_interval(mean, bootstrap_means(strata), digits)


def format_mean(values: Iterable[float], digits: int = 2) -> str:
    """Format the mean of one value per seed, with its confidence interval."""
    return format_pooled_mean([list(values)], digits)


def format_mean_and_count(values: Sequence[float], digits: int = 2) -> str:
    """Format as `format_mean` does, followed by the number of seeds in square brackets."""
    return f"{format_mean(values, digits)} [{len(values)}]"
