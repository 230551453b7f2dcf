"""KeyDoor under SB3's default PPO and DQN, on one env, with and without the bonus."""

from pathlib import Path

from stable_baselines3 import DQN, PPO

from benchmarks.exploration.agents import EpisodeRecorder
from benchmarks.exploration.methods import EFFECTWRAP, NO_BONUS
from benchmarks.exploration.summary import compute_final_return
from benchmarks.intervals import format_mean_and_count
from benchmarks.runner import Result, build_parser, load_results, run_grid
from benchmarks.tables import Tables, format_table
from effectwrap import ControlledEffectBonus, make

NAME = "exploration_default_agents"
_ALGORITHMS: dict[str, type[PPO | DQN]] = {"PPO": PPO, "DQN": DQN}
_METHODS = EFFECTWRAP, NO_BONUS


def measure_run(algorithm: str, method: str, steps: int, seed: int) -> Result:
    """Train one agent, and return its learning curve of task return."""
    env, recorder = make("KeyDoor"), EpisodeRecorder()
    env = ControlledEffectBonus(env, seed=seed) if method == EFFECTWRAP else env
    _ALGORITHMS[algorithm]("MlpPolicy", env, seed=seed, device="cpu").learn(steps, recorder)
    return {"curve": recorder.compute_curve(steps)}


def build_tables(results_directory: Path) -> Tables:
    rows = []
    for algorithm in _ALGORITHMS:
        groups = (
            load_results(results_directory, NAME, algorithm=algorithm, method=m) for m in _METHODS
        )
        returns = [list(map(compute_final_return, runs)) for runs in groups]
        rows.append([algorithm, *(format_mean_and_count(x, 2) if x else "" for x in returns)])
    return {"default-agents": format_table(["Algorithm", *_METHODS], rows)}


def main() -> None:
    options = build_parser(__doc__, seed_count=3).parse_args()
    run_grid(
        NAME, measure_run, options, algorithm=list(_ALGORITHMS), method=_METHODS, steps=[100_000]
    )


if __name__ == "__main__":
    main()
