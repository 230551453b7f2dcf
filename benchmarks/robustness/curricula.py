"""Uniform sampling against the adaptive curriculum under PPO, on hard and easy tasks."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from benchmarks.exploration.agents import build_agent, build_vec_env
from benchmarks.intervals import format_mean, format_mean_and_count
from benchmarks.robustness.hard_tasks import Gate, Lander, Parking, WideGate
from benchmarks.robustness.scoring import evaluate_in_spaces
from benchmarks.runner import (
    EVALUATION_SEED_OFFSET,
    Result,
    build_parser,
    filter_results,
    load_results,
    run_grid,
)
from benchmarks.tables import Tables, format_table
from effectwrap import InterventionCurriculum, make
from effectwrap.core.types import Array
from effectwrap.interventions.adaptive.quantile_space import QuantileSpace
from effectwrap.sb3 import VecAdaptiveCurriculum

NAME, HARD_NAME = "curricula", "curricula_hard"
EASY_TASKS = ("CartPole-v1", "Acrobot-v1", "InvertedPendulum-v5")
HARD_TASKS: dict[str, type[Gate | Parking | Lander]] = {
    "Gate": Gate,
    "Parking": Parking,
    "Lander": Lander,
    "WideGate": WideGate,
}
EASY_STEPS, HARD_STEPS = 100_000, 800_000
EASY_CURRICULA = ("none", "uniform", "adaptive")
HARD_CURRICULA = ("scripted", "uniform", "adaptive")
EPISODE_COUNT = 96
REGION_COUNT, EPISODES_PER_REGION = 100, 16
Policy = Callable[[Sequence[Any], Array], Any]
"""Maps envs and their observations to actions."""


def measure_easy_task(task: str, curriculum: str, steps: int, seed: int) -> Result:
    """Train on an easy task, and return the mean return in spaces A and B."""
    env = _build_training_env(task, curriculum)
    model = build_agent("mlp", env, seed).learn(steps)
    return _get_reach(env) | evaluate_in_spaces(model, EPISODE_COUNT, seed)


def measure_hard_task(task: str, curriculum: str, steps: int, seed: int) -> Result:
    """Train on a hard task, and return the success rates over space A."""
    if curriculum == "scripted":
        return evaluate_success(
            task, lambda envs, _: [env.get_scripted_action() for env in envs], seed
        )
    env = _build_training_env(task, curriculum)
    model = build_agent("mlp", env, seed).learn(steps)
    rates = evaluate_success(
        task, lambda _, observations: model.predict(observations, deterministic=True)[0], seed
    )
    return _get_reach(env) | rates


def evaluate_success(task: str, policy: Policy, seed: int) -> Result:
    """Return the success rate over a grid of about `REGION_COUNT` regions, and in the worst 10%."""
    make_env = HARD_TASKS[task]
    cube = QuantileSpace(InterventionCurriculum(make_env()).component.get_adaptable_variables())
    dimension, rng = len(cube.center), np.random.default_rng(EVALUATION_SEED_OFFSET + seed)
    bin_count = round(REGION_COUNT ** (1 / dimension))
    rates = []
    for region_index in itertools.product(range(bin_count), repeat=dimension):
        envs = [make_env() for _ in range(EPISODES_PER_REGION)]
        for env in envs:
            vars(env).update(cube.to_values((region_index + rng.random(dimension)) / bin_count))
        rates.append(_compute_success_rate(envs, policy))
    worst_rates = sorted(rates)[: max(len(rates) // 10, 1)]
    return {"mean": round(float(np.mean(rates)), 3), "worst": round(float(np.mean(worst_rates)), 3)}


def _compute_success_rate(envs: Sequence[Any], policy: Policy) -> float:
    observations, success_count = {env: env.reset()[0] for env in envs}, 0
    while observations:
        actions = policy(list(observations), np.array(list(observations.values())))
        for env, action in zip(list(observations), actions, strict=True):
            observations[env], reward, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                success_count += info.get("is_success", reward > 0)
                del observations[env]
    return success_count / len(envs)


def _build_training_env(task: str, curriculum: str) -> VecEnv:
    make_env = HARD_TASKS.get(task, lambda: make(task))
    stages = "none" if curriculum == "none" else None
    env = build_vec_env(lambda: InterventionCurriculum(make_env(), stages), "mlp")
    return VecAdaptiveCurriculum(env) if curriculum == "adaptive" else env


def _get_reach(env: VecEnv) -> Result:
    if not isinstance(env, VecAdaptiveCurriculum):
        return {}
    return {"reach": round(env.component.get_metrics()["reach"], 2)}


def build_tables(results_directory: Path) -> Tables:
    return {
        "curricula": _build_easy_table(load_results(results_directory, NAME)),
        "curricula-hard": _build_hard_table(load_results(results_directory, HARD_NAME)),
    }


def _build_easy_table(results: list[Result]) -> str:
    rows = []
    for task in EASY_TASKS:
        groups = [filter_results(results, task=task, curriculum=name) for name in EASY_CURRICULA]
        if not all(groups):
            continue
        for space in "AB":
            cells = [format_mean_and_count([run[space] for run in runs], 0) for runs in groups]
            rows.append([task if space == "A" else "", space, *cells])
    return format_table(["Task", "Space", *EASY_CURRICULA], rows)


def _build_hard_table(results: list[Result]) -> str:
    rows = []
    for task, name in itertools.product(HARD_TASKS, HARD_CURRICULA):
        if runs := filter_results(results, task=task, curriculum=name):
            cells = [
                format_mean(run[key] for run in runs) if key in runs[0] else ""
                for key in ("mean", "worst", "reach")
            ]
            rows.append([task if name == "scripted" else "", f"{name} [{len(runs)}]", *cells])
    return format_table(["Task", "Method", "Success", "Worst tenth", "Opened"], rows)


def main() -> None:
    parser = build_parser(__doc__, seed_count=5)
    tasks, names = (*HARD_TASKS, *EASY_TASKS), (*EASY_CURRICULA, "scripted")
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--curricula", nargs="+", choices=names, default=names)
    parser.add_argument("--steps", type=int, help="default: 800K on hard tasks, 100K on easy ones")
    options = parser.parse_args()
    for task in options.tasks:
        is_hard = task in HARD_TASKS
        available = HARD_CURRICULA if is_hard else EASY_CURRICULA
        curricula = [curriculum for curriculum in available if curriculum in options.curricula]
        steps = options.steps or (HARD_STEPS if is_hard else EASY_STEPS)
        name, measure_cell = (
            (HARD_NAME, measure_hard_task) if is_hard else (NAME, measure_easy_task)
        )
        run_grid(name, measure_cell, options, task=[task], curriculum=curricula, steps=[steps])


if __name__ == "__main__":
    main()
