"""The CPU time that each wrapper adds to SB3's default PPO, by task and env count."""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import gymnasium as gym
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.intervals import format_mean
from benchmarks.runner import (
    Result,
    build_parser,
    load_results,
    run_cells,
)
from benchmarks.stopwatch import Stopwatch
from benchmarks.tables import Tables, format_table
from effectwrap import InterventionCurriculum, make
from effectwrap.core.types import Env
from effectwrap.sb3 import VecAdaptiveCurriculum, VecCausalRep, VecControlledEffectBonus

NAME = "overhead"
ROLLOUT_STEPS = 2048
"""SB3's default, divided among the envs so that PPO's cost per step is constant."""
TASKS: dict[str, tuple[Callable[[], Env], int]] = {
    "CartPole": (partial(make, "CartPole-v1"), 25 * ROLLOUT_STEPS),
    "Humanoid": (partial(make, "Humanoid-v5"), 25 * ROLLOUT_STEPS),
    "KeyDoor": (partial(make, "KeyDoor"), 25 * ROLLOUT_STEPS),
}
ENV_COUNTS = (1, 8)
WRAPPER_LABELS = {
    "draws": "InterventionCurriculum",
    "adaptive": "AdaptiveCurriculum",
    "bonus": "The bonus",
    "representation": "The representation",
}


def measure_overhead(task: str, envs: int, steps: int, seed: int) -> Result:
    """Return the exclusive CPU seconds of each wrapper in one stack, and of PPO with the envs."""
    stopwatch = Stopwatch()

    def patch_env(name: str, env: Env) -> Env:
        vars(env).update(
            {
                method: stopwatch.wrap_function(name, getattr(env, method))
                for method in ("step", "reset")
            }
        )
        return env

    def make_env() -> Env:
        # Action noise is applied at every step, so this also times a per-step intervention.
        variables = "action_noise" if task.startswith("KeyDoor") else None
        return patch_env(
            "draws", InterventionCurriculum(patch_env("env", TASKS[task][0]()), variables)
        )

    sub_envs = DummyVecEnv([make_env] * envs)
    adaptive = VecAdaptiveCurriculum(sub_envs)
    bonus = VecControlledEffectBonus(adaptive, seed=seed)
    representation = VecCausalRep(bonus, seed=seed)
    stopwatch.patch_layers(
        vec=sub_envs, adaptive=adaptive, bonus=bonus, representation=representation
    )
    is_flat = isinstance(representation.observation_space, gym.spaces.Box)
    policy = "MlpPolicy" if is_flat else "MultiInputPolicy"
    model = PPO(policy, representation, n_steps=ROLLOUT_STEPS // envs, seed=seed, device="cpu")
    stopwatch.wrap_function("all", model.learn)(steps)
    inclusive_seconds = stopwatch.seconds
    inner_layers = {
        "draws": "env",
        "adaptive": "vec",
        "bonus": "adaptive",
        "representation": "bonus",
    }
    exclusive_seconds = {
        name: inclusive_seconds[name] - inclusive_seconds[inner]
        for name, inner in inner_layers.items()
    }
    exclusive_seconds["ppo"] = inclusive_seconds["all"] - sum(exclusive_seconds.values())
    return {name: round(seconds, 3) for name, seconds in exclusive_seconds.items()}


def build_tables(results_directory: Path) -> Tables:
    rows = []
    for task, env_count in product(TASKS, ENV_COUNTS):
        if runs := load_results(results_directory, NAME, task=task, envs=env_count):
            row = [task, env_count, format_mean(1e3 * run["ppo"] / run["steps"] for run in runs)]
            for wrapper in WRAPPER_LABELS:
                row.append(format_mean((100 * run[wrapper] / run["ppo"] for run in runs), 0) + "%")
            rows.append(row)
    header = ["Task", "Envs", "PPO and the env, ms a step", *WRAPPER_LABELS.values()]
    return {NAME: format_table(header, rows)}


def main() -> None:
    parser = build_parser(__doc__, seed_count=1)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()
    cells = [
        {"task": task, "envs": envs, "steps": TASKS[task][1], "seed": seed}
        for seed in options.seeds
        for task in options.tasks
        for envs in ENV_COUNTS
    ]
    run_cells(NAME, measure_overhead, options, cells)


if __name__ == "__main__":
    main()
