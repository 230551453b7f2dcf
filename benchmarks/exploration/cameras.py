"""PPO's coverage and success under a moving camera, in ViZDoom's MyWayHome."""

from pathlib import Path

import numpy as np

from benchmarks.exploration.agents import EpisodeRecorder, build_agent, build_vec_env
from benchmarks.exploration.camera_envs import MyWayHome
from benchmarks.exploration.methods import select_device
from benchmarks.runner import Result, build_parser, load_results, run_grid
from benchmarks.tables import Tables, format_table
from effectwrap.sb3 import VecControlledEffectBonus

NAME = "camera_positions"


def measure_positions(method: str, steps: int, seed: int) -> Result:
    visited_cells: set[tuple[int, int]] = set()
    env = build_vec_env(lambda: MyWayHome(visited_cells), "cnn")
    env = VecControlledEffectBonus(env, seed=seed) if method == "effectwrap" else env
    recorder = EpisodeRecorder(record_success=True)
    build_agent("cnn", env, seed, select_device("cnn")).learn(steps, recorder)
    env.close()
    return {"positions": len(visited_cells), "curve": recorder.compute_curve(steps)}


def build_tables(results_directory: Path) -> Tables:
    rows = [
        [run["method"], run["positions"], f"{np.mean(run['curve'][-4:]):.2f}"]
        for run in load_results(results_directory, NAME)
    ]
    return {"camera-positions": format_table(["Bonus", "Positions", "Final success"], rows)}


def main() -> None:
    parser, methods = build_parser(__doc__, seed_count=1), ("effectwrap", "none")
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    options = parser.parse_args()
    run_grid(NAME, measure_positions, options, method=options.methods, steps=[200_000])


if __name__ == "__main__":
    main()
