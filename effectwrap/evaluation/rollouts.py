"""Episode seeds and open-loop rollouts."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from effectwrap.core.types import Action, Env


def derive_episode_seed(*entropy: int) -> int:
    """Return a reset seed that depends only on `entropy`, such as (base seed, episode index)."""
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def require_repeatable(first: Any, second: Any) -> None:
    """Raise `ValueError` unless two replays of one episode are equal."""
    if not data_equivalence(first, second, exact=True):
        raise ValueError(
            "The env is not repeatable: the same seed and actions produced two different episodes. "
            "Make it sample only from its np_random, and clear all simulator state in reset."
        )


def execute_actions(env: Env, actions: Iterable[Action]) -> Iterator[tuple[Any, ...]]:
    """Yield (observation, reward, terminated, truncated) for each action until the episode ends."""
    for action in actions:
        observation, reward, terminated, truncated, _ = env.step(action)
        yield observation, reward, terminated, truncated
        if terminated or truncated:
            return
