"""A small env for the search, with variants that are hard to restore."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Ledge(gym.Env):
    """Actions move left, move right, or jump off. A jump kills after `fall_steps` idle steps.

    The observation is the position, the steps of the fall, and noise.
    """

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (3,)), spaces.Discrete(3)

    def __init__(self, length=12, goal_reward=5.0, step_reward=0.0, fall_steps=3, lives=0):
        self.length, self.goal_reward, self.step_reward = length, goal_reward, step_reward
        self.fall_steps, self.initial_lives = fall_steps, lives

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.fall, self.lives = 0, 0, self.initial_lives
        return self.get_observation(), {"lives": self.lives}

    def step(self, action):
        if self.fall or action == 2:
            self.fall += 1
        else:
            self.position = max(self.position + 2 * int(action) - 1, 0)
        if is_dead := self.fall > self.fall_steps:
            self.lives, self.fall, self.position = self.lives - 1, 0, 0
        success = self.position == self.length
        reward = self.step_reward + self.goal_reward * success
        info = {"lives": max(self.lives, 0), "is_success": success}
        return self.get_observation(), reward, success or (is_dead and self.lives <= 0), False, info

    def get_observation(self):
        return np.float32([self.position / 4, self.fall, self.np_random.normal()])


def replay_path(env, archive, index=0):
    """Return the rewards of a path's actions."""
    env.reset(seed=archive.seed)
    return [env.step(action)[1] for action in archive.best_paths[index].actions]
