"""Runs a game on Griddly, whose sprites are those of agents that were trained on 0.2.0."""

import platform
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

from effectwrap.core.types import Array
from effectwrap.envs.worlds.games import FLOOR_SPRITE, HEADING_COUNT, Game, build_gdy


class GriddlyEngine:
    """Has the methods of `NumpyEngine`, but holds the game's state outside Python."""

    def __init__(self, game: Game, *, has_spider: bool) -> None:
        try:
            import griddly
            import yaml
            from shimmy import GymV21CompatibilityV0
        except ImportError as error:
            raise gym.error.DependencyNotInstalled(_format_missing_griddly_error()) from error
        env = griddly.GymWrapper(yaml_string=yaml.safe_dump(build_gdy(game, has_spider=has_spider)))
        env.reset()  # its spaces exist only after this
        self._env, self._game = GymV21CompatibilityV0(env=env), game
        self._image_directory = Path(griddly.__file__).parent / "resources" / "images"
        self._plane_indices = [env.object_names.index(name) for name in game.plane_names]

    def load_sprites(self) -> list[Array]:
        """Return the floor's image, and then that of each plane."""
        from PIL import Image

        paths, images = {kind.name: kind.sprite for kind in self._game.types}, []
        for path in (FLOOR_SPRITE, *map(paths.__getitem__, self._game.plane_names)):
            with Image.open(self._image_directory / path) as file:
                images.append(np.asarray(file.convert("RGBA"), np.float32) / 255)
        return images

    def reset(self, seed: int) -> Array:
        """Return the first planes."""
        return self._extract_planes(self._env.reset(seed=seed)[0])

    def step(self, planes: Array, action: int) -> tuple[Array, float, bool]:
        """Return the next planes, the reward, and whether the game has ended."""
        observation, reward, terminated, _, _ = self._env.step(action)
        if terminated:  # the player's own observer returns zeros if the agent has died
            observation = np.asarray(self._env.gym_env.game.observe())
        return self._extract_planes(observation), float(reward), bool(terminated)

    def _extract_planes(self, observation: Array) -> Array:
        """Copy the engine's reused (plane, x, y) buffer, whose last four planes are headings."""
        grid = observation.transpose(0, 2, 1)
        planes = np.ascontiguousarray(grid[self._plane_indices])
        planes[:HEADING_COUNT] &= grid[-HEADING_COUNT:]
        return planes


def _format_missing_griddly_error() -> str:
    command = 'pip install ".[griddly]" in a clone, or pip install griddly==1.6.7 shimmy'
    system = (sys.platform, platform.machine().lower())
    if sys.version_info < (3, 12) and system in (("linux", "x86_64"), ("win32", "amd64")):
        return f"engine='griddly' needs the extra 'griddly'. Run {command}."
    return (
        "engine='griddly' needs Griddly, which has wheels only for CPython 3.11 and older "
        "on x86-64 Linux "
        f"and Windows, and no source package. This is Python {platform.python_version()} on "
        f"{' '.join(system)}. On a supported platform, run {command}."
    )
