"""Each trained wrapper's time and memory under a learner that costs nothing: random actions."""

import time
import tracemalloc
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.runner import Result, build_parser, filter_results, load_results, run_grid
from benchmarks.stopwatch import Stopwatch
from benchmarks.tables import Tables, format_table
from effectwrap import CausalRepWrapper, ControlledEffectBonus, make, save, vector
from effectwrap.core.types import Action, Array, Info, Space
from effectwrap.envs.atari import import_ale
from effectwrap.sb3 import VecCausalRep, VecControlledEffectBonus

NAME = "throughput"
GAMES = {"MZR": "montezuma_revenge", "MsPacman": "ms_pacman"}
TASKS = ("Hopper-v5", "KeyDoor", *GAMES)
WRAPPERS: dict[str, dict[str, Any]] = {
    "bonus": {
        "single": ControlledEffectBonus,
        "sb3": VecControlledEffectBonus,
        "vector": vector.ControlledEffectBonus,
    },
    "representation": {
        "single": CausalRepWrapper,
        "sb3": VecCausalRep,
        "vector": vector.CausalRepWrapper,
    },
}
ENV_COUNT = 64
CASES = (("single", 1), *product(("sb3", "vector"), (1, ENV_COUNT, 1024)))
_TRAINING_STEPS, _GAME_TRAINING_STEPS = 32_000, 128_000
_RECORDING_LENGTH = 64  # steps of each env, which are also one episode of the playback
_MIN_TIMED_CALLS, _MIN_TIMED_STEPS = 8, 2048


class PlaybackEnv(gym.Env[Array, Any]):
    """Replays one env's recorded observations, so that 1,024 envs need no emulators."""

    def __init__(self, spaces: tuple[Space, Space], observations: Array) -> None:
        self.observation_space, self.action_space = spaces
        self._observations, self._index = observations, 0

    def reset(self, **_: Any) -> tuple[Array, Info]:
        self._index = 0
        return self._observations[0], {}

    def step(self, action: Action) -> tuple[Array, float, bool, bool, Info]:
        self._index += 1
        is_last = self._index == len(self._observations) - 1
        return self._observations[self._index], 0.0, False, is_last, {}


class LayerTimer:
    """The CPU and wall time that a wrapper's `step` takes, without that of its inner env."""

    def __init__(self, wrapper: Any, inner_env: Any) -> None:
        self._stopwatches = Stopwatch(), Stopwatch(time.perf_counter)
        method = "step_wait" if isinstance(inner_env, DummyVecEnv) else "step"
        for stopwatch, (name, env) in product(
            self._stopwatches, {"outer": wrapper, "inner": inner_env}.items()
        ):
            vars(env)[method] = stopwatch.wrap_function(name, getattr(env, method))

    def get_microseconds(self, step_count: int) -> dict[str, float]:
        """Return the times per transition."""
        cpu, wall = (stopwatch.seconds for stopwatch in self._stopwatches)
        seconds = cpu["outer"] - cpu["inner"], wall["outer"] - wall["inner"], cpu["inner"]
        names = "cpu", "wall", "env"
        return {n: round(1e6 * s / step_count, 1) for n, s in zip(names, seconds, strict=True)}


