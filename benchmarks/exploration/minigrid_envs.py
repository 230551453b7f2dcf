"""MiniGrid's envs, with the default 7x7 egocentric view and an optional noisy TV."""

from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from minigrid.core.actions import Actions
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX
from minigrid.wrappers import ImgObsWrapper

from effectwrap.core.types import Action, Array, Env, Info, Observation

CHANNEL_SIZES = (len(OBJECT_TO_IDX), len(COLOR_TO_IDX), len(STATE_TO_IDX))
"""The number of distinct values in each channel of a cell."""
_MANIPULATION_ACTIONS = (Actions.pickup, Actions.drop, Actions.toggle)


def make_minigrid(name: str, *, tv: bool = False) -> Env:
    """Make `MiniGrid-<name>`, with the image as its only observation."""
    env = ImgObsWrapper(ViewCache(gym.make(f"MiniGrid-{name}", disable_env_checker=True)))
    return NoisyTV(env) if tv else env


class ViewCache(gym.Wrapper[Any, Any, Any, Any]):
    """Caches observations by the agent's pose, in envs where only the agent changes the grid.

    Rendering the view is most of a MiniGrid step. The cache is cleared on reset, and when a
    pickup, drop or toggle changes the cell in front of the agent.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._world = cast(Any, env.unwrapped)
        self._generate_view: Any = self._world.gen_obs
        vars(self._world)["gen_obs"] = self._get_view
        self._views: dict[tuple[int, ...], dict[str, Any]] = {}
        self._previous_front_cell: object = None

    def reset(self, **kwargs: Any) -> tuple[Observation, Info]:
        self._views.clear()
        self._previous_front_cell = None
        return self.env.reset(**kwargs)

    def step(self, action: Action) -> Any:
        self._previous_front_cell = (
            self._encode_front_cell() if action in _MANIPULATION_ACTIONS else None
        )
        return self.env.step(action)

    def _get_view(self) -> dict[str, Any]:
        if (
            self._previous_front_cell is not None
            and self._previous_front_cell != self._encode_front_cell()
        ):
            self._views.clear()
        pose = (*self._world.agent_pos, self._world.agent_dir)
        if pose not in self._views:
            self._views[pose] = self._generate_view()
        return {**self._views[pose], "image": self._views[pose]["image"].copy()}

    def _encode_front_cell(self) -> object:
        cell = self._world.grid.get(*self._world.front_pos)
        return cell.encode() if cell else ()


class NoisyTV(gym.ObservationWrapper[Array, Any, Array]):
    """Appends a row of seven cells to the view, with new random objects at every step."""

    def __init__(self, env: gym.Env[Array, Any]) -> None:
        super().__init__(env)
        self._view_size = (env.observation_space.shape or ())[0]
        self.observation_space = spaces.Box(
            0, 255, (self._view_size + 1, self._view_size, 3), np.uint8
        )
        self._noise_rng = np.random.default_rng()

    def reset(self, *, seed: int | None = None, **kwargs: Any) -> tuple[Array, Info]:
        # A separate generator, so that a seed produces the same levels with and without the TV.
        if seed is not None:
            self._noise_rng = np.random.default_rng([seed, 1])
        return super().reset(seed=seed, **kwargs)

    def observation(self, observation: Array) -> Array:
        noise_row = self._noise_rng.random((1, self._view_size, 3)) * CHANNEL_SIZES
        return np.concatenate([observation, noise_row.astype(np.uint8)])
