"""Bar and radar plots of protocol scores."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from effectwrap.core.types import PathLike
from effectwrap.evaluation.figures import create_figure, finalize_figure
from effectwrap.evaluation.protocols.scores import ProtocolResults

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Results = ProtocolResults | Mapping[str, ProtocolResults]
"""One policy's results, or several by their labels."""
_GROUP_WIDTH = 0.8
_MAX_HORIZONTAL_LABELS = 14


def plot_bars(results: Results, path: PathLike | None = None) -> "Figure":
    """Plot each protocol's mean score and its interval, with a bar for each policy.

    Args:
        results: One policy's results, or several by their labels.
        path: The output file, or None to skip saving.

    Raises:
        ValueError: The policies were scored on different protocols.

    Examples:
        >>> from effectwrap import evaluate_protocols
        >>> results = evaluate_protocols(lambda _: 0, "CartPole-v1", episodes=2, progress=False)
        >>> _ = plot_bars(results, "scores.png")
    """
    policies, protocols, metric = _parse_results(results)
    figure = create_figure(max(6, 0.7 * len(protocols)), 4)
    axes, width, bars = figure.subplots(), _GROUP_WIDTH / len(policies), []
    for index, scores in enumerate(policies.values()):
        means = np.array([scores[name].mean for name in protocols])
        intervals = [scores[name].interval or (np.nan, np.nan) for name in protocols]
        errors = None if np.isnan(intervals).all() else np.abs(np.transpose(intervals) - means)
        positions = np.arange(len(protocols)) + (index + 0.5) * width - _GROUP_WIDTH / 2
        bars.append(axes.bar(positions, means, width, yerr=errors, error_kw={"linewidth": 0.8}))
    rotation: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    has_long_names = max(map(len, protocols)) > 6
    axes.set_xticks(range(len(protocols)), protocols, **rotation if has_long_names else {})
    axes.set_ylabel(metric)
    return _finalize_with_legend(figure, bars, list(policies), path)


def plot_radar(results: Results, path: PathLike | None = None) -> "Figure":
    """Plot each protocol's mean score on a radar chart, with a polygon for each policy.

    The radial axis starts at zero, or at twice the lowest score if that is negative, so that small
    differences are not exaggerated.

    Args:
        results: One policy's results, or several by their labels.
        path: The output file, or None to skip saving.

    Raises:
        ValueError: The policies were scored on different protocols.

    Examples:
        >>> from effectwrap import evaluate_protocols
        >>> results = evaluate_protocols(lambda _: 0, "CartPole-v1", episodes=2, progress=False)
        >>> _ = plot_radar(results, "scores.png")
    """
    policies, protocols, metric = _parse_results(results)
    is_radial = len(protocols) > _MAX_HORIZONTAL_LABELS
    size = 4.4 + 0.16 * max(map(len, protocols)) + 0.04 * len(protocols)
    figure = create_figure(size, size)
    from matplotlib.ticker import MaxNLocator

    axes: Any = figure.add_subplot(polar=True, theta_offset=np.pi / 2, theta_direction=-1)
    angles, lines = np.linspace(0, 2 * np.pi, len(protocols) + 1), []
    means = np.array([[scores[name].mean for name in protocols] for scores in policies.values()])
    for row in means:
        lines += axes.plot(angles, [*row, row[0]], marker="o", markersize=3, clip_on=False)
    r_min, r_max = min(0, 2 * means.min()), means.max()
    r_max = max(r_max, 1) if metric != "return" else r_max + 0.05 * (r_max - r_min) or 1
    axes.set_rlim(r_min, r_max)
    axes.set_xticks(angles[:-1], [""] * len(protocols))
    for angle, name in zip(angles, protocols, strict=False):
        _label_spoke(axes, angle, r_max, name, is_radial)
    ticks = MaxNLocator(4).tick_values(r_min, r_max)
    axes.set_rticks([tick for tick in ticks if r_min < tick <= r_max])
    axes.set_rlabel_position(180 / len(protocols))
    axes.tick_params("y", labelsize=8, labelcolor="0.35")
    figure.suptitle(f"{metric} (the centre is {r_min:.3g})")
    return _finalize_with_legend(figure, lines, list(policies), path)


def _label_spoke(axes: Any, angle: float, radius: float, name: str, is_radial: bool) -> None:
    """Anchor the label on its inner side, so that a long name extends away from the chart."""
    direction = np.round([np.sin(angle), np.cos(angle)], 6)
    x_sign, y_sign = np.sign(direction).astype(int)
    style: dict[str, Any] = {"ha": ("center", "left", "right")[x_sign], "va": "center"}
    if is_radial:
        style["ha"] = "right" if x_sign < 0 else "left"
        style.update(rotation=90 - np.degrees(angle) + 180 * (x_sign < 0), rotation_mode="anchor")
    elif abs(direction[1]) >= 0.9:
        style["va"] = "bottom" if y_sign > 0 else "top"
    style.update(textcoords="offset points", annotation_clip=False)
    axes.annotate(name, (angle, radius), tuple(7 * direction), **style)


def _parse_results(results: Results) -> tuple[Mapping[str, ProtocolResults], list[str], str]:
    """Return the results by label, the protocol names, and the metric."""
    policies = {"": results} if isinstance(results, ProtocolResults) else results
    first = next(iter(policies.values()), None)
    if not first or any(scores.keys() != first.keys() for scores in policies.values()):
        received = {label: list(scores) for label, scores in policies.items()}
        raise ValueError(f"results must be non-empty and on the same protocols, not {received}.")
    return policies, list(first), next(iter(first.values())).metric


def _finalize_with_legend(
    figure: "Figure", handles: list[Any], labels: list[str], path: PathLike | None
) -> "Figure":
    if any(labels):
        figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    return finalize_figure(figure, path)
