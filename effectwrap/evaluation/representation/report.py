"""The result of `probe_variables`, as scores, a table and a plot."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from effectwrap.core.types import Array, PathLike
from effectwrap.evaluation.bootstrap import compute_bootstrap_interval
from effectwrap.evaluation.figures import create_figure, finalize_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RESAMPLE_COUNT = 500


class Estimates(NamedTuple):
    """Each episode's held-out estimates of one variable at one step, and its true value."""

    trained: Array
    untrained: Array
    truth: Array


@dataclass(frozen=True)
class ProbeReport:
    """Probe scores, indexed by variable and then by step. `print` shows them as a table."""

    steps: tuple[int, ...]
    readings: dict[str, list[Estimates]]

    def r2(self, *, untrained: bool = False) -> dict[str, list[float]]:
        """Return the held-out R²: 1 is a perfect estimate, and 0 is no better than the mean."""
        return {
            name: [float(1 - np.square(r[untrained] - r.truth).mean() / r.truth.var()) for r in row]
            for name, row in self.readings.items()
        }

    def intervals(self) -> dict[str, list[tuple[float, float]]]:
        """Return the 95% percentile bootstrap interval of each R², over episodes."""
        return {name: list(map(_compute_r2_interval, row)) for name, row in self.readings.items()}

    def accuracy(self, *, untrained: bool = False) -> dict[str, list[float]]:
        """Return, for each integer variable, the fraction of rounded estimates that are correct."""
        return {
            name: [
                float(np.mean(r[untrained].round().clip(r.truth.min(), r.truth.max()) == r.truth))
                for r in row
            ]
            for name, row in self.readings.items()
            if row[0].truth.dtype.kind == "i"
        }

    def __str__(self) -> str:
        rows = [["After step (untrained)", *map(str, self.steps)]]
        for metric, label in ((self.r2, "R²"), (self.accuracy, "accuracy")):
            baselines = metric(untrained=True)
            for name, scores in metric().items():
                pairs = zip(scores, baselines[name], strict=True)
                rows.append([f"{name}, {label}", *(f"{a:.2f} ({b:.2f})" for a, b in pairs)])
        width = max(len(row[0]) for row in rows)
        return "\n".join(r[0].ljust(width) + "".join(f"{c:>15}" for c in r[1:]) for r in rows)

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Plot R² by step, with its interval shaded and the untrained baseline dashed."""
        figure = create_figure(6.5, 3.8)
        axes, baselines, lines = figure.subplots(), self.r2(untrained=True), []
        intervals = self.intervals()
        for name, scores in self.r2().items():
            lines += axes.plot(self.steps, scores, marker="o")
            color, (low, high) = lines[-1].get_color(), np.transpose(intervals[name])
            axes.fill_between(self.steps, low, high, color=color, alpha=0.2, linewidth=0)
            axes.plot(self.steps, baselines[name], "--", color=color, alpha=0.6)
        axes.set(xscale="log", ylim=(-0.05, 1.02), xlabel="Step in the episode")
        axes.set_ylabel("Held-out R² (dashed: untrained)")
        axes.set_xticks(self.steps, map(str, self.steps))
        figure.legend(lines, list(baselines), loc="outside right upper", frameon=False)
        return finalize_figure(figure, path)


def _compute_r2_interval(estimates: Estimates) -> tuple[float, float]:
    errors = np.square(estimates.trained - estimates.truth)
    deviations = np.square(estimates.truth - estimates.truth.mean())
    return compute_bootstrap_interval(
        lambda rows: 1 - errors[rows].mean() / deviations[rows].mean(), len(errors), _RESAMPLE_COUNT
    )
