"""The interfaces of the bonus's two replaceable parts: blame and novelty."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from effectwrap.core.transitions import Transitions
from effectwrap.core.types import Array, Frames, Hashes, Indices, Mask
from effectwrap.exploration.changes import Changes


class Blame(NamedTuple):
    """Masks over a batch's `Changes`."""

    caused: Mask
    """The agent made this change. Only these earn a bonus."""
    controllable: Mask
    """The agent can give the element this value, whether or not it did so in this step."""
    delayed: Mask
    """The caused changes that an earlier action led to."""


class Attribution(Protocol):
    """Computes `Blame` for the changed elements alone."""

    def compute_masks(self, transitions: Transitions, changes: Changes, *, learn: bool) -> Blame:
        """Process one step. Without `learn`, the persistent state is not changed."""

    def start_episodes(self, envs: Indices, values: Changes, *, learn: bool) -> Array:
        """Start these envs' episodes, and return which of their initial values are controllable."""

    def get_arrays(self) -> dict[str, Array]:
        """Return the live state that a checkpoint must store."""


@dataclass
class BlamedStep:
    """One step of a batch of envs, as a `Novelty` receives it.

    An array has one row per env. Observations are flattened to *elements*: each part's newest
    frame, downscaled and channels last, in the order of the sorted keys.
    """

    transitions: Transitions
    changes: Changes
    blame: Blame
    state_hashes: Hashes
    """(2, rows): each controlled state's hash, with and without its continuous-tone images."""
    _get_controlled: Callable[["BlamedStep"], Array]
    _get_latents: Callable[["BlamedStep"], Array]

    @property
    def envs(self) -> Indices:
        """The index of each row's env."""
        return self.transitions.envs

    @cached_property
    def observations(self) -> Array:
        """(rows, elements): the observations after the step."""
        return flatten_frames(self.transitions.after)

    @cached_property
    def mask(self) -> Mask:
        """(rows, elements): the changes in this step that are blamed on the agent."""
        mask = np.zeros(self.observations.shape, bool)
        mask[self.changes["row"], self.changes["element"]] = self.blame.caused
        return mask

    @cached_property
    def controlled(self) -> Array:
        """(rows, elements): `observations` minus the background, and 0 where not controllable."""
        return self._get_controlled(self)

    @cached_property
    def latents(self) -> Array:
        """(rows, width): as `Explanation.latent`. It needs CEN's network."""
        return self._get_latents(self)


@runtime_checkable
class Novelty(Protocol):
    """What `novelty=` accepts.

    It may also have `start_episodes(envs)`; and `state_dict()`, which returns a dict of arrays,
    with `load_state_dict(arrays)`.
    """

    def compute_novelty(self, step: BlamedStep, learn: bool) -> Array:
        """Return a non-negative number per row. Unless `learn`, change no persistent state."""


@runtime_checkable
class BlameFunction(Protocol):
    """What `blame=` accepts. It may have the same optional methods as a `Novelty`."""

    def compute_blame(self, before: Array, actions: Array, after: Array, learn: bool) -> Mask:
        """Return a (rows, elements) mask of what the agent caused.

        `before` and `after` are (rows, elements), as in `BlamedStep`. `actions` are one-hot, or
        scaled to [-1, 1].
        """


class MaskAttribution:
    """The `Attribution` of a `BlameFunction`; or without one, blames every change."""

    def __init__(self, function: BlameFunction | None = None) -> None:
        self._function = function

    def compute_masks(self, transitions: Transitions, changes: Changes, *, learn: bool) -> Blame:
        caused = np.ones(len(changes), bool)
        if self._function is not None:
            before, after = flatten_frames(transitions.before), flatten_frames(transitions.after)
            mask = np.asarray(
                self._function.compute_blame(before, transitions.actions, after, learn)
            )
            if mask.shape != after.shape:
                raise ValueError(
                    f"compute_blame returned shape {mask.shape}, expected {after.shape}."
                )
            caused = mask[changes["row"], changes["element"]].astype(bool)
        return Blame(caused, caused, np.zeros_like(caused))

    def start_episodes(self, envs: Indices, values: Changes, *, learn: bool) -> Array:
        return np.full(len(values), self._function is None)

    def get_arrays(self) -> dict[str, Array]:
        return {}


def flatten_frames(frames: Frames) -> Array:
    """Return the newest frames of all parts as (rows, elements) floats."""
    return np.concatenate([part[:, -1].reshape(len(part), -1) for part in frames], 1, dtype=float)
