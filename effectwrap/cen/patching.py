"""Extracts patches from images. Frames have shape (count, height, width, channels)."""

import numpy as np

from effectwrap.cen.noise import find_changed_indices, is_change
from effectwrap.core.types import Array, Indices
from effectwrap.training.jit import jit

_CLIP_LIMIT = np.float32(4)  # the largest magnitude of a normalized value


@jit
def find_changed_patches(before: Array, after: Array, size: int, tolerance: float) -> Array:
    """Return a (count, rows, columns) mask of the `size` x `size` patches with any change."""
    count, height, width, channels = after.shape
    changed = np.zeros((count, -(-height // size), -(-width // size)), np.bool_)
    old, new = before.reshape(count, -1), after.reshape(count, -1)
    indices = np.empty(new.shape[1], np.int64)
    for frame in range(count):
        for index in indices[: find_changed_indices(old[frame], new[frame], tolerance, indices)]:
            y, x = divmod(index // channels, width)
            changed[frame, y // size, x // size] = True
    return changed


@jit
def pool_patches(frames: Array, indices: Indices, size: int) -> Array:
    """Return the mean of each `size` x `size` patch of `frames[indices]`, padded with zeros."""
    _, height, width, channels = frames.shape
    rows, columns = -(-height // size), -(-width // size)
    pooled = np.empty((len(indices), rows, columns, channels), np.float32)
    lines = frames.reshape(len(frames), height, -1)
    sums = np.empty(columns * size * channels, np.float32)
    for output, frame in enumerate(indices):
        for row in range(rows):
            sums[:] = 0
            for y in range(row * size, min((row + 1) * size, height)):
                line = lines[frame, y]
                for x in range(len(line)):
                    sums[x] += line[x]
            for column in range(columns):
                for channel in range(channels):
                    total = np.float32(0)
                    for x in range(column * size, (column + 1) * size):
                        total += sums[np.uint64(x * channels + channel)]
                    pooled[output, row, column, channel] = total / np.float32(size**2)
    return pooled


@jit
def normalize_scenes(pooled: Array, background: Array, gains: Array) -> Array:
    """Return `(pooled - background) * gains`, clipped, with shape (count, scene size)."""
    means, baseline = pooled.reshape(len(pooled), -1), background.ravel()
    scenes = np.empty(means.shape, np.float32)
    for row in range(len(means)):
        for index in range(len(baseline)):
            scenes[row, index] = _clip_value((means[row, index] - baseline[index]) * gains[index])
    return scenes


@jit
def extract_patches(
    images: Array,
    sequences: Indices,
    batch_indices: Indices,
    patches: Array,
    scenes: Array,
    gains: Array,
    effect_gain: float,
    tolerance: float,
    geometry: tuple[int, int, int],
) -> tuple[Array, Array, Array]:
    """Return each token's context, effect and change mask.

    The context holds the differences between past frames, which are sparse and so easier to learn
    from, then the current frame, then the means of `coarse` x `coarse` surrounding patches.
    Pixels outside the frame are zero. `geometry` is (patch size, padding, coarse).
    `gains` has an entry for each value in a line.
    """
    (size, padding, coarse), (_, rows, columns, channels) = geometry, scenes.shape
    history, side = sequences.shape[1] - 1, size + 2 * padding
    line_size, patch_line_size, window = side * channels, size * channels, side * side * channels
    frames = images.reshape(len(images), images.shape[1], -1)
    _, height, frame_line_size = frames.shape
    context = np.zeros((len(batch_indices), history * window + coarse**2 * channels), np.float32)
    effect = np.zeros((len(batch_indices), size * patch_line_size), np.float32)
    changed = np.zeros(effect.shape, np.bool_)
    for token, batch_index in enumerate(batch_indices):
        row, column = divmod(patches[token], columns)
        top, left = row * size - padding, column * patch_line_size - padding * channels
        first, inputs = max(-left, 0), context[token]
        for age in range(history):
            for y in range(max(-top, 0), min(side, height - top)):
                source = frames[sequences[batch_index, age], top + y, left + first :]
                target = inputs[age * window + y * line_size + first :]
                for x in range(min(line_size - first, len(source))):  # `first` is a whole pixel
                    target[x] = _clip_value(source[x] * gains[x])
        for index in range((history - 1) * window):
            inputs[index] -= inputs[index + window]
        index = history * window
        for y in range(row - coarse // 2, row - coarse // 2 + coarse):
            for x in range(column - coarse // 2, column - coarse // 2 + coarse):
                if 0 <= y < rows and 0 <= x < columns:
                    for channel in range(channels):
                        inputs[index + channel] = scenes[batch_index, y, x, channel]
                index += channels
        top, left = top + padding, left + padding * channels
        for y in range(min(size, height - top)):
            before = frames[sequences[batch_index, -2], top + y, left:]
            after = frames[sequences[batch_index, -1], top + y, left:]
            for x in range(min(patch_line_size, frame_line_size - left)):
                change = np.float32(after[x]) - np.float32(before[x])
                change *= is_change(before[x], after[x], tolerance)
                effect[token, y * patch_line_size + x] = _clip_value(
                    change * gains[x] * effect_gain
                )
                changed[token, y * patch_line_size + x] = change != 0
    return context, effect, changed


@jit
def _clip_value(value: float) -> np.float32:
    return min(max(np.float32(value), -_CLIP_LIMIT), _CLIP_LIMIT)
