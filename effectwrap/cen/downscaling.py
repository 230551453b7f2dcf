"""Downscales large images before CEN receives them, which bounds the cost of a frame."""

import math
from copy import copy

import numpy as np

from effectwrap.core.transitions import Transitions
from effectwrap.core.types import Array, Frames
from effectwrap.spaces.layout import Layout
from effectwrap.spaces.parts import Part
from effectwrap.training.jit import jit


def compute_downscale_factors(layout: Layout, max_values: int | None) -> list[int]:
    """Return, for each part, the smallest factor that reduces an image to `max_values` or fewer."""
    factors = [1] * len(layout.parts)
    for index, part in enumerate(layout.parts):
        while (
            max_values
            and part.kind == "image"
            and math.prod(_downscale_part(part, factors[index]).shape) > max_values
            and factors[index] < max(part.shape[:2])
        ):
            factors[index] += 1
    return factors


class Downscaler:
    """Average-pools each image over square blocks, whose side is that part's factor.

    A network that was saved with one part per leaf has one factor per leaf. For such `factors`,
    merged parts are also split into their leaves.
    """

    def __init__(self, layout: Layout, factors: list[int]) -> None:
        self._merged_layout = layout if len(factors) != len(layout.parts) else None
        self.layout = copy(layout)
        """Describes the downscaled frames. It cannot read or write observations."""
        self.factors = factors
        self._original_parts = layout.leaves if self._merged_layout else layout.parts
        self.layout.parts = list(map(_downscale_part, self._original_parts, factors))

    def downscale(self, frames: Frames) -> Frames:
        """Convert a batch of frames to the shapes in `layout`."""
        if self._merged_layout:
            frames = self._merged_layout.split_parts(frames)
        return list(map(_downscale_frames, frames, self.factors))

    def downscale_transitions(self, batch: Transitions) -> Transitions:
        """Apply `downscale` to `batch.before` and `batch.after`."""
        before, after = self.downscale(batch.before), self.downscale(batch.after)
        return Transitions(batch.envs, before, batch.actions, after)

    def upscale(self, frames: Frames) -> Frames:
        """Resize downscaled frames or masks, with any leading axes, to the original size."""
        frames = list(map(_upscale_frames, frames, self.factors, self._original_parts))
        return self._merged_layout.merge_leaves(frames) if self._merged_layout else frames


def _downscale_part(part: Part, factor: int) -> Part:
    if factor > 1:
        height, width, channels = part.shape
        part = copy(part)
        part.shape = -(-height // factor), -(-width // factor), channels
        part.dtype = np.float32  # integer rounding would erase a low-contrast object
    return part


def _upscale_frames(frames: Array, factor: int, part: Part) -> Array:
    if factor == 1:
        return frames
    rows, columns = (np.arange(side) // factor for side in part.shape[:2])
    return frames.take(columns, -2).take(rows, -3)


def _downscale_frames(frames: Array, factor: int) -> Array:
    if factor == 1:
        return frames
    means = _average_blocks(np.ascontiguousarray(frames).reshape(-1, *frames.shape[-3:]), factor)
    return means.reshape(*frames.shape[:-3], *means.shape[1:])


@jit
def _average_blocks(frames: Array, factor: int) -> Array:
    count, height, width, channels = frames.shape
    means = np.zeros((count, -(-height // factor), -(-width // factor), channels), np.float32)
    lines, sums = frames.reshape(count, height, -1), np.empty(width * channels, np.float32)
    for frame in range(count):
        for row in range(means.shape[1]):
            block = lines[frame, row * factor : (row + 1) * factor]
            sums[:] = 0
            for line in block:
                for x in range(len(sums)):
                    sums[x] += line[x]
            for column in range(means.shape[2]):
                left, right = column * factor, min((column + 1) * factor, width)
                for channel in range(channels):
                    total = np.float32(0)
                    for x in range(left, right):
                        total += sums[x * channels + channel]
                    means[frame, row, column, channel] = total / (len(block) * (right - left))
    return means
