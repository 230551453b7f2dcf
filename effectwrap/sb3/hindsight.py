"""Keeps the bonus in the rewards that hindsight experience replay (HER) recomputes."""

from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import VecEnv

from effectwrap.exploration.bonus import INTRINSIC
from effectwrap.wrappers.stack.settings import get_setting


class _RelabelingEnv:
    """Replaces the buffer's env, on which it calls only `compute_reward`."""

    def __init__(self, env: VecEnv) -> None:
        self._env = env

    def env_method(self, name: str, achieved: Any, desired: Any, infos: Any, **options: Any) -> Any:
        (rewards,) = self._env.env_method(name, achieved, desired, infos, **options)
        bonuses = np.array([info.get(INTRINSIC, 0) for info in infos])
        return [get_setting(self._env, "task_weight")[0] * np.reshape(rewards, -1) + bonuses]


def add_bonus_to_relabeling(buffer: HerReplayBuffer, env: VecEnv) -> None:
    """Make `buffer` store each step's info, and add its bonus to every relabeled reward."""
    buffer.copy_info_dict = True
    buffer.env = _RelabelingEnv(env)  # type: ignore[assignment]
