"""The tasks, their budgets, and which of them were used for tuning."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from benchmarks.distractor_env import DistractorEnv
from benchmarks.exploration.agents import ROLLOUT_STEPS
from benchmarks.exploration.minigrid_envs import make_minigrid
from benchmarks.exploration.variants import (
    KEYDOOR_REWARDS,
)
from effectwrap import make
from effectwrap.core.types import Env

TV_SUFFIX = "+TV"


@dataclass(frozen=True)
class Task:
    """An env with a budget of steps."""

    make_env: Callable[[], Env]
    steps: int
    best_return: float
    """The approximate optimal return, by which scores are normalized before pooling."""
    agent: Literal["mlp", "cells", "cnn", "sac"] = "mlp"
    has_distractors: bool = False
    is_cheap: bool = False
    """Whether every method runs on this task."""
    rollout_steps: int = ROLLOUT_STEPS

    @property
    def algorithm(self) -> str:
        return "SAC" if self.agent == "sac" else "PPO"


def _build_minigrid_tasks(
    name: str, version: int, steps: int, best_return: float, **options: Any
) -> dict[str, Task]:
    make_env = partial(make_minigrid, f"{name}-v{version}")
    task = Task(make_env, steps, best_return, "cells", **options)
    return {
        name: task,
        name + TV_SUFFIX: replace(task, make_env=partial(make_env, tv=True), has_distractors=True),
    }


TASKS = {
    "KeyDoor": Task(partial(make, "KeyDoor"), 250_000, 1, has_distractors=True, is_cheap=True),
    **_build_minigrid_tasks("DoorKey-8x8", 0, 120_000, 0.97, is_cheap=True),
    # The literature uses version 0, which is harder: despite its name, it has six rooms.
    **_build_minigrid_tasks("MultiRoom-N4-S5", 0, 150_000, 0.75, is_cheap=True),
    "MountainCar": Task(
        partial(DistractorEnv, "MountainCarContinuous-v0"),
        40_000,
        95,
        "sac",
        has_distractors=True,
        is_cheap=True,
    ),
    "KeyDoor-pixels": Task(
        partial(make, "KeyDoor", observation="pixels"), 250_000, 1, "cnn", has_distractors=True
    ),
    **_build_minigrid_tasks("KeyCorridorS3R3", 0, 500_000, 0.9),
    # Episodes last 2,560 steps, so short rollouts are highly correlated and PPO drifts.
    **_build_minigrid_tasks("DoorKey-16x16", 0, 600_000, 0.98, rollout_steps=512),
    "SparseClusters": Task(partial(make, "SparseClusters", observation="symbolic"), 2_000_000, 6),
}
"""The tasks that need exploration."""

VARIANTS = {
    f"KeyDoor-{name}": Task(make_maze, 100_000, 1, has_distractors=True)
    for name, make_maze in KEYDOOR_REWARDS.items()
}
"""Other rewards. They are scored by success rate."""

ALL_TASKS = TASKS | VARIANTS

SWEEP_TASKS = ("KeyDoor", "DoorKey-8x8", "MultiRoom-N4-S5", "MountainCar")
"""The tasks on which each method's scale is selected."""
