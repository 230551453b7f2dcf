"""Scores the blame mask against exact delayed ground truth."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.exploration.agents import ENV_COUNT, build_vec_env
from benchmarks.intervals import format_mean
from benchmarks.runner import (
    EVALUATION_SEED_OFFSET,
    Result,
    build_parser,
    load_results,
    run_cells,
)
from benchmarks.tables import Tables, format_table
from effectwrap import ControlledEffectBonus, make
from effectwrap.core.types import Env
from effectwrap.evaluation import delayed_truth
from effectwrap.sb3 import VecControlledEffectBonus
from effectwrap.wrappers.stack.persistence import get_state_dicts, load_state_dicts

NAME = "delayed_blame"
TASKS: dict[str, tuple[Callable[[], Env], int]] = {
    **{
        game.removeprefix("ALE/"): (partial(make, game, repeat_action_probability=0.0), 120_000)
        for game in ("MZR", "ALE/SpaceInvaders", "ALE/DemonAttack")
    },
    "Kickball": (partial(make, "Kickball"), 30_000),
}
MASK_LABELS = {
    "paid": "Delayed blame",
    "one_step": "One-step blame",
    "changed": "Every change",
}
_SCORED_STEPS = 600


def measure_delayed_blame(task: str, steps: int, seed: int) -> Result:
    """Train online on random actions. The scored steps start from that state, and keep learning."""
    make_env = TASKS[task][0]
    trained_env = VecControlledEffectBonus(build_vec_env(make_env, "cnn"), seed=seed)
    trained_env.seed(seed)
    trained_env.reset()
    action_count = int(getattr(trained_env.action_space, "n", 0))
    rng = np.random.default_rng(seed)
    for actions in rng.integers(action_count, size=(steps // ENV_COUNT, ENV_COUNT)):
        trained_env.step(actions)

    env = ControlledEffectBonus(make_env(), record=True)
    load_state_dicts(env, get_state_dicts(trained_env))
    return _score_masks(env, _SCORED_STEPS, EVALUATION_SEED_OFFSET + seed)


def _score_masks(env: ControlledEffectBonus, steps: int, seed: int) -> Result:
    totals = np.zeros((len(MASK_LABELS), 2))
    for step in delayed_truth(env, steps, seed=seed):
        one_step_mask = env.explain(step.observation, step.action, step.next_observation).mask
        masks, truth = (step.info["blame"], one_step_mask, step.changed), step.controlled
        totals += [(2 * (mask & truth).sum(), mask.sum() + truth.sum()) for mask in masks]
    return dict(zip(MASK_LABELS, (totals[:, 0] / totals[:, 1]).round(4).tolist(), strict=True))


def build_tables(results_directory: Path) -> Tables:
    rows = [
        [f"{task} [{len(runs)}]", *(format_mean(run[mask] for run in runs) for mask in MASK_LABELS)]
        for task in TASKS
        if (runs := load_results(results_directory, NAME, task=task))
    ]
    return {"delayed-blame": format_table(["Env [seeds]", *MASK_LABELS.values()], rows)}


def main() -> None:
    parser = build_parser(__doc__, seed_count=1)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()
    cells = [
        {"task": task, "steps": TASKS[task][1], "seed": seed}
        for seed in options.seeds
        for task in options.tasks
    ]
    run_cells(NAME, measure_delayed_blame, options, cells)


if __name__ == "__main__":
    main()
