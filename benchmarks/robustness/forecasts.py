"""CF_model's held-out error on Pendulum with random mass, length and gravity."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.intervals import format_mean
from benchmarks.runner import EVALUATION_SEED_OFFSET, Result, build_parser, load_results, run_grid
from benchmarks.tables import Tables, format_table
from effectwrap import CausalRepWrapper, InterventionCurriculum, freeze, make

HELD_OUT_EPISODES = 200
CONTEXT_STEPS = 50
HORIZONS = (8, 30)


def measure_forecasts(steps: int, seed: int) -> Result:
    """Train online under random actions, then forecast new episodes with new physics."""
    env = CausalRepWrapper(InterventionCurriculum(make("Pendulum-v1")), seed=seed)
    env.action_space.seed(seed)
    env.reset(seed=seed)
    for _ in range(steps):
        if env.step(env.action_space.sample())[3]:
            env.reset()
    freeze(env)
    result: Result = {}
    for name, context_steps in (("informed", CONTEXT_STEPS), ("blind", 0)):
        errors = [
            _compute_errors(env, EVALUATION_SEED_OFFSET * (seed + 1) + episode, context_steps)
            for episode in range(HELD_OUT_EPISODES)
        ]
        for predictor, step_errors in zip(("model", "copy"), np.mean(errors, 0), strict=True):
            result[f"{name}_{predictor}"] = {
                str(horizon): step_errors[:horizon].mean() for horizon in HORIZONS
            }
    return result


def _compute_errors(env: CausalRepWrapper, seed: int, context_steps: int) -> Any:
    """Return the squared error at each step, for the model and for repeating the first frame."""
    pendulum: Any = env.unwrapped
    env.action_space.seed(seed)
    actions = [env.action_space.sample() for _ in range(CONTEXT_STEPS + max(HORIZONS))]
    env.reset(seed=seed)
    for action in actions[:CONTEXT_STEPS]:
        first_frame = env.step(action)[0][:3]
    if not context_steps:
        # Keep the physics and state, but reset the representation's episode state.
        env.component.on_episode_start(
            np.zeros(1, int), env.component.layout.read_each([first_frame])
        )
    predicted = env.predict(actions[CONTEXT_STEPS:])
    actual = np.array([pendulum.step(action)[0] for action in actions[CONTEXT_STEPS:]])
    return [
        np.square(prediction - actual).mean(1, dtype=float)
        for prediction in (predicted, first_frame)
    ]


def build_tables(results_directory: Path) -> Tables:
    runs = load_results(results_directory, "pendulum_prediction")
    predictors = {
        "Copy the first frame": "informed_copy",
        "CF_model, representation wiped": "blind_model",
        f"CF_model, after watching {CONTEXT_STEPS} steps": "informed_model",
    }
    rows = [
        [label, *(format_mean((run[key][str(horizon)] for run in runs), 3) for horizon in HORIZONS)]
        for label, key in predictors.items()
    ]
    return {
        "pendulum": format_table(
            ["Predictor", *(f"MSE over {horizon} steps" for horizon in HORIZONS)], rows
        )
    }


def main() -> None:
    parser = build_parser(__doc__, seed_count=3)
    parser.add_argument("--steps", type=int, default=50_000)
    options = parser.parse_args()
    run_grid("pendulum_prediction", measure_forecasts, options, steps=[options.steps])


if __name__ == "__main__":
    main()
