"""KeyDoor: a maze of six rooms with a sparse reward and harmless, distracting spiders."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from effectwrap.config.parsing import Integer, Nullable, OneOf
from effectwrap.core.types import Array, Info
from effectwrap.envs.grid import MOVES, parse_action
from effectwrap.interventions.variables import Variable

_MAP = """\
###############
#A...#....#...#
#....#......K.#
#....#....#...#
#.........#...#
#....#....#...#
############.##
#....#....#...#
#.........#...#
#....#....D...#
#G...#....#...#
###############"""
_CELLS = np.array([list(row) for row in _MAP.splitlines()])
_CELL_PIXELS = 5

WALL, GOAL, DOOR, KEY, SPIDER, AGENT = range(6)
"""The planes of a symbolic observation. In pixels, later planes are drawn over earlier ones."""
_FLOOR_COLOR = (20, 20, 28)
_COLORS = np.array(
    [(110, 110, 120), (60, 200, 90), (160, 100, 40), (250, 220, 50), (220, 60, 60), (80, 160, 255)],
    np.uint8,
)


def _find_cell(symbol: str) -> tuple[int, int]:
    ((row, column),) = np.argwhere(symbol == _CELLS)
    return int(row), int(column)


_START, _KEY, _DOOR, _GOAL = map(_find_cell, "AKDG")
_IS_PASSABLE = ~np.isin(_CELLS, ["#", "D"])


class KeyDoor(gym.Env[Array, Any]):
    """Fetch the key, walk through the door and reach the goal, for a reward of 1.

    The shortest solution takes 37 steps. Spiders move at random and affect nothing else.
    Observations are six 12x15 planes of 0 and 1 ("symbolic") or a 60x75 RGB image ("pixels").
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    causal_variables = (Variable("swapped", a=(0, 1), whole=True),)
    swapped = 0
    """If 1, every move is reversed. Observations do not include this variable."""

    def __init__(
        self, observation: str = "symbolic", spiders: int = 6, render_mode: str | None = None
    ) -> None:
        self._uses_pixels = OneOf("symbolic", "pixels")("observation", observation) == "pixels"
        self._spider_count = Integer(0, 100)("spiders", spiders)
        self.render_mode = Nullable(OneOf("rgb_array"))("render_mode", render_mode)
        self._initial_planes = np.zeros((len(_COLORS), *_CELLS.shape), np.uint8)
        self._initial_planes[WALL] = _CELLS == "#"
        for plane, cell in ((GOAL, _GOAL), (DOOR, _DOOR), (KEY, _KEY)):
            self._initial_planes[plane][cell] = 1
        self._planes = self._previous_planes = self._initial_planes.copy()
        shape = self._build_observation(self._planes).shape
        self.observation_space = spaces.Box(0, 255 if self._uses_pixels else 1, shape, np.uint8)
        self.action_space = spaces.Discrete(len(MOVES))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self._agent_position = _START
        self._spiders: Array = self.np_random.choice(np.argwhere(_IS_PASSABLE), self._spider_count)
        self._planes = self._initial_planes.copy()
        self._update_entity_planes()
        self._previous_planes = self._planes
        return self._build_observation(self._planes), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, Info]:
        move = MOVES[parse_action(action)]
        self._previous_planes, self._planes = self._planes, self._planes.copy()
        target = tuple(self._agent_position + (-move if self.swapped else move))
        has_key = not self._planes[KEY][_KEY]
        if _IS_PASSABLE[target] or (target == _DOOR and has_key):
            self._agent_position = target
            self._planes[KEY][target] = self._planes[DOOR][target] = 0
        spider_actions = self.np_random.integers(len(MOVES), size=self._spider_count)
        targets = self._spiders + MOVES[spider_actions]
        self._spiders = np.where(_IS_PASSABLE[*targets.T, None], targets, self._spiders)
        self._update_entity_planes()
        observation, success = self._build_observation(self._planes), self._agent_position == _GOAL
        return observation, float(success), success, False, {"is_success": success}

    def render(self) -> Any:
        return _render_planes(self._planes) if self.render_mode else None

    def controlled_mask(self) -> Array:
        """Return the mask of values that the last step changed, and that a no-op would not have."""
        noop_planes = self._previous_planes.copy()
        noop_planes[SPIDER] = self._planes[SPIDER]
        states = self._previous_planes, self._planes, noop_planes
        before, after, after_noop = map(self._build_observation, states)
        mask: Array = (after != before) & (after != after_noop)
        return mask

    def _update_entity_planes(self) -> None:
        self._planes[SPIDER:] = 0
        self._planes[SPIDER, *self._spiders.T] = 1
        self._planes[AGENT][self._agent_position] = 1

    def _build_observation(self, planes: Array) -> Array:
        return _render_planes(planes) if self._uses_pixels else planes.copy()


def _render_planes(planes: Array) -> Array:
    image = np.full((*planes.shape[1:], 3), _FLOOR_COLOR, np.uint8)
    for plane, color in zip(planes, _COLORS, strict=True):
        image[plane > 0] = color
    return image.repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)
