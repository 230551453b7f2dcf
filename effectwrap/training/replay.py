"""A ring buffer with a byte limit, which stores each frame once."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from effectwrap.core.types import Array, Indices
from effectwrap.training.jit import jit
from effectwrap.training.outliers import OutlierBounds

Fields = Mapping[str, tuple[tuple[int, ...], Any]]
"""The shape and dtype of each array in a row."""

NO_ROW = -1
_MIN_ROWS = 64
_MIN_ROWS_PER_ENV = 8
_LINK_BYTES = 2 * 8
_PER_ROW_ATTRIBUTES = ("_previous", "_next", "_is_inlier")
_SCAN_CHUNK_BYTES = 2**22
_REFIT_FRACTION = 0.25  # the outlier bounds are refitted once this fraction of the rows is new


def compute_replay_bytes(fields: Fields, row_count: int, num_envs: int) -> int:
    """Return the smallest valid `max_bytes` with a capacity of at least `row_count`."""
    return _compute_row_bytes(fields) * max(row_count, _MIN_ROWS + _MIN_ROWS_PER_ENV * num_envs)


def _compute_row_bytes(fields: Fields) -> int:
    sizes = (math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in fields.values())
    return _LINK_BYTES + sum(sizes)


@jit
def _link_rows(
    envs: Indices, written: int, latest: Array, previous: Array, next_rows: Array
) -> Array:
    """Allocate one row per env, link it to that env's `latest` row, and return the slots."""
    capacity, slots = len(previous), np.empty(len(envs), np.int64)
    oldest = max(written + len(envs) - capacity, 0)
    for index, env in enumerate(envs):
        slots[index] = slot = (written + index) % capacity
        previous[slot], next_rows[slot] = latest[env], NO_ROW
        if latest[env] >= oldest:
            next_rows[latest[env] % capacity] = written + index
        latest[env] = written + index
    return slots


@jit
def _follow_links(slots: Array, links: Array, steps: int, oldest: int) -> tuple[Array, Array]:
    path = np.empty((len(slots), steps + 1), np.int64)
    mask = np.ones(path.shape, np.bool_)
    for index, slot in enumerate(slots):
        path[index, 0] = slot
        for step in range(steps):
            row = links[path[index, step]]
            mask[index, step + 1] = row >= oldest
            path[index, step + 1] = row % len(links) if row >= oldest else path[index, step]
    return path, mask


