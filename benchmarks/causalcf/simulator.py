"""Compares effectwrap's CausalWorld envs with upstream's: speed and agreement."""

from pathlib import Path

import numpy as np

from benchmarks.intervals import format_mean
from benchmarks.runner import (
    Result,
    build_parser,
    load_results,
    run_grid,
)
from benchmarks.stopwatch import Stopwatch
from benchmarks.tables import Tables, format_table
from effectwrap import load_actor, make
from effectwrap.envs.causalworld import package
from effectwrap.envs.causalworld.tasks import TASKS

_REPORTED_TASKS = (
    "Pushing",
    "Picking",
    "Stacking2",
    "StackedBlocks",
)  # the thesis's, and the largest
SPEED_NAME = "causalworld_speed"
EPISODE_COUNT, EPISODE_STEPS = 4, 100
TIMED_RESETS = 500  # enough to include the cost of reloading the world, in every task


def measure_speed(task: str, seed: int) -> Result:
    """Step both envs alternately with the same actions: the shipped actor's, or random ones."""
    env, task_spec = make(task), TASKS[task]
    upstream_env = package.build_upstream_env(
        package.generate_task(task_spec.identifier, **task_spec.options), skip_frame=3
    )
    actor, stopwatch, max_difference = task_spec.actor and load_actor(task), Stopwatch(), 0.0
    env.action_space.seed(seed)
    for _ in range(EPISODE_COUNT):
        observation, _ = env.reset()
        stopwatch.wrap_function("stock reset", upstream_env.reset)()
        for step in range(EPISODE_STEPS):
            # A random first action makes the episodes differ.
            action = actor(observation) if actor and step else env.action_space.sample()
            observation, reward, *_ = stopwatch.wrap_function("step", env.step)(action)
            upstream_observation, upstream_reward, *_ = stopwatch.wrap_function(
                "stock step", upstream_env.step
            )(action)
            max_difference = max(
                max_difference,
                np.abs(observation - upstream_observation).max(),
                abs(reward - upstream_reward),
            )
    object_count = len(upstream_env.get_stage().get_current_object_keys())
    for _ in range(reset_count := 2 * TIMED_RESETS // object_count):
        stopwatch.wrap_function("reset", env.reset)()
    call_counts = {
        "step": EPISODE_COUNT * EPISODE_STEPS,
        "stock step": EPISODE_COUNT * EPISODE_STEPS,
        "stock reset": EPISODE_COUNT,
    }
    times = {
        name: 1e3 * total / call_counts.get(name, reset_count)
        for name, total in stopwatch.seconds.items()
    }
    upstream_env.close()
    return {"milliseconds": times, "largest_difference": max_difference}


def build_tables(results_directory: Path) -> Tables:
    rows = []
    for task in _REPORTED_TASKS:
        runs = load_results(results_directory, SPEED_NAME, task=task)
        times = [run["milliseconds"] for run in runs]
        row = [f"{task} [{len(times)}]"]
        for name, digits in (("step", 2), ("reset", 0)):
            row.append(f"{np.mean([timing[name] for timing in times]):.2f}")
            row.append(
                format_mean((timing[f"stock {name}"] / timing[name] for timing in times), digits)
            )
        rows.append([*row, f"{max(run['largest_difference'] for run in runs):.0e}"])
    header = [
        "Task [seeds]",
        "Step, ms",
        "Times as fast",
        "Reset, ms",
        "Times as fast",
        "Largest difference",
    ]
    return {"causalworld-speed": format_table(header, rows)}


def main() -> None:
    parser = build_parser(__doc__, seed_count=3)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()
    run_grid(SPEED_NAME, measure_speed, options, task=options.tasks)


if __name__ == "__main__":
    main()
