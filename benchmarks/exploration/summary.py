"""Builds the tables of the exploration benchmarks."""

from pathlib import Path

import numpy as np

from benchmarks.exploration import mzr
from benchmarks.exploration.agents import BIN_COUNT
from benchmarks.exploration.methods import (
    EFFECTWRAP,
    METHODS,
    NO_BLAME,
    NO_BONUS,
)
from benchmarks.exploration.plan import FINAL_NAME
from benchmarks.exploration.tasks import (
    TASKS,
    VARIANTS,
    Task,
)
from benchmarks.intervals import (
    format_mean_and_count,
)
from benchmarks.runner import Result, filter_results, load_results
from benchmarks.tables import Tables, format_table

_FINAL_BIN_COUNT = BIN_COUNT // 10


def compute_final_return(run: Result) -> float:
    """Return the mean return in the last 10% of a run."""
    return float(np.mean(run["curve"][-_FINAL_BIN_COUNT:]))


def build_tables(results_directory: Path) -> Tables:
    """Build the tables from the cells that have been run so far."""
    runs = load_results(results_directory, FINAL_NAME)
    return {
        "returns": _build_return_table(runs, TASKS, (EFFECTWRAP, NO_BLAME, *METHODS[1:])),
        "variants": _build_return_table(runs, VARIANTS, (EFFECTWRAP, NO_BONUS)),
        **_build_mzr_tables(results_directory),
    }


def _get_final_returns(runs: list[Result], **criteria: object) -> list[float]:
    return [compute_final_return(run) for run in filter_results(runs, **criteria)]


def _build_return_table(
    runs: list[Result], tasks: dict[str, Task], methods: tuple[str, ...]
) -> str:
    """Tabulate the tasks on which the first of `methods` has run."""
    rows = []
    for name, task in tasks.items():
        returns = [_get_final_returns(runs, task=name, method=method) for method in methods]
        if returns[0]:
            digits = 0 if task.best_return > 10 else 2
            cells = (format_mean_and_count(values, digits) if values else "" for values in returns)
            rows.append([name, f"{task.steps // 1000:,}K", *cells])
    return format_table(["Task", "Steps", *methods], rows)


def _build_mzr_tables(results_directory: Path) -> Tables:
    runs = load_results(results_directory, mzr.NAME)
    rows = [
        [
            run["method"],
            run["rooms"],
            f"{compute_final_return(run):.1f}",
            f"{run['best_score']:.0f}",
        ]
        for run in filter_results(runs, steps=mzr.STEPS)
    ]
    times = mzr.load_milliseconds(results_directory)
    cost_rows = [
        [name, f"{milliseconds:.2f}", "" if name == "PPO" else f"{milliseconds / times['PPO']:.0%}"]
        for name, milliseconds in times.items()
    ]
    return {
        "mzr": format_table(["Bonus", "Rooms", "Final score", "Best score"], rows),
        "mzr-cost": format_table(["", "CPU ms a step", "Added"], cost_rows),
    }
