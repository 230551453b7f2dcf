"""The cells of each stage, and the scales and baselines selected from earlier stages."""

from pathlib import Path

import numpy as np

from benchmarks.exploration.methods import (
    ABLATIONS,
    BASELINES,
    EFFECTWRAP,
    METHODS,
    NO_BLAME,
    NO_BONUS,
)
from benchmarks.exploration.tasks import (
    ALL_TASKS,
    SWEEP_TASKS,
    TASKS,
    VARIANTS,
)
from benchmarks.runner import Result, filter_results, load_results

SWEEP_NAME, FINAL_NAME = "exploration_sweep", "exploration"
SWEEP_SEEDS = [100]
SCALES = {"PPO": (0.0006, 0.003, 0.015), "SAC": (0.01, 0.1, 1.0)}
"""SAC's are larger, to match its entropy term and its task's control cost."""
_SEED_COUNTS = {"cheap": 3, "expensive": 2, "variants": 3}
CHEAP_TASKS = [name for name, task in TASKS.items() if task.is_cheap]
EXPENSIVE_TASKS = [name for name in TASKS if name not in CHEAP_TASKS]


class MissingResultsError(LookupError):
    """A stage depends on cells that have not been run."""


def compute_area(run: Result) -> float:
    """Return the mean of a learning curve, as a fraction of the task's best return."""
    return float(np.mean(run["curve"])) / ALL_TASKS[run["task"]].best_return


def build_sweep_cells(
    selected_tasks: list[str], methods: list[str] | None, seeds: list[int] | None
) -> list[Result]:
    """Return a cell for each swept task, method, scale and seed."""
    return [
        _build_cell(task, method, scale, seed)
        for task in SWEEP_TASKS
        if task in selected_tasks
        for method in methods or BASELINES
        for scale in SCALES[TASKS[task].algorithm]
        for seed in seeds or SWEEP_SEEDS
    ]


def _compute_sweep_scores(
    results_directory: Path, method: str, algorithm: str
) -> dict[float, float]:
    """Return the mean area at each scale, over the swept tasks that use `algorithm`."""
    runs = load_results(results_directory, SWEEP_NAME, method=method)
    tasks = [task for task in SWEEP_TASKS if TASKS[task].algorithm == algorithm]
    return {
        scale: _compute_mean_area(
            filter_results(runs, scale=scale), tasks, f"{method} at {scale}", "sweep"
        )
        for scale in SCALES[algorithm]
    }


def select_scale(results_directory: Path, method: str, algorithm: str) -> float | None:
    """Return a baseline's best scale in the sweep, or None (the default) for other methods."""
    if method in (EFFECTWRAP, NO_BONUS, *ABLATIONS):
        return None
    scores = _compute_sweep_scores(results_directory, method, algorithm)
    return max(scores, key=scores.__getitem__)


def select_best_baseline(results_directory: Path) -> str:
    """Return the baseline with the largest area on PPO's cheap tasks; expensive tasks use PPO."""
    runs = load_results(results_directory, FINAL_NAME)
    tasks = [task for task in CHEAP_TASKS if TASKS[task].algorithm == "PPO"]
    return max(
        BASELINES,
        key=lambda method: _compute_mean_area(
            filter_results(runs, method=method), tasks, method, "cheap"
        ),
    )


def build_final_cells(
    results_directory: Path,
    stage: str,
    selected_tasks: list[str],
    methods: list[str] | None,
    seeds: list[int] | None,
) -> list[Result]:
    """Return the cells of a stage that follows the sweep."""
    if stage == "expensive":
        tasks = EXPENSIVE_TASKS
        methods = methods or [EFFECTWRAP, select_best_baseline(results_directory), NO_BONUS]
    elif stage == "cheap":
        tasks, methods = CHEAP_TASKS, methods or [*METHODS, NO_BLAME]
    else:
        tasks = list(VARIANTS)
        methods = methods or [EFFECTWRAP, NO_BONUS]
    return [
        _build_cell(
            task, method, select_scale(results_directory, method, ALL_TASKS[task].algorithm), seed
        )
        for seed in seeds or range(_SEED_COUNTS[stage])
        for task in tasks
        if task in selected_tasks
        for method in methods
    ]


def _build_cell(task: str, method: str, scale: float | None, seed: int) -> Result:
    steps = ALL_TASKS[task].steps
    return {"task": task, "method": method, "scale": scale, "steps": steps, "seed": seed}


def _compute_mean_area(runs: list[Result], tasks: list[str], label: str, stage: str) -> float:
    areas_by_task = {
        task: [compute_area(run) for run in filter_results(runs, task=task)] for task in tasks
    }
    if missing_tasks := [task for task, areas in areas_by_task.items() if not areas]:
        raise MissingResultsError(
            f"{label} has no result on {missing_tasks[0]}. Run the stage {stage!r} first."
        )
    return float(np.mean([np.mean(areas) for areas in areas_by_task.values()]))
