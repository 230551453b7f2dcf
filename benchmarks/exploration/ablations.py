"""Each rule of the bonus, removed in turn, on two unlike tasks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numba
import numpy as np
from numba.extending import is_jitted

from benchmarks.exploration import suite, tasks
from benchmarks.exploration.agents import EpisodeRecorder, build_agent, build_vec_env
from benchmarks.exploration.variants import DeepSea, RemoteTV, make_rescaled_car
from benchmarks.intervals import format_mean_and_count
from benchmarks.runner import Result, build_parser, load_results, run_cells
from benchmarks.tables import Tables, format_table
from effectwrap import make
from effectwrap.cen import vector_view
from effectwrap.core.types import Array, Env
from effectwrap.exploration import attribution, rewards
from effectwrap.exploration.episodic import EpisodicMemory
from effectwrap.exploration.rewards import RewardNormalizer
from effectwrap.sb3 import VecControlledEffectBonus

NAME = "exploration_ablations"
DEFAULT = "default"


def _make_penalized_lake() -> Env:
    """The goal pays 1, and a hole -1."""
    return make("FrozenLake8x8-v1", is_slippery=False, reward_schedule=(1, -1, 0))


TASKS: dict[str, tuple[Callable[[], Env], str, int]] = {
    **{
        name: (tasks.ALL_TASKS[name].make_env, tasks.ALL_TASKS[name].agent, steps)
        for name, steps in {
            "KeyDoor": 60_000,
            "KeyDoor-costs-1": 60_000,
            "KeyDoor-death": 80_000,
            "MultiRoom-N4-S5+TV": 80_000,
            "MountainCar": 24_000,
        }.items()
    },
    "KeyDoor-remote": (lambda: RemoteTV(make("KeyDoor")), "mlp", 60_000),
    "DeepSea-16": (partial(DeepSea, 16), "mlp", 50_000),
    "MountainCar-v0-rescaled": (make_rescaled_car, "mlp", 60_000),
    "CartPole": (partial(make, "CartPole-v1"), "mlp", 50_000),
    "PointMaze-Corners": (suite.TASKS["PointMaze-Corners"].make_env, "sac", 40_000),
    "FrozenLake-penalty": (_make_penalized_lake, "mlp", 50_000),
    "InvertedPendulum": (partial(make, "InvertedPendulum-v5"), "mlp", 50_000),
}
"""Each task's env, agent and steps. The budgets end while the default is still improving."""
_SUCCESS_TASKS = {*tasks.VARIANTS, "KeyDoor-remote", "DeepSea-16", "MountainCar-v0-rescaled"}
_fit_baseline = rewards._fit_baseline


def _fit_zero_baseline(sample: Array) -> tuple[float, float, bool]:
    return 0, *_fit_baseline(sample)[1:]


def _fit_without_control_cost(sample: Array) -> tuple[float, float, bool]:
    baseline, _, is_dense = _fit_baseline(sample)
    return baseline, 0, is_dense


def _compute_constant_scale(normalizer: RewardNormalizer, _: int) -> float:
    return rewards.DEFAULT_SCALE * normalizer.goal_value


def _accept_every_state(_: object, envs: Array, *__: object, **___: object) -> Array:
    return np.ones(len(envs), bool)


@dataclass(frozen=True)
class Ablation:
    """Removes a rule through `settings`, or by replacing an attribute: (owner, name, value)."""

    tasks: tuple[str, str]
    replacement: tuple[Any, str, Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)


