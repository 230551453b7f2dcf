"""Minimal envs and helper functions for the tests."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from effectwrap import CausalRepWrapper, ControlledEffectBonus, make
from effectwrap.wrappers.stack.persistence import get_state_dicts

FAST_SETTINGS = {
    "width": 16,
    "batch_size": 8,
    "learning_starts": 4,
    "warmup_updates": 0,
    "train_every": 16,
}


class Noise(gym.Env):
    """Random observations from any space, in episodes of fixed length, with reward 1 per step."""

    def __init__(self, observation_space=None, action_space=None, length=7):
        self.observation_space = deepcopy(observation_space) or spaces.Box(-1, 1, (3,))
        self.action_space = action_space or spaces.Discrete(3)
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        return self.observation_space.sample(), 1.0, self.t >= self.length, False, {}


class Counter(gym.Env):
    """Observes (identity, episode, step), so that each observation identifies its origin."""

    observation_space = spaces.Box(0, 1000, (3,))
    action_space = spaces.Discrete(4)

    def __init__(self, identity=0, lengths=(3,)):
        self.identity, self.lengths, self.episode, self.dummy_value = identity, lengths, -1, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self._get_observation(), {}

    def step(self, action):
        self.t += 1
        done = self.t >= self.lengths[self.episode % len(self.lengths)]
        truncated = done and self.episode % 2 == 1
        return self._get_observation(), 1.0, done and not truncated, truncated, {}

    def _get_observation(self):
        return np.array([self.identity, self.episode, self.t], np.float32)


class Walker(gym.Env):
    """Actions move (x, y), and the reward is 1 per step. Two more features are noise."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,))

    def __init__(self, continuous=False, length=25):
        self.action_space = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(4)
        self.length, self.speed = length, 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.t = np.zeros(2), 0
        return self._get_observation(), {}

    def step(self, action):
        moves = [(1, 0), (-1, 0), (0, 1), (0, -1)]
        move = moves[int(action)] if isinstance(self.action_space, spaces.Discrete) else action
        self.position = self.position + self.speed * np.asarray(move)
        self.t += 1
        return self._get_observation(), 1.0, False, self.t >= self.length, {}

    def action_masks(self):
        return np.array([True, True, True, False])

    def _get_observation(self):
        return np.concatenate([self.position, self.np_random.normal(size=2)], dtype=np.float32)


def run_random_steps(env, steps, seed=0):
    """Take `steps` random actions after a seeded reset, and return each step's result."""
    env.action_space.seed(seed)
    env.reset(seed=seed)
    results = []
    for _ in range(steps):
        results.append(env.step(env.action_space.sample()))
        if results[-1][2] or results[-1][3]:
            env.reset()
    return results


def run_random_vec_steps(venv, steps, seed=0):
    """Apply `run_random_steps` to an SB3 VecEnv."""
    venv.seed(seed)
    venv.action_space.seed(seed)
    venv.reset()
    sample = venv.action_space.sample
    return [venv.step(np.array([sample() for _ in range(venv.num_envs)])) for _ in range(steps)]


def make_learner_stack(env=None, bonus=None, **settings):
    """Wrap `env` (default: Pendulum) in a small ControlledEffectBonus and CausalRepWrapper."""
    settings = FAST_SETTINGS | settings
    env = ControlledEffectBonus(env or make("Pendulum-v1"), settings, **bonus or {})
    return CausalRepWrapper(env, settings)


def snapshot_state(env):
    """Return the checkpoint contents of `env` in a form that `==` can compare."""
    return {
        name: [(s.description, {k: a.tobytes() for k, a in s.arrays.items()}) for s in copies]
        for name, copies in get_state_dicts(env).items()
    }


def get_weights(wrapper):
    """Return the parameters of the wrapper's network as one flat array."""
    return np.concatenate(
        [p.detach().cpu().numpy().ravel() for p in wrapper.component.learner.network.parameters()]
    )
