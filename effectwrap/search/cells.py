"""The archive's table: the best known state of each cell, and how states are assigned to cells."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from effectwrap.core.types import Array
from effectwrap.training.jit import jit

UNRECOVERABLE, DIED, UNTESTED, SURVIVED = range(4)
"""A state's outcome: no action matters before death; death followed soon; unknown; it did not."""
RADIUS = 0.55
"""Of a cell, as a fraction of the typical distance between paired rollouts. Above 0.7, one
changed square of a grid would make no new cell. Above 0.6, nor would an agent of low contrast."""
_SCALE_WINDOW = 256  # pairs of rollouts


@dataclass
class Cell:
    """A state, and the way to it from the start of the episode."""

    key: Any
    """What identifies the cell, or None if cells are found by distance."""
    features: Array
    snapshot: bytes
    actions: Array
    total_reward: float
    score: float
    """The return above the task's cost per step."""
    lives: int
    outcome: int = UNTESTED
    visits: float = 0
    uncontrolled_deaths: int = 0

    @property
    def weight(self) -> float:
        """For sampling: 0 if it is unrecoverable, and higher the fewer rollouts have visited it."""
        return (self.outcome != UNRECOVERABLE) / (1 + self.visits) ** 2

    def get_rank(self) -> tuple[float, ...]:
        """Return what decides between two states of one cell. An untested one may be fatal."""
        return min(self.outcome, UNTESTED), self.score, self.outcome, -len(self.actions)

    def count_bytes(self) -> int:
        """Include the index's copy of the features, and Python's overhead."""
        arrays = self.actions.nbytes + 3 * self.features.nbytes
        return len(self.snapshot) + arrays + 1024


@dataclass
class CellTable:
    """Cells with keys are looked up. The others are balls around the first state to enter them."""

    group_starts: Array
    scales: Array
    """(2, groups): the mean nonzero distance within a pair, and its sample count."""
    cells: list[Cell] = field(default_factory=list)

    def __post_init__(self) -> None:
        cells, self.cells = self.cells, []
        self._indices: dict[Any, int] = {}
        self._centers = np.zeros((16, self.group_starts[-1]), np.float32)
        for cell in cells:
            self._append(cell)

    def update_scales(self, distances: Array) -> None:
        """Add a pair's (steps, groups) distances. Clipping discounts a change of scene."""
        means, counts = self.scales
        groups = np.flatnonzero(distances.any(0))
        samples = distances[:, groups].sum(0) / np.count_nonzero(distances[:, groups], 0)
        samples = np.where(counts[groups], np.minimum(samples, 2 * means[groups]), samples)
        counts[groups] = np.minimum(counts[groups] + 1, _SCALE_WINDOW)
        means[groups] += (samples - means[groups]) / counts[groups]

    def identify_state(self, key: Any, features: Array) -> tuple[Any, Array]:
        """Return the key and the features under which a state is found and stored."""
        return key, features

    def find(self, key: Any, features: Array, steps: int) -> tuple[int, bool]:
        """Return the index of the state's cell or -1, and whether the state may represent it.

        Past 10 sqrt(`steps`) cells the radius grows, so that only outlying states start new ones.
        """
        if key is not None:
            return self._indices.get(key, -1), True
        count = len(self.cells)
        radius = RADIUS * max(count / (10 * math.sqrt(steps)), 1) ** 4
        stored = self._centers[:count], self.group_starts, self.scales[0]
        index, distance = find_nearest(features, *stored, radius)
        return index, distance < RADIUS

    def store(self, index: int, cell: Cell) -> None:
        """Start a cell if `index` is -1. Otherwise replace its state, if `cell` ranks higher."""
        if index < 0:
            self._append(cell)
        elif cell.get_rank() > (old := self.cells[index]).get_rank():
            if not cell.score > max(old.score, 0):  # a gain deserves to be explored anew
                cell.visits = old.visits
            cell.features = old.features
            self.cells[index] = cell

    def merge(self, index: int, cell: Cell, initial_visits: float) -> None:
        """Merge another process's version of a cell, which both had with `initial_visits`."""
        old = self.cells[index]
        old.visits += max(cell.visits - initial_visits, 0)
        if old.snapshot != cell.snapshot:
            self.store(index, cell)
        elif old.outcome != SURVIVED and (cell.outcome == SURVIVED or cell.outcome < old.outcome):
            old.outcome, old.uncontrolled_deaths = cell.outcome, cell.uncontrolled_deaths

    def sample(self, rng: np.random.Generator) -> Cell:
        """Return a recoverable cell, preferring those that few rollouts have visited."""
        return self.cells[sample_index(rng, [cell.weight for cell in self.cells])]

    def limit_memory(self, max_bytes: int) -> None:
        """If necessary, drop the most visited cells but the first, down to 90% of `max_bytes`."""
        if sum(cell.count_bytes() for cell in self.cells) > max_bytes:
            cells = [self.cells[0], *sorted(self.cells[1:], key=lambda cell: cell.visits)]
            totals = np.cumsum([cell.count_bytes() for cell in cells])
            self.cells = cells[: max(int(np.searchsorted(totals, 0.9 * max_bytes)), 1)]
            self.__post_init__()

    def _append(self, cell: Cell) -> None:
        self._index_cell(len(self.cells), cell)
        self._indices[cell.key] = len(self.cells)
        self.cells.append(cell)

    def _index_cell(self, index: int, cell: Cell) -> None:
        if index == len(self._centers):
            self._centers = np.pad(self._centers, [(0, index), (0, 0)])
        self._centers[index] = cell.features


def sample_index(rng: np.random.Generator, weights: list[float] | Array) -> int:
    """Sample an index in proportion to `weights`."""
    array = np.array(weights)
    return int(rng.choice(len(array), p=array / array.sum()))


@jit
def find_nearest(
    features: Array,
    centers: Array,
    group_starts: Array,
    scales: Array,
    radius: float,
) -> tuple[int, float]:
    """Return the index of the nearest center within `radius` or -1, and its distance.

    The distance is the largest over groups, in units of their scales.
    """
    nearest, bound = -1, radius**2
    for index in range(len(centers) - 1, -1, -1):
        center, largest = centers[index], 0.0
        for group, scale in enumerate(scales):
            if scale:
                total, limit = 0.0, bound * scale**2
                for feature in range(group_starts[group], group_starts[group + 1]):
                    total += np.square(features[feature] - center[feature])
                    if total > limit:
                        break
                largest = max(largest, total / scale**2)
                if largest >= bound:
                    break
        if largest < bound:
            nearest, bound = index, largest
            if not bound:
                break
    return nearest, math.sqrt(bound)
