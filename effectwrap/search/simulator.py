"""A copy of the env that the search steps, restores and reads features from."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import Autoreset

from effectwrap.core.types import Action, Array, Env, Frames, Info, Observation
from effectwrap.envs.resize import resize_image
from effectwrap.evaluation.task_copies import TaskCopier, remove_wrappers
from effectwrap.exploration.paths.features import FeatureEncoder
from effectwrap.spaces.actions import ActionEncoder
from effectwrap.wrappers.stack.snapshots import (
    OBSERVERS,
    RESTORE_HINT,
    Snapshots,
    build_feature_layout,
)

CellFunction = Callable[[Observation], Any]
_REPEAT_PROBABILITY = 0.75  # of the previous action, so that a random walk travels
_DOWNSCALED_SHAPE, _GRAY_LEVELS = (8, 10), 8
_VALIDATION_STEPS = 32


@dataclass
class State:
    """The result of one step."""

    observation: Observation
    info: Info
    key: Any
    frames: Frames
    snapshot: bytes
    reward: float = 0
    terminated: bool = False
    truncated: bool = False

    @property
    def lives(self) -> int:
        """As ALE reports them."""
        return int(self.info.get("lives", 0))


class Simulator:
    """Counts its steps, and takes a snapshot after each."""

    def __init__(
        self, copier: TaskCopier, cells: str | CellFunction, channels: str, allow_pickle: bool
    ) -> None:
        root = gym.Wrapper[Any, Any, Any, Any](copier.create_env())
        remove_wrappers(root, (*OBSERVERS, Autoreset))
        self.env: Env = root.env
        ActionEncoder(self.env.action_space)  # rejects an unsupported space
        if (ale := getattr(self.env.unwrapped, "ale", None)) is not None:
            # ALE's snapshot omits the action that would stick. This applies at a seeded reset.
            ale.setFloat("repeat_action_probability", 0.0)
        space, self.layout = self.env.observation_space, build_feature_layout(self.env, channels)
        if cells == "downscale" and self.layout.first_image_index is None:
            raise ValueError(
                f"cells='downscale' needs an image, and the observation space is {space}. Use "
                "cells='controlled', or a function of the observation."
            )
        self._cells, self._action_space = cells, deepcopy(self.env.action_space)
        self.encoder = FeatureEncoder(self.layout)
        self.snapshots = Snapshots(self.env, allow_pickle=allow_pickle)
        self.step_count = 0

    def close(self) -> None:
        """Close the copy."""
        self.env.close()

    def reset(self, seed: int) -> State:
        """Start an episode."""
        return self._build_state(*self.env.reset(seed=seed))

    def step(self, action: Action) -> State:
        """Take one step."""
        self.step_count += 1
        is_discrete = isinstance(self._action_space, spaces.Discrete)
        observation, reward, terminated, truncated, info = self.env.step(
            int(action) if is_discrete else action.copy()
        )
        if not np.isfinite(reward := float(reward)):
            raise ValueError(f"The env gave the reward {reward}. Make its rewards finite.")
        return self._build_state(observation, info, reward, bool(terminated), bool(truncated))

    def iter_random_actions(
        self, rng: np.random.Generator, excluded: Action = None
    ) -> Iterator[Action]:
        """Yield runs of random actions. The first differs from `excluded`, if it can."""
        self._action_space._np_random = rng
        samples = (self._action_space.sample() for _ in range(16))
        action = next((each for each in samples if np.any(each != excluded)), excluded)
        while True:
            yield action
            if rng.random() >= _REPEAT_PROBABILITY:
                action = self._action_space.sample()

    def get_image(self, observation: Observation) -> Array | None:
        """Return what the env renders, or else its observation if that is a gray or RGB image."""
        if self.env.render_mode == "rgb_array":
            return np.array(self.env.render())
        if (index := self.layout.first_image_index) is None:
            return None
        frame = self.layout.read_each([observation])[index][0, -1]
        return frame if frame.dtype == np.uint8 and frame.shape[-1] in (1, 3) else None

    def _build_state(self, observation: Observation, info: Info, *outcome: Any) -> State:
        frames = self.layout.read_each([observation])
        key, frames = self._compute_key(observation, frames), [part[:, -1:] for part in frames]
        return State(observation, info, key, frames, self.snapshots.capture(), *outcome)

    def _compute_key(self, observation: Observation, frames: Frames) -> Any:
        if callable(self._cells):
            if isinstance(key := self._cells(observation), list | np.ndarray):
                key = tuple(np.ravel(key).tolist())
            if key is None or not isinstance(key, Hashable):
                raise ValueError(f"cells returned {key!r}. Return a hashable value, or an array.")
            return key
        if self._cells != "downscale":
            return None
        frame = frames[self.layout.first_image_index or 0][0, -1]
        gray = frame.mean(-1) if frame.shape[-1] == 3 else frame
        levels = resize_image(gray, *_DOWNSCALED_SHAPE) * (_GRAY_LEVELS / 256)
        return (levels * (1 if frame.max() > 1 else 255)).astype(np.int8).tobytes()


def stack_frames(states: Iterable[State]) -> Frames:
    """Return the frames of `states` as one batch."""
    return [np.concatenate(part) for part in zip(*(state.frames for state in states), strict=True)]


def _get_results(state: State) -> dict[str, Any]:
    observation = np.concatenate([part.ravel() for part in state.frames])
    end = state.terminated, state.truncated
    return {"observation": observation, "reward": state.reward, "episode end": end}


def validate_restoration(original: Simulator, copy: Simulator, seed: int) -> list[float]:
    """Raise unless `copy`, in another episode, continues as `original` does. Return the rewards."""
    rng, rewards = np.random.default_rng(seed), []
    actions, other_actions = original.iter_random_actions(rng), copy.iter_random_actions(rng)
    state, other = original.reset(seed), copy.reset(seed + 1)
    # The first half restores at each step, and the second lets a hidden difference grow.
    for step in range(_VALIDATION_STEPS):
        if is_done := state.terminated or state.truncated:
            state, other = original.reset(seed), copy.reset(seed + 1)
        if is_done or step < _VALIDATION_STEPS // 2:
            # Its own step makes any state that a snapshot misses differ from the original's.
            if (other := copy.step(next(other_actions))).terminated or other.truncated:
                copy.reset(seed + 1)
            copy.snapshots.restore(state.snapshot)
        state, other = original.step(action := next(actions)), copy.step(action)
        rewards.append(state.reward)
        other_results = _get_results(other)
        for name, value in _get_results(state).items():
            if not np.array_equal(value, other_results[name]):
                raise ValueError(
                    f"The env cannot be restored exactly: after the same actions, a restored copy "
                    f"differs in its {name}. {RESTORE_HINT}"
                )
    return rewards
