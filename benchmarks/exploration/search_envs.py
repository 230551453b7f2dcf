"""The envs of the benchmarks of the search, and of training along its paths."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import FrameStackObservation

from effectwrap import make
from effectwrap.core.types import Array, Env
from effectwrap.wrappers.stack.traversal import iter_layers

DISTRACTORS = ("none", "sprite", "static")
ROOM, X, Y, SKULL, ITEMS = 3, 42, 43, 47, 65
"""Addresses in the console's RAM."""
_SPRITE_SIZE, _SPRITE_SPEED = 6, 3
_STATIC_AREA = slice(0, 16), slice(56, 84)


class Distractor(gym.ObservationWrapper[Array, Any, Array]):
    """Draws a white square that wanders over the whole frame, or static over one corner."""

    def __init__(self, env: Env, kind: str) -> None:
        super().__init__(env)
        self._kind, self._position = kind, np.array([40, 20])

    def observation(self, frame: Array) -> Array:
        frame = frame.copy()
        if self._kind == "static":
            frame[_STATIC_AREA] = self.np_random.integers(256, size=frame[_STATIC_AREA].shape)
            return frame
        move = self.np_random.integers(-_SPRITE_SPEED, _SPRITE_SPEED + 1, 2)
        row, column = self._position = (self._position + move) % (len(frame) - _SPRITE_SIZE)
        frame[row : row + _SPRITE_SIZE, column : column + _SPRITE_SIZE] = 255
        return frame


def make_game(name: str, distractor: str = "none") -> Env:
    """Return `make(name)`, with any distractor drawn before the frames are stacked."""
    env = make(name)
    if distractor != "none":
        stack = next(x for x in iter_layers(env) if isinstance(x, FrameStackObservation))
        stack.env = Distractor(stack.env, distractor)
    return env


class StepListener(gym.Wrapper[Any, Any, Any, Any]):
    """Calls `on_step` with the base env after each step. A snapshot does not include a function."""

    def __init__(self, env: Env, on_step: Callable[[Any], None]) -> None:
        super().__init__(env)
        self._on_step = on_step

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._on_step(self.unwrapped)
        return result


class RamFeatures(gym.ObservationWrapper[Array, Any, Any]):
    """Replaces the frames with radial features of the RAM, from which a small MLP learns fast."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._ale = vars(env.unwrapped)["ale"]
        self._previous = np.zeros(3)
        self.observation_space = gym.spaces.Box(-1, 1, self.observation(None).shape)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self.observation(observation)  # so that the first velocities are 0
        return self.observation(observation), info

    def observation(self, _: Any) -> Array:
        ram = self._ale.getRAM()
        x, y, skull = positions = ram[[X, Y, SKULL]].astype(float)
        velocities, self._previous = np.sign(positions - self._previous), positions
        grid = np.outer(_encode_radially(x, 0, 152, 16), _encode_radially(y, 136, 256, 12))
        return np.concatenate(
            [
                # From a flag alone, PPO is slow to tell the way to the key from the way back.
                np.outer([not ram[ITEMS], bool(ram[ITEMS])], grid).ravel(),
                _encode_radially(x, 0, 152, 39),
                _encode_radially(y, 136, 256, 21),
                _encode_radially(x - skull, -24, 72, 17),
                np.arange(24) == ram[ROOM],
                np.unpackbits(ram[ITEMS]),
                velocities,
            ],
            dtype=np.float32,
        )


class SmallFrames(gym.ObservationWrapper[Array, Any, Array]):
    """The last two frames at 42x42, minus the game's first frame. A CPU can train on these."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._first_frame = self._pool_frames(env.reset(seed=0)[0])[-1]
        self.observation_space = gym.spaces.Box(-4, 4, (2, 42, 42))

    def observation(self, frames: Array) -> Array:
        differences: Array = (self._pool_frames(frames) - self._first_frame) / np.float32(256)
        return differences

    @staticmethod
    def _pool_frames(frames: Array) -> Array:
        rows = frames[-2:, ::2].astype(np.float32) + frames[-2:, 1::2]
        sums: Array = rows[..., ::2] + rows[..., 1::2]
        return sums


def _encode_radially(value: float, low: float, high: float, count: int) -> Array:
    offsets = (value - low) / (high - low) * (count - 1) - np.arange(count)
    features: Array = np.exp(-np.square(offsets))
    return features
