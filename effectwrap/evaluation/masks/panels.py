"""Converts the explanations of transitions to labeled rows of RGB panels."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from effectwrap.core.types import Array, Frames, Space
from effectwrap.exploration.images import BLAMED_COLOR, DELAYED_COLOR, convert_to_rgb
from effectwrap.spaces.layout import Layout, Path

MAX_IMAGES, MAX_STRIPS = 4, 24
_MAX_LABEL_LENGTH = 24
_STRIP_INTENSITY = 0.55  # keeps black text legible

StepFields = Sequence[Frames]
"""One step's frame, perceived effect, normal effect, controlled effect, delayed mask and mask."""


@dataclass(frozen=True)
class PanelRow:
    """The frame, three effects and mask of one image, or of all strips, as RGB arrays in [0, 1]."""

    labels: list[str]
    panels: list[Array]
    values: Array | None = None
    """For strips, the frame and the three effects, with shape (4, strip count)."""


def render_rows(layout: Layout, steps: Sequence[StepFields]) -> list[tuple[PanelRow, ...]]:
    """Return each step's rows: up to `MAX_IMAGES` images, then strips for all other parts."""
    images = [index for index, part in enumerate(layout.parts) if part.kind == "image"][:MAX_IMAGES]
    rows = []
    for index in images:
        labels = [_format_label(path) for path in _find_elements(layout, [index])]
        rows.append([PanelRow(labels, _render_image(*(f[index] for f in step))) for step in steps])
    if other_parts := set(range(len(layout.parts))) - set(images):
        rows.append(_render_strips(layout, _find_elements(layout, other_parts), steps))
    return list(zip(*rows, strict=True))


def _render_image(frame: Array, *fields: Array) -> list[Array]:
    *effects, delayed_mask, mask = fields
    scale = max(np.abs(frame).max(), np.abs(frame - effects[0]).max()) / 4 or 1
    colors = convert_to_rgb(frame)
    overlay = _overlay_masks(0.45 * colors, delayed_mask.any(-1), mask.any(-1))
    return [colors, *(_colorize(_select_peak(effect) / scale) for effect in effects), overlay]


def _render_strips(
    layout: Layout, elements: dict[Path, Array], steps: Sequence[StepFields]
) -> list[PanelRow]:
    """Return one row for each step, with colors relative to each strip's peak over all steps."""
    groups, labels = _group_elements(elements)
    centers = {path: _get_center(space) for path, space in _iter_leaves(layout.space)}
    peaks = []
    for step in steps:
        fields = [dict(_iter_leaves(layout.write(frames))) for frames in step]
        fields[0] = {path: np.asarray(fields[0][path] + centers[path]) for path in elements}
        values = np.array([np.hstack([f[p][mask] for p, mask in elements.items()]) for f in fields])
        peaks.append(np.stack([_select_peak(values[:, group]) for group in groups], -1))
    scales = np.abs(peaks).max(0)[[0, 1, 1, 1]]  # all effects use the perceived effect's scale
    scales[scales == 0] = 1
    rows = []
    for values in peaks:
        colors = _colorize(_STRIP_INTENSITY * (values[:4] / scales).clip(-1, 1))
        overlay = _overlay_masks(np.full((len(groups), 3), 0.3), *values[4:].astype(bool))
        rows.append(PanelRow(labels, [panel[:, None] for panel in (*colors, overlay)], values[:4]))
    return rows


def _group_elements(elements: dict[Path, Array]) -> tuple[list[slice], list[str]]:
    """Split the concatenated elements into at most `MAX_STRIPS` slices, and label each one.

    A slice contains either a range of one array or several whole arrays.
    """
    paths, sizes = list(elements), np.array([mask.sum() for mask in elements.values()])
    offsets = np.cumsum([0, *sizes])
    if len(paths) > MAX_STRIPS:
        starts = list(offsets[: -1 : -(-len(paths) // MAX_STRIPS)])
    else:
        stride = -(-offsets[-1] // MAX_STRIPS)
        while np.ceil(sizes / stride).sum() > MAX_STRIPS:
            stride += 1
        starts = [start for bounds in pairwise(offsets) for start in range(*bounds, stride)]

    def format_element(index: int) -> str:
        leaf = np.searchsorted(offsets, index, "right") - 1
        position = np.argwhere(elements[paths[leaf]])[index - offsets[leaf]].tolist()
        return _format_label(paths[leaf]) + str(position) * int(sizes[leaf] > 1) or "observation"

    groups = [slice(*bounds) for bounds in pairwise([*starts, offsets[-1]])]
    endpoints = (sorted({group.start, group.stop - 1}) for group in groups)
    return groups, [" … ".join(map(format_element, indices)) for indices in endpoints]


def _find_elements(layout: Layout, part_indices: Container[int]) -> dict[Path, Array]:
    """Return, for each array that these parts read, a mask of the elements that they read."""
    masks = [np.full(part.shape, index in part_indices) for index, part in enumerate(layout.parts)]
    return {path: mask for path, mask in _iter_leaves(layout.write(masks)) if np.any(mask)}


def _iter_leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the path and the value of each leaf of an observation or a space."""
    if isinstance(tree, Mapping | spaces.Dict | tuple | spaces.Tuple):
        for key, child in tree.items() if hasattr(tree, "items") else enumerate(tree):
            yield from _iter_leaves(child, (*path, key))
    else:
        yield path, tree


def _get_center(space: Space) -> Any:
    """Return the mean category, which `Layout.write` subtracts from a one-hot frame, or 0."""
    if isinstance(space, spaces.Discrete):
        return space.start + (space.n - 1) / 2
    return space.start + (space.nvec - 1) / 2 if isinstance(space, spaces.MultiDiscrete) else 0.0


def _format_label(path: Path) -> str:
    label, half = ".".join(map(str, path)), _MAX_LABEL_LENGTH // 2
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: half - 1]}…{label[-half:]}"


def _select_peak(values: Array) -> Array:
    """Return the value of largest magnitude along the last axis."""
    return np.take_along_axis(values, np.abs(values).argmax(-1)[..., None], -1)[..., 0]


def _colorize(values: Array) -> Array:
    from matplotlib import colormaps

    colors: Array = colormaps["RdBu_r"](0.5 + values.clip(-1, 1) / 2)[..., :3]
    return colors


def _overlay_masks(background: Array, delayed_mask: Array, mask: Array) -> Array:
    return np.where(
        mask[..., None], BLAMED_COLOR, np.where(delayed_mask[..., None], DELAYED_COLOR, background)
    )
