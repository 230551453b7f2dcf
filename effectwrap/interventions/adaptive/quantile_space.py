"""Space A as a unit hypercube of quantiles, with one dimension per element of each variable."""

import numpy as np

from effectwrap.core.types import Array
from effectwrap.interventions.curriculum import AdaptableVariables, Quantiles


class QuantileSpace:
    """Converts between variables and flat points, so that adaptation is distribution-agnostic."""

    def __init__(self, variables: AdaptableVariables) -> None:
        self._variables = {name: variable for name, (variable, _) in variables.items()}
        self.shapes = {name: np.shape(v.quantile("A", 0.5)) for name, v in self._variables.items()}
        self.slices: dict[str, slice] = {}
        size = 0
        for name, shape in self.shapes.items():
            self.slices[name] = slice(size, size := size + int(np.prod(shape)))
        self.center = np.full(size, 0.5)
        """The point from which ranges grow: each default's quantile, or else the median."""
        for name, (_, default_quantile) in variables.items():
            if default_quantile is not None:
                self.center[self.slices[name]] = np.ravel(default_quantile)
        self.is_expandable = np.zeros((size, 2), bool)
        """Whether space A has values below the center (column 0) and above it (column 1)."""
        center_values = self.to_values(self.center)
        for side in (0, 1):
            for name, limit in self.to_values(np.full(size, float(side))).items():
                self.is_expandable[self.slices[name], side] = np.ravel(limit != center_values[name])

    def to_point(self, quantiles: Quantiles) -> Array:
        """Flatten `quantiles` to one vector, with NaN for the variables that were not sampled."""
        point = np.full(len(self.center), np.nan)
        # A stage whose `step` range includes 0 may also sample non-adaptable variables at reset.
        for name in quantiles.keys() & self.slices.keys():
            point[self.slices[name]] = quantiles[name].ravel()
        return point

    def to_values(self, point: Array) -> dict[str, Array]:
        """Return each variable's value at `point`, in the variable's units."""
        return {
            name: variable.quantile("A", point[self.slices[name]].reshape(self.shapes[name]))
            for name, variable in self._variables.items()
        }

    def to_quantiles(self, bounds: Array) -> Array:
        """Convert (dimensions, 2) `bounds`, 0 at the center and 1 at A's limits, to quantiles."""
        quantiles: Array = self.center[:, None] * (1 - bounds) + bounds * (0, 1)
        return quantiles
