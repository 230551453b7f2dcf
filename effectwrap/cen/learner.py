"""Trains CEN from a replay buffer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from effectwrap.cen.action_range import ActionRange
from effectwrap.cen.image_view import ImageView
from effectwrap.cen.losses import compute_blame_penalty, compute_change_loss, compute_effect_loss
from effectwrap.cen.network import ControlledEffectNetwork, ForwardPass, decode_latents
from effectwrap.cen.predictor import Predictor
from effectwrap.cen.settings import CenSettings
from effectwrap.cen.vector_view import VectorView
from effectwrap.cen.views import FrameStore, TokenBatch, Tokens, View
from effectwrap.core.transitions import Transitions
from effectwrap.core.types import Array, Frames
from effectwrap.spaces.actions import ActionEncoder
from effectwrap.spaces.layout import Layout
from effectwrap.training.learner import Learner, Losses
from effectwrap.training.replay import Fields
from effectwrap.training.torch_scope import has_bfloat16, to_numpy

_LOCATION_DROPOUT = 0.25  # of tokens trained without scene or position, to generalize to new rooms
_TARGET_BLAME_FRACTION = 0.3  # of the steps with any change; reaching it ends the extended warm-up
_MAX_WARMUP_MULTIPLE = 4  # the extended warm-up ends at this multiple of `warmup_updates`
_ERROR_SMOOTHING = 0.05  # the rate of the moving average of each element's squared error
_MIN_RECENT_ROWS = 512  # fewer may be a single episode, whose scales are not representative
_REFIT_SAMPLE_SIZE = 4096  # transitions
_REFIT_SAMPLE_VALUES = 2**21  # limits that sample for large frames


def get_replay_fields(views: list[View], action_size: int) -> Fields:
    """Return the shape and dtype of each array that the replay buffer stores for a frame."""
    fields = {
        f"{index}.{name}": field
        for index, view in enumerate(views)
        for name, field in view.fields.items()
    }
    return {**fields, "action": ((action_size,), np.float32)}


class CenLearner(Learner[ControlledEffectNetwork]):
    """CEN's weights, normalization statistics and replay buffer."""

    plateau_stride = 2

    def __init__(
        self,
        layout: Layout,
        action_encoder: ActionEncoder,
        num_envs: int,
        settings: CenSettings,
        train_network: bool = True,
    ) -> None:
        """With `train_network=False`, an update changes only the views' statistics."""
        self.settings, self._train_network = settings, train_network
        self.views: list[View] = [
            ImageView(part) if part.kind == "image" else VectorView(part) for part in layout.parts
        ]
        self.layout, self.action_encoder = layout, action_encoder
        super().__init__(
            settings,
            lambda: ControlledEffectNetwork(self.views, action_encoder.size, settings.width),
            get_replay_fields(self.views, action_encoder.size),
            [f"{index}.frame" for index in range(len(self.views))],
            num_envs,
        )
        self._squared_errors = [np.ones(view.element_count, np.float32) for view in self.views]
        self._alternatives = action_encoder.get_alternatives()
        self._forward = ForwardPass(self.network, self._alternatives, self.to_tensor)
        self._predictor: Predictor | None = None
        self._action_range = ActionRange(action_encoder)
        self._next_refit = 0
        self.recent_steps = np.zeros(2)
        """Decayed counts of steps with any change and with any blame. The caller updates them."""
        self.has_caught_up = False

    @property
    def predictor(self) -> Predictor:
        """A predictor with the current weights, cached until they change."""
        if self._predictor is None:
            forward = ForwardPass(self.network, self._alternatives)
            statistics = self.views, self._squared_errors, self._action_range
            device_forward = None if self.device.type == "cpu" else self._forward
            self._predictor = Predictor(forward, *statistics, device_forward, self.device)
        return self._predictor

    def update(self, rate_factor: float = 1.0, sample: Callable[[], Losses] | None = None) -> None:
        self._predictor = None
        if self.transitions >= self._next_refit:
            self._refit_stale_statistics()
        super().update(rate_factor, sample)

    def _refit_stale_statistics(self) -> None:
        """Refit each scale that is off by `MAX_SCALE_RATIO` for the newer half of the run.

        Running moments and peaks would otherwise keep an early period of large values forever.
        The replay buffer limits that half, and after a load the check waits for it to refill.
        """
        row_count = min(self.transitions, self.replay.capacity) // 2
        if not min(_MIN_RECENT_ROWS, self.replay.capacity // 2) <= row_count <= len(self.replay):
            return
        self._next_refit = self.transitions + row_count // 2
        sequences = self.replay.get_recent_sequences(
            row_count, _REFIT_SAMPLE_SIZE, self.layout.history + 1
        )
        if not len(sequences):
            return
        self._action_range.refit(self.replay.arrays["action"][sequences[:, -1]])
        for index, view in enumerate(self.views):
            store = self._get_store(index)
            sample = sequences[: max(_REFIT_SAMPLE_VALUES // len(view.locations), 64)]
            if view.reset_stale_statistics(store, sample):
                view.update_statistics(store, sample)
                self.replay.restrict_sampling(row_count)

    def _get_store(self, index: int) -> FrameStore:
        return {name: self.replay.arrays[f"{index}.{name}"] for name in self.views[index].fields}

    def measure_noise(self, batch: Transitions) -> None:
        """Update each view's noise tolerance. Call it before `batch` is scored or stored."""
        for view, before, after in zip(self.views, batch.before, batch.after, strict=True):
            view.measure_noise(before, after)

    def learn(self, transitions: Transitions) -> None:
        """Train as scheduled, and extend the warm-up while few of the changes are blamed."""
        interval, previous_count = 2 * self.warmup_spacing, self.transitions
        super().learn(transitions)
        if self.has_caught_up or self.is_warming_up or len(self.replay) < self._min_replay_size:
            return
        changed_steps, blamed_steps = self.recent_steps.tolist()
        is_at_limit = self.updates >= _MAX_WARMUP_MULTIPLE * self.settings.warmup_updates
        self.has_caught_up = is_at_limit or blamed_steps >= _TARGET_BLAME_FRACTION * changed_steps
        if not self.has_caught_up:
            for _ in range(self.transitions // interval - previous_count // interval):
                self.update()

    def load_state_dict(self, progress: dict[str, Any], arrays: dict[str, Array]) -> None:
        super().load_state_dict(progress, arrays)
        self._predictor, self._next_refit = None, 0
        self._action_range.update_normalization()
        for view in self.views:
            view.update_normalization()

    def _store_transitions(self, transitions: Transitions) -> None:
        starts_sequence = self.replay.is_sequence_ended(transitions.envs)
        if np.count_nonzero(starts_sequence):
            first = transitions.select(starts_sequence)
            for frames in self.layout.split_history(first.before):
                self.replay.append(first.envs, self._build_rows(frames, frames))
        rows = self._build_rows(
            [frames[:, -1] for frames in transitions.after],
            [frames[:, -1] for frames in transitions.before],
        )
        self.replay.append(transitions.envs, {**rows, "action": transitions.actions})

    def _build_rows(self, frames: Frames, previous: Frames) -> FrameStore:
        return {
            f"{index}.{name}": values
            for index, view in enumerate(self.views)
            for name, values in view.preprocess_frames(frames[index], previous[index]).items()
        }

    def _sample_losses(self) -> Losses:
        # A stored sequence starts with `history` frames that have no action, so the last row of
        # every sample is a transition.
        length = self.layout.history + 1
        sequences = self.replay.sample_sequences(self.settings.batch_size, length, self.rng)
        if not len(sequences):
            return {}
        tokens, token_weights, batches = [], [], []
        for index, view in enumerate(self.views):
            store = self._get_store(index)
            view.update_statistics(store, sequences)
            if self._train_network:
                part_tokens, part_weights = view.sample_tokens(store, sequences, self.rng)
                tokens.append(part_tokens)
                token_weights.append(self.to_tensor(part_weights))
                batches.append(view.gather_batch(store, sequences, part_tokens))
        if not self._train_network:
            return {}
        actions = self._action_range.normalize(self.replay.arrays["action"][sequences[:, -1]])
        losses = [
            self._compute_token_losses(index, batches[index], *outputs) @ token_weights[index]
            for index, outputs in enumerate(self._compute_outputs(actions, tokens, batches))
        ]
        return dict(zip(("effect", "change", "blame"), torch.stack(losses).sum(0), strict=True))

    def _compute_outputs(
        self, actions: Array, tokens: list[Tokens], batches: list[TokenBatch]
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return each part's normal, controlled and counterfactual (tokens, 2, elements) outputs.

        The counterfactual action is random, so the penalty covers actions the policy never takes.
        """
        location_masks = [
            self.rng.random((len(part_tokens.patch), 1)) >= _LOCATION_DROPOUT
            if view.patch_count > 1
            else None
            for view, part_tokens in zip(self.views, tokens, strict=True)
        ]
        # Vectors are cheap to train and need precision, so only images use bfloat16.
        is_all_images = all(isinstance(view, ImageView) for view in self.views)
        outputs = []
        with torch.autocast("cpu", torch.bfloat16, is_all_images and has_bfloat16(self.device)):
            alternatives, offset = self._forward.encode_alternatives()
            codes = torch.cat([self._forward.encode_actions(actions, offset), alternatives])
            latents = self._forward.encode_tokens(tokens, batches, location_masks)
            for index, (normal, controlled) in enumerate(latents):
                part, taken = self._forward.parts[index], tokens[index].batch_index
                alternative = self.rng.integers(len(actions), len(codes), size=len(taken))
                selected = codes.index_select(
                    0, self.to_tensor(np.concatenate([taken, alternative]))
                )
                stacked = torch.cat([normal[None], controlled * selected.unflatten(0, (2, -1))])
                normal, controlled, counterfactual = decode_latents(part, stacked).float()
                outputs.append((normal + part.prior, controlled, counterfactual))
        return outputs

    def _compute_token_losses(
        self,
        index: int,
        batch: TokenBatch,
        normal: Tensor,
        controlled: Tensor,
        counterfactual: Tensor,
    ) -> Tensor:
        """Return the (3, tokens) loss terms of part `index`, and update its squared errors."""
        effect, changed = self.to_tensor(batch.effect), self.to_tensor(batch.changed).float()
        errors, alpha = self._squared_errors[index], self.settings.alpha
        weights = self.views[index].compute_loss_weights(np.sqrt(errors))
        effect_weights, penalty_weights = map(self.to_tensor, weights)
        terms = [
            compute_effect_loss(normal[:, 0], controlled[:, 0], effect, alpha, effect_weights),
            compute_change_loss(normal[:, 1], controlled[:, 1], changed),
            compute_blame_penalty(counterfactual, penalty_weights),
        ]
        # Each element's error is averaged over the tokens in which that element changed.
        predicted, counts = to_numpy(normal[:, 0] + controlled[:, 0]), batch.changed.sum(0)
        totals = (np.square(predicted - batch.effect) * batch.changed).sum(0)
        errors += _ERROR_SMOOTHING * (counts > 0) * (totals / np.maximum(counts, 1) - errors)
        return torch.stack(terms)

    def _get_statistics(self) -> dict[str, Array]:
        arrays = self._action_range.get_statistics()
        for index, view in enumerate(self.views):
            arrays |= view.get_statistics(f"views.{index}")
            arrays[f"views.{index}.squared_error"] = self._squared_errors[index]
        return arrays
