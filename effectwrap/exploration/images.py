"""Renders small images of blame and coverage for a log, using only NumPy."""

import numpy as np

from effectwrap.core.types import Array

BLAMED_COLOR, DELAYED_COLOR, UNBLAMED_COLOR = (0.2, 1.0, 0.3), (0.3, 0.6, 1.0), (1.0, 0.2, 0.2)


def convert_to_rgb(frame: Array) -> Array:
    """Convert a canonical frame with any number of channels to RGB values in [0, 1]."""
    channels = frame.shape[-1]
    hues = np.eye(3) if channels == 3 else np.ones((1, 3))
    if channels not in (1, 3):  # symbol planes: one hue per channel
        hues = 1 + np.cos(2 * np.pi * (np.arange(channels)[:, None] / channels + np.arange(3) / 3))
    mixed = frame @ hues
    low = min(mixed.min(), 0)
    scaled: Array = (mixed - low) / (mixed.max() - low or 1)
    return scaled


def render_blame(frame: Array, masks: Array) -> Array:
    """Return a uint8 RGB image of a canonical frame, next to a copy with its changes colored.

    `masks` selects the changed (red), blamed (green) and delayed (blue) elements, in that order.
    """
    frame = convert_to_rgb(frame.astype(float))
    overlay = 0.4 * frame
    for mask, color in zip(masks, (UNBLAMED_COLOR, BLAMED_COLOR, DELAYED_COLOR), strict=True):
        overlay[mask.any(-1)] = color
    return _upscale_to_bytes(np.hstack([frame, overlay]))


def render_coverage(frame: Array, visits: Array) -> Array:
    """Return a uint8 RGB image of a canonical frame, with log(1 + `visits`) overlaid in green."""
    log_visits = np.log1p(visits.max(-1, keepdims=True))
    green = (0.3 + 0.7 * log_visits / (log_visits.max() or 1)) * BLAMED_COLOR
    frame = convert_to_rgb(frame.astype(float))
    return _upscale_to_bytes(np.where(log_visits > 0, green, 0.4 * frame))


def _upscale_to_bytes(colors: Array, min_height: int = 128) -> Array:
    factor = -(-min_height // len(colors))
    image: Array = (255 * colors).astype(np.uint8)
    return image.repeat(factor, 0).repeat(factor, 1)
