"""Composes frames from sprites, for both engines. Griddly's renderer segfaults without Vulkan."""

import math
from collections.abc import Sequence

import numpy as np

from effectwrap.core.types import Array
from effectwrap.envs.resize import resize_image

FRAME_SIZE = 64


class SpriteRenderer:
    """Renders planes of cells as square RGB frames. Later planes are drawn on top."""

    def __init__(self, floor: Array, sprites: Sequence[Array], rows: int, columns: int) -> None:
        """The images are RGBA in [0, 1], of any size."""
        height, width = math.ceil(FRAME_SIZE / rows), math.ceil(FRAME_SIZE / columns)
        self._tile_shape = height, width
        self._floor = self._resize_sprite(floor)[..., :3]
        self._sprites = [self._resize_sprite(sprite) for sprite in sprites]
        row, tile_y = _locate_pixels(rows, height)
        column, tile_x = _locate_pixels(columns, width)
        self.cell_of_pixel: Array = row[:, None] * columns + column
        self._offset_in_tile = tile_y[:, None] * width + tile_x
        self._plane_bits = 1 << np.arange(len(sprites))
        # Few combinations of planes occur in a cell, so their tiles are composed on demand.
        self._tile_start = np.full(1 << len(sprites), -1)
        self._atlas = np.zeros((0, 3), np.uint8)

    def render_frame(self, planes: Array) -> Array:
        """Return a new frame for `planes`, of shape (sprites, rows, columns)."""
        bitmasks = self._plane_bits @ planes.reshape(len(planes), -1)
        for bitmask in set(bitmasks[self._tile_start[bitmasks] < 0].tolist()):
            self._tile_start[bitmask] = len(self._atlas)
            self._atlas = np.vstack([self._atlas, self._compose_tile(bitmask)])
        starts = self._tile_start[bitmasks].take(self.cell_of_pixel)
        frame: Array = self._atlas.take(starts + self._offset_in_tile, 0)
        return frame

    def _compose_tile(self, bitmask: int) -> Array:
        tile = self._floor
        for sprite, bit in zip(self._sprites, self._plane_bits, strict=True):
            if bitmask & bit:
                tile = sprite[..., :3] + (1 - sprite[..., 3:]) * tile
        composed: Array = np.rint(tile * 255).clip(0, 255).astype(np.uint8).reshape(-1, 3)
        return composed

    def _resize_sprite(self, image: Array) -> Array:
        """Return the image at tile size, with premultiplied alpha."""
        premultiplied = np.concatenate([image[..., :3] * image[..., 3:], image[..., 3:]], -1)
        return resize_image(premultiplied, *self._tile_shape)


def _locate_pixels(cell_count: int, tile_size: int) -> tuple[Array, Array]:
    """Return the cell index and the offset within the tile, for each pixel along one axis."""
    centers = (np.arange(FRAME_SIZE) + 0.5) * cell_count * tile_size / FRAME_SIZE
    return np.divmod(centers.astype(int), tile_size)
