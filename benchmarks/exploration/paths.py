"""PPO along a search's best path, beside plain PPO. Every budget includes the search's steps."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecMonitor

from benchmarks.exploration.agents import EpisodeRecorder, build_agent
from benchmarks.exploration.methods import select_device
from benchmarks.exploration.search_envs import ROOM, RamFeatures, SmallFrames
from benchmarks.exploration.summary import compute_final_return
from benchmarks.exploration.variants import DeepSea
from benchmarks.intervals import format_mean_and_count
from benchmarks.runner import EVALUATION_SEED_OFFSET, Result, build_parser, load_results, run_cells
from benchmarks.tables import Tables, format_table
from effectwrap import PathCurriculum, make, search_states
from effectwrap.core.types import Env
from effectwrap.evaluation.figures import save_video
from effectwrap.sb3 import EffectCallback, VecPathCurriculum

NAME = "path_curriculum"
METHODS = "path", "none"
_EVALUATION_EPISODES, _VIDEO_STEPS = 16, 300


@dataclass(frozen=True)
class PathTask:
    make_env: Callable[[], Env]
    search_steps: int
    steps: int
    agent: str = "mlp"
    env_count: int = 8
    wrap: Callable[[Env], Env] = lambda env: env
    """Gives the agent's observations, outside the curriculum."""
    cells: str = "controlled"


TASKS = {
    "DeepSea-30": PathTask(partial(DeepSea, 30), 50_000, 100_000),
    "KeyDoor": PathTask(partial(make, "KeyDoor"), 20_000, 120_000),
    "SparseClusters": PathTask(
        partial(make, "SparseClusters", observation="symbolic"),
        1_000_000,
        2_000_000,
        cells="factored",
    ),
    "MZR-RAM": PathTask(partial(make, "MZR"), 300_000, 800_000, "rig", 16, RamFeatures),
    "MZR": PathTask(partial(make, "MZR"), 100_000, 2_000_000, "small cnn", 16, SmallFrames),
}


def _evaluate(model: PPO, env: Env, seed: int) -> float:
    """Return the mean return of sampled actions, on an env with no wrapper of ours."""
    returns = np.zeros(_EVALUATION_EPISODES)
    for episode in range(len(returns)):
        observation, _ = env.reset(seed=EVALUATION_SEED_OFFSET + len(returns) * seed + episode)
        ends = [False]
        while not any(ends):
            observation, reward, *ends, _ = env.step(model.predict(observation)[0])
            returns[episode] += float(reward)
    return float(returns.mean())


def _record_video(model: PPO, env: Env, path: Path) -> None:
    """Write the first episode from the true start that soon leaves the first room, if one does."""
    ale = vars(env.unwrapped)["ale"]
    for episode in range(_EVALUATION_EPISODES):
        (observation, _), images, rooms = env.reset(seed=EVALUATION_SEED_OFFSET + episode), [], []
        for _ in range(_VIDEO_STEPS):
            observation = env.step(model.predict(observation)[0])[0]
            images.append(ale.getScreenRGB())
            rooms.append(ale.getRAM()[ROOM])
        if len(exits := np.flatnonzero(np.diff(rooms[:-3]))):
            save_video(
                [*images[: exits[0] + 3], *[images[exits[0] + 3]] * 25], path, frames_per_second=25
            )
            return


def measure_run(
    task: str, method: str, steps: int, seed: int, output: Path | None = None
) -> Result:
    """Return one trained agent's returns from the true start. Save it in any `output`."""
    spec = TASKS[task]
    result: Result = {}
    env: VecEnv
    # Atari's emulator takes most of the time, so each game gets a process if there are cores.
    is_parallel = "MZR" in task and (os.cpu_count() or 1) >= spec.env_count
    build_envs = partial(SubprocVecEnv, start_method="fork") if is_parallel else DummyVecEnv
    if method == "path":
        archive = search_states(
            spec.make_env, spec.search_steps, cells=spec.cells, seed=seed, progress=False
        )
        steps, result["path_return"] = steps - archive.steps, archive.best_returns[0]
        factories = [lambda: spec.wrap(PathCurriculum(spec.make_env(), archive))] * spec.env_count
        env = VecPathCurriculum(build_envs(factories), archive)
    else:
        env = build_envs([lambda: spec.wrap(spec.make_env())] * spec.env_count)
    model = build_agent(spec.agent, VecMonitor(env), seed, select_device(spec.agent))
    recorder = EpisodeRecorder()
    assert isinstance(model, PPO)
    if output:
        model.set_logger(configure(str(output / f"{task}_{method}_{seed}"), ["csv"]))
    model.learn(steps, [recorder, EffectCallback()] if method == "path" else recorder)
    env.close()
    if output:
        model.policy.save(str(output / f"{task}_{method}_{seed}.pth"))
        if "MZR" in task:
            _record_video(model, spec.wrap(spec.make_env()), output / f"{task}_{method}_{seed}.gif")
    return result | {
        "curve": recorder.compute_curve(steps),
        "evaluated": _evaluate(model, spec.wrap(spec.make_env()), seed),
    }


def build_tables(results_directory: Path) -> Tables:
    rows = []
    for name, task in TASKS.items():
        path_runs, plain_runs = (
            load_results(results_directory, NAME, task=name, method=m) for m in METHODS
        )
        scores = [
            [run["path_return"] for run in path_runs],
            [compute_final_return(run) for run in path_runs],
            *([run["evaluated"] for run in runs] for runs in (path_runs, plain_runs)),
        ]
        if path_runs:
            digits = 2 * (max(scores[0]) < 10)
            cells = [format_mean_and_count(values, digits) if values else "" for values in scores]
            rows.append(
                [name, f"{task.search_steps // 1000:,}K", f"{task.steps // 1000:,}K", *cells]
            )
    agents = "PPO in training", "Its last policy", "Plain PPO"
    header = ["Task", "Search", "All steps", "The path's return", *agents]
    return {"path-curriculum": format_table(header, rows)}


def main() -> None:
    parser = build_parser(__doc__, seed_count=3)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--output", type=Path, help="directory for each log, policy and video")
    options = parser.parse_args()
    cells = [
        {"task": task, "method": method, "steps": TASKS[task].steps, "seed": seed}
        for seed in options.seeds
        for task in options.tasks
        for method in options.methods
    ]
    run_cells(NAME, partial(measure_run, output=options.output), options, cells)


if __name__ == "__main__":
    main()
