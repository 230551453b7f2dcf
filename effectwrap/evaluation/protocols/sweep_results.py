"""The result of `sweep`, and its plots."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from effectwrap.core.types import Array, PathLike
from effectwrap.evaluation.figures import create_figure, finalize_figure
from effectwrap.evaluation.protocols.scores import ProtocolScore

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SPACE_COLORS = {"A": "#e3f2e1", "B": "#ebebeb"}
_SPACE_OUTLINES: dict[str, dict[str, Any]] = {
    "A": {"edgecolor": "#e8112d", "linestyle": "-"},
    "B": {"edgecolor": "#ff5ce1", "linestyle": "--"},
}
_LEGEND_STYLE: dict[str, Any] = {"loc": "outside lower center", "frameon": False}
_MAX_TICKS = 12  # per axis; a larger heatmap also has no cell labels


@dataclass(frozen=True)
class Axis:
    """One swept variable."""

    name: str
    values: tuple[float, ...]
    spaces: dict[str, tuple[float, float]]
    """The ranges of "A" and "B", where the variable defines them."""
    default: float | None
    is_logarithmic: bool


@dataclass(frozen=True)
class Sweep:
    """A score for each point of a grid, with the last variable changing fastest."""

    axes: tuple[Axis, ...]
    scores: tuple[ProtocolScore, ...]

    @property
    def means(self) -> Array:
        """The mean scores, with one dimension for each variable."""
        shape = [len(axis.values) for axis in self.axes]
        return np.reshape([score.mean for score in self.scores], shape)

    @property
    def intervals(self) -> Array | None:
        """The 95% intervals, with shape (*means.shape, 2), or None for a single episode."""
        bounds = [score.interval for score in self.scores]
        return None if None in bounds else np.reshape(np.array(bounds), (*self.means.shape, 2))

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Plot this sweep with `plot_sweep`."""
        return plot_sweep(self, path)


def plot_sweep(sweeps: Sweep | Mapping[str, Sweep], path: PathLike | None = None) -> "Figure":
    """Plot curves for one variable or heatmaps for two, with intervals and spaces A and B.

    Args:
        sweeps: One policy's sweep, or several by their labels.
        path: The output file, or None to skip saving.

    Raises:
        ValueError: The sweeps are over different variables.

    Examples:
        >>> from effectwrap import sweep
        >>> result = sweep(lambda _: 0, "CartPole-v1", "length", episodes=1, progress=False)
        >>> _ = plot_sweep({"always left": result}, "length.png")
    """
    by_label = {"": sweeps} if isinstance(sweeps, Sweep) else sweeps
    variables = {tuple(axis.name for axis in sweep.axes) for sweep in by_label.values()}
    if len(variables) != 1:
        raise ValueError(f"sweeps must be non-empty and over the same variables, not {variables}.")
    first = next(iter(by_label.values()))
    plot = _plot_curves if len(first.axes) == 1 else _plot_heatmaps
    return finalize_figure(plot(by_label, first), path)


def _plot_curves(sweeps: Mapping[str, Sweep], first: Sweep) -> "Figure":
    figure, (axis,) = create_figure(6, 3.9), first.axes
    axes, legend = figure.subplots(), list[tuple[Any, str]]()
    for label, sweep in sweeps.items():
        values = sweep.axes[0].values
        (line,) = axes.plot(values, sweep.means, "o-", markersize=4)
        legend += [(line, str(label))] * (label != "")
        if (intervals := sweep.intervals) is not None:
            axes.fill_between(values, *intervals.T, color=line.get_color(), alpha=0.25, linewidth=0)
    if axis.is_logarithmic:
        axes.set_xscale("log")
        axes.set_xticks(axis.values, [f"{value:.3g}" for value in axis.values])
        axes.minorticks_off()
    if all(isinstance(value, int) for value in axis.values) and len(axis.values) <= _MAX_TICKS:
        axes.set_xticks(axis.values)
    limits = axes.get_xlim()
    for space, bounds in axis.spaces.items():
        legend.append(
            (axes.axvspan(*bounds, color=_SPACE_COLORS[space], zorder=0), f"space {space}")
        )
    if axis.default is not None and limits[0] <= axis.default <= limits[1]:
        legend.append((axes.axvline(axis.default, color="0.4", linestyle=":"), "default"))
    axes.set(xlim=limits, xlabel=axis.name, ylabel=first.scores[0].metric)
    if legend:
        handles, labels = zip(*legend, strict=True)
        column_count = 4 if len(legend) == 4 else 3
        figure.legend(handles, labels, ncols=column_count, **_LEGEND_STYLE)
    return figure


def _plot_heatmaps(sweeps: Mapping[str, Sweep], first: Sweep) -> "Figure":
    from matplotlib.patches import Rectangle

    figure = create_figure(1.2 + 6 * len(sweeps), 5.6)
    panels = figure.subplots(1, len(sweeps), squeeze=False)[0]
    means = np.concatenate([sweep.means.ravel() for sweep in sweeps.values()])
    boxes = {}
    for axes, (label, sweep) in zip(panels, sweeps.items(), strict=True):
        x_axis, y_axis = sweep.axes
        image = axes.imshow(
            sweep.means.T, origin="lower", aspect="auto", vmin=means.min(), vmax=means.max()
        )
        for set_ticks, axis in ((axes.set_xticks, x_axis), (axes.set_yticks, y_axis)):
            ticks = range(0, len(axis.values), math.ceil(len(axis.values) / _MAX_TICKS))
            set_ticks(ticks, [f"{axis.values[index]:.3g}" for index in ticks])
        if max(sweep.means.shape) <= _MAX_TICKS:
            _label_cells(axes, sweep, image.norm)
        for space in (space for space in x_axis.spaces if space in y_axis.spaces):
            (left, right), (bottom, top) = (_find_cell_bounds(axis, space) for axis in sweep.axes)
            width, height, style = right - left, top - bottom, _SPACE_OUTLINES[space]
            box = Rectangle((left, bottom), width, height, fill=False, linewidth=2.5, **style)
            boxes[f"space {space}"] = axes.add_patch(box)
        axes.set(xlabel=x_axis.name, ylabel=y_axis.name, title=str(label))
    figure.colorbar(image, ax=panels, label=first.scores[0].metric)
    if boxes:
        figure.legend(boxes.values(), list(boxes), ncols=2, **_LEGEND_STYLE)
    return figure


def _label_cells(axes: Any, sweep: Sweep, norm: Any) -> None:
    """Write each cell's mean and the half-width of its interval."""
    means, intervals = sweep.means, sweep.intervals
    digits = max(0, 2 - int(np.floor(np.log10(np.abs(means).max() or 1))))
    for cell in np.ndindex(means.shape):
        text = f"{means[cell]:.{digits}f}"
        if intervals is not None:
            text += f"\n±{np.ptp(intervals[cell]) / 2:.{digits}f}"
        color = "black" if norm(means[cell]) > 0.6 else "white"
        axes.text(*cell, text, ha="center", va="center", fontsize=7, color=color)


def _find_cell_bounds(axis: Axis, space: str) -> tuple[float, float]:
    """Return the outer edges of the cells within `space`, which are equal if there are none."""
    low, high = axis.spaces[space]
    tolerance = 1e-9 * max(abs(low), abs(high))
    first, last = np.searchsorted(axis.values, [low - tolerance, high + tolerance])
    return first - 0.46, max(last - 0.54, first - 0.46)
