"""The thesis's three experiments from scratch, under the recipe's CPU preset."""

import csv
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.causalcf.published import PROTOCOLS
from benchmarks.intervals import format_interval
from benchmarks.runner import Result, build_parser, filter_results, load_results, run_grid
from benchmarks.tables import Tables, format_table
from effectwrap import InterventionCurriculum, StandalonePolicy, evaluate_protocols
from effectwrap.thesis.presets import PRESETS
from effectwrap.thesis.recipe import INFERRED, RANDOMIZED, Recipe, representation_of, train

NAME = "from_scratch"
TRANSFER = "transfer"
"""The variant "inferred", with the frozen representation that Pushing trained."""
AGENTS = {
    "Pushing": ("no_intervene", RANDOMIZED, INFERRED),
    "Picking": (RANDOMIZED, TRANSFER),
    "Stacking2": (INFERRED,),
}
STEPS = {"Pushing": PRESETS["cpu"].steps, "Picking": 600_000, "Stacking2": 250_000}
OUTPUT_DIRECTORY = Path("output", NAME)
"""Contains the checkpoints from which an interrupted run resumes, and a video of each agent."""
_CHECKPOINT_COUNT = 10
_VIDEO_EPISODES, _VIDEO_STEPS = 4, 35


def get_run_directory(task: str, agent: str, steps: int, seed: int) -> Path:
    return OUTPUT_DIRECTORY / f"{task}_{agent}_{steps}_{seed}"


def measure_training(task: str, agent: str, steps: int, episodes: int, seed: int) -> Result:
    recipe = Recipe(task, INFERRED, steps=steps, seed=seed, preset="cpu")
    recipe = replace(recipe, period=max(steps // _CHECKPOINT_COUNT, 1))
    if agent == TRANSFER:
        source = representation_of(get_run_directory("Pushing", INFERRED, STEPS["Pushing"], seed))
        recipe = replace(recipe, transfer_from=str(source))
    else:
        recipe = replace(recipe, variant=agent)
    run_directory = get_run_directory(task, agent, steps, seed)
    torch.distributions.Distribution.set_default_validate_args(False)  # a tenth of SAC's time
    is_parallel = (os.cpu_count() or 1) >= PRESETS["cpu"].env_count
    model = train(recipe, run_directory, parallel=is_parallel, progress=False)
    scores = evaluate_protocols(
        model,
        recipe.make_task,
        episodes=episodes,
        seed=seed,
        jobs=-1 if is_parallel else 1,
        progress=False,
    )
    _record_video(StandalonePolicy(model), recipe, run_directory.with_suffix(".gif"))
    log_paths = sorted(run_directory.glob("*/episodes.csv"), key=lambda path: int(path.parent.name))
    logs = (csv.DictReader(path.read_text().splitlines()) for path in log_paths)
    curve = [np.mean([float(row["fractional_success"]) for row in log]) for log in logs]
    return {
        "integrated": {name: np.round(s.integrated, 3).tolist() for name, s in scores.items()},
        "curve": np.round(curve, 3).tolist(),
    }


def _record_video(policy: StandalonePolicy, recipe: Recipe, path: Path) -> None:
    task = recipe.make_task(render_mode="rgb_array", width=240, height=180)
    env, frames = InterventionCurriculum(task, "goal"), []
    for seed in range(_VIDEO_EPISODES):
        observation = env.reset(seed=seed)[0]
        policy.reset()
        for _ in range(_VIDEO_STEPS):
            frames.append(Image.fromarray(np.asarray(env.render())).quantize(32))
            observation = env.step(policy(observation))[0]
    frame_milliseconds = 1000 / env.metadata["render_fps"]
    frames[0].save(
        path, save_all=True, append_images=frames[1:], duration=frame_milliseconds, loop=0
    )


def _build_row(run: Result) -> list[str]:
    """Format one run. Its interval resamples the episodes within each protocol."""
    by_protocol = run["integrated"]
    scores = np.array(list(by_protocol.values()))
    indices = np.random.default_rng(0).integers(scores.shape[1], size=(2000, *scores.shape))
    bootstrap_samples = np.take_along_axis(scores[None], indices, 2).mean((1, 2))
    return [
        f"{run['task']}, {run['steps'] // 1000:,}K",
        run["agent"],
        *(f"{np.mean(by_protocol[p]):.2f}" if p in by_protocol else "" for p in PROTOCOLS),
        format_interval(scores.mean(), bootstrap_samples),
    ]


def _load_runs(results_directory: Path) -> list[Result]:
    runs = load_results(results_directory, NAME)
    cells = ({"task": task, "agent": agent} for task in AGENTS for agent in AGENTS[task])
    return [run for cell in cells for run in filter_results(runs, **cell)]


def build_tables(results_directory: Path) -> Tables:
    rows = map(_build_row, _load_runs(results_directory))
    return {"from-scratch": format_table(["Task, steps", "Agent", *PROTOCOLS, "Mean"], rows)}


def plot_learning_curves(results_directory: Path, path: Path) -> None:
    """Plot the final fractional success of training episodes, with one panel for each task."""
    runs = _load_runs(results_directory)
    tasks = list(dict.fromkeys(run["task"] for run in runs))
    figure = Figure(figsize=(3 + 2.5 * len(tasks), 3), layout="constrained")
    for index, task in enumerate(tasks, 1):
        axes = figure.add_subplot(1, len(tasks), index, title=task, ylim=(0, 1.02))
        for run in filter_results(runs, task=task):
            fractions = (np.arange(len(run["curve"])) + 0.5) / len(run["curve"])
            axes.plot(fractions * run["steps"] / 1000, run["curve"], marker=".", label=run["agent"])
        axes.legend(frameon=False)
    figure.supxlabel("Thousands of steps")
    figure.supylabel("Final fractional success")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = build_parser(__doc__, seed_count=1)
    parser.add_argument("--tasks", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--agents", nargs="+", help="the default is all of each task's")
    parser.add_argument("--steps", type=int, help="the default depends on the task")
    parser.add_argument("--episodes", type=int, default=30, help="episodes per protocol")
    options = parser.parse_args()
    for task in options.tasks:  # in order, since the transfer needs Pushing's representation
        agents = [agent for agent in AGENTS[task] if agent in (options.agents or AGENTS[task])]
        steps = options.steps or STEPS[task]
        axes: dict[str, Any] = {"steps": [steps], "episodes": [options.episodes]}
        run_grid(NAME, measure_training, options, task=[task], agent=agents, **axes)


if __name__ == "__main__":
    main()
