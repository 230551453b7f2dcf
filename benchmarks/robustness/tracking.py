"""How quickly the representation tracks a variable that changes mid-episode."""

from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.intervals import format_mean
from benchmarks.runner import Result, build_parser, load_results, run_grid
from benchmarks.tables import Tables, format_table
from effectwrap import CausalRepWrapper, InterventionCurriculum, Stage, Variable, freeze, make

NAME = "tracking"
TASKS = {"Pendulum-v1": "m"}
VALUE_BEFORE, VALUE_AFTER, CHANGE_STEP = 1.25, 0.75, 100
LAGS = (0, 10, 20, 30, 100)
CALIBRATION_EPISODES, TEST_EPISODES = 60, 20


def measure_tracking(task: str, drift: float | None, steps: int, seed: int) -> Result:
    """Fit a linear readout on episodes with a constant value, and apply it after a change."""
    name, length = TASKS[task], CHANGE_STEP + max(LAGS)
    curriculum = InterventionCurriculum(make(task, max_episode_steps=length), variables=[name])
    env = CausalRepWrapper(curriculum, {} if drift is None else {"drift": drift}, seed=seed)
    env.reset(seed=seed)
    env.action_space.seed(seed)

    def collect_episode() -> tuple[float, np.ndarray]:
        sampled_value = env.reset()[1]["intervention"][name]
        representations = [env.step(env.action_space.sample())[0][-16:] for _ in range(length)]
        return sampled_value, np.column_stack([representations, np.ones(length)])

    for _ in range(steps // length):
        collect_episode()
    freeze(env)
    values, episodes = zip(*(collect_episode() for _ in range(CALIBRATION_EPISODES)), strict=True)
    late_features = np.array(episodes)[:, CHANGE_STEP:]
    weights = np.linalg.lstsq(
        np.vstack([*late_features]), np.repeat(values, max(LAGS)), rcond=1e-3
    )[0]
    initial_variable, changed_variable = (
        Variable(name, (value, value)) for value in (VALUE_BEFORE, VALUE_AFTER)
    )
    curriculum.set_stages([Stage(initial_variable), Stage(changed_variable, step=CHANGE_STEP)])
    estimates = np.mean([collect_episode()[1] @ weights for _ in range(TEST_EPISODES)], 0)
    return {"readings": [round(estimates[CHANGE_STEP - 1 + lag], 3) for lag in LAGS]}


def build_tables(results_directory: Path) -> Tables:
    rows = []
    for task, drift in product(TASKS, (None, 0)):
        if runs := load_results(results_directory, NAME, task=task, drift=drift):
            label = f"{task}, `{TASKS[task]}` [{len(runs)}]"
            estimates = map(format_mean, np.transpose([run["readings"] for run in runs]))
            rows.append([label, "default" if drift is None else "0", *estimates])
    return {
        NAME: format_table(["Task [seeds]", "`drift`", *(f"{lag} steps on" for lag in LAGS)], rows)
    }


def main() -> None:
    options = build_parser(__doc__, seed_count=3).parse_args()
    run_grid(NAME, measure_tracking, options, task=list(TASKS), drift=[None, 0], steps=[20_000])


if __name__ == "__main__":
    main()
