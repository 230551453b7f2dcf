"""The envs of the suite that need more than `gymnasium.make`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers

from effectwrap.core.types import Env


def make_minatar(name: str) -> Env:
    """Make one of MinAtar's games (Young and Tian, 2019)."""
    from minatar.gym import BaseEnv

    game = BaseEnv(name, use_minimal_action_set=True)
    space = spaces.Box(0, 1, game.observation_space.shape, np.uint8)
    return wrappers.TransformObservation(game, lambda planes: planes.astype(np.uint8), space)


def make_point_maze() -> Env:
    """Make Gymnasium-Robotics' large PointMaze, with a random goal and four steps per action."""
    import gymnasium_robotics

    gym.register_envs(gymnasium_robotics)
    maze = wrappers.FlattenObservation(gym.make("PointMaze_Large-v3", continuing_task=False))
    return wrappers.RepeatAction(maze, 4)


class _FixedCorners(gym.Wrapper[Any, Any, Any, Any]):
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        cells = {"reset_cell": np.array([1, 1]), "goal_cell": np.array([7, 10])}
        return self.env.reset(seed=seed, options=cells)


def make_corner_maze() -> Env:
    """Make the large PointMaze from one corner to the other, observing only the ball's state."""
    import gymnasium_robotics

    gym.register_envs(gymnasium_robotics)
    maze: Any = _FixedCorners(gym.make("PointMaze_Large-v3", continuing_task=False))
    space = maze.observation_space["observation"]
    ball = wrappers.TransformObservation(maze, lambda parts: parts["observation"] / 4, space)
    return wrappers.RepeatAction(ball, 4)
