"""Two continuous tasks under SAC, with and without distractors: the bonus and a state count."""

from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.distractor_env import DistractorEnv
from benchmarks.exploration import suite
from benchmarks.exploration.agents import EpisodeRecorder, build_agent, build_vec_env
from benchmarks.exploration.methods import EFFECTWRAP, NO_BONUS
from benchmarks.exploration.summary import compute_final_return
from benchmarks.intervals import format_mean_and_count
from benchmarks.runner import Result, build_parser, load_results, run_cells
from benchmarks.tables import Tables, format_table
from effectwrap import BlamedStep
from effectwrap.core.types import Array
from effectwrap.sb3 import VecControlledEffectBonus

NAME, COUNT = "exploration_continuous", "state count"
BIN_WIDTHS = {
    "PointMaze-Corners": (0.125, 0.125, np.inf, np.inf),  # half a cell of the maze; no velocity
    "MountainCarContinuous": (0.1, 0.01),
}
_DISTRACTOR_BIN_WIDTH = 1.0


class StateCount:
    """1 / sqrt(count) of the observation, on a grid that was chosen for the task."""

    def __init__(self, bin_widths: tuple[float, ...]) -> None:
        self._bin_widths = bin_widths
        self._counts: Counter[tuple[float, ...]] = Counter()

    def compute_novelty(self, step: BlamedStep, learn: bool) -> Array:
        padding = 0, step.observations.shape[1] - len(self._bin_widths)
        widths = np.pad(self._bin_widths, padding, constant_values=_DISTRACTOR_BIN_WIDTH)
        cells = list(map(tuple, np.rint(step.observations / widths).tolist()))
        self._counts.update(cells if learn else ())
        return np.array([max(self._counts[cell], 1) ** -0.5 for cell in cells])


def measure_run(task: str, distractors: bool, method: str, seed: int) -> Result:
    """Train one agent, and return its learning curve of task return."""
    spec, recorder = suite.TASKS[task], EpisodeRecorder()
    make_env = partial(DistractorEnv, spec.make_env) if distractors else spec.make_env
    count = {"novelty": StateCount(BIN_WIDTHS[task]), "blame": "none"}
    settings = count if method == COUNT else {}
    env = VecControlledEffectBonus(build_vec_env(make_env, spec.agent), settings, seed=seed)
    build_agent(spec.agent, env, seed).learn(spec.steps, recorder)
    return {"curve": recorder.compute_curve(spec.steps)}


def build_tables(results_directory: Path) -> Tables:
    rows = []
    for task in BIN_WIDTHS:
        for distractors in (False, True):
            rows.append([task * (not distractors), "yes" if distractors else "no"])
            for method in (EFFECTWRAP, COUNT, NO_BONUS):
                criteria = {"task": task, "method": method}
                runs = load_results(results_directory, NAME, distractors=distractors, **criteria)
                if not distractors:
                    runs += load_results(results_directory, suite.NAME, **criteria)
                returns = list(map(compute_final_return, runs))
                digits = 2 * (suite.TASKS[task].score_range[1] == 1)
                rows[-1].append(format_mean_and_count(returns, digits) if runs else "")
    return {"continuous": format_table(["Task", "Distractors", EFFECTWRAP, COUNT, NO_BONUS], rows)}


def main() -> None:
    options = build_parser(__doc__, seed_count=3).parse_args()
    cells = [
        {"task": task, "distractors": distractors, "method": method, "seed": seed}
        for seed in options.seeds
        for task in BIN_WIDTHS
        # The suite has the other runs without distractors.
        for distractors, method in ((False, COUNT), (True, COUNT), (True, EFFECTWRAP))
    ]
    run_cells(NAME, measure_run, options, cells)


if __name__ == "__main__":
    main()
