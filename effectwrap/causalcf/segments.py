"""Sequences of consecutive steps. Shapes use T for time and B for the batch."""

from typing import NamedTuple

import numpy as np

from effectwrap.causalcf.history import Steps
from effectwrap.core.types import Array
from effectwrap.training.replay import ReplayBuffer


class Segments(NamedTuple):
    """A batch of episode segments."""

    features: Array
    """(T + 1, B, features)"""
    actions: Array
    """(T, B, ...), encoded"""
    mask: Array
    """(T, B): false past the end of a segment."""

    def to_steps(self) -> Steps:
        """Return the steps, without copying them."""
        return Steps(self.features[:-1], self.actions, self.features[1:], self.mask)

    def select(self, indices: Array | slice) -> "Segments":
        """Return the segments at `indices` of the batch."""
        return Segments(*(array[:, indices] for array in self))

    def truncate(self, length: int) -> "Segments":
        """Return the first `length` steps of each segment."""
        return Segments(self.features[: length + 1], self.actions[:length], self.mask[:length])

    def concatenate(self, other: "Segments") -> "Segments":
        """Append `other`, which must have the same T, along the batch axis."""
        return Segments(*(np.concatenate(pair, 1) for pair in zip(self, other, strict=True)))


def sample_pairs(
    replay: ReplayBuffer, pair_count: int, context: int, horizon: int, rng: np.random.Generator
) -> Segments | None:
    """Sample `pair_count` segments, then a later one for each, of at least `horizon` steps.

    A random gap separates the two in their episode, so that only persistent causes are predictive.
    """
    anchors = replay.sample_sequences(pair_count, 2, rng)
    if not len(anchors):
        return None
    time = np.arange(max(context, horizon) + 1)[:, None]
    past_rows, past_mask = replay.follow_links(anchors[:, 0], -2 * context)
    future_rows, future_mask = replay.follow_links(anchors[:, 0], len(time) - 1)
    available = past_mask.sum(1) - 1
    gap = rng.integers(np.minimum(available // 2, context) + 1)
    # Random lengths train the encoder on both short and long histories.
    lengths = rng.integers(1, context + 1, (2, pair_count))
    past_lengths = np.minimum(available - gap, lengths[0])
    future_lengths = np.minimum(future_mask.sum(1) - 1, np.maximum(lengths[1], horizon))
    pair_index = np.arange(pair_count)
    past_rows = past_rows[pair_index, gap + np.maximum(past_lengths - time, 0)]
    future_rows = future_rows[pair_index, np.minimum(time, future_lengths)]
    rows = np.hstack([past_rows, future_rows])
    mask = time[1:] <= np.concatenate([past_lengths, future_lengths])
    return Segments(replay.arrays["features"][rows], replay.arrays["action"][rows[1:]], mask)
