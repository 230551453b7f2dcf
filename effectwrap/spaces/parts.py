"""Converts each array of an observation to a canonical form and back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces

from effectwrap.core.types import Array, Observation, Space
from effectwrap.training.jit import jit

CategoricalSpace: TypeAlias = "spaces.Discrete[Any] | spaces.MultiDiscrete[Any]"

MISSING_INDEX = -1
"""Marks a feature that an object lacks, in its list of feature indices."""
MAX_HISTORY = 3  # enough frames to see acceleration
_MIN_FLOAT_IMAGE_SIDE = 16  # a smaller 2-D float array is treated as a vector
_MAX_INTERCHANGEABLE_SIDE = 3  # CEN's window covers such an image in either channel order


@dataclass(frozen=True)
class Wrapping:
    """How the inner wrappers have transformed the base env's observation."""

    frames: int = 1
    concatenated: bool = False
    """Whether frames are concatenated along an existing axis, as in SB3, instead of stacked."""
    tail: int = 0
    """Width of a representation appended to a flat observation."""
    tail_in_each_frame: bool = False
    objects: tuple[tuple[int, ...], ...] | None = None
    """The base env's `object_slots`: for each object, the indices of the same features."""
    frame_shapes: tuple[tuple[int, ...], ...] = ()
    """The shapes of the arrays before they were concatenated, where those are known."""


class Part(ABC):
    """One array of an observation. A canonical frame is (height, width, channels) or flat."""

    kind: str
    shape: tuple[int, ...]
    history: int = 1
    dtype: type[np.generic] = np.float32
    frames = 1
    has_ambiguous_channels = False

    def __init__(self, label: str, space: Space) -> None:
        self.label = label
        self.space_shape: tuple[int, ...] = space.shape or ()
        dtype = np.dtype(space.dtype)
        self.integer_dtype = None if dtype.kind == "f" else dtype

    def read(self, batch: Observation) -> Array:
        """Return a (batch, history, *shape) copy of the latest frames, oldest first."""
        values = np.asarray(batch)
        if values.shape[1:] != self.space_shape:
            raise ValueError(
                f"The {self.label} has shape {values.shape[1:]}, but its space declares "
                f"{self.space_shape}. Make the env's observations match its space."
            )
        if values.dtype.kind == "f" and not is_finite(values):
            raise ValueError(
                f"The {self.label} contains NaN or infinity. Fix the env, or replace such values "
                "in an inner wrapper, e.g. with TransformObservation and numpy.nan_to_num."
            )
        if self.integer_dtype and values.dtype != self.integer_dtype:
            with np.errstate(invalid="ignore"):
                is_lossy = values != values.astype(self.integer_dtype)
            if is_lossy.any():
                raise ValueError(
                    f"The {self.label} contains {values[is_lossy][0]}, but its space declares "
                    f"{self.integer_dtype}, so a cast would erase it. Declare the space with "
                    f"dtype {values.dtype}."
                )
        return self.to_canonical(values)

    @abstractmethod
    def to_canonical(self, values: Array) -> Array:
        """Convert a batch of valid `values` to (batch, history, *shape)."""

    @abstractmethod
    def write(self, frame: Array) -> Array:
        """Convert a canonical effect or mask to the shape of one observation frame."""


class BoxPart(Part):
    """An image or a vector, optionally frame-stacked or with a representation appended."""

    def __init__(self, label: str, space: Space, wrapping: Wrapping, channels: str) -> None:
        super().__init__(label, space)
        self._tail = wrapping.tail if len(self.space_shape) in (1, 2) else 0
        self._outer_tail = 0 if wrapping.tail_in_each_frame else self._tail
        shape = _trim_last_axis(self.space_shape, self._outer_tail)
        self._stack_shape, self._stack_axis = _split_frames(shape, wrapping, channels)
        self.frames = self._stack_shape[self._stack_axis]
        self.history = min(self.frames, MAX_HISTORY)
        frame = self._stack_shape[: self._stack_axis] + self._stack_shape[self._stack_axis + 1 :]
        self._frame_shape = frame = _trim_last_axis(frame, self._tail - self._outer_tail)
        if len(frame) > 3 or 0 in frame:
            raise ValueError(
                f"The {label} has unsupported shape {self.space_shape}. Reshape it to a vector, "
                "an image, or a stack of either."
            )
        is_float = np.dtype(space.dtype).kind == "f"
        is_image = len(frame) == 3 or (
            len(frame) == 2 and (not is_float or min(frame) >= _MIN_FLOAT_IMAGE_SIDE)
        )
        self._channels_first = len(frame) == 3 and _find_channel_axis(frame, channels) == 0
        if len(frame) == 3 and channels == "auto":
            self.has_ambiguous_channels = frame[0] == frame[2] > _MAX_INTERCHANGEABLE_SIDE
        self.kind = "image" if is_image else "vector"
        if not is_image:
            self.shape = (math.prod(frame),)
        elif self._channels_first:
            self.shape = (*frame[1:], frame[0])
        else:
            self.shape = (*frame, 1)[:3]
        if is_image and space.dtype in (np.uint8, np.bool_):
            self.dtype = np.uint8
        elif not is_image:  # float32 cannot hold a small step of a large coordinate
            self.dtype = np.float64

    def to_canonical(self, values: Array) -> Array:
        if self._outer_tail:
            values = values[..., : -self._outer_tail]
        values = values.reshape(len(values), *self._stack_shape)
        if self._stack_axis:
            values = np.moveaxis(values, self._stack_axis + 1, 1)
        values = values[:, -self.history :]
        if self._tail:
            values = values[..., : self._frame_shape[-1]]
        if self._channels_first:
            values = values.transpose(0, 1, 3, 4, 2)
        return values.astype(self.dtype, order="C").reshape(len(values), self.history, *self.shape)

    def write(self, frame: Array) -> Array:
        frame = (frame.transpose(2, 0, 1) if self._channels_first else frame).reshape(
            self._frame_shape
        )
        if self._tail:
            return np.pad(frame, [(0, 0)] * (frame.ndim - 1) + [(0, self._tail)])
        return frame.copy()


