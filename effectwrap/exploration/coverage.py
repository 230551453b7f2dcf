"""Counts the distinct controlled states and the blamed changes, for the log."""

import math

import numpy as np

from effectwrap.core.types import Array, Hashes, Mask
from effectwrap.exploration.changes import Changes
from effectwrap.exploration.hashing import BUCKETS
from effectwrap.training.jit import jit


class Coverage:
    """The controlled states visited so far, and the elements that the agent has changed."""

    def __init__(self, element_count: int) -> None:
        self.state_bits = np.zeros(BUCKETS // 8, np.uint8)
        """One bit per hash bucket, set once a state in it has been visited."""
        self.visits = np.zeros(element_count, np.float32)
        """The number of blamed changes of each element. A checkpoint does not store it."""

    def update(self, states: Hashes, changes: Changes, caused: Mask) -> None:
        """Record a step's `states`, and the `changes` that `caused` selects."""
        _record_step(self.state_bits, self.visits, states, changes["element"], caused)

    def estimate_state_count(self) -> float:
        """Return the linear counting estimate, which saturates at about 14 million states."""
        empty_count = BUCKETS - int(np.unpackbits(self.state_bits).sum())
        return BUCKETS * math.log(BUCKETS / max(empty_count, 1))


@jit
def _record_step(bits: Array, visits: Array, states: Hashes, elements: Array, caused: Mask) -> None:
    for state in states:
        bits[state % BUCKETS // 8] |= 1 << state % 8
    for index, element in enumerate(elements):
        visits[element] += caused[index]
