"""Exact counterfactuals for any ALE game, computed on a second emulator."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from effectwrap.core.types import Array, Env
from effectwrap.envs.atari import import_ale
from effectwrap.envs.atari_frames import AtariFrames
from effectwrap.wrappers.stack.traversal import iter_layers


class GameState(NamedTuple):
    """A snapshot of an emulator and its frame preprocessing."""

    emulator: Any
    frames: list[Array]
    """The preprocessing's frame buffer, which a step reuses if the game ends during it."""
    lives: int


class AtariProbe:
    """Computes each action's outcome from an ALE game's current state, without modifying `env`.

    It steps a second emulator without sticky actions, so the requested action always executes.

    Args:
        env: An ALE game with discrete actions, such as `make("MZR")`.

    Raises:
        ValueError: `env` is not such a game, or has wrappers that change its spaces.

    Examples:
        >>> from effectwrap import make
        >>> _ = (env := make("MZR")).reset(seed=0)
        >>> AtariProbe(env).next_frames().shape
        (18, 84, 84)
    """

    def __init__(self, env: Env) -> None:
        game = env.unwrapped
        if not isinstance(game, import_ale().AtariEnv) or game.continuous:
            raise ValueError(
                f"env must be an ALE game with discrete actions, such as make('MZR'), not {game}."
            )
        if not isinstance(game._frameskip, int):
            raise ValueError(f"frameskip must be a fixed integer, not {game._frameskip}.")
        self._game = game
        self._clone: Env = import_ale().AtariEnv(
            **{**game._ezpickle_kwargs, "repeat_action_probability": 0.0, "render_mode": None}
        )
        self._preprocessing = next(
            (w for w in iter_layers(env) if isinstance(w, AtariFrames | AtariPreprocessing)), None
        )
        for wrapper_class in (AtariFrames, AtariPreprocessing):
            if isinstance(self._preprocessing, wrapper_class):
                self._clone = wrapper_class(self._clone, **self._preprocessing._saved_kwargs)
                break
        self.stacked = any(isinstance(layer, FrameStackObservation) for layer in iter_layers(env))
        frame_shape = (env.observation_space.shape or ())[self.stacked :]
        expected = self._clone.observation_space.shape, game.action_space
        if (actual := (frame_shape, env.action_space)) != expected:
            raise ValueError(
                f"env has frame shape and action space {actual}, expected {expected}. Remove any "
                "wrapper that changes them, except AtariPreprocessing and FrameStackObservation."
            )
        self._clone.reset(seed=0)

    def next_frames(self) -> Array:
        """Return the next frame under each action, with shape (actions, *frame shape)."""
        state, action_count = self.state(), len(self._game.get_action_meanings())
        return np.array([self.advance(state, action)[1] for action in range(action_count)])

    def state(self) -> GameState:
        """Return the env's current state, for `advance`."""
        return _capture_state(self._game, self._preprocessing)

    def advance(self, state: GameState, action: int) -> tuple[GameState, Array, Array]:
        """Return the state, the frame and the console's RAM after taking `action` in `state`."""
        clone: Any = self._clone
        clone.unwrapped.restore_state(state.emulator)
        if self._preprocessing is not None:
            clone.obs_buffer, clone.lives = [frame.copy() for frame in state.frames], state.lives
        frame = clone.step(action)[0]
        next_state = _capture_state(clone.unwrapped, self._preprocessing and clone)
        return next_state, frame, clone.unwrapped.ale.getRAM()


def _capture_state(game: Any, preprocessing: Any) -> GameState:
    frames = [frame.copy() for frame in preprocessing.obs_buffer] if preprocessing else []
    return GameState(game.clone_state(), frames, game.ale.lives())
