"""A component that trains a network online, and keeps state for each env's current episode."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from effectwrap.config.settings import LearnerSettings
from effectwrap.core.component import CheckpointError, Component, StateDict
from effectwrap.core.transitions import Transitions
from effectwrap.core.types import Action, Array, Frames, Indices, Mask, Observation, Space
from effectwrap.spaces.actions import ActionEncoder
from effectwrap.spaces.layout import Layout
from effectwrap.spaces.parts import Wrapping
from effectwrap.training.learner import Learner


class OnlineLearner(Component):
    """Scores each batch of transitions, and then learns from it."""

    is_learner = True
    architecture: ClassVar[tuple[str, ...]]
    """The settings that must be equal in a checkpoint and in the component that loads it."""
    learner: Learner[Any]

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        wrapping: Wrapping,
        num_envs: int,
        settings: LearnerSettings,
        excluded_keys: Collection[str] = (),
    ) -> None:
        self.action_encoder = ActionEncoder(action_space)
        self.num_envs, self.settings, self.frozen = num_envs, settings, settings.frozen
        self._is_started = np.zeros(num_envs, bool)
        self.set_layout(build_layout(observation_space, wrapping, settings, excluded_keys))

    def set_layout(self, layout: Layout) -> None:
        """Read observations through `layout` from now on."""
        self.layout = layout
        self._latest_frames = [
            np.zeros((self.num_envs, part.history, *part.shape), part.dtype)
            for part in self.layout.parts
        ]

    @abstractmethod
    def _reset_episode_state(self, envs: Indices) -> None:
        """Clear these envs' episode state."""

    @abstractmethod
    def _score_transitions(self, transitions: Transitions) -> None:
        """Update the episode state and the output, before any learning."""

    @abstractmethod
    def _skip_scoring(self, envs: Indices) -> None:
        """Update the output for a step that carries no information about the action."""

    def _get_extra_arrays(self) -> dict[str, Array]:
        """Return the live arrays outside the learner that a checkpoint must store."""
        return {}

    @property
    def is_trained(self) -> bool:
        return bool(self.learner.updates or self.is_loaded)

    def read_batch(self, observations: Observation) -> Frames:
        return self.layout.read(observations)

    def read_list(self, observations: Sequence[Observation]) -> Frames:
        return self.layout.read_each(observations)

    def on_episode_start(self, envs: Indices, frames: Frames) -> None:
        self._require_training_if_frozen()
        self._store_frames(envs, frames)
        self._is_started[envs] = True
        self.learner.replay.end_sequences(envs)
        self._reset_episode_state(envs)

    def on_transition(
        self, envs: Indices, actions: Action, frames: Frames, intervened: Mask
    ) -> None:
        self._require_training_if_frozen()
        if np.count_nonzero(self._is_started[envs]) < len(envs):
            raise RuntimeError(f"Call reset() on the {self.title} before step().")
        encoded_actions = self.action_encoder.encode(actions)
        if len(envs) == self.num_envs:  # one copy of each frame in place of two
            before, self._latest_frames = self._latest_frames, [part.copy() for part in frames]
        else:
            before = [latest.take(envs, 0) for latest in self._latest_frames]
            self._store_frames(envs, frames)
        transitions = Transitions(envs, before, encoded_actions, frames)
        if np.count_nonzero(intervened):
            self.on_skipped_step(envs[intervened])
            transitions = transitions.select(~intervened)
        if not len(transitions):
            return
        self._score_transitions(transitions)
        if self.is_learning:
            self.learner.learn(transitions)
        else:
            self.learner.replay.end_sequences(envs)

    def on_skipped_step(self, envs: Indices) -> None:
        self.learner.replay.end_sequences(envs)
        self._skip_scoring(envs)

    def get_metrics(self) -> dict[str, float]:
        losses = {f"{name}_loss": value for name, value in self.learner.losses.items()}
        return {"updates": self.learner.updates, **losses}

    def state_dict(self) -> StateDict:
        description = {"fits": self.describe_architecture(), **self.learner.get_progress()}
        return StateDict(description, deepcopy(self._get_all_arrays()))

    def validate_state(self, state: StateDict) -> None:
        self.validate_architecture(state)
        state.validate_arrays(self._get_all_arrays())

    def load_state_dict(self, state: StateDict) -> None:
        self.learner.load_state_dict(state.description, state.arrays)
        for name, array in self._get_extra_arrays().items():
            array[...] = state.arrays[name]
        self.is_loaded = True

    def describe_architecture(self) -> dict[str, str]:
        """Return the spaces and settings that a checkpoint must match."""
        return {
            "observations": self.layout.describe(),
            "actions": self.action_encoder.describe(),
            **{name: repr(getattr(self.settings, name)) for name in self.architecture},
        }

    def validate_architecture(self, state: StateDict) -> None:
        """Raise `CheckpointError` unless `state` was saved with the same architecture."""
        for name, expected in self.describe_architecture().items():
            if (saved := state.description["fits"].get(name)) != expected:
                hint = "Load it into an env with the same spaces and preprocessing"
                if hasattr(self.settings, name):
                    hint = f"Pass {name}={saved}"
                raise CheckpointError(
                    f"The checkpoint does not match this {self.title}: it was saved with {name} "
                    f"{saved}, and this one has {expected}. {hint}."
                )

    def _store_frames(self, envs: Indices, frames: Frames) -> None:
        for latest, part_frames in zip(self._latest_frames, frames, strict=True):
            latest[envs] = part_frames

    def _get_all_arrays(self) -> dict[str, Array]:
        return self.learner.get_arrays() | self._get_extra_arrays()

    def _require_training_if_frozen(self) -> None:
        if self.frozen and not self.is_trained:
            raise RuntimeError(
                f"This {self.title} is frozen, but was never trained or loaded, so its output "
                "would be meaningless. Call effectwrap.load(env, path), or "
                "effectwrap.unfreeze(env) to let it learn."
            )


def build_layout(
    space: Space, wrapping: Wrapping, settings: LearnerSettings, excluded_keys: Collection[str] = ()
) -> Layout:
    """Build the layout of `space`. The settings `frame_stack` and `channels` take precedence."""
    frame_count = settings.frame_stack
    if frame_count is not None or settings.is_layout_pinned:
        wrapping = replace(wrapping, frame_shapes=())
    if frame_count is not None:
        wrapping = replace(wrapping, frames=frame_count, concatenated=True)
    layout = Layout(
        space, wrapping, settings.channels, excluded_keys, not settings.is_layout_pinned
    )
    if (frame_count or 1) > 1 and all(leaf.frames != frame_count for leaf in layout.leaves):
        raise ValueError(
            f"frame_stack={frame_count} does not fit the observation space {space}. Give the "
            "number of frames along its first, channel or only axis, or leave frame_stack out."
        )
    return layout
