"""Montezuma's Revenge: cells visited, score, and the CPU time that each bonus adds to PPO."""

import functools
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecMonitor

from benchmarks.exploration.agents import (
    BIN_COUNT,
    ENV_COUNT,
    ROLLOUT_STEPS,
    EpisodeRecorder,
    build_agent,
    build_vec_env,
)
from benchmarks.exploration.methods import EFFECTWRAP, NO_BONUS, apply_method, select_device
from benchmarks.exploration.plan import select_scale
from benchmarks.exploration.rlexplore import (
    RLEXPLORE_METHODS,
    RLeXploreCallback,
    RLeXploreObservations,
)
from benchmarks.runner import Result, build_parser, load_results, run_cells
from benchmarks.stopwatch import Stopwatch
from effectwrap import make
from effectwrap.core.types import Action, Env

NAME = "exploration_mzr"
METHODS = (EFFECTWRAP, "RND", "E3B", NO_BONUS)
OUTPUT_DIRECTORY = Path("output", NAME)
"""Contains the agent saved after each stage."""
STEPS = 500_000
_CELL_ADDRESSES = [3, 42, 43]  # RAM addresses of the room, x and y
_TIMING_INTERVAL = 16  # rollouts


class VisitRecorder(gym.Wrapper[Any, Any, Any, Any]):
    """Records the timestep of the first visit to each (room, x, y), without exposing it."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.first_visits: dict[tuple[int, ...], int] = {}
        self._steps = 0

    def step(self, action: Action) -> Any:
        result = self.env.step(action)
        game: Any = self.unwrapped
        self.first_visits.setdefault(
            tuple(game.ale.getRAM()[_CELL_ADDRESSES].tolist()), self._steps
        )
        self._steps += ENV_COUNT
        return result


class RLeXploreTimer(BaseCallback):
    """Times each RLeXplore method on a subset of this run's rollouts, with a scale of 0."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        warmup_env = RLeXploreObservations(
            build_vec_env(lambda: make("MZR"), "cnn"), is_minigrid=False
        )
        self.callbacks = {
            name: RLeXploreCallback(name, 0, warmup_env, seed, "cpu") for name in RLEXPLORE_METHODS
        }
        self.timed_steps = self._rollout_count = 0

    def _init_callback(self) -> None:
        for callback in self.callbacks.values():
            callback.init_callback(self.model)

    def _update_active_callbacks(self) -> list[RLeXploreCallback]:
        for callback in self.callbacks.values():
            callback.update_locals(self.locals)
        return [] if self._rollout_count % _TIMING_INTERVAL else list(self.callbacks.values())

    def _on_step(self) -> bool:
        return all(callback.on_step() for callback in self._update_active_callbacks())

    def _on_rollout_end(self) -> None:
        for callback in (active_callbacks := self._update_active_callbacks()):
            callback.on_rollout_end()
        if active_callbacks:
            self.timed_steps += ROLLOUT_STEPS * ENV_COUNT
        self._rollout_count += 1


class TrainingRun:
    """An agent that trains in stages. With a GPU, each env runs in a subprocess."""

    def __init__(self, method: str, scale: float | None, seed: int, agent: str) -> None:
        self._method, self._seed, self._recorder = method, seed, EpisodeRecorder()
        self._device = select_device("cnn")
        vec_env_class = DummyVecEnv if self._device == "cpu" else SubprocVecEnv
        envs = VecMonitor(vec_env_class([lambda: VisitRecorder(make("MZR"))] * ENV_COUNT))
        self._env, callbacks = apply_method(
            envs, lambda: make("MZR"), "cnn", method, scale, seed, self._device
        )
        self._callbacks = [self._recorder, *callbacks]
        self._model = build_agent(agent, self._env, seed, self._device)
        self._should_time_rlexplore = (method, agent, self._device) == (EFFECTWRAP, "cnn", "cpu")

    def train_until(self, steps: int) -> Result:
        """Train up to `steps`, and return cumulative results. Only the first stage is timed."""
        result: Result = {"device": self._device}
        if self._should_time_rlexplore and not self._model.num_timesteps:
            result["milliseconds"] = self._learn_and_time(steps)
        else:
            remaining_steps = steps - self._model.num_timesteps
            self._model.learn(remaining_steps, self._callbacks, reset_num_timesteps=False)
        self._model.save(OUTPUT_DIRECTORY / f"{self._method}_{steps}_{self._seed}")
        visits = (visit for game in self._env.get_attr("first_visits") for visit in game.items())
        first_visits = dict(sorted(visits, reverse=True))  # keeps each cell's earliest step
        new_cell_counts, _ = np.histogram(list(first_visits.values()), BIN_COUNT, (0, steps))
        returns = self._recorder.returns
        return result | {
            "cells": new_cell_counts.cumsum().tolist(),
            "rooms": len({room for room, _, _ in first_visits}),
            "curve": self._recorder.compute_curve(steps),
            "best_score": max(returns),
            "episodes": len(returns),
            "scoring_episodes": int(np.count_nonzero(returns)),
        }

    def _learn_and_time(self, steps: int) -> Result:
        """Train, and return the CPU milliseconds per step of PPO with the env and of each bonus."""
        assert isinstance(self._env, VecEnvWrapper)
        timer, stopwatch = RLeXploreTimer(self._seed), Stopwatch()
        stopwatch.patch_layers(game=self._env.venv, bonus=self._env)
        stopwatch.wrap_function("all", self._model.learn)(steps, [*self._callbacks, timer])
        bonus_seconds = stopwatch.seconds["bonus"] - stopwatch.seconds["game"]
        rlexplore_seconds = {
            name: callback.cpu_seconds for name, callback in timer.callbacks.items()
        }
        ppo_seconds = stopwatch.seconds["all"] - bonus_seconds - sum(rlexplore_seconds.values())
        return {
            "PPO": 1e3 * ppo_seconds / self._model.num_timesteps,
            EFFECTWRAP: 1e3 * bonus_seconds / self._model.num_timesteps,
            **{
                name: 1e3 * seconds / timer.timed_steps
                for name, seconds in rlexplore_seconds.items()
            },
        }


_get_cached_run = functools.lru_cache(maxsize=1)(TrainingRun)


def measure_exploration(
    method: str, scale: float | None, steps: int, seed: int, agent: str = "cnn"
) -> Result:
    """Train up to `steps`. Consecutive cells that differ only in `steps` continue one run."""
    return _get_cached_run(method, scale, seed, agent).train_until(steps)


def load_milliseconds(results_directory: Path) -> dict[str, float]:
    """Return the CPU time per step of PPO and of each bonus, from the run that was timed."""
    runs = load_results(results_directory, NAME)
    return next(dict(run["milliseconds"]) for run in runs if "milliseconds" in run)


def main() -> None:
    parser = build_parser(__doc__, seed_count=1)
    parser.add_argument(
        "--steps", type=int, nargs="+", default=[STEPS], help="total steps at the end of each stage"
    )
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--bfloat16", action="store_true", help="run the agent's CNN in bfloat16")
    options = parser.parse_args()
    cells = [
        {
            "method": method,
            "scale": select_scale(options.results, method, "PPO"),
            "steps": steps,
            "seed": seed,
            **({"agent": "bfloat16"} if options.bfloat16 else {}),
        }
        for seed in options.seeds
        for method in options.methods
        for steps in sorted(options.steps)
    ]
    run_cells(NAME, measure_exploration, options, cells)


if __name__ == "__main__":
    main()
