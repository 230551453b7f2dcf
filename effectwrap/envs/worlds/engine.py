"""The games' rules in NumPy. For a given seed, its episodes are those of Griddly."""

import numpy as np

from effectwrap.core.types import Array
from effectwrap.envs.grid import MOVES
from effectwrap.envs.worlds.games import HEADING_COUNT, Game
from effectwrap.envs.worlds.sprites import draw_sprite

Cell = tuple[int, int]
_HEADING_MOVES = MOVES[[3, 2, 4, 1]]  # up, right, down, left
_TURNS = 1, 0, -1  # clockwise quarter turns, in the order in which Griddly samples them


class NumpyEngine:
    """Advances planes of cells. Its only other state is `rng`."""

    def __init__(self, game: Game, *, has_spider: bool) -> None:
        self._game, self._names = game, game.plane_names
        self._indices = {name: index for index, name in enumerate(self._names)}
        symbols = np.array([row.split() for row in game.level.strip().splitlines()])
        self._level = np.zeros((len(self._names), *symbols.shape), np.uint8)
        self._level[HEADING_COUNT:] = [symbols == kind.symbol for kind in game.types[1:]]
        self._level[0] = has_spider & (symbols == game.types[0].symbol)
        # Once these are gone, the game is won.
        self._goals = [i for i, x in enumerate(self._names) if x.endswith(("gem", "box", "unlit"))]
        self._actors = [i for i, name in enumerate(self._names) if name.endswith("unlit")]
        self.rng = np.random.RandomState(0)

    def load_sprites(self) -> list[Array]:
        """Return the floor's image, and then that of each plane."""
        return [draw_sprite(name) for name in ("floor", *self._names)]

    def reset(self, seed: int) -> Array:
        """Return the first planes."""
        self.rng.seed(seed)  # the legacy seeding is that of C++'s std::mt19937
        return self._level.copy()

    def step(self, planes: Array, action: int) -> tuple[Array, float, bool]:
        """Return the next planes, the reward, and whether the game has ended."""
        planes, reward = planes.copy(), 0.0
        turn = self._sample_turn(planes)
        if action and (agents := np.argwhere(planes[-1])).size:
            reward += self._move_agent(planes, agents[0], MOVES[action])
        for heading, *cell in np.argwhere(planes[:HEADING_COUNT]).tolist():
            reward += self._move_spider(planes, heading, (cell[0], cell[1]), turn)
        is_won = bool(self._goals) and not planes[self._goals].any()
        return planes, reward, is_won or not planes[-1].any()

    def _sample_turn(self, planes: Array) -> int:
        """In Griddly each unlit light also takes a sample, and the spider's comes after blue's."""
        is_unlit = [planes[index].any() for index in self._actors]
        samples = self.rng.randint(2**32, size=1 + sum(is_unlit), dtype=np.uint32)
        return _TURNS[int(samples[sum(is_unlit[:1])]) * len(_TURNS) >> 32]

    def _get_object(self, planes: Array, cell: Cell) -> str | None:
        """Return the name of the topmost object in `cell`."""
        indices = planes[:, cell[0], cell[1]].nonzero()[0]
        return self._names[indices[-1]] if len(indices) else None

    def _replace_object(self, planes: Array, cell: Cell, old: str, new: str | None = None) -> None:
        planes[self._indices[old]][cell] = 0
        if new:
            planes[self._indices[new]][cell] = 1

    def _move_agent(self, planes: Array, start: Array, move: Array) -> float:
        cell, beyond = tuple(start + move), tuple(start + 2 * move)
        name, reward = self._get_object(planes, cell) or "", 0.0
        color, _, kind = name.rpartition("_")
        if kind == "spikes" or (kind == "spider" and self._game.has_lethal_spider):
            planes[-1] = 0
            return -1
        if kind == "gem":
            reward = 1
            self._replace_object(planes, cell, name)
        elif kind == "button":
            reward, lights = 1, planes[self._indices[f"{color}_unlit"]]
            self._replace_object(planes, cell, name, f"{color}_pressed")
            planes[self._indices[f"{color}_lit"]], lights[:] = lights, 0
        elif kind == "box":
            reward = self._push_box(planes, color, cell, beyond)
        if self._get_object(planes, cell) in (None, "spider"):
            planes[-1][tuple(start)], planes[-1][cell] = 0, 1
        return reward

    def _push_box(self, planes: Array, color: str, cell: Cell, beyond: Cell) -> float:
        box, obstacle = f"{color}_box", self._get_object(planes, beyond)
        if obstacle == f"{color}_block":
            self._replace_object(planes, cell, box, obstacle)
            return 1
        if obstacle in (None, "spider"):
            planes[self._indices[box]][beyond] = 1
        elif obstacle != "wall" or not self._game.walls_destroy_boxes:
            return 0
        self._replace_object(planes, cell, box)
        return 0

    def _move_spider(self, planes: Array, heading: int, cell: Cell, turn: int) -> float:
        """A spider cannot turn under another object, and advances only into the agent or a gap."""
        target = cell if turn else tuple(cell + _HEADING_MOVES[heading])
        name = self._get_object(planes, target)
        if name != "spider" if turn else name not in (None, "agent"):
            return 0
        planes[heading][cell] = 0
        planes[(heading + turn) % HEADING_COUNT][target] = 1
        if name == "agent" and self._game.has_lethal_spider:
            planes[-1] = 0
            return -1
        return 0
