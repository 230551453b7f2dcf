"""Converts one part of an observation to the network's inputs and targets.

An image is divided into patches, and a vector is one patch. The network predicts one patch at a
time, so its cost is proportional to the number of changed patches, not to the frame size.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from effectwrap.core.types import Array, Indices
from effectwrap.training.replay import Fields

MAX_SCALE_RATIO = 4
"""A scale is stale, and is refitted, if it is over this many times that of the recent data."""

FrameStore = dict[str, Array]
"""Preprocessed frames, one in each row: the replay buffer's arrays, or those of one step."""


class Tokens(NamedTuple):
    """Patches selected from a batch of transitions, as two index arrays of shape (tokens,)."""

    batch_index: Array
    patch: Array


class TokenBatch(NamedTuple):
    """The network's inputs and targets for some tokens, in normalized units."""

    scene: Array
    """(transitions, scene size): a summary of the whole part."""
    context: Array
    """(tokens, context size): the recent frames in and around each patch."""
    effect: Array
    """(tokens, elements): the perceived effect."""
    changed: Array
    """(tokens, elements): whether each element changed."""


class View(ABC):
    """Every `sequences` is (transitions, history + 1) store rows: past frames, then the next."""

    patch_count: int
    grid = 1, 1
    """The numbers of rows and columns of patches."""
    tolerance = 0.0
    """The largest difference between two values that does not count as a change."""
    element_count: int
    """The number of values in a patch."""
    context_size: int
    scene_size: int
    fields: Fields
    feature_means: Array
    """The mean at each index of a frame's last axis; in an image, 0."""
    bin_scales: Array
    """What the width of each feature's bins is proportional to."""
    feature_stds: Array
    """The standard deviation at each index of a frame's last axis; in an image, half the peak."""
    effect_unit: Array
    """(elements,): one normalized unit of effect, in observation units."""
    locations: Array
    """(frame size, 2): the patch, and the element in it, of each value in a flattened frame."""

    @abstractmethod
    def preprocess_frames(self, frames: Array, previous: Array) -> FrameStore:
        """Return the rows to store for a batch of `frames`, which follow `previous`."""

    @abstractmethod
    def find_changed_tokens(self, before: Array, after: Array) -> Tokens:
        """Return the patches that can contain a blamed element, for two batches of frames."""

    @abstractmethod
    def sample_tokens(
        self, store: FrameStore, sequences: Indices, rng: np.random.Generator
    ) -> tuple[Tokens, Array]:
        """Sample patches to train on, with importance weights that correct for the sampling."""

    @abstractmethod
    def update_statistics(self, store: FrameStore, sequences: Indices) -> None:
        """Add a batch to the running statistics, and update the normalization."""

    @abstractmethod
    def reset_stale_statistics(self, store: FrameStore, sequences: Indices) -> bool:
        """Reset the statistics that are stale for the recent `sequences`; return if any were."""

    @abstractmethod
    def gather_batch(self, store: FrameStore, sequences: Indices, tokens: Tokens) -> TokenBatch:
        """Return the normalized inputs and targets of `tokens`."""

    @abstractmethod
    def update_normalization(self) -> None:
        """Recompute the normalization. Call it after writing to the `get_statistics` arrays."""

    @abstractmethod
    def compute_loss_weights(self, errors: Array) -> tuple[Array, Array]:
        """Return each element's weights in Eq. 6 and in the blame penalty, from its RMS error."""

    @abstractmethod
    def scatter_values(self, values: Array, tokens: Tokens, count: int) -> Array:
        """Return `count` frames that hold the (tokens, elements) `values`, and zero elsewhere."""

    @abstractmethod
    def get_statistics(self, prefix: str) -> dict[str, Array]:
        """Return the running statistics by checkpoint key, without copying them."""

    def measure_noise(self, before: Array, after: Array) -> None:  # noqa: B027
        """Update `tolerance` from a batch of transitions. A vector's tolerance stays 0."""

    def get_all_tokens(self, count: int) -> Tokens:
        """Return every patch of `count` transitions."""
        return Tokens(*np.divmod(np.arange(count * self.patch_count), self.patch_count))


def build_store(before: Array, after: Array) -> tuple[FrameStore, Indices]:
    """Return a store and sequences for `gather_batch`, from (batch, time, ...) frames."""
    frames = np.concatenate([before, after], 1)
    count, length, *shape = frames.shape
    return {"frame": frames.reshape(-1, *shape)}, np.arange(count * length).reshape(count, length)
