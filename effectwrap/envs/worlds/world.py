"""A game as a Gymnasium env."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle

from effectwrap.config.parsing import Nullable, OneOf, parse_boolean
from effectwrap.core.types import Array, Info
from effectwrap.envs.grid import MOVES, parse_action
from effectwrap.envs.worlds.engine import NumpyEngine
from effectwrap.envs.worlds.games import BOX_COLORS, GAMES, HEADING_COUNT
from effectwrap.envs.worlds.griddly_engine import GriddlyEngine
from effectwrap.envs.worlds.renderer import FRAME_SIZE, SpriteRenderer

_LOST_BOX_REWARD = -0.01


class GridWorld(gym.Env[Array, Any], EzPickle):
    """Actions: stay, left, right, up, down.

    Observations are 64x64 RGB sprites ("pixels") or planes of 0 and 1 ("symbolic"), named in
    `plane_names`. `distractor=True` adds a harmless wandering spider to a game that has none.
    `engine="griddly"` gives the same episodes with Griddly's sprites.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    episode_attributes = ("planes", "previous_planes", "_")
    """Prefixes of the attributes that `reset` restores, which a clone may therefore omit."""

    def __init__(
        self,
        game: str,
        observation: str = "pixels",
        distractor: bool = False,
        render_mode: str | None = None,
        engine: str = "numpy",
    ) -> None:
        EzPickle.__init__(self, game, observation, distractor, render_mode, engine)
        game = OneOf(*GAMES)("game", game)
        self._uses_pixels = OneOf("symbolic", "pixels")("observation", observation) == "pixels"
        self.render_mode = Nullable(OneOf("rgb_array"))("render_mode", render_mode)
        self._is_sparse = game == "SparseClusters"
        rules = GAMES[game]
        has_spider = parse_boolean("distractor", distractor) or rules.has_lethal_spider
        uses_griddly = OneOf("numpy", "griddly")("engine", engine) == "griddly"
        self._engine = (GriddlyEngine if uses_griddly else NumpyEngine)(
            rules, has_spider=has_spider
        )
        self.plane_names, types = rules.plane_names, [rules.types[0]] * HEADING_COUNT
        types += rules.types[1:]
        entities = np.array([object_type.entity for object_type in types])[:, None, None]
        self._entity_planes = {entity: entities == entity for entity in entities.flat if entity}
        self.planes = self.previous_planes = self._initial_planes = self._engine.reset(0)
        floor, *sprites = self._engine.load_sprites()
        sprites[:HEADING_COUNT] = (np.rot90(sprites[0], -turns) for turns in range(HEADING_COUNT))
        self._renderer = SpriteRenderer(floor, sprites, *self.planes.shape[1:])
        shape = (FRAME_SIZE, FRAME_SIZE, 3) if self._uses_pixels else self.planes.shape
        self.observation_space = spaces.Box(0, 255 if self._uses_pixels else 1, shape, np.uint8)
        self.action_space = spaces.Discrete(len(MOVES))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self.planes = self.previous_planes = self._engine.reset(int(self.np_random.integers(2**31)))
        return self.observe(self.planes), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, Info]:
        self.previous_planes = self.planes
        self.planes, reward, terminated = self._engine.step(self.planes, parse_action(action))
        reward = self._compute_sparse_reward() if self._is_sparse else reward
        return self.observe(self.planes), float(reward), bool(terminated), False, {}

    def render(self) -> Any:
        return self._renderer.render_frame(self.planes) if self.render_mode else None

    def observe(self, planes: Array) -> Array:
        """Return the observation for the state `planes`."""
        return self._renderer.render_frame(planes) if self._uses_pixels else planes.copy()

    def entity_masks(self) -> dict[str, Array]:
        """Return, for each controlled entity, the mask of its changes in the last step."""
        changed_cells = self.planes != self.previous_planes
        masks = {entity: changed_cells & planes for entity, planes in self._entity_planes.items()}
        if not self._uses_pixels:
            return masks
        changed_pixels = self.observe(self.planes) != self.observe(self.previous_planes)
        return {
            entity: changed_pixels & mask.any(0).take(self._renderer.cell_of_pixel)[..., None]
            for entity, mask in masks.items()
        }

    def controlled_mask(self) -> Array:
        """Return the union of `entity_masks`."""
        mask: Array = np.any(list(self.entity_masks().values()), 0)
        return mask

    def clone_state(self) -> Any:
        """Return a snapshot for `search_states`."""
        return self.planes, self._get_numpy_engine().rng.get_state(legacy=False)

    def restore_state(self, state: Any) -> None:
        """Continue from the result of `clone_state`."""
        self.planes = self.previous_planes = state[0]
        self._get_numpy_engine().rng.set_state(state[1])

    def _get_numpy_engine(self) -> NumpyEngine:
        if not isinstance(self._engine, NumpyEngine):
            raise ValueError("Griddly's state cannot be restored exactly. Pass engine='numpy'.")
        return self._engine

    def _compute_sparse_reward(self) -> float:
        """Reward a color's placed boxes once none remains. GDY allows only integer rewards."""
        initial, before, after = (
            dict(zip(self.plane_names, planes.sum((1, 2)).tolist(), strict=True))
            for planes in (self._initial_planes, self.previous_planes, self.planes)
        )
        reward = 0.0 if after["agent"] else -1.0
        for color in BOX_COLORS:
            box, block = f"{color}_box", f"{color}_block"
            if after[box] < before[box]:
                reward += _LOST_BOX_REWARD if after[block] == before[block] else 0
                reward += 0 if after[box] else after[block] - initial[block]
        return reward
