"""The features by which states are compared."""

import math

import numpy as np

from effectwrap.core.types import Array, Frames
from effectwrap.spaces.layout import Layout

_MAX_GRID_SIDE = 48  # a smaller image is taken to be a grid of symbols, and is compared exactly
_FEATURES_PER_SIDE = 21
_BLUR_STRIDES = 2  # the half-width of the filter


class FeatureEncoder:
    """Flattens the newest frame of each part. A large image is blurred and subsampled first.

    Blur makes distance grow with an object's displacement, and hides changes of its pose. A
    *group* of features shares one scale: it is an image's channel, or a vector's dimension.
    """

    def __init__(self, layout: Layout) -> None:
        self._kernels: list[tuple[Array, ...]] = []
        sizes = []
        for part in layout.parts:
            if part.kind == "image":
                height, width, channels = part.shape
                side = max(height, width)
                stride = math.ceil(side / _FEATURES_PER_SIDE) if side > _MAX_GRID_SIDE else 1
                rows, columns = _build_kernel(height, stride), _build_kernel(width, stride)
                self._kernels.append((rows, columns.T.copy()))
                sizes += [len(rows) * len(columns)] * channels
            else:
                self._kernels.append(())
                sizes += [1] * math.prod(part.shape)
        self.group_starts = np.cumsum([0, *sizes])
        """The index of each group's first feature, followed by the feature count."""

    def encode(self, frames: Frames) -> Array:
        """Return (rows, features) for a batch of observations."""
        parts = zip(frames, self._kernels, strict=True)
        return np.concatenate([_pool(part[:, -1], kernels) for part, kernels in parts], 1)

    def compute_group_distances(self, differences: Array) -> Array:
        """Return the Euclidean norm of each group, along the last axis."""
        squares = np.square(differences, dtype=float)
        distances: Array = np.sqrt(np.add.reduceat(squares, self.group_starts[:-1], -1))
        return distances


def _pool(frames: Array, kernels: tuple[Array, ...]) -> Array:
    if kernels:
        frames = kernels[0] @ frames.transpose(0, 3, 1, 2).astype(np.float32, "C") @ kernels[1]
    return frames.reshape(len(frames), -1).astype(np.float32)


def _build_kernel(size: int, stride: int) -> Array:
    """Return a (samples, size) triangular filter, which for a stride of 1 is the identity."""
    centers = np.arange(0, size, stride) + (stride - 1) / 2
    half_width = _BLUR_STRIDES * stride if stride > 1 else 1
    weights = (1 - np.abs(np.arange(size) - centers[:, None]) / half_width).clip(0)
    kernel: Array = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    return kernel
