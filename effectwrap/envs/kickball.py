"""Kickball: balls that roll on after a kick, among drifters that move by themselves."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from effectwrap.config.parsing import Integer, Nullable, OneOf
from effectwrap.core.types import Array, Info
from effectwrap.envs.grid import MOVES, parse_action

_GRID_SIZE = 12
_KICK_DISTANCE = 6  # cells
_START, _GOAL = (5, 5), (0, _GRID_SIZE - 1)
_BALL_COUNT = 20
_CELL_PIXELS = 8

AGENT, BALL, DRIFTER = range(3)
"""The planes of an observation."""


class Kickball(gym.Env[Array, Any]):
    """Walking into a ball kicks it, and it then rolls regardless of later actions.

    A ball that stops in the top right corner gives a reward of 1. Drifters move in straight
    lines, wrap around at the edges, and collide with nothing. Only `reset` is stochastic.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, drifters: int = 3, render_mode: str | None = None) -> None:
        self._drifter_count = Integer(0, 100)("drifters", drifters)
        self.render_mode = Nullable(OneOf("rgb_array"))("render_mode", render_mode)
        self.observation_space = spaces.Box(0, 1, (3, _GRID_SIZE, _GRID_SIZE), np.uint8)
        self.action_space = spaces.Discrete(len(MOVES))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self._agent = np.array(_START)
        self._balls = self.np_random.integers(1, _GRID_SIZE, size=(_BALL_COUNT, 2))
        self._ball_moves = np.zeros((_BALL_COUNT, 2), int)
        self._roll_steps = np.zeros(_BALL_COUNT, int)
        self._drifters = self.np_random.integers(_GRID_SIZE, size=(self._drifter_count, 2))
        self._drifter_moves = self.np_random.choice(MOVES[1:], self._drifter_count)
        return self._build_observation(), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, Info]:
        move = MOVES[parse_action(action)]
        self._agent = (self._agent + move).clip(0, _GRID_SIZE - 1)
        kicked = (self._balls == self._agent).all(1) & move.any()
        self._ball_moves[kicked], self._roll_steps[kicked] = move, _KICK_DISTANCE
        rolling = self._roll_steps > 0
        self._balls[rolling] = (self._balls + self._ball_moves)[rolling].clip(0, _GRID_SIZE - 1)
        self._roll_steps -= rolling
        self._drifters = (self._drifters + self._drifter_moves) % _GRID_SIZE
        success = bool((self._balls[self._roll_steps == 0] == _GOAL).all(1).any())
        return self._build_observation(), float(success), success, False, {"is_success": success}

    def render(self) -> Any:
        image = 255 * self._build_observation()[::-1].transpose(1, 2, 0)
        return image.repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1) if self.render_mode else None

    def _build_observation(self) -> Array:
        planes = np.zeros((3, _GRID_SIZE, _GRID_SIZE), np.uint8)
        planes[AGENT][tuple(self._agent)] = planes[BALL][tuple(self._balls.T)] = 1
        planes[DRIFTER][tuple(self._drifters.T)] = 1
        return planes
