"""Agents from blind to oracle, on tasks with hidden variables."""

import time
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

from benchmarks.exploration.agents import ROLLOUT_STEPS, build_agent, build_vec_env
from benchmarks.intervals import format_mean
from benchmarks.robustness.envs import (
    REVERSED,
    AppendLastAction,
    AppendTrueVariables,
    ReversibleAction,
    normalize_variables,
)
from benchmarks.robustness.scoring import evaluate_in_spaces, format_gap_closed
from benchmarks.runner import Result, build_parser, filter_results, load_results, run_cells
from benchmarks.tables import Tables, format_table
from effectwrap import InterventionCurriculum, Variable, make
from effectwrap.core.types import Env
from effectwrap.sb3 import VecCausalRep
from effectwrap.thesis.presets import PRESETS

NAME = "hidden_variables"
BLIND, EFFECTWRAP, ORACLE = "blind", "effectwrap", "oracle"
METHODS = (BLIND, "frame stack", "RecurrentPPO", EFFECTWRAP, ORACLE)
FRAME_STACK, EPISODE_COUNT = 4, 48
PRESET_AGENT, _PRESET = "preset", PRESETS["cpu"]


@dataclass(frozen=True)
class Task:
    """An env, its agent and a budget of steps."""

    env_id: str
    agent: str
    steps: int
    variables: tuple[Variable, ...] = ()
    """If given, only these vary, under `VecNormalize`. Otherwise the action may be reversed too."""
    options: dict[str, Any] = field(default_factory=dict)

    def make_env(self, method: str) -> Env:
        env, variables = make(self.env_id, **self.options), list(self.variables)
        if not variables:
            env = ReversibleAction(env)
            variables = [REVERSED, *InterventionCurriculum(env).component.get_reset_variables()]
        curriculum = InterventionCurriculum(env, variables=variables)
        if method == ORACLE:
            return AppendTrueVariables(curriculum, partial(normalize_variables, variables))
        if method in ("frame stack", "RecurrentPPO"):
            return AppendLastAction(curriculum)
        return curriculum


_MOTORS = tuple(
    Variable(f"motor:{joint}", {"choice": [-1, 1]}, {"choice": [-0.6, 0.6]})
    for joint in ("bthigh", "bshin", "fthigh")
)
_FINGERS = Variable(
    "finger_gain",
    a={"choice": list(product([-1, 1], repeat=3))},
    b={"choice": list(product([-0.6, 0.6], repeat=3))},
)
_DISTANCE_REWARD = {"dense_reward_weights": (0, 100, 0, 0)}
_REACHING_OPTIONS = _PRESET.task_options | _PRESET.training_options | _DISTANCE_REWARD
TASKS = {
    # With tanh units, neither the oracle nor the memory baselines used their extra inputs.
    "CartPole": Task("CartPole-v1", "relu", 150_000),
    "Pendulum": Task("Pendulum-v1", "sac", 40_000),
    "HalfCheetah": Task("HalfCheetah-v5", "relu", 400_000, _MOTORS, {"max_episode_steps": 200}),
    "Reaching": Task("Reaching", PRESET_AGENT, 100_000, (_FINGERS,), _REACHING_OPTIONS),
}


def build_model(task: Task, method: str, seed: int) -> BaseAlgorithm:
    agent = "mlp" if method == "RecurrentPPO" else task.agent
    make_env = partial(task.make_env, method)
    env: VecEnv
    if agent == PRESET_AGENT:
        env = VecMonitor(DummyVecEnv([make_env] * _PRESET.env_count))
    else:
        env = build_vec_env(make_env, agent)
    if method == EFFECTWRAP:
        env = VecCausalRep(env, seed=seed)
    elif method == "frame stack":
        env = VecFrameStack(env, FRAME_STACK)
    if agent == PRESET_AGENT:
        torch.distributions.Distribution.set_default_validate_args(False)
        model = _PRESET.create_agent(_PRESET.apply_normalization(env), task.steps, seed)
        model.lr_schedule = LinearSchedule(_PRESET.sac_options["learning_rate"], 0, 1)
        return model
    if task.variables:
        env = VecNormalize(env)
    if method != "RecurrentPPO":
        return build_agent(agent, env, seed)
    policy_kwargs = {
        "lstm_hidden_size": 64,
        "activation_fn": torch.nn.ReLU,
        "optimizer_kwargs": {"fused": True, "eps": 1e-5},
    }
    options: dict[str, Any] = {"n_epochs": 4, "ent_coef": 0.01, "seed": seed, "device": "cpu"}
    return RecurrentPPO(
        "MlpLstmPolicy", env, 1e-3, ROLLOUT_STEPS, 256, policy_kwargs=policy_kwargs, **options
    )


def measure_returns(task: str, method: str, steps: int, seed: int) -> Result:
    model, start = build_model(TASKS[task], method, seed), time.process_time()
    model.learn(steps)
    seconds = round(time.process_time() - start, 1)
    return {"seconds": seconds, **evaluate_in_spaces(model, EPISODE_COUNT, seed)}


def build_tables(results_directory: Path) -> Tables:
    all_runs = load_results(results_directory, NAME)
    rows = []
    for name in TASKS:
        runs = {method: filter_results(all_runs, task=name, method=method) for method in METHODS}
        returns = {method: [run["A"] for run in runs[method]] for method in METHODS}
        methods = [method for method in METHODS if runs[method]]
        if EFFECTWRAP not in methods:
            continue
        digits = int(all(np.abs(returns[method]).max() < 100 for method in methods))
        for method in methods:
            gap_closed = ""
            if method not in (BLIND, ORACLE):
                gap_closed = format_gap_closed(returns[method], returns[BLIND], returns[ORACLE])
            space_a = format_mean(returns[method], digits)
            space_b = format_mean((run["B"] for run in runs[method]), digits)
            labels = name if method == BLIND else "", f"{method} [{len(runs[method])}]"
            rows.append([*labels, space_a, gap_closed, space_b])
    header = ["Task", "Agent [seeds]", "Space A", "Gap closed", "Space B"]
    return {"hidden-variables": format_table(header, rows)}


def main() -> None:
    parser = build_parser(__doc__, seed_count=3)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    options = parser.parse_args()
    cells = [
        {"task": task, "method": method, "steps": TASKS[task].steps, "seed": seed}
        for task in options.tasks
        for seed in options.seeds
        for method in options.methods
    ]
    run_cells(NAME, measure_returns, options, cells)


if __name__ == "__main__":
    main()