def measure_throughput(task: str, wrapper: str, seed: int) -> Result:
    """Train on 64 real envs, timing the last quarter. Then time each form on a recording."""
    real_envs: Any = SyncVectorEnv([partial(make, task)] * ENV_COUNT) if task not in GAMES else None
    real_envs = real_envs or import_ale().vector_env.AtariVectorEnv(
        GAMES[task], ENV_COUNT, num_threads=1
    )
    options = {"seed": seed} | ({"frame_stack": 4} if task in GAMES else {})
    env = WRAPPERS[wrapper]["vector"](real_envs, **options)
    steps = _GAME_TRAINING_STEPS if task in GAMES and wrapper == "bonus" else _TRAINING_STEPS
    recording: deque[tuple[Array, Array]] = deque(maxlen=_RECORDING_LENGTH)

    def step_and_record(actions: Array) -> Any:
        result = step_real_envs(actions)
        recording.append((result[0].copy(), actions))
        return result

    step_real_envs, real_envs.step = real_envs.step, step_and_record
    env.reset(seed=seed)
    env.action_space.seed(seed)
    for index in range(call_count := steps // ENV_COUNT):
        if index == call_count * 3 // 4:
            timer = LayerTimer(env, real_envs)
        env.step(env.action_space.sample())
    results = {"real": timer.get_microseconds(steps // 4)}
    observations, actions = (np.stack(field, 1) for field in zip(*recording, strict=True))
    spaces = real_envs.single_observation_space, real_envs.single_action_space
    with TemporaryDirectory() as directory:
        save(env, path := Path(directory, "trained.safetensors"))
        for form, env_count in CASES:
            wrap = partial(WRAPPERS[wrapper][form], checkpoint=path, **options)
            rows = np.arange(env_count) % ENV_COUNT
            builders = [partial(PlaybackEnv, spaces, observations[row]) for row in rows]
            results[f"{form} {env_count}"] = _time_playback(form, wrap, builders, actions[rows])
    return results


def _time_playback(
    form: str, wrap: Callable[[Any], Any], builders: list[Any], actions: Array
) -> dict[str, float]:
    constructors: dict[str, Any] = {"sb3": DummyVecEnv, "vector": SyncVectorEnv}
    inner_env = builders[0]() if form == "single" else constructors[form](builders)
    # A vector env spends a step on each reset, and SB3's does not.
    period, env_count = _RECORDING_LENGTH - (form != "vector"), len(builders)

    def take_steps(start: int, count: int) -> None:
        for index in range(start, start + count):
            batch = actions[:, (index % period + 1) % _RECORDING_LENGTH]
            if form != "single":
                env.step(batch)
            elif env.step(batch[0])[3]:
                env.reset()

    tracemalloc.start()
    (env := wrap(inner_env)).reset()
    take_steps(0, 2)
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    # Updates resume once the replay buffer has refilled, and the first steps are unbatched.
    take_steps(2, untimed_count := max(_MIN_TIMED_STEPS // env_count, 14))
    timer = LayerTimer(env, inner_env)
    take_steps(2 + untimed_count, count := max(_MIN_TIMED_STEPS // env_count, _MIN_TIMED_CALLS))
    return timer.get_microseconds(count * env_count) | {"megabytes": round(megabytes)}


def build_tables(results_directory: Path) -> Tables:
    runs, rows, real_rows = load_results(results_directory, NAME), [], []
    for wrapper, task in product(WRAPPERS, TASKS):
        for run in filter_results(runs, wrapper=wrapper, task=task):
            cases, real = [run[f"{form} {count}"] for form, count in CASES], run["real"]
            memory = f"{cases[-2]['megabytes']}, {cases[-1]['megabytes']}"
            rows.append([wrapper, task, *(f"{case['cpu']:.0f}" for case in cases), memory])
            times = (f"{real[name]:.0f}" for name in ("env", "cpu", "wall"))
            real_rows.append([wrapper, task, *times, f"{real['cpu'] / real['env']:.0%}"])
    header = ["Wrapper", "Task", *(f"{form}, {count:,}" for form, count in CASES), "MB"]
    real_header = ["Wrapper", "Task", "Envs, CPU", "Wrapper, CPU", "Wrapper, wall", "Added"]
    return {
        "throughput": format_table(real_header, real_rows),
        "throughput-forms": format_table(header, rows),
    }


def main() -> None:
    parser = build_parser(__doc__, seed_count=1)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--wrappers", nargs="+", choices=WRAPPERS, default=list(WRAPPERS))
    options = parser.parse_args()
    run_grid(NAME, measure_throughput, options, task=options.tasks, wrapper=options.wrappers)


if __name__ == "__main__":
    main()
