"""`discover_graph` against known graphs, and `find_probe` beside random actions."""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.intervals import format_mean
from benchmarks.robustness.causal_envs import DistantBlock, Edges, RandomGraph, SpeedLimit
from benchmarks.runner import EVALUATION_SEED_OFFSET, Result, build_parser, load_results, run_grid
from benchmarks.tables import Tables, format_table
from effectwrap import (
    CausalRepWrapper,
    InterventionCurriculum,
    ProbeWrapper,
    Variable,
    collect,
    discover_graph,
    find_probe,
    make,
)
from effectwrap.core.types import Env
from effectwrap.evaluation import probe_variables

GRAPH_NAME, PROBE_NAME, BLOCK_NAME = "causal_graph", "variable_curiosity", "block_curiosity"
GRAPH_TASKS = "CartPole", "MountainCar", "24 random features"
PROBE_TASKS: dict[str, Callable[[], Env]] = {
    "Distant block": DistantBlock,
    "Speed limit": SpeedLimit,
}
_LENGTH, _EPISODE_STEPS, _TRAINING_STEPS = 30, 60, 20_000
_MASSES, _BLOCK_LENGTH, _BLOCK_STEPS, _BLOCK_EPISODES = (0.02, 0.2), 60, 60_000, 60


def _build_graph_task(task: str, seed: int) -> tuple[Env, Edges]:
    """Return an env with the edges of its equations of motion."""
    if task == "CartPole":
        names = "cart position", "cart velocity", "pole angle", "pole angular velocity"
        causes = *names[2:], "action[0]", "masscart", "masspole", "length", "gravity", "force_mag"
        edges = {*product(causes, names[1::2]), *zip(names[1::2], names[::2], strict=True)}
        return make("CartPole-v1"), edges | {(name, name) for name in names}
    if task == "MountainCar":  # the position moves by the new velocity
        names = "position", "velocity", "action[0]", "force"
        return make("MountainCar-v0"), {*product([*names, "gravity"], names[:2])}
    return (env := RandomGraph(24, seed)), env.get_true_edges()


def measure_graph(task: str, seed: int) -> Result:
    env, expected = _build_graph_task(task, seed)
    actual = set(discover_graph(env, seed=seed, progress=False).edges)
    return {
        "f1": 2 * len(actual & expected) / (len(actual) + len(expected)),
        "missed": sorted(expected - actual),
        "spurious": sorted(actual - expected),
        "edge_count": len(expected),
    }


def measure_probe(task: str, seed: int) -> Result:
    """Train a representation with and without the probe, and read the variable at its end."""

    def make_env() -> Env:
        return InterventionCurriculum(gym.wrappers.TimeLimit(PROBE_TASKS[task](), _EPISODE_STEPS))

    probe, result = find_probe(make_env, length=_LENGTH, seed=seed, progress=False), {}
    for method, inner in (("probe", ProbeWrapper(make_env(), probe)), ("random", make_env())):
        env = CausalRepWrapper(inner, seed=seed)
        collect(env, _TRAINING_STEPS, seed=seed, progress=False)
        options: Any = {"seed": EVALUATION_SEED_OFFSET + seed, "progress": False}
        (scores,) = probe_variables(env, steps=[_LENGTH], episodes=200, **options).r2().values()
        result[method] = float(scores[0])
    return result


def measure_block(seed: int) -> Result:
    """Tell a heavy block from a light one in Picking, by the probe's clusters or by chance's."""
    variables = [Variable("block_mass", {"choice": _MASSES})]
    make_env = partial(make, "Picking")
    probe = find_probe(
        make_env, _BLOCK_STEPS, variables=variables, length=_BLOCK_LENGTH, seed=seed, progress=False
    )
    env = InterventionCurriculum(make_env(), variables=variables)
    env.action_space.seed(seed)
    masses, guesses, random_features = [], [], []
    for episode in range(_BLOCK_EPISODES):
        observation, info = env.reset(seed=EVALUATION_SEED_OFFSET + episode)
        masses.append(info["intervention"]["block_mass"])
        index = probe.classify([observation, *(env.step(x)[0] for x in probe.actions)])
        guesses.append(np.median([x["block_mass"] for x in probe.clusters[index].values]))
        env.reset(seed=EVALUATION_SEED_OFFSET + episode)
        rows = [env.step(env.action_space.sample())[0] for _ in probe.actions]
        random_features.append(np.ravel(rows))
    env.close()
    # Random actions get a supervised classifier: the nearest other episode.
    points = np.array(random_features) / np.std(random_features, 0).clip(1e-6)
    distances = np.square(points[:, None] - points).sum(-1) + np.diag([np.inf] * len(points))
    return {
        "probe": float(np.mean(np.equal(masses, guesses))),
        "random": float(np.mean(np.equal(masses, np.take(masses, distances.argmin(1))))),
        "planning_steps": probe.steps,
    }


def build_tables(results_directory: Path) -> Tables:
    graph_rows, probe_rows = [], []
    for task in GRAPH_TASKS:
        runs = load_results(results_directory, GRAPH_NAME, task=task)
        errors = (f"{np.mean([len(run[k]) for run in runs]):.1f}" for k in ("missed", "spurious"))
        f1 = format_mean(run["f1"] for run in runs)
        graph_rows.append([f"{task} [{len(runs)}]", runs[0]["edge_count"], f1, *errors])
    groups = {f"{x}, R²": load_results(results_directory, PROBE_NAME, task=x) for x in PROBE_TASKS}
    groups["Picking, accuracy"] = load_results(results_directory, BLOCK_NAME)
    for label, runs in groups.items():
        cells = (format_mean(run[method] for run in runs) for method in ("probe", "random"))
        probe_rows.append([f"{label} [{len(runs)}]", *cells])
    return {
        "causal-graph": format_table(
            ["Env [seeds]", "Edges", "F1", "Missed", "Spurious"], graph_rows
        ),
        "curiosity": format_table(["Task [seeds]", "Probe", "Random actions"], probe_rows),
    }


def main() -> None:
    parser = build_parser(__doc__, seed_count=3)
    parts = GRAPH_NAME, PROBE_NAME, BLOCK_NAME
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    if GRAPH_NAME in options.parts:
        run_grid(GRAPH_NAME, measure_graph, options, task=GRAPH_TASKS)
    if PROBE_NAME in options.parts:
        run_grid(PROBE_NAME, measure_probe, options, task=list(PROBE_TASKS))
    if BLOCK_NAME in options.parts:
        run_grid(BLOCK_NAME, measure_block, options)


if __name__ == "__main__":
    main()
