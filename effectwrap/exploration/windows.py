"""Window sizes of the running means of the bonus: mean += (x - mean) / min(count, window)."""

VALUE_WINDOW = 128
"""In occurrences, for a statistic of one value or element."""
STEP_WINDOW = 1024
"""In env steps, for a statistic of whole transitions."""
MEAN_WINDOW = 10_000
"""The most steps in the means that novelty and image distances are divided by."""
