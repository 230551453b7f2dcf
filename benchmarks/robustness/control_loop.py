"""Default PPO on the arm, deployed under faults; and the quality of its estimates and alarms."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor

from benchmarks.intervals import format_mean
from benchmarks.robustness.arm import PAYLOAD, make_arm
from benchmarks.runner import EVALUATION_SEED_OFFSET, Result, build_parser, load_results, run_grid
from benchmarks.tables import Tables, format_table
from effectwrap import StandalonePolicy, fit_estimator
from effectwrap.core.types import Array
from effectwrap.sb3 import VecCausalRep

NAME = "control_loop"
METHODS = "blind", "effectwrap"
CONDITIONS = "undisturbed", "clipped", "rate limit", "repeated frames", "spike", "space B"
ANOMALIES: dict[str, dict[str, Any]] = {
    "payload of 2 kg": {PAYLOAD.name: 4.0},
    "half-strength motors": {"motor": 0.5},
    "delay of 2 steps": {"action_delay": 2},
}
_ENV_COUNT, _EPISODE_COUNT = 4, 60
_MAX_ACTION, _MAX_RATE, _REPEAT_PROBABILITY, _SPIKE_STEP, _SPIKE = 0.3, 0.1, 0.1, 10, 1000.0
_QUERY_STEPS = 5, 20, 50, 99


def run_episode(
    policy: StandalonePolicy,
    seed: int,
    condition: str = CONDITIONS[0],
    values: dict[str, Any] | None = None,
    on_step: Callable[[int, float], None] = lambda step, payload: None,
) -> float:
    """Return the return of one episode, in which the policy is told each applied action."""
    env, rng = make_arm(), np.random.default_rng(seed)
    if condition == "space B":
        values = {PAYLOAD.name: PAYLOAD.sample("B", rng)}
    observation, info = env.reset(seed=seed, options={"intervention": values})
    policy.reset()
    applied: Array = np.zeros(2)
    frame, total = observation, 0.0
    for step in range(100):
        if condition != "repeated frames" or rng.random() >= _REPEAT_PROBABILITY:
            frame = observation + _SPIKE * (condition == "spike" and step == _SPIKE_STEP)
        action = policy(frame, applied)
        on_step(step, info["intervention"][PAYLOAD.name])
        if condition == "clipped":
            action = action.clip(-_MAX_ACTION, _MAX_ACTION)
        elif condition == "rate limit":
            action = action.clip(applied - _MAX_RATE, applied + _MAX_RATE)
        observation, reward, *_ = env.step(applied := action)
        total += float(reward)
    return total


def measure_diagnostics(policy: StandalonePolicy, seeds: range) -> Result:
    """Score the estimates at `_QUERY_STEPS`, and the anomaly score at the second to last."""
    errors: list[tuple[float, float]] = []

    def collect_scores(values: dict[str, Any] | None) -> list[float]:
        scores = []

        def query_policy(step: int, payload: float) -> None:
            if step in _QUERY_STEPS and values is None:
                mean, std = policy.estimate_variables()[PAYLOAD.name]
                errors.append((mean - payload, std))
            if step == _QUERY_STEPS[-2]:
                scores.append(policy.get_anomaly_score())

        for seed in seeds:
            run_episode(policy, seed, values=values, on_step=query_policy)
        return scores

    normal = collect_scores(None)
    error, std = np.transpose(errors)
    return {
        "within two standard deviations": float(np.mean(abs(error) < 2 * std)),
        "RMS error in kg": float(0.5 * np.sqrt(np.mean(error**2))),
        **{
            f"AUROC, {name}": mannwhitneyu(collect_scores(values), normal)[0] / len(seeds) ** 2
            for name, values in ANOMALIES.items()
        },
    }


def train_agent(method: str, steps: int, seed: int) -> PPO:
    env: VecEnv = VecMonitor(DummyVecEnv([make_arm] * _ENV_COUNT))
    env = VecCausalRep(env, seed=seed) if method == "effectwrap" else env
    torch.distributions.Distribution.set_default_validate_args(False)
    return PPO("MlpPolicy", env, n_steps=2048 // _ENV_COUNT, seed=seed, device="cpu").learn(steps)


def measure_agent(method: str, steps: int, seed: int) -> Result:
    model, result = train_agent(method, steps, seed), {}
    seeds = range(first := EVALUATION_SEED_OFFSET + _EPISODE_COUNT * seed, first + _EPISODE_COUNT)
    if method == "effectwrap":
        fit_estimator(model, make_arm, seed=seed, progress=False)
        result["diagnostics"] = measure_diagnostics(StandalonePolicy(model), seeds)
    policy = StandalonePolicy(model)
    returns = {x: float(np.mean([run_episode(policy, s, x) for s in seeds])) for x in CONDITIONS}
    return result | {"returns": returns}


def build_tables(results_directory: Path) -> Tables:
    runs = [load_results(results_directory, NAME, method=method) for method in METHODS]
    return_rows = [
        [name, *(format_mean((run["returns"][name] for run in each), 1) for each in runs)]
        for name in CONDITIONS
    ]
    diagnostics = [run["diagnostics"] for run in runs[1]]
    rows = [[name, format_mean(each[name] for each in diagnostics)] for name in diagnostics[0]]
    header = [f"{method} [{len(each)}]" for method, each in zip(METHODS, runs, strict=True)]
    return {
        "control-loop": format_table(["Condition", *header], return_rows),
        "diagnostics": format_table(["Measure", header[1]], rows),
    }


def main() -> None:
    parser = build_parser(__doc__, seed_count=3)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    options = parser.parse_args()
    run_grid(NAME, measure_agent, options, method=options.methods, steps=[100_000])


if __name__ == "__main__":
    main()
