"""Chooses where on a path each episode starts, and rewards progress along it."""

import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from effectwrap.config.fields import Settings, define_setting
from effectwrap.config.parsing import Integer, Nullable, Number
from effectwrap.core.component import AgentInfo, CheckpointError, Component, StateDict
from effectwrap.core.transitions import StepOutcome
from effectwrap.core.types import Action, Array, Frames, Indices, Info, Mask, Observation
from effectwrap.exploration.paths.features import FeatureEncoder
from effectwrap.exploration.paths.path import LOOKAHEAD, SearchPath, compute_gain
from effectwrap.spaces.layout import Layout

RESTARTED, RESTARTED_EPISODE = "is_restarted", "restarted_episode"
"""Info keys: of each step of an episode that began on a path, and of its record."""
_FAILURE_SMOOTHING = 0.2  # the rate of each waypoint's moving average
_MIN_WEIGHT = 0.02  # of a waypoint that the agent always passes
_MIN_APPROACH = 4  # waypoints
_LOG_WINDOW = 100  # episodes


@dataclass(frozen=True, kw_only=True)
class PathSettings(Settings):
    """Settings of `PathCurriculum`; each is also one of its keywords."""

    progress_reward: float = define_setting(0.1, Number(0), mutable=True)
    """The reward for each waypoint, where the path's median gain is 1."""
    true_start_fraction: float = define_setting(0.1, Number(0, 1), mutable=True)
    """The fraction of steps that belong to episodes from the env's own start."""
    timeout: int = define_setting(64, Integer(1))
    """A restarted episode is truncated after this many steps without progress."""
    path_count: int = define_setting(1, Integer(1))
    """How many of the archive's best paths to use. True starts follow the first."""
    seed: int | None = define_setting(0, Nullable(Integer()))
    """Seeds the choice of starts, together with any seed of `reset`."""


