"""How well a linear probe decodes hidden variables, after online training with the defaults."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.exploration.agents import ENV_COUNT, build_vec_env
from benchmarks.intervals import format_mean
from benchmarks.robustness.arm import make_arm
from benchmarks.robustness.oracle_regression import compute_oracle_r2
from benchmarks.runner import (
    EVALUATION_SEED_OFFSET,
    Result,
    build_parser,
    load_results,
    run_grid,
)
from benchmarks.tables import Tables, format_table
from effectwrap import InterventionCurriculum, Variable, load_actor, make
from effectwrap.core.types import Env
from effectwrap.evaluation import probe_variables
from effectwrap.sb3 import VecCausalRep

NAME = "variable_probes"
PROBE_STEPS = (3, 10, 30, 100)


@dataclass(frozen=True)
class Task:
    """An env and its jointly sampled variables. Actions are random unless `has_actor`."""

    env_id: str
    variables: Any = None
    options: tuple[tuple[str, Any], ...] = ()
    has_actor: bool = False
    has_oracle: bool = False

    def make_env(self) -> Env:
        if self.env_id == "Arm":
            return make_arm(has_velocities=False)
        env = make(self.env_id, **dict(self.options))
        return InterventionCurriculum(env, variables=self.variables)


_BLOCK_VARIABLES = Variable("block_mass", (0.015, 0.1)), Variable("floor_friction", (0.3, 0.8))
TASKS = {
    # The dynamics depend only on g / l and m * l**2, so only two variables are identifiable.
    "Pendulum": Task("Pendulum-v1", ["m", "g"]),
    # The dynamics are invariant to scaling both masses and the force by one factor.
    "CartPole": Task("CartPole-v1", ["masscart", "masspole", "length", "gravity"]),
    "Arm, angles only": Task("Arm"),
    "Acrobot": Task("Acrobot-v1"),
    "MountainCar": Task("MountainCar-v0"),
    "Hopper": Task("Hopper-v5", has_oracle=True),
    "HalfCheetah": Task("HalfCheetah-v5", options=(("max_episode_steps", 200),), has_oracle=True),
    "KeyDoor-pixels": Task("KeyDoor", options=(("observation", "pixels"),)),
    "Pushing": Task(
        "Pushing", _BLOCK_VARIABLES, (("max_episode_steps", max(PROBE_STEPS)),), has_actor=True
    ),
}


def measure_probes(task: str, steps: int, episodes: int, seed: int) -> Result:
    task_spec = TASKS[task]
    env = VecCausalRep(build_vec_env(task_spec.make_env, "mlp"), seed=seed)
    actor: Callable[[Any], Any] | None = (
        load_actor(task_spec.env_id) if task_spec.has_actor else None
    )
    env.seed(ENV_COUNT * seed)
    env.action_space.seed(seed)
    observations = env.reset()
    for _ in range(steps // ENV_COUNT):
        random_actions = np.array([env.action_space.sample() for _ in range(ENV_COUNT)])
        observations = env.step(actor(observations) if actor else random_actions)[0]
    report = probe_variables(
        task_spec.make_env,
        actor,
        steps=PROBE_STEPS,
        episodes=episodes,
        seed=seed + EVALUATION_SEED_OFFSET,
        trained=env,
        progress=False,
    )
    scores: Result = {}
    for key, untrained in (("ours", False), ("untrained", True)):
        accuracies = report.accuracy(untrained=untrained).items()
        metrics = report.r2(untrained=untrained) | {
            f"{name}, accuracy": accuracy for name, accuracy in accuracies
        }
        scores[key] = {name: np.round(values, 4).tolist() for name, values in metrics.items()}
    if task_spec.has_oracle:
        scores["oracle"] = compute_oracle_r2(
            task_spec.make_env(), steps, episodes, max(PROBE_STEPS), seed
        )
    return scores


def build_tables(results_directory: Path) -> Tables:
    rows = []
    for task in TASKS:
        runs = load_results(results_directory, NAME, task=task)
        for index, name in enumerate(runs[0]["ours"] if runs else ()):
            trained, untrained = (
                np.array([run[key][name] for run in runs]) for key in ("ours", "untrained")
            )
            early_cells = (f"{round(score, 2) + 0.0:.2f}" for score in trained.mean(0)[:-1])
            last_cells = format_mean(trained[:, -1]), format_mean(untrained[:, -1])
            oracle = format_mean(run["oracle"][name] for run in runs) if "oracle" in runs[0] else ""
            label = f"{task} [{len(runs)}]" if index == 0 else ""
            rows.append([label, name, *early_cells, *last_cells, oracle])
    header = [
        "Task [seeds]",
        "Variable",
        *(f"Step {step}" for step in PROBE_STEPS),
        "Untrained",
        "Oracle",
    ]
    return {"variable-probes": format_table(header, rows)}


def main() -> None:
    parser = build_parser(__doc__, seed_count=3)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--episodes", type=int, default=300)
    options = parser.parse_args()
    axes = {"task": options.tasks, "steps": [options.steps], "episodes": [options.episodes]}
    run_grid(NAME, measure_probes, options, **axes)


if __name__ == "__main__":
    main()
