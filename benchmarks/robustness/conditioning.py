"""Whether SB3's agents, with their default policies, use the appended representation."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor

from benchmarks.intervals import format_mean
from benchmarks.robustness.conditioning_tasks import TASKS, discretize_thrust
from benchmarks.robustness.scoring import evaluate_in_spaces, format_gap_closed
from benchmarks.runner import Result, build_parser, filter_results, load_results, run_cells
from benchmarks.tables import Tables, format_table
from effectwrap.core.types import Env
from effectwrap.sb3 import VecCausalRep

NAME = "conditioning"
BLIND, EFFECTWRAP, ABLATION = "blind", "effectwrap", "no products"
ORACLES = ("oracle", "oracle, ReLU")
METHODS = (BLIND, EFFECTWRAP, ABLATION, *ORACLES)
AGENTS = {"PPO": PPO, "A2C": A2C, "DQN": DQN, "SAC": SAC}
STEPS_BY_AGENT = {"A2C": 200_000, "DQN": 50_000, "SAC": 6_000}
"""The step budgets of the agents other than PPO, which run only on Thruster, with defaults."""
ENV_COUNT, EPISODE_COUNT = 4, 48


def measure_returns(task: str, agent: str, method: str, steps: int, seed: int) -> Result:
    def make_env() -> Env:
        task_env = TASKS[task].make_env(oracle=method in ORACLES)
        return discretize_thrust(task_env) if agent == "DQN" else task_env

    env: VecEnv = VecMonitor(
        DummyVecEnv([make_env] * (ENV_COUNT if agent in ("PPO", "A2C") else 1))
    )
    if method in (EFFECTWRAP, ABLATION):
        env = VecCausalRep(env, seed=seed, products=None if method == EFFECTWRAP else 0)
    options: dict[str, Any] = {"n_steps": 2048 // ENV_COUNT} if agent == "PPO" else {}
    if method == ORACLES[1]:
        options["policy_kwargs"] = {"activation_fn": torch.nn.ReLU}
    torch.distributions.Distribution.set_default_validate_args(False)
    model = AGENTS[agent]("MlpPolicy", env, seed=seed, device="cpu", **options).learn(steps)
    return evaluate_in_spaces(model, EPISODE_COUNT, seed, TASKS[task].change_step)


def build_tables(results_directory: Path) -> Tables:
    rows, all_runs = [], load_results(results_directory, NAME)
    for agent, task in product(AGENTS, TASKS):
        runs = {
            method: filter_results(all_runs, task=task, agent=agent, method=method)
            for method in METHODS
        }
        if not runs[EFFECTWRAP]:
            continue
        returns = {method: [run["A"] for run in runs[method]] for method in METHODS if runs[method]}
        oracle_returns = max(
            (returns[method] for method in ORACLES if method in returns), key=np.mean, default=[]
        )
        for method, values in returns.items():
            gap_closed = ""
            if method in (EFFECTWRAP, ABLATION):
                gap_closed = format_gap_closed(values, returns.get(BLIND, []), oracle_returns)
            digits = int(np.abs(values).max() < 100)
            space_a, space_b, changed = (
                format_mean((run[case] for run in runs[method]), digits)
                for case in ("A", "B", "changed")
            )
            label = (
                f"{task}, {agent}, {runs[method][0]['steps'] // 1000}K" if method == BLIND else ""
            )
            rows.append([label, f"{method} [{len(values)}]", space_a, gap_closed, space_b, changed])
    header = [
        "Task, agent, steps",
        "Sees [seeds]",
        "Space A",
        "Gap closed",
        "Space B",
        "Changed midway",
    ]
    return {NAME: format_table(header, rows)}


def main() -> None:
    parser = build_parser(__doc__, seed_count=3)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    options = parser.parse_args()
    cells = [
        {"task": task, "agent": agent, "method": method}
        | {"steps": STEPS_BY_AGENT.get(agent, TASKS[task].steps), "seed": seed}
        for seed in options.seeds
        for agent in options.agents
        for task in options.tasks
        for method in options.methods
        if agent == "PPO" or (task == "Thruster" and method in (BLIND, EFFECTWRAP, ORACLES[1]))
    ]
    run_cells(NAME, measure_returns, options, cells)


if __name__ == "__main__":
    main()
