"""Runs the bonus's pipeline: from transitions to changes, to blame, to novelty."""

from typing import Any

import numpy as np
from gymnasium import spaces

from effectwrap.cen.learner import CenLearner
from effectwrap.core.transitions import Transitions
from effectwrap.core.types import Array, Indices
from effectwrap.exploration.attribution import CenAttribution
from effectwrap.exploration.changes import Changes, Elements
from effectwrap.exploration.controlled_state import ControlledState
from effectwrap.exploration.coverage import Coverage
from effectwrap.exploration.delayed import DelayedBlame
from effectwrap.exploration.novelty.counts import CountNovelty
from effectwrap.exploration.novelty.latent import LatentNovelty
from effectwrap.exploration.novelty.rnd import RndNovelty
from effectwrap.exploration.protocols import Attribution, BlamedStep, MaskAttribution
from effectwrap.exploration.settings import BonusSettings


def uses_network(settings: BonusSettings) -> bool:
    """Return whether the blame or the novelty needs CEN to be trained."""
    return settings.blame == "cen" or settings.novelty == "latent"


class NoveltyScorer:
    """Holds everything whose size depends on the downscaled frames."""

    def __init__(self, learner: CenLearner, num_envs: int, settings: BonusSettings) -> None:
        self._learner, self._num_envs, self._settings = learner, num_envs, settings
        self.elements = Elements(learner.views)
        self.element_count = self.elements.starts[-1]
        self._state = ControlledState(num_envs, self.element_count)
        self._is_first_step = np.zeros(num_envs, bool)
        self._attribution: Attribution
        if settings.blame == "cen":
            delayed = DelayedBlame(learner.views, num_envs, settings.max_lag)
            self._attribution = CenAttribution(learner, self.element_count, delayed)
        else:
            is_custom = not isinstance(settings.blame, str)
            self._attribution = MaskAttribution(settings.blame if is_custom else None)  # type: ignore[arg-type]
        self.reset_novelty()

    def reset_novelty(self) -> None:
        """Replace the coverage and a built-in novelty with new ones."""
        settings, num_envs = self._settings, self._num_envs
        self.coverage = Coverage(self.element_count)
        self.novelty: Any = settings.novelty
        if settings.novelty == "counts":
            self.novelty = CountNovelty(self.elements, num_envs, settings)
        elif settings.novelty == "latent":
            self.novelty = LatentNovelty()
        elif settings.novelty == "rnd":
            self.novelty = RndNovelty(self.element_count, num_envs, settings)

    def start_episodes(self, envs: Indices, frames: list[Array], *, learn: bool) -> None:
        """Start these envs' episodes, given each part's newest frames."""
        # Later frames vote at their first step, since a reset may turn out to start an evaluation.
        self._is_first_step[envs] = self.elements.has_background
        if learn and not self.elements.has_background:
            self.elements.update_background(frames)
        self._restart_states(envs, frames, learn=learn)
        for part in self.get_plugins("start_episodes").values():
            part.start_episodes(envs)

    def _restart_states(self, envs: Indices, frames: list[Array], *, learn: bool) -> None:
        values = self.elements.find_foreground(frames)
        self._state.reset(envs)
        hashes = self._state.update(
            envs, values, self._attribution.start_episodes(envs, values, learn=learn)
        )
        if isinstance(self.novelty, CountNovelty):
            self.novelty.record_first_states(envs, values, hashes)

    def score(self, transitions: Transitions, *, learn: bool) -> tuple[BlamedStep, Array]:
        """Return the blamed step, and each row's novelty."""
        if np.count_nonzero(is_first := self._is_first_step[transitions.envs]):
            self._is_first_step[transitions.envs] = False
            frames = [part[:, -1] for part in transitions.before]
            if learn and self.elements.update_background([part[is_first] for part in frames]):
                self._restart_states(transitions.envs, frames, learn=learn)
        changes = self.find_changes(transitions, learn=learn)
        blame = self._attribution.compute_masks(transitions, changes, learn=learn)
        hashes = self._state.update(transitions.envs, changes, blame.controllable)
        step = BlamedStep(
            transitions, changes, blame, hashes, self._get_controlled, self._get_latents
        )
        novelty = np.asarray(self.novelty.compute_novelty(step, learn), float)
        is_valid = novelty.shape == step.envs.shape and all(
            0 <= x < np.inf for x in novelty.tolist()
        )
        if not is_valid:
            raise ValueError(
                f"compute_novelty returned {novelty}, expected {len(step.envs)} finite, "
                "non-negative numbers."
            )
        if learn:
            self.coverage.update(hashes[0], changes, blame.caused)
        return step, novelty

    def find_changes(self, transitions: Transitions, *, learn: bool) -> Changes:
        """Return the elements that changed. Only a `Discrete` action is part of an event."""
        before = [frames[:, -1] for frames in transitions.before]
        after = [frames[:, -1] for frames in transitions.after]
        is_discrete = isinstance(self._learner.action_encoder.space, spaces.Discrete)
        actions = transitions.actions.argmax(1) if is_discrete else 0 * transitions.envs
        return self.elements.find_changes(before, after, actions, learn=learn)

    def get_plugins(self, method_name: str) -> dict[str, Any]:
        """Return the blame and novelty objects that have this optional method, by stored name."""
        parts = {"blame": self._settings.blame, "novelty": self.novelty}
        return {
            f"{role}:{type(part).__name__}:": part
            for role, part in parts.items()
            if hasattr(part, method_name)
        }

    def get_arrays(self) -> dict[str, Array]:
        """Return the live state, except for the novelty's."""
        coverage = {"coverage": self.coverage.state_bits}
        return self.elements.get_arrays() | self._attribution.get_arrays() | coverage

    def _get_controlled(self, step: BlamedStep) -> Array:
        offsets = step.observations - self.elements.background[:-1]
        return np.where(self._state.get_mask(step.envs), offsets, 0)

    def _get_latents(self, step: BlamedStep) -> Array:
        if not uses_network(self._settings):
            raise ValueError("step.latents needs CEN's network. Pass blame='cen'.")
        return self._learner.predictor.compute_latents(step.transitions)
