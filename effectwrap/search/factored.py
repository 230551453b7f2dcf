"""Cells for a symbolic world of many objects, whose combinations are too many to explore evenly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from effectwrap.core.types import Array
from effectwrap.search.cells import Cell, CellTable, sample_index

T = TypeVar("T")
_MAX_CANDIDATES = 256  # of one choice, so that its cost does not grow with the table
_LENGTH_EXPONENT = 10  # a short path has disturbed few objects, and a disturbance may be permanent


@dataclass
class FactoredTable(CellTable):
    """Every distinct state is a cell. Its key has a value for each group of features, or *factor*.

    Sampling favors rare values of factors that have few, since those tend to mark progress.
    """

    def __post_init__(self) -> None:
        factor_count = len(self.group_starts) - 1
        self._value_indices: list[dict[int, int]] = [{} for _ in range(factor_count)]
        self._cells_by_value: list[list[list[int]]] = [[] for _ in range(factor_count)]
        self._hash_weights = np.random.default_rng(0).integers(2**63, size=self.group_starts[-1])
        self.cells[0].key = (0,) * factor_count
        super().__post_init__()

    def identify_state(self, key: Any, features: Array) -> tuple[Any, Array]:
        """Hash each factor's difference from the first state, and discard the features."""
        differences = (features - self.cells[0].features).view(np.int32)
        hashes = np.add.reduceat(differences * self._hash_weights, self.group_starts[:-1])
        is_controlled = self.scales[0] > 0
        return tuple((hashes * is_controlled).tolist()), np.zeros(0, np.float32)

    def sample(self, rng: np.random.Generator) -> Cell:
        """Sample a factor, then one of its values, then a cell that has that value."""
        factors = [values for values in self._cells_by_value if len(values) > 1]
        if not factors:
            return super().sample(rng)
        values = factors[sample_index(rng, [len(values) ** -0.5 for values in factors])]
        pools = _sample_candidates(rng, values)
        pool = pools[sample_index(rng, [len(pool) ** -0.5 for pool in pools])]
        candidates = (self.cells[index] for index in _sample_candidates(rng, pool))
        if not (cells := [cell for cell in candidates if cell.weight]):
            return super().sample(rng)
        logits = np.array([self._compute_log_weight(cell) for cell in cells])
        return cells[sample_index(rng, np.exp(logits - logits.max()))]

    def _compute_log_weight(self, cell: Cell) -> float:
        """Divide `cell.weight` by a power of its path's length, and by each value's cell count."""
        factors = zip(cell.key, self._value_indices, self._cells_by_value, strict=True)
        counts = math.prod(len(pools[indices[value]]) for value, indices, pools in factors)
        return math.log(cell.weight) - math.log(
            counts * (1 + len(cell.actions)) ** _LENGTH_EXPONENT
        )

    def _index_cell(self, index: int, cell: Cell) -> None:
        for value, indices, pools in zip(
            cell.key, self._value_indices, self._cells_by_value, strict=True
        ):
            if indices.setdefault(value, len(pools)) == len(pools):
                pools.append([])
            pools[indices[value]].append(index)


def _sample_candidates(rng: np.random.Generator, items: Sequence[T]) -> Sequence[T]:
    if len(items) <= _MAX_CANDIDATES:
        return items
    return [items[index] for index in rng.integers(len(items), size=_MAX_CANDIDATES).tolist()]
