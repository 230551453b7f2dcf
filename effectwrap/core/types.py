"""Type aliases that modules share."""

import os
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray
from stable_baselines3.common.vec_env import VecEnv

Array = NDArray[Any]
Mask = NDArray[np.bool_]
Indices = NDArray[np.int64]
Hashes = NDArray[np.int64]
PathLike = str | os.PathLike[str]

Frames = list[Array]
"""A batch of observations: for each part of the layout, (batch, history, *frame shape)."""

# The wrappers accept any space, so these cannot be narrower than Gymnasium's defaults.
Observation: TypeAlias = Any
Action: TypeAlias = Any
Info = dict[str, Any]
Infos = Info | list[Info]
"""A vector env's infos: a dict of arrays with masks, or a list with a dict for each env."""
Step = tuple[Observation, Any, Any, Any, Any]
"""Observation, reward, terminated, truncated and info, of one env or a batch."""
Env = gym.Env[Observation, Action]
Space = gym.Space[Any]
Layer = Env | VectorEnv[Any, Any, Any] | VecEnv
"""An env or a wrapper, in any of the three env APIs."""
