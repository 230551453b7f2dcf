"""Splits an observation into parts, one per array."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from effectwrap.core.types import Array, Frames, Observation, Space
from effectwrap.spaces.merging import MergedPart, group_leaves
from effectwrap.spaces.parts import BoxPart, CategoryPart, Part, Wrapping

REPRESENTATION_KEY = "causal_rep"
OBSERVATION_KEY = "observation"

MAX_IMAGE_VALUES = 2**23
MAX_VECTOR_VALUES = 2**14

Path = tuple[str | int, ...]
"""The keys and indices that lead to one array of an observation."""
_NUMERIC_SPACES = (spaces.Box, spaces.MultiBinary, spaces.Discrete, spaces.MultiDiscrete)


class Layout:
    """Converts observations to `Frames`, with one part per array at any nesting depth.

    An appended representation and non-numeric entries, such as mission text, are ignored.
    """

    def __init__(
        self,
        space: Space,
        wrapping: Wrapping,
        channels: str = "auto",
        excluded_keys: Collection[str] = (),
        merge_vectors: bool = False,
    ) -> None:
        """The entries of a Dict under `excluded_keys` are ignored too, and written as zeros.

        With `merge_vectors`, many vector or categorical leaves form a single part.
        """
        self.space, self.wrapping, self.channels = space, wrapping, channels
        self.excluded_keys = sorted(excluded_keys)
        self._excluded_leaves = {
            path: leaf
            for path, leaf in _iter_leaves(space)
            if path and path[0] in (REPRESENTATION_KEY, *excluded_keys)
        }
        leaves = {p: leaf for p, leaf in _iter_leaves(space) if p not in self._excluded_leaves}
        if not leaves:
            raise ValueError(
                f"The observation space {space} has nothing to learn from. It needs a Box, "
                "Discrete, MultiDiscrete or MultiBinary, alone or within a Dict or Tuple."
            )
        self._paths = list(leaves)
        self._is_dict = isinstance(space, spaces.Dict)
        self.leaves = [_build_part(path, leaf, wrapping, channels) for path, leaf in leaves.items()]
        """One part per array, before any merging."""
        singletons = [[index] for index in range(len(leaves))]
        self._groups = group_leaves(self.leaves) if merge_vectors else singletons
        self.parts = [
            MergedPart([self.leaves[i] for i in group]) if len(group) > 1 else self.leaves[group[0]]
            for group in self._groups
        ]
        self.history = max(part.history for part in self.parts)

    @property
    def first_image_index(self) -> int | None:
        """The index of the first part that is an image, if any."""
        return next((i for i, part in enumerate(self.parts) if part.kind == "image"), None)

    def is_single(self, value: object) -> bool:
        """Return whether `value` is one observation, as opposed to a batch or a list of them."""
        if isinstance(value, list) and value and isinstance(value[0], Mapping | tuple):
            return False
        return np.ndim(self._get_leaf(value, self._paths[0])) <= len(self.leaves[0].space_shape)

    def read(self, batch: Observation) -> Frames:
        """Copy a batch of observations into canonical form. Rejects NaN and wrong shapes."""
        return self._read_leaves(self.get_leaves(batch))

    def get_leaves(self, observation: Observation) -> list[Any]:
        """Return the array of each of `leaves`."""
        return [self._get_leaf(observation, path) for path in self._paths]

    def read_each(self, observations: Sequence[Any]) -> Frames:
        """Copy a sequence of unbatched observations into canonical form."""
        rows = [self.get_leaves(item) for item in observations]
        return self._read_leaves(list(zip(*rows, strict=True)) or [()] * len(self._paths))

    def split_parts(self, frames: Frames) -> Frames:
        """Convert canonical frames from one array per part to one per leaf."""
        pairs = zip(self.parts, frames, strict=True)
        return self._ungroup([p.split(f) if isinstance(p, MergedPart) else f for p, f in pairs])

    def merge_leaves(self, frames: Frames) -> Frames:
        """Invert `split_parts`."""
        return [np.concatenate([frames[index] for index in group], -1) for group in self._groups]

    def split_history(self, observations: Frames) -> list[list[Array]]:
        """Return frames indexed by [time][part], oldest first, padding shorter histories."""
        return [
            [frames[:, -min(age, frames.shape[1])] for frames in observations]
            for age in range(self.history, 0, -1)
        ]

    def write(self, frames: Sequence[Array]) -> Observation:
        """Convert one canonical frame per part to the structure of one observation frame."""
        arrays = [part.write(frame) for part, frame in zip(self.parts, frames, strict=True)]
        return self._build_observation(self._ungroup(arrays), ())

    def write_batch(self, batches: Sequence[Array]) -> Observation:
        """Apply `write` to arrays with a leading batch axis."""
        pairs = zip(self.leaves, self.split_parts(list(batches)), strict=True)
        arrays = [np.stack([part.write(frame) for frame in batch]) for part, batch in pairs]
        return self._build_observation(arrays, (len(batches[0]),))

    def describe(self) -> str:
        """Return a signature that is equal for layouts that can share a network."""
        # An inner CausalRepWrapper nests a Tuple under OBSERVATION_KEY without changing its arrays.
        prefix_length = int(all(path[:1] == (OBSERVATION_KEY,) for path in self._paths))
        names = [".".join(map(str, path[prefix_length:])) + ": " for path in self._paths]
        return ", ".join(
            f"{name * (len(names) > 1)}{part.history} x {part.kind} {part.shape}"
            for name, part in zip(names, self.leaves, strict=True)
        )

    def _read_leaves(self, batches: Sequence[Any]) -> Frames:
        if len(self.parts) == len(batches):
            return [part.read(batch) for part, batch in zip(self.parts, batches, strict=True)]
        return [
            part.read([batches[index] for index in group] if len(group) > 1 else batches[group[0]])
            for part, group in zip(self.parts, self._groups, strict=True)
        ]

    def _ungroup(self, values: Sequence[Any]) -> list[Array]:
        """Flatten one value per part, which is a list for a merged part, to one per leaf."""
        by_leaf: dict[int, Array] = {}
        for group, value in zip(self._groups, values, strict=True):
            by_leaf.update(zip(group, value if len(group) > 1 else [value], strict=True))
        return [by_leaf[index] for index in range(len(by_leaf))]

    def _build_observation(self, arrays: list[Array], batch: tuple[int, ...]) -> Observation:
        by_path = dict(zip(self._paths, arrays, strict=True))
        for path, leaf in self._excluded_leaves.items():
            by_path[path] = np.zeros((*batch, *(leaf.shape or ())), arrays[0].dtype)
        return _unflatten(self.space, by_path)

    def _get_leaf(self, observation: Observation, path: Path) -> Any:
        try:
            if not self._is_dict and isinstance(observation, Mapping):
                observation = observation[OBSERVATION_KEY]  # added by an outer CausalRepWrapper
            for key in path:
                observation = observation[key]
        except (KeyError, IndexError, TypeError):
            raise ValueError(
                f"{_format_path(path)} is missing, but the observation space {self.space} declares "
                "it. Make the env's observations match its space."
            ) from None
        return observation


def get_leaf_shapes(space: Space) -> tuple[tuple[int, ...], ...]:
    """Return the distinct shapes of the arrays in `space`."""
    return tuple({leaf.shape or () for _, leaf in _iter_leaves(space)})


def select_rows(frames: Frames, rows: Array) -> Frames:
    """Index the batch axis of each part with `rows`."""
    return [part[rows] for part in frames]


def _iter_leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces, key=str):
            yield from _iter_leaves(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, member in enumerate(space.spaces):
            yield from _iter_leaves(member, (*path, index))
    elif isinstance(space, _NUMERIC_SPACES):
        yield path, space


def _unflatten(space: Space, arrays: dict[Path, Array], path: Path = ()) -> Observation:
    """Arrange `arrays` in the structure of `space`, with None for non-numeric entries."""
    if isinstance(space, spaces.Dict):
        return {key: _unflatten(member, arrays, (*path, key)) for key, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_unflatten(s, arrays, (*path, i)) for i, s in enumerate(space))
    return arrays.get(path)


def _format_path(path: Path) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


def _build_part(path: Path, space: Space, wrapping: Wrapping, channels: str) -> Part:
    label = _format_path(path)
    part: Part
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        part = CategoryPart(label, space)
    else:
        part = BoxPart(label, space, wrapping, channels)
    limit = MAX_IMAGE_VALUES if part.kind == "image" else MAX_VECTOR_VALUES
    if math.prod(part.shape) > limit:
        raise ValueError(
            f"A frame of the {label} has {math.prod(part.shape):,} values, and the limit for "
            f"{part.kind} parts is {limit:,}. Resize or encode it in an inner wrapper."
        )
    return part
