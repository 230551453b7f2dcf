"""A built-in variable, with the domain of its valid values."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from effectwrap.interventions.variables import Variable


@dataclass(frozen=True)
class Domain:
    """The values that are physically possible."""

    low: Any = -math.inf
    high: Any = math.inf
    shapes: tuple[tuple[int, ...], ...] | None = ((),)
    """The valid shapes. With None, the env validates the shape."""
    excludes_low: bool = False

    def find_violation(self, value: object) -> str | None:
        """Return the constraint that `value` violates, such as "at least 0", or None."""
        array = np.asarray(value)
        if array.dtype.kind not in "fiub":
            return "a number"
        if self.shapes is not None and array.shape not in self.shapes:
            forms = (f"of shape {shape}" if shape else "one number" for shape in self.shapes)
            return " or ".join(dict.fromkeys(forms))
        if (array <= self.low if self.excludes_low else array < self.low).any():
            return f"{'above' if self.excludes_low else 'at least'} {self.low}"
        return f"at most {self.high}" if (array > self.high).any() else None


POSITIVE = Domain(0, excludes_low=True)
FACTOR_RANGES = {
    "mass": ((0.7, 1.3), (1.3, 1.8)),
    "friction": ((0.6, 1.4), (0.3, 0.6)),
    "damping": ((0.5, 2.0), (2.0, 4.0)),
    "gravity": ((0.8, 1.2), (1.2, 1.5)),
    "motor": ((0.7, 1.3), (0.4, 0.7)),
    "frictionloss": ((0.5, 2.0), (2.0, 4.0)),
    "armature": ((0.5, 2.0), (2.0, 4.0)),
}
"""Spaces A and B of the factors on a simulator's quantities."""


@dataclass(frozen=True)
class BuiltinVariable:
    variable: Variable
    domain: Domain | None = None
