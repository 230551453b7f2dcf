"""The distribution from which an adaptive curriculum samples an episode's quantiles."""

import numpy as np

from effectwrap.core.types import Array
from effectwrap.interventions.adaptive.quantile_space import QuantileSpace
from effectwrap.interventions.adaptive.settings import AdaptiveSettings
from effectwrap.interventions.curriculum import Quantiles

_MAX_FOCUS_FRACTION = 2 / 3
"""Mean fraction of dimensions in focus. Uncapped, a small space's interior is never sampled."""


class RangeProposal:
    """Arrays have shape (dimensions, 2), for the low and the high side. Positions are quantiles."""

    def __init__(
        self,
        space: QuantileSpace,
        settings: AdaptiveSettings,
        bounds: Array,
        scores: Array,
        focus: int,
    ) -> None:
        self.slices, self.shapes = space.slices, space.shapes
        self.focus, self.uniform = focus, settings.uniform
        # Once all of space A is reached and solved, this restores the declared distribution.
        self.skip_probabilities = scores * (bounds == 1)
        """The probability that a side in focus is sampled from the range, not its boundary."""
        # A side that cannot expand contains only the default, whose probability must not shrink.
        bounds = np.where(space.is_expandable, bounds, 1)
        self.bounds = space.to_quantiles(bounds)
        # Each side's boundary interval extends one step inside its bound, and one step outside.
        self.inner = space.to_quantiles(np.maximum(bounds - settings.step, 0))
        self.outer = space.to_quantiles(np.minimum(bounds + settings.step, 1))
        # Learnability p(1 - p), with Laplace smoothing so that every side keeps a positive weight.
        success_rate = (scores * settings.window + 1) / (settings.window + 2)
        weights = success_rate * (1 - success_rate) * space.is_expandable
        self.weights: Array = weights / weights.sum()
        """Each side's weight for being selected into focus."""

    def __call__(self, rng: np.random.Generator) -> Quantiles:
        point = self.sample_point(rng)
        return {name: point[rows].reshape(self.shapes[name]) for name, rows in self.slices.items()}

    def sample_point(self, rng: np.random.Generator) -> Array:
        """Sample the ranges with `focus` sides on their boundaries, or else all of space A."""
        u = rng.random(len(self.outer))
        if rng.random() < self.uniform:
            return u
        point: Array = self.bounds[:, 0] + u * (self.bounds[:, 1] - self.bounds[:, 0])
        # The top k of weight / Exp(1) are a weighted sample without replacement.
        side_keys = self.weights / rng.standard_exponential(self.weights.shape)
        row_keys = side_keys.max(1)
        max_count = _MAX_FOCUS_FRACTION * np.count_nonzero(row_keys)
        count = self.focus if self.focus <= max_count else int(max_count + rng.random())
        for row in (-row_keys).argsort()[:count].tolist():
            side = row, side_keys[row].argmax()
            if not self.skip_probabilities[side] or rng.random() >= self.skip_probabilities[side]:
                point[row] = self.inner[side] + u[row] * (self.outer[side] - self.inner[side])
        return point

    def contains_point(self, point: Array) -> bool:
        """Return whether `point` is within `outer`, ignoring NaN (unsampled) dimensions."""
        return not ((point < self.outer[:, 0]) | (point > self.outer[:, 1])).any()

    def compute_boundary_mask(self, point: Array) -> Array:
        """Mark the sides whose boundary interval contains `point`, by focus or by chance."""
        is_past_inner: Array = (point[:, None] - self.inner) * (-1, 1) > 0
        return is_past_inner & (self.weights > 0)
