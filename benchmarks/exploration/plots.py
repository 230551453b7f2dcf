"""Learning curves, with bootstrap intervals."""

import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.exploration.agents import BIN_COUNT
from benchmarks.exploration.methods import EFFECTWRAP, METHODS
from benchmarks.exploration.plan import FINAL_NAME
from benchmarks.exploration.tasks import TASKS
from benchmarks.intervals import bootstrap_means, compute_interval
from benchmarks.runner import filter_results, load_results

_COLUMN_COUNT = 4


def plot_learning_curves(results_directory: Path, path: Path) -> None:
    """Plot one panel per task, with the mean over seeds and its 95% interval."""
    runs = load_results(results_directory, FINAL_NAME)
    tasks = [task for task in TASKS if filter_results(runs, task=task, method=EFFECTWRAP)]
    row_count = math.ceil(len(tasks) / _COLUMN_COUNT)
    figure, legend = Figure((11, 2.3 * row_count), layout="constrained"), {}
    for index, task in enumerate(tasks, 1):
        axes = figure.add_subplot(row_count, _COLUMN_COUNT, index, title=task)
        for color_index, method in enumerate(METHODS):
            if method_runs := filter_results(runs, task=task, method=method):
                curves, color = [run["curve"] for run in method_runs], f"C{color_index}"
                steps = np.arange(1, BIN_COUNT + 1) * method_runs[0]["steps"] / BIN_COUNT / 1000
                (legend[method],) = axes.plot(
                    steps, np.mean(curves, 0), color, lw=2.2 if method == EFFECTWRAP else 1.2
                )
                interval = compute_interval(bootstrap_means([curves]))
                axes.fill_between(steps, *interval, color=color, alpha=0.15, lw=0)
    figure.supxlabel("Thousands of steps")
    figure.supylabel("Task return")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend))
    figure.savefig(path, dpi=100)
