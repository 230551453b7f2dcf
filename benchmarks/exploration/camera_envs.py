"""Envs with a camera that moves with the agent, or with large, noisy frames."""

import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from effectwrap.core.types import Array, Info

Step = tuple[Array, float, bool, bool, Info]
_CELL_SIZE = 16  # in map units; the player is 32 wide


class MyWayHome(gym.Env[Array, Any]):
    """ViZDoom's first-person maze, with 60x80 grayscale frames and four tics per step."""

    TURN_LEFT = 0
    observation_space = spaces.Box(0, 255, (60, 80, 1), np.uint8)
    action_space = spaces.Discrete(3)  # turn left, turn right, go forward

    def __init__(self, visited_cells: set[tuple[int, int]] | None = None) -> None:
        """Add each grid cell that the player visits to `visited_cells`."""
        import vizdoom

        self._visited_cells = set() if visited_cells is None else visited_cells
        self._game = game = vizdoom.DoomGame()
        game.load_config(str(Path(vizdoom.scenarios_path, "my_way_home.cfg")))
        self._config_directory = tempfile.TemporaryDirectory()
        game.set_doom_config_path(str(Path(self._config_directory.name, "doom.ini")))
        game.set_window_visible(False)
        game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
        game.set_screen_format(vizdoom.ScreenFormat.GRAY8)
        variables = [vizdoom.GameVariable.POSITION_X, vizdoom.GameVariable.POSITION_Y]
        game.set_available_game_variables(variables)
        game.init()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self._game.set_seed(int(self.np_random.integers(2**31)))
        self._game.new_episode()
        return self._get_observation(), {}

    def step(self, action: int) -> Step:
        reward = self._game.make_action([button == action for button in range(3)], 4)
        success, done = reward > 0, self._game.is_episode_finished()
        return (
            self._get_observation(),
            reward,
            success,
            done and not success,
            {"is_success": success},
        )

    def close(self) -> None:
        self._game.close()
        self._config_directory.cleanup()

    def _get_observation(self) -> Array:
        if state := self._game.get_state():  # None after the episode ends
            x, y = np.asarray(state.game_variables) // _CELL_SIZE
            self._visited_cells.add((int(x), int(y)))
            row_sums = state.screen_buffer[::2].astype(np.uint16) + state.screen_buffer[1::2]
            self._frame: Array = ((row_sums[:, ::2] + row_sums[:, 1::2]) // 4).astype(np.uint8)
        return self._frame[..., None]


class NoisyCamera(gym.Env[Array, Any]):
    """480x640 RGB frames with ±2 of noise. The agent moves a square, and if `pans`, the view."""

    observation_space = spaces.Box(0, 255, (480, 640, 3), np.uint8)
    action_space = spaces.Discrete(3)

    def __init__(self, *, pans: bool) -> None:
        self._pans, self._x = pans, 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self._x = 0
        return self.step(1)[0], {}

    def step(self, action: int) -> Step:
        self._x = (self._x + 20 * (action - 1)) % 600
        scene, noise = _generate_scene_and_noise()
        frame = np.roll(scene, self._x * self._pans, 1)
        frame[200:240, self._x : self._x + 40] = 240
        start = self.np_random.integers(frame.size)
        return frame + noise[start : start + frame.size].reshape(frame.shape), 0.0, False, False, {}


@cache
def _generate_scene_and_noise() -> tuple[Array, Array]:
    rng = np.random.default_rng(0)
    scene = rng.integers(200, size=(48, 64, 3), dtype=np.uint8).repeat(10, 0).repeat(10, 1)
    return scene, rng.integers(5, size=2 * scene.size, dtype=np.uint8)