class ReplayBuffer:
    """Rows from many envs, in doubly linked sequences of consecutive steps.

    Row numbers increase monotonically and map to the slot `row % capacity`, so a link to an
    overwritten row is detected by comparing it with the oldest row number.
    """

    def __init__(
        self, fields: Fields, max_bytes: int, num_envs: int, observation_fields: Sequence[str] = ()
    ) -> None:
        """Rows with an outlier in any of `observation_fields` are never sampled."""
        self.capacity = max_bytes // _compute_row_bytes(fields)
        if max_bytes < (min_bytes := compute_replay_bytes(fields, 0, num_envs)):
            raise ValueError(
                f"replay_bytes={max_bytes:,} holds only {self.capacity} frames of this env. "
                f"Raise it to at least {min_bytes:,}."
            )
        try:
            # Zeroed pages cost no memory until they are written.
            self.arrays = {
                name: np.zeros((self.capacity, *shape), dtype)
                for name, (shape, dtype) in fields.items()
            }
            self._previous = np.zeros(self.capacity, np.int64)
            self._next = np.zeros(self.capacity, np.int64)
        except (MemoryError, ValueError):
            raise ValueError(
                f"replay_bytes={max_bytes:,} is more than this machine can allocate. Lower it."
            ) from None
        self._latest = np.full(num_envs, NO_ROW)
        self._written = self._first_sampled_row = 0
        self._float_fields = [n for n in observation_fields if self.arrays[n].dtype.kind == "f"]
        self._bounds: dict[str, OutlierBounds] = {}
        self._is_inlier = np.zeros(self.capacity, bool)
        self._scanned = self._next_fit = 0
        self._scan_chunk_rows = -(-_SCAN_CHUNK_BYTES // _compute_row_bytes(fields))

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the written rows, so that a nearly empty buffer stays small."""
        state = {name: getattr(self, name)[: len(self)] for name in _PER_ROW_ATTRIBUTES}
        state["arrays"] = {name: rows[: len(self)] for name, rows in self.arrays.items()}
        return vars(self) | state

    def __setstate__(self, state: dict[str, Any]) -> None:
        def pad_to_capacity(rows: Array) -> Array:
            array = np.zeros((state["capacity"], *rows.shape[1:]), rows.dtype)
            array[: len(rows)] = rows
            return array

        vars(self).update(state, **{n: pad_to_capacity(state[n]) for n in _PER_ROW_ATTRIBUTES})
        self.arrays = {name: pad_to_capacity(rows) for name, rows in state["arrays"].items()}

    def __len__(self) -> int:
        return min(self._written, self.capacity)

    @property
    def nbytes(self) -> int:
        """The size of the full buffer, in bytes."""
        return sum(array.nbytes for array in (*self.arrays.values(), self._previous, self._next))

    def end_sequences(self, envs: Indices) -> None:
        """End the current sequences of `envs`, so that their next rows start new ones."""
        self._latest[envs] = NO_ROW

    def is_sequence_ended(self, envs: Indices) -> Array:
        """Return a mask of the `envs` whose next row starts a new sequence."""
        return self._latest[envs] < self._written - len(self)

    def append(self, envs: Indices, values: Mapping[str, Array]) -> None:
        """Append one row to each env's sequence. Omitted fields keep stale values."""
        slots = _link_rows(envs, self._written, self._latest, self._previous, self._next)
        self._written += len(envs)
        for name, value in values.items():
            self.arrays[name][slots] = value

    def append_sequence(self, values: Mapping[str, Array]) -> None:
        """Append a whole sequence of the first env, with one row for each row of `values`."""
        envs = np.zeros(len(next(iter(values.values()))), np.int64)
        self.end_sequences(envs[:1])
        self.append(envs, values)

    def sample_sequences(self, count: int, length: int, rng: np.random.Generator) -> Array:
        """Sample (count, length) slots of consecutive rows; (0, length) if none are found."""
        if self._first_sampled_row > self._written - len(self):
            rows = rng.integers(self._first_sampled_row, self._written, size=count * length)
        else:
            rows = rng.integers(len(self), size=count * length)
        slots = self._find_sequences(rows % self.capacity, length)
        return np.resize(slots, (count, length)) if len(slots) else slots

    def get_recent_sequences(self, row_count: int, max_count: int, length: int) -> Array:
        """Return up to `max_count` sequences, spread over the last `row_count` rows, shuffled."""
        # A fixed seed leaves the caller's generator unchanged. A stride could alias with the envs.
        ages = np.random.default_rng(0).choice(row_count, min(max_count, row_count), replace=False)
        return self._find_sequences((self._written - 1 - ages) % self.capacity, length)

    def restrict_sampling(self, row_count: int) -> None:
        """Never again sample a sequence that ends before the last `row_count` rows."""
        self._first_sampled_row = self._written - row_count

    def _find_sequences(self, last_slots: Array, length: int) -> Array:
        """Return the sequences that end at `last_slots`, are complete, and have no outlier."""
        slots, mask = self.follow_links(last_slots, -(length - 1))
        self._flag_outliers()
        return slots[mask[:, -1] & self._is_inlier[slots].all(1), ::-1]

    def follow_links(self, slots: Array, steps: int) -> tuple[Array, Array]:
        """Follow sequences forward from `slots`, or backward if `steps` is negative.

        Returns the visited slots, (len(slots), |steps| + 1), and a mask of the valid entries.
        Past the end of a sequence, its last slot repeats.
        """
        links = self._next if steps > 0 else self._previous
        return _follow_links(slots, links, abs(steps), self._written - len(self))

    def _flag_outliers(self) -> None:
        """Update `_is_inlier` for the new rows, or for all rows after refitting the bounds."""
        oldest = self._written - len(self)
        if self._written >= self._next_fit:
            self._next_fit = self._written + max(int(_REFIT_FRACTION * len(self)), 1)
            self._bounds = {
                name: OutlierBounds(self.arrays[name][: len(self)], len(self._latest))
                for name in self._float_fields
            }
            self._scanned = oldest
        for start in range(max(self._scanned, oldest), self._written, self._scan_chunk_rows):
            end = min(start + self._scan_chunk_rows, self._written)
            slots = np.arange(start, end) % self.capacity
            self._is_inlier[slots] = True
            for name, bounds in self._bounds.items():
                self._is_inlier[slots] &= bounds.contains(self.arrays[name][slots])
        self._scanned = self._written
