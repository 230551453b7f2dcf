"""Thirteen tasks from other packages: the bonus, no bonus, and RND without blame."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import trim_mean

from benchmarks.exploration.agents import EpisodeRecorder, build_agent, build_vec_env
from benchmarks.exploration.methods import EFFECTWRAP, NO_BONUS, RND_WITHOUT_BLAME, apply_method
from benchmarks.exploration.minigrid_envs import make_minigrid
from benchmarks.exploration.suite_envs import make_corner_maze, make_minatar, make_point_maze
from benchmarks.exploration.summary import compute_final_return
from benchmarks.exploration.variants import make_rescaled_car
from benchmarks.intervals import format_mean_and_count
from benchmarks.runner import Result, build_parser, filter_results, load_results, run_cells
from benchmarks.tables import Tables, format_table
from effectwrap import make
from effectwrap.core.types import Env

NAME = "exploration_suite"
METHODS = (EFFECTWRAP, NO_BONUS, RND_WITHOUT_BLAME)


@dataclass(frozen=True)
class SuiteTask:
    make_env: Callable[[], Env]
    steps: int
    agent: str
    score_range: tuple[float, float]
    """The returns that are normalized to 0 and 1: about a random policy's, and a good one's."""
    is_hard: bool
    is_held_out: bool


def _define_minigrid(name: str, best_return: float, *, is_held_out: bool) -> SuiteTask:
    return SuiteTask(
        partial(make_minigrid, name), 300_000, "cells", (0, best_return), True, is_held_out
    )


TASKS = {
    "UnlockPickup": _define_minigrid("UnlockPickup-v0", 0.94, is_held_out=False),
    "MountainCarContinuous": SuiteTask(
        partial(make, "MountainCarContinuous-v0"), 40_000, "sac", (0, 95), True, False
    ),
    "PointMaze-Corners": SuiteTask(make_corner_maze, 40_000, "sac", (0, 1), True, False),
    "MountainCar": SuiteTask(make_rescaled_car, 150_000, "mlp", (-200, -100), True, False),
    "Acrobot": SuiteTask(partial(make, "Acrobot-v1"), 100_000, "mlp", (-500, -80), False, False),
    "Hopper": SuiteTask(partial(make, "Hopper-v5"), 100_000, "mlp", (20, 1000), False, False),
    "Pendulum": SuiteTask(partial(make, "Pendulum-v1"), 24_000, "sac", (-1200, -150), False, False),
    "BlockedUnlockPickup": _define_minigrid("BlockedUnlockPickup-v0", 0.95, is_held_out=True),
    "ObstructedMaze-1Dlh": _define_minigrid("ObstructedMaze-1Dlh-v0", 0.93, is_held_out=True),
    "FrozenLake-8x8": SuiteTask(
        partial(make, "FrozenLake8x8-v1", is_slippery=False), 50_000, "mlp", (0, 1), True, True
    ),
    "MinAtar-Breakout": SuiteTask(
        partial(make_minatar, "breakout"), 200_000, "mlp", (0.5, 10), False, True
    ),
    "MinAtar-Freeway": SuiteTask(
        partial(make_minatar, "freeway"), 200_000, "mlp", (0, 60), False, True
    ),
    "PointMaze-Large": SuiteTask(make_point_maze, 100_000, "mlp", (0, 1), False, True),
}


def measure_run(task: str, method: str, steps: int, seed: int) -> Result:
    """Train one agent, and return its learning curve of task return."""
    spec, recorder, start = TASKS[task], EpisodeRecorder(), time.process_time()
    env = build_vec_env(spec.make_env, spec.agent)
    env, _ = apply_method(env, spec.make_env, spec.agent, method, None, seed, "cpu")
    build_agent(spec.agent, env, seed).learn(steps, recorder)
    return {
        "curve": recorder.compute_curve(steps),
        "cpu_seconds": round(time.process_time() - start),
    }


def _get_scores(runs: list[Result], task: str, method: str) -> list[float]:
    low, high = TASKS[task].score_range
    returns = map(compute_final_return, filter_results(runs, task=task, method=method))
    return [(value - low) / (high - low) for value in returns]


def _compute_improvement_probability(scores: list[float], baseline: list[float]) -> float:
    """Return the chance that a run beats a baseline run, counting a tie as a half."""
    return float(np.mean(np.sign(np.subtract.outer(scores, baseline))) + 1) / 2


def build_tables(results_directory: Path) -> Tables:
    runs, task_rows, summary_rows = load_results(results_directory, NAME), [], []
    for name, task in TASKS.items():
        labels = "held out" if task.is_held_out else "tuning", "yes" if task.is_hard else "no"
        digits = 2 if abs(task.score_range[1]) <= 10 else 0
        groups = (filter_results(runs, task=name, method=method) for method in METHODS)
        returns = [list(map(compute_final_return, group)) for group in groups]
        cells = [format_mean_and_count(values, digits) if values else "" for values in returns]
        task_rows.append([name, *labels, f"{task.steps // 1000}K", *cells])
    for is_held_out, is_hard in ((False, True), (False, False), (True, True), (True, False)):
        names = [
            n for n, t in TASKS.items() if (t.is_held_out, t.is_hard) == (is_held_out, is_hard)
        ]
        scores = [[_get_scores(runs, name, method) for name in names] for method in METHODS]
        if all(scores[0]) and all(scores[1]):
            iqms = [f"{trim_mean(np.concatenate(s), 0.25):.2f}" if all(s) else "" for s in scores]
            probability = np.mean(list(map(_compute_improvement_probability, *scores[:2])))
            labels = "held out" if is_held_out else "tuning", "yes" if is_hard else "no"
            summary_rows.append([*labels, *iqms, f"{probability:.2f}"])
    return {
        "suite": format_table(["Task", "Half", "Hard", "Steps", *METHODS], task_rows),
        "suite-summary": format_table(
            ["Half", "Hard", *METHODS, "Probability of improvement over none"], summary_rows
        ),
    }


def main() -> None:
    parser = build_parser(__doc__, seed_count=3)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    options = parser.parse_args()
    cells = [
        {"task": task, "method": method, "steps": TASKS[task].steps, "seed": seed}
        for seed in options.seeds
        for task in options.tasks
        for method in options.methods
        if TASKS[task].is_hard or method != RND_WITHOUT_BLAME
    ]
    run_cells(NAME, measure_run, options, cells)


if __name__ == "__main__":
    main()
