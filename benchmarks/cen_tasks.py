"""The envs on which CEN is scored, and their held-out examples."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import gymnasium as gym
import numpy as np

from benchmarks.distractor_env import DistractorEnv
from effectwrap import collect, make
from effectwrap.core.types import Array, Env
from effectwrap.evaluation import Example, ground_truth
from effectwrap.offline import Dataset, Policy

HELD_OUT_STEPS = 5000
HELD_OUT_SEED = 1000
MZR_X_ADDRESSES = {"agent": 42, "skull": 47}
"""The RAM address of each entity's x position in Montezuma's Revenge."""
_PREFERRED_ACTION_PROBABILITY = 0.9


@dataclass(frozen=True)
class Task:
    make_env: Callable[[], Env]
    truth: str = "controlled"
    has_biased_policy: bool = False
    """Whether the training data comes from a policy biased toward one action in each state."""


TASKS = {
    "Spiders": Task(partial(make, "Spiders")),
    "Spiders-habitual": Task(partial(make, "Spiders"), has_biased_policy=True),
    "Clusters": Task(partial(make, "Clusters")),
    "Clusters-distractor": Task(partial(make, "Clusters", distractor=True)),
    "Lights": Task(partial(make, "Lights")),
    "Lights-distractor": Task(partial(make, "Lights", distractor=True)),
    "MZR": Task(partial(make, "MZR"), "mode"),
    "Freeway": Task(partial(make, "ALE/Freeway-v5"), "mode"),
    "SpaceInvaders": Task(partial(make, "ALE/SpaceInvaders-v5"), "mode"),
    "MountainCar-distractors": Task(partial(DistractorEnv, "MountainCarContinuous-v0")),
}


def collect_training_data(task: str, seed: int) -> Dataset:
    """Collect `collect`'s default number of transitions."""
    env = TASKS[task].make_env()
    policy = _create_biased_policy(env, seed) if TASKS[task].has_biased_policy else None
    return collect(env, policy=policy, seed=seed, progress=False)


@lru_cache(1)
def collect_held_out_examples(
    task: str, steps: int = HELD_OUT_STEPS, seed: int = HELD_OUT_SEED
) -> list[Example]:
    """Roll out a random policy with true masks. Every model and training seed gets these steps."""
    return list(ground_truth(TASKS[task].make_env(), steps, seed=seed))


def _create_biased_policy(env: Env, seed: int) -> Policy:
    assert isinstance(env.action_space, gym.spaces.Discrete)
    action_count, rng = int(env.action_space.n), np.random.default_rng(seed)

    def select_action(observation: Array) -> int:
        preferred_action = zlib.crc32(observation.tobytes(), seed) % action_count
        if rng.random() < _PREFERRED_ACTION_PROBABILITY:
            return preferred_action
        return int(preferred_action + rng.integers(1, action_count)) % action_count

    return select_action