_MAZE_AND_CAR = "KeyDoor", "MountainCar"
_ROOMS_AND_CAR = "MultiRoom-N4-S5+TV", "MountainCar"
ABLATIONS = {
    "baseline": Ablation(
        ("KeyDoor-costs-1", "MountainCar-v0-rescaled"),
        (rewards, "_fit_baseline", _fit_zero_baseline),
    ),
    "control cost": Ablation(
        ("DeepSea-16", "MountainCar"), (rewards, "_fit_baseline", _fit_without_control_cost)
    ),
    "survival": Ablation(
        ("CartPole", "InvertedPendulum"), (RewardNormalizer, "pays_for_survival", False)
    ),
    "SAC's factor": Ablation(
        ("PointMaze-Corners", "MountainCar"), (RewardNormalizer, "goal_value", 1.0)
    ),
    "death's unit": Ablation(
        ("KeyDoor-death", "FrozenLake-penalty"), (rewards, "_DEATHS_PER_GOAL", 1)
    ),
    "decay": Ablation(_MAZE_AND_CAR, (RewardNormalizer, "compute_scale", _compute_constant_scale)),
    "final bonus": Ablation(
        _MAZE_AND_CAR,
        (RewardNormalizer, "compute_final_bonuses", lambda _, __, bonuses, ___: bonuses),
    ),
    "new in the episode": Ablation(
        _ROOMS_AND_CAR, (EpisodicMemory, "record_visits", _accept_every_state)
    ),
    "wide bins": Ablation(
        ("PointMaze-Corners", "MountainCar"), (vector_view, "_STEPS_PER_SCALE", 0)
    ),
    "warm-up": Ablation(_MAZE_AND_CAR, (attribution, "_MIN_BLAMED_STEPS", 0)),
    "unlearned changes": Ablation(_MAZE_AND_CAR, (attribution, "_MAX_UNLEARNED_EXAMPLES", 0)),
    "credit": Ablation(_ROOMS_AND_CAR, (attribution, "_MIN_CREDIT", -2.0)),
    "noise": Ablation(
        ("KeyDoor-remote", "MultiRoom-N4-S5+TV"), (attribution, "_MIN_REPEAT_RATE", 0.0)
    ),
    "delayed blame": Ablation(_MAZE_AND_CAR, settings={"max_lag": 0}),
}


@contextmanager
def replace_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Numba freezes constants, so a module is also recompiled, without its disk cache."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(owner, name, value))
        for key, function in list(vars(owner).items()) if owner in (attribution, rewards) else ():
            if is_jitted(function):
                compiled = numba.njit(error_model="numpy")(function.py_func)
                stack.enter_context(patch.object(owner, key, compiled))
        yield


def measure_run(task: str, rule: str, steps: int, seed: int) -> Result:
    """Train one agent without `rule`, and return its learning curve of task return."""
    make_env, agent, _ = TASKS[task]
    ablation, recorder = ABLATIONS.get(rule), EpisodeRecorder(record_success=task in _SUCCESS_TASKS)
    with ExitStack() as stack:
        if ablation and ablation.replacement:
            stack.enter_context(replace_attribute(*ablation.replacement))
        settings = ablation.settings if ablation else {}
        env = VecControlledEffectBonus(build_vec_env(make_env, agent), settings, seed=seed)
        build_agent(agent, env, seed).learn(steps, recorder)
    return {"curve": recorder.compute_curve(steps)}


def build_tables(results_directory: Path) -> Tables:
    def format_score(task: str, rule: str) -> str:
        runs = load_results(results_directory, NAME, task=task, rule=rule)
        scores = [float(np.mean(run["curve"][-5:])) for run in runs]
        return format_mean_and_count(scores, 0 if max(scores) > 2 else 2) if runs else ""

    rows = [
        [rule * (index == 0), task, format_score(task, DEFAULT), format_score(task, rule)]
        for rule, ablation in ABLATIONS.items()
        for index, task in enumerate(ablation.tasks)
    ]
    return {"rule-ablations": format_table(["Rule", "Task", "With it", "Without it"], rows)}


def main() -> None:
    parser = build_parser(__doc__, seed_count=3)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    options = parser.parse_args()
    cells = [
        {"task": task, "rule": rule, "steps": TASKS[task][2], "seed": seed}
        for seed in options.seeds
        for task in options.tasks
        for rule in (DEFAULT, *(name for name, each in ABLATIONS.items() if task in each.tasks))
    ]
    run_cells(NAME, measure_run, options, cells)


if __name__ == "__main__":
    main()