class CategoryPart(Part):
    """A Discrete or MultiDiscrete observation, as concatenated one-hot codes."""

    kind = "category"

    def __init__(self, label: str, space: CategoricalSpace) -> None:
        super().__init__(label, space)
        self.encoder = OneHotEncoder(label, space)
        self.shape = (self.encoder.size,)

    def to_canonical(self, values: Array) -> Array:
        return self.encoder.encode(values)[:, None]

    def write(self, frame: Array) -> Array:
        offsets, counts = self.encoder.offsets, self.encoder.counts
        if frame.dtype == bool:
            return np.logical_or.reduceat(frame, offsets).reshape(self.space_shape)
        # A change in each category's probability becomes the expected change of the value.
        centers = np.repeat(offsets + (counts - 1) / 2, counts)
        change = np.add.reduceat(frame * (np.arange(len(frame)) - centers), offsets)
        return change.astype(frame.dtype).reshape(self.space_shape)


class OneHotEncoder:
    """Encodes the values of a Discrete or MultiDiscrete space."""

    def __init__(self, label: str, space: CategoricalSpace) -> None:
        self._label, self._space = label, space
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        self.counts: Array = np.ravel(counts).astype(np.int64)
        self.starts: Array = np.ravel(space.start).astype(np.int64)
        self.offsets: Array = np.cumsum(self.counts) - self.counts
        self.size = int(self.counts.sum())

    def encode(self, values: Array) -> Array:
        """Encode (batch, ...) values as (batch, size) one-hot codes."""
        codes = np.zeros((len(values), self.size), np.float32)
        columns = values.reshape(len(values), -1).astype(np.int64)
        if not _fill_one_hot(codes, columns, self.starts, self.counts, self.offsets):
            raise ValueError(
                f"The {self._label} {values.tolist()} lies outside its space, {self._space}. "
                "Correct the value or enlarge the space."
            )
        return codes

    def encode_tensor(self, values: torch.Tensor) -> torch.Tensor:
        """Encode a (batch, values) float tensor like `encode`, using only ONNX operators."""
        columns = np.repeat(np.arange(len(self.counts)), self.counts)
        categories = np.arange(self.size) + (self.starts - self.offsets)[columns]
        return (values[:, torch.tensor(columns)] == torch.tensor(categories).float()).float()


@jit
def _fill_one_hot(
    codes: Array, values: Array, starts: Array, counts: Array, offsets: Array
) -> bool:
    """Write one-hot `values` into `codes`; return False if any is out of range."""
    for row in range(len(values)):
        for column, count in enumerate(counts):
            index = values[row, column] - starts[column]
            if not 0 <= index < count:
                return False
            codes[row, offsets[column] + index] = 1
    return True


def map_arrays(function: Callable[[str, Any], Any], observation: Observation, key: str = "") -> Any:
    """Replace each array in it by `function(key, array)`. Outside a Dict, `key` is ""."""
    if isinstance(observation, Mapping):
        return {name: map_arrays(function, member, name) for name, member in observation.items()}
    if isinstance(observation, tuple):
        return tuple(map_arrays(function, member, key) for member in observation)
    return function(key, observation)


def is_finite(values: Array) -> bool:
    """Return whether all `values` are finite, also in float32."""
    return _is_bounded(np.asarray(values, np.float32 if values.itemsize <= 4 else float).ravel())


@jit
def _is_bounded(values: Array) -> bool:
    is_bounded = True
    for index in range(len(values)):
        is_bounded &= abs(values[index]) <= np.float32(1e38)
    return is_bounded


def _trim_last_axis(shape: tuple[int, ...], width: int) -> tuple[int, ...]:
    return (*shape[:-1], shape[-1] - width) if width else shape


def _find_channel_axis(shape: tuple[int, ...], channels: str) -> int:
    if channels != "auto":
        return 0 if channels == "first" else 2
    first, middle, last = shape
    if (first == middle) != (middle == last):  # the two equal axes are height and width
        return 2 if first == middle else 0
    return 0 if first < last else 2


def _split_frames(
    shape: tuple[int, ...], wrapping: Wrapping, channels: str
) -> tuple[tuple[int, ...], int]:
    """Return `shape` with a separate frame axis, and the index of that axis."""
    frames = wrapping.frames
    for axis in (len(shape) - 1, 0) if len(shape) in (2, 3) else ():
        before, size, after = shape[:axis], shape[axis] / frames, shape[axis + 1 :]
        if (*before, size, *after) in wrapping.frame_shapes and (axis or size > 1):
            return (*before, frames, int(size), *after), axis
    if len(shape) == 4 or (len(shape) > 1 and shape[0] == frames > 1):
        return shape, 0
    if frames > 1 and shape:
        axis = _find_channel_axis(shape, channels) if len(shape) == 3 else len(shape) - 1
        transposed_stack = len(shape) == 3 and shape[axis] == frames
        if transposed_stack or (wrapping.concatenated and shape[axis] % frames == 0):
            return (*shape[:axis], frames, shape[axis] // frames, *shape[axis + 1 :]), axis
    return (1, *shape), 0