class PathFollower(Component):
    """The state of one env's `PathCurriculum`."""

    name, title = "path", "PathCurriculum"
    modifies_rewards = is_optional = True
    settings: PathSettings

    def __init__(self, paths: Sequence[SearchPath], layout: Layout, settings: PathSettings) -> None:
        self.settings, self._paths = settings, paths[: settings.path_count]
        self._layout, self._encoder = layout, FeatureEncoder(layout)
        self._rng = np.random.default_rng(settings.seed)
        self._offsets = np.cumsum([0, *(len(path.snapshots) for path in self._paths)])
        self.failure_rates = np.ones(self._offsets[-1])
        """For each waypoint: how often an episode that reaches it goes no further."""
        self._step_counts = np.zeros(2)
        """Of episodes from the true start, and of restarted ones."""
        self._records: list[deque[float]] = [deque(maxlen=_LOG_WINDOW) for _ in range(2)]
        self._last_mode = "eval"
        self.is_restarted = self._is_running = False
        self._path_index = self._start = self._waypoint = self.lives = 0
        self.has_lost_life = self._has_advanced = False

    def begin_episode(self, seed: int | None) -> bytes | None:
        """Return the snapshot to start from, or None for the true start.

        Where no agent is detected, the caller may be about to evaluate one. So a restart needs
        `mode` to be "train", or to be unchanged since the previous step; and no `seed`.
        """
        self.end_episode()
        if seed is not None:
            self._rng = np.random.default_rng([seed, self.settings.seed or 0])
        is_training = self.mode == "train" or self.mode == self._last_mode == "auto"
        fraction = self._step_counts[0] / max(self._step_counts.sum(), 1)
        self.is_restarted = bool(
            is_training and seed is None and fraction >= self.settings.true_start_fraction < 1
        )
        self._path_index = self._start = self._length = self.idle_steps = 0
        if self.is_restarted:
            weights = self.failure_rates + _MIN_WEIGHT
            index = int(self._rng.choice(len(weights), p=weights / weights.sum()))
            self._path_index = int(np.searchsorted(self._offsets, index, "right")) - 1
            # It starts a little earlier, to learn from the states in which it really arrives.
            index -= int(self._offsets[self._path_index] + self._rng.integers(LOOKAHEAD))
            self._start = max(index, 0)
        self._waypoint, self._task_return = self._start, 0.0
        path = self._paths[self._path_index]
        self._gain_count = int(path.gain_counts[self._start])
        return path.snapshots[self._start] if self.is_restarted else None

    def end_episode(self) -> Info:
        """Count the episode once, and return its record."""
        is_running, self._is_running = self._is_running, False
        if not is_running:
            return {}
        start, end = self._offsets[self._path_index : self._path_index + 2]
        if self.is_learning:
            rates = self.failure_rates[start:end]
            # Passing a waypoint just after a restart says little about the states of real arrivals.
            first = min(self._start + _MIN_APPROACH * (self._start > 0), self._waypoint)
            rates[first : self._waypoint + 1] *= 1 - _FAILURE_SMOOTHING
            rates[self._waypoint : self._waypoint + 1] += _FAILURE_SMOOTHING
            value = self._task_return if self.is_restarted else self._waypoint / (end - start)
            self._records[self.is_restarted].append(value)
        record = {"r": self._task_return, "l": self._length}
        return record | {"first_waypoint": self._start, "last_waypoint": self._waypoint}

    def on_training_start(self, agent: AgentInfo) -> None:
        if agent.relabels_rewards:
            raise ValueError(
                f"HER recomputes rewards, so it would drop those of {self.title}. Use one of them."
            )

    def read_list(self, observations: Sequence[Observation]) -> Frames:
        return self._layout.read_each(observations)

    def on_transition(
        self, envs: Indices, actions: Action, frames: Frames, intervened: Mask
    ) -> None:
        (self._features,) = self._encoder.encode(self._paths[0].distractors.erase(frames))

    def after_step(self, inner_env: Any, outcome: StepOutcome) -> None:
        path, reward = self._paths[self._path_index], outcome.rewards.item()
        self._task_return += reward
        (info,) = cast(list[Info], outcome.infos)
        lives, self.lives = self.lives, info.get("lives", 0)
        self.has_lost_life, terminated = self.lives < lives, outcome.terminated.item()
        self._gain_count += compute_gain(reward, terminated, path.step_cost) > 0
        reached = path.find_progress(self._waypoint, self._features, self._gain_count)
        self._has_advanced, self._waypoint = reached > self._waypoint, reached
        self.idle_steps = 0 if self._has_advanced else self.idle_steps + 1
        self._length += 1
        self._is_running, self._last_mode = True, self.mode
        self._step_counts[int(self.is_restarted)] += self.mode != "eval"

    def transform_rewards(self, outcome: StepOutcome) -> Array:
        if self.mode == "eval":
            return outcome.rewards
        # Skipped waypoints earn nothing, or a fatal fall would be a rewarded shortcut.
        progress = self.settings.progress_reward * self._has_advanced
        return outcome.rewards / self._paths[0].reward_unit + progress

    def get_info(self, envs: int | slice) -> Info:
        return {RESTARTED: self.is_restarted, "waypoint": self._waypoint}

    def get_metrics(self) -> dict[str, float]:
        names = "progress", "restarted_return"
        means = {name: float(np.mean(x)) for name, x in zip(names, self._records, strict=True) if x}
        return means | {"failure_rate": float(self.failure_rates.mean())}

    def state_dict(self) -> StateDict:
        return StateDict(
            {"paths": self._hash_paths()}, {"failure_rates": self.failure_rates.copy()}
        )

    def validate_state(self, state: StateDict) -> None:
        if state.description["paths"] != self._hash_paths():
            raise CheckpointError(
                f"The checkpoint's {self.title} followed other paths. Pass the archive and the "
                "path_count that it was saved with."
            )
        state.validate_arrays({"failure_rates": self.failure_rates})

    def load_state_dict(self, state: StateDict) -> None:
        self.failure_rates[:] = state.arrays["failure_rates"]

    def _hash_paths(self) -> str:
        arrays = (array for path in self._paths for array in (path.actions, path.waypoint_steps))
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
