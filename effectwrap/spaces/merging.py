"""Presents many vector arrays of an observation as one part, so that their cost is that of one."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from effectwrap.core.types import Array, Observation
from effectwrap.spaces.parts import CategoryPart, OneHotEncoder, Part, is_finite

_MIN_MERGED_LEAVES = 5  # fewer, as in a goal-conditioned env, are cheap enough as separate parts


def group_leaves(leaves: Sequence[Part]) -> list[list[int]]:
    """Partition the indices of `leaves`, merging vectors or categories of equal history."""
    by_type: dict[tuple[str, int], list[int]] = defaultdict(list)
    for index, leaf in enumerate(leaves):
        by_type[leaf.kind, leaf.history].append(index)
    groups = []
    for (kind, _), indices in by_type.items():
        is_merged = kind != "image" and len(indices) >= _MIN_MERGED_LEAVES
        groups += [indices] if is_merged else [[index] for index in indices]
    return sorted(groups)


class MergedPart(Part):
    """The concatenation of several leaves, which are all vectors or all categories."""

    def __init__(self, leaves: Sequence[Part]) -> None:
        self.leaves = leaves
        self.kind, self.history, self.dtype = leaves[0].kind, leaves[0].history, leaves[0].dtype
        *self._offsets, size = np.cumsum([leaf.shape[0] for leaf in leaves]).tolist()
        self.shape = (size,)
        self._shapes = [leaf.space_shape for leaf in leaves]
        self._integer_leaves = [(i, x) for i, x in enumerate(leaves) if x.integer_dtype]
        self._encoder = None
        if encoders := [leaf.encoder for leaf in leaves if isinstance(leaf, CategoryPart)]:
            counts = np.concatenate([encoder.counts for encoder in encoders])
            starts = np.concatenate([encoder.starts for encoder in encoders])
            self._encoder = OneHotEncoder("observation", spaces.MultiDiscrete(counts, start=starts))
            return
        # Converting the indices of the raw values gives the permutation that unstacks the frames.
        start, indices = 0, []
        for leaf in leaves:
            positions = start + np.arange(np.prod(leaf.space_shape, dtype=int))
            indices.append(leaf.to_canonical(positions.reshape(1, *leaf.space_shape))[0])
            start += len(positions)
        self._indices = np.concatenate(indices, 1).astype(np.intp)

    def read(self, batch: Observation) -> Array:
        """Convert one batch per leaf to a (batch, history, size) array."""
        arrays = list(map(np.asarray, batch))
        if [array.shape[1:] for array in arrays] == self._shapes and all(
            arrays[index].dtype == leaf.integer_dtype for index, leaf in self._integer_leaves
        ):
            rows = [array if array.ndim == 2 else array.reshape(len(array), -1) for array in arrays]
            if is_finite(values := np.concatenate(rows, 1, dtype=np.float64)):
                with suppress(ValueError):
                    return self.to_canonical(values)
        # The slow path casts integers, and raises an error that names an invalid leaf.
        return np.concatenate([x.read(a) for x, a in zip(self.leaves, arrays, strict=True)], -1)

    def to_canonical(self, values: Array) -> Array:
        if self._encoder:
            return self._encoder.encode(values)[:, None]
        return values.take(self._indices, 1)

    def split(self, frames: Array) -> list[Array]:
        """Split canonical `frames`, with any leading axes, into those of each leaf."""
        return np.split(frames, self._offsets, -1)

    def write(self, frame: Array) -> Any:
        """Return one array per leaf."""
        return [leaf.write(x) for leaf, x in zip(self.leaves, self.split(frame), strict=True)]
