"""Area-averaging image resizing, equivalent to OpenCV's `INTER_AREA`.

OpenCV's distributions overwrite each other's files, so a library must not require any of them.
"""

from functools import cache

import numpy as np

from effectwrap.core.types import Array
from effectwrap.training.jit import jit


def resize_image(image: Array, height: int, width: int) -> Array:
    """Resize a (rows, columns, ...) image to (height, width, ...), in float32."""
    for size in (height, width):
        rows = np.ascontiguousarray(image).reshape(len(image), -1)
        rows = _average_rows(rows, *_compute_overlaps(len(image), size))
        image = rows.reshape(size, *image.shape[1:]).swapaxes(0, 1)
    return image


@cache
def _compute_overlaps(old_size: int, new_size: int) -> tuple[Array, Array, Array]:
    """Return the target row, source row and weight of each pair of rows that overlap."""
    edges, starts = np.arange(new_size + 1)[:, None] * old_size, np.arange(old_size) * new_size
    overlap = np.minimum(edges[1:], starts + new_size) - np.maximum(edges[:-1], starts)
    targets, sources = np.nonzero(overlap > 0)
    return targets, sources, (overlap[targets, sources] / old_size).astype(np.float32)


@jit
def _average_rows(rows: Array, targets: Array, sources: Array, weights: Array) -> Array:
    averages = np.zeros((targets[-1] + 1, rows.shape[1]), np.float32)
    for index, weight in enumerate(weights):
        target, source = averages[targets[index]], rows[sources[index]]
        for column in range(len(source)):
            target[column] += weight * np.float32(source[column])
    return averages
