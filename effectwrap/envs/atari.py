"""Atari games with the standard preprocessing."""

import platform
import sys
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import FrameStackObservation

from effectwrap.config.parsing import Integer, format_suggestion, parse_boolean
from effectwrap.core.types import Env
from effectwrap.envs.atari_frames import AtariFrames

_ALE_KEYWORD_REPLACEMENTS = {"frameskip": "frame_skip", "obs_type": "grayscale"}


def import_ale() -> Any:
    """Import and return `ale_py`, or raise `DependencyNotInstalled` with the remedy."""
    try:
        import ale_py
    except ImportError as error:
        hint = "Run pip install ale-py."
        if sys.version_info >= (3, 15):
            hint = (
                f"Its release 0.12 has no build for Python {platform.python_version()}. Install "
                "effectwrap under Python 3.14, or try pip install ale-py for a later release."
            )
        raise gym.error.DependencyNotInstalled(f"Atari games need ale-py. {hint}") from error
    return ale_py


def make_atari(
    game: str,
    *,
    frame_stack: int = 4,
    frame_skip: int = 4,
    screen_size: int = 84,
    noop_max: int = 30,
    grayscale: bool = True,
    **kwargs: Any,
) -> Env:
    """Create an `ALE/...` game with stacked grayscale frames, raw rewards and sticky actions.

    Other keywords, such as `repeat_action_probability`, are passed to `AtariEnv`.
    """
    for ale_keyword, replacement in _ALE_KEYWORD_REPLACEMENTS.items():
        if ale_keyword in kwargs:
            raise ValueError(
                f"The preprocessing sets {ale_keyword}. Pass {replacement} instead, or use "
                "gymnasium.make for a game without preprocessing."
            )
    ale_py = import_ale()
    games = {name.lower(): name for name in gym.registry if name.startswith("ALE/")}
    if game.lower() not in games:
        raise ValueError(f"Unknown game {game!r}. {format_suggestion(game, games.values())}")
    grayscale = parse_boolean("grayscale", grayscale)
    # AtariEnv sets this itself, but only after the emulator has printed its banner.
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    options = {**gym.spec(games[game.lower()]).kwargs, **kwargs}
    options.update(frameskip=1, obs_type="grayscale" if grayscale else "rgb")
    env = AtariFrames(
        ale_py.AtariEnv(**options),
        noop_max=Integer()("noop_max", noop_max),
        frame_skip=Integer(1)("frame_skip", frame_skip),
        screen_size=Integer(1)("screen_size", screen_size),
    )
    return FrameStackObservation(env, Integer(1)("frame_stack", frame_stack))
