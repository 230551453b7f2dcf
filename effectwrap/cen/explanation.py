"""Decomposes transitions into controlled effects, normal effects and blame masks."""

import math
from dataclasses import dataclass

import numpy as np

from effectwrap.cen.downscaling import Downscaler
from effectwrap.cen.learner import CenLearner
from effectwrap.core.online_learner import OnlineLearner
from effectwrap.core.transitions import Transitions
from effectwrap.core.types import Action, Array, Frames, Indices, Observation

_MAX_CHUNK_VALUES = 2**17  # outputs and latents computed at once, for each alternative action


@dataclass(frozen=True)
class Explanation:
    """The first three fields are shaped like one frame of the observation, or like a batch."""

    controlled: Observation
    """The predicted effect of the action taken, minus the normal effect."""
    normal: Observation
    """The predicted effect, averaged uniformly over actions."""
    mask: Observation
    """True where a value changed, and another action would have had a different effect on it."""
    latent: Array
    """(width,), or a batch: the controlled branch's features, summed over the blamed patches."""


class CenExplainer(OnlineLearner):
    """An online learner that trains CEN on downscaled frames and explains transitions with it."""

    learner: CenLearner
    downscaler: Downscaler

    def on_episode_start(self, envs: Indices, observations: Frames) -> None:
        super().on_episode_start(envs, self.downscaler.downscale(observations))

    def on_transition(
        self, envs: Indices, actions: Action, after: Frames, intervened: Array
    ) -> None:
        super().on_transition(envs, actions, self.downscaler.downscale(after), intervened)

    def explain(
        self, observation: Observation, action: Action, next_observation: Observation
    ) -> Explanation:
        """Decompose one transition, or a batch, into its controlled and normal effects."""
        if self.layout.is_single(observation):
            transition = self.build_transition(observation, action, next_observation)
            fields = ([part[0] for part in field] for field in self.explain_parts(transition))
            controlled, normal, mask = map(self.layout.write, fields)
            return Explanation(controlled, normal, mask, self._compute_latents(transition)[0])
        transitions = self.build_transitions(observation, action, next_observation)
        controlled, normal, mask = map(self.layout.write_batch, self.explain_parts(transitions))
        return Explanation(controlled, normal, mask, self._compute_latents(transitions))

    def build_transition(
        self, observation: Observation, action: Action, next_observation: Observation
    ) -> Transitions:
        """Encode one transition as a batch of size 1."""
        return self.build_transitions([observation], [action], [next_observation])

    def build_transitions(
        self, observations: Observation, actions: Action, next_observations: Observation
    ) -> Transitions:
        """Encode independent transitions, passed as lists or as batched observations."""
        before, after = (
            (self.layout.read_each if isinstance(batch, list) else self.layout.read)(batch)
            for batch in (observations, next_observations)
        )
        lengths = [len(before[0]), len(actions) if np.ndim(actions) else 0, len(after[0])]
        if len(set(lengths)) > 1:
            raise ValueError(
                f"The batch's observations, actions and next observations have lengths {lengths}, "
                "expected equal lengths."
            )
        return Transitions(
            np.arange(lengths[0]), before, self.action_encoder.encode(actions), after
        )

    def compute_masks(self, transitions: Transitions) -> Frames:
        """Return each part's blame mask. Faster than `explain`: it skips unchanged patches."""
        self._require_network()
        parts = self.learner.predictor.predict(self.downscaler.downscale_transitions(transitions))
        masks = [
            view.scatter_values(predictions["blamed"], tokens, len(transitions))
            for view, (tokens, predictions, _) in zip(self.learner.views, parts, strict=True)
        ]
        return self._upscale_masks(masks, transitions)

    def explain_parts(self, transitions: Transitions) -> tuple[Frames, ...]:
        """Return the controlled effects, normal effects and masks, as each part's frames."""
        self._require_network()
        downscaled, count = self.downscaler.downscale_transitions(transitions), len(transitions)
        views, width = self.learner.views, self.learner.settings.width
        value_count = sum(view.patch_count * (view.element_count + width) for view in views)
        chunk_count = math.ceil(count / max(_MAX_CHUNK_VALUES // value_count, 1))
        chunks = [
            self._explain_chunk(downscaled.select(rows))
            for rows in np.array_split(np.arange(count), chunk_count)
        ]
        *effects, masks = (
            [np.concatenate([chunk[part][field] for chunk in chunks]) for part in range(len(views))]
            for field in range(3)
        )
        return *map(self.downscaler.upscale, effects), self._upscale_masks(masks, transitions)

    def _compute_latents(self, transitions: Transitions) -> Array:
        chunks = np.array_split(np.arange(len(transitions)), math.ceil(len(transitions) / 64))
        downscaled, predictor = (
            self.downscaler.downscale_transitions(transitions),
            self.learner.predictor,
        )
        return np.concatenate(
            [predictor.compute_latents(downscaled.select(rows)) for rows in chunks]
        )

    def _explain_chunk(self, transitions: Transitions) -> list[list[Array]]:
        """Return the controlled effect, normal effect and mask of each part, still downscaled."""
        parts, results = self.learner.predictor.predict(transitions, include_unchanged=True), []
        for view, (tokens, predictions, _) in zip(self.learner.views, parts, strict=True):
            normal = predictions["normal"]
            fields = predictions["effect"] - normal, normal, predictions["blamed"]
            results.append([view.scatter_values(f, tokens, len(transitions)) for f in fields])
        return results

    def _upscale_masks(self, masks: Frames, transitions: Transitions) -> Frames:
        parts = self.downscaler.upscale(masks), transitions.before, transitions.after
        return [mask & (old[:, -1] != new[:, -1]) for mask, old, new in zip(*parts, strict=True)]

    def _require_network(self) -> None:
        self._require_training_if_frozen()
