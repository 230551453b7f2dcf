"""Tracks each env's *controlled state*: the elements with a controllable, non-background value."""

import numpy as np

from effectwrap.core.types import Array, Hashes, Indices, Mask
from effectwrap.exploration.changes import Changes
from effectwrap.training.jit import jit


class ControlledState:
    """Hashes the state as a sum over its elements, so that a step costs only what it changes."""

    def __init__(self, num_envs: int, element_count: int) -> None:
        self._element_hashes = np.zeros((num_envs, element_count, 2), np.int64)
        self._hashes = np.zeros((2, num_envs), np.int64)

    def reset(self, envs: Indices) -> None:
        """Return these envs' states to the background."""
        self._element_hashes[envs] = self._hashes[:, envs] = 0

    def update(self, envs: Indices, changes: Changes, controllable: Mask) -> Hashes:
        """Apply `changes`. Returns (2, rows) hashes: with and without continuous-tone images."""
        _apply_changes(envs, changes, controllable, self._element_hashes, self._hashes)
        return self._hashes.take(envs, 1)

    def get_mask(self, envs: Indices) -> Mask:
        """Return which (rows, elements) belong to these envs' states."""
        mask: Mask = self._element_hashes[envs, :, 0] != 0
        return mask


@jit
def _apply_changes(
    envs: Indices, changes: Changes, controllable: Mask, element_hashes: Array, hashes: Hashes
) -> None:
    for index, change in enumerate(changes):
        env, element = envs[change["row"]], change["element"]
        value = change["value"] if controllable[index] and not change["is_background"] else 0
        for kind, element_hash in enumerate((value, value * (change["patch_mean"] < 0))):
            hashes[kind, env] += element_hash - element_hashes[env, element, kind]
            element_hashes[env, element, kind] = element_hash
