"""Trains CF_model to encode one segment of an episode and predict another from its actions."""

import math
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from effectwrap.causalcf.encoders.base import EncoderOptions, ModelSizes, StepBatch
from effectwrap.causalcf.encoders.regression import RegressionEncoder
from effectwrap.causalcf.history import MAX_HISTORY_VALUES, EncoderInputs, Steps, build_inputs
from effectwrap.causalcf.inference import InferenceModel
from effectwrap.causalcf.losses import rollout_loss, stability_loss
from effectwrap.causalcf.network import CFModel
from effectwrap.causalcf.readout import Readout
from effectwrap.causalcf.segments import Segments, sample_pairs
from effectwrap.causalcf.settings import RepresentationSettings
from effectwrap.causalcf.slots import SlotAdapter, SlotNormalizer
from effectwrap.core.transitions import Transitions
from effectwrap.core.types import Array
from effectwrap.training.learner import Learner, Losses
from effectwrap.training.numpy_backend import Values, copy_to_numpy
from effectwrap.training.statistics import FeatureScales
from effectwrap.training.torch_scope import (
    build_seeded_network,
    disable_gradients,
    enable_gradients,
    to_numpy,
)

_MIN_EMA_RATE = 0.02
_STATIONARY_TOLERANCE = 0.01  # of the RMS change: a simulated body at rest has numerical jitter
_MAX_SKIP_SIZE = 256  # features; the skip connection's cost is quadratic in their number
_MAX_SEGMENT_VALUES, _MIN_SEGMENT_LENGTH = 2048, 4  # wide observations get shorter segments
_NEIGHBOR_COUNT = 3  # slots that send messages to each slot in an update
_READOUT_INTERVAL = 4  # updates between refits of the readout
_RESIDUAL_INTERVAL = 16  # updates between gradient steps of a residual decoder


class CFLearner(Learner[CFModel]):
    """Trains `network`. Inference uses `ema`, an exponential moving average of its weights."""

    warmup_spacing = 16

    def __init__(
        self,
        adapter: SlotAdapter,
        action_size: int,
        num_envs: int,
        settings: RepresentationSettings,
    ) -> None:
        self.settings, self.adapter, self.action_size = settings, adapter, action_size
        slot_count = None if adapter.is_homogeneous else len(adapter.index)
        state_size = adapter.index.shape[1]
        sizes = ModelSizes(slot_count, state_size, action_size, settings.width, settings.size)
        self._build_model = partial(CFModel, settings.mode, sizes)
        history = min(settings.history, max(MAX_HISTORY_VALUES // state_size, 1))
        skip_size = min(state_size, _MAX_SKIP_SIZE)
        self.options = EncoderOptions(skip_size, history, True, settings.annealing_updates)
        super().__init__(
            settings,
            partial(self._build_model, self.options),
            {"features": ((adapter.size,), adapter.dtype), "action": ((action_size,), np.float32)},
            ["features"],
            num_envs,
        )
        state_shape = slot_count or 1, state_size
        self.scales = FeatureScales(*state_shape)
        self.mean_representation = np.zeros(settings.size, np.float32)
        """A moving average over training batches."""
        self.readout = Readout(*state_shape, settings.size, settings.product_count, self.rng)
        self._drift = np.array(settings.drift)
        self._is_residual = np.array(self.network.encoder.has_step_model)

    def set_network(self, network: CFModel) -> None:
        super().set_network(network)
        with enable_gradients(self.device):
            self.ema = deepcopy(network).requires_grad_(False)
        self._ema_parameters = list(self.ema.parameters())
        self._on_weights_changed()

    def _on_weights_changed(self) -> None:
        self._inference_model: InferenceModel | None = None
        for network in (self.network, self.ema):
            network.encoder.set_update_count(self.updates)

    def reinitialize_network(self, seed: int, options: EncoderOptions) -> None:
        """Replace the network with a randomly initialized one, and keep the statistics."""
        self.options = options
        self.set_network(
            build_seeded_network(partial(self._build_model, options), seed, self.device)
        )

    @property
    def inference_model(self) -> InferenceModel:
        """The NumPy model for `mode="episode"`, cached until the weights change."""
        if self._inference_model is None:
            self._inference_model = self.build_inference_model(copy_to_numpy, np.array)
        return self._inference_model

    def build_inference_model(
        self,
        copy_encoder: Callable[[RegressionEncoder], RegressionEncoder],
        convert: Callable[[Array], Values],
    ) -> InferenceModel:
        """Copy `ema`'s encoder with `copy_encoder`, and the statistics with `convert`."""
        encoder = copy_encoder(cast(RegressionEncoder, self.ema.encoder))
        normalizer = SlotNormalizer(self.adapter, self.scales, convert)
        return InferenceModel(encoder, normalizer, self.readout, float(self._drift), convert)

    def roll_out(self, past: Steps, actions: Array, causes: Array) -> Array:
        """Predict (T, B, features) under (T, B, ...) encoded `actions`.

        The last step of `past` gives the start, and the others its history.
        """
        start = past.before[-1]
        with disable_gradients(self.device):
            displacements, _ = self._run_decoder(self.ema, past, actions, self.to_tensor(causes))
        # Mask constant features: their RMS change is undefined, and the gate never reaches zero.
        rms_change = self.scales.rms_change * (self.scales.change_rate > 0)
        future: Array = start + self.adapter.from_slots(to_numpy(displacements) * rms_change)
        return future

    def infer_causes(self, segments: Segments) -> Array:
        """Return the (B, size) causes of `segments`."""
        with disable_gradients(self.device):
            return to_numpy(self.ema.encoder.infer_causes(self._pack_steps(segments)))

    def compute_pair_losses(
        self, pairs: Segments, horizon: int, criterion: Callable[..., Tensor] = rollout_loss
    ) -> Losses:
        """Update the statistics, and return the encoder's and, if `horizon`, the decoder's losses.

        The decoder predicts the second half of `pairs` from the causes of the first half.
        """
        encoder, pair_count = self.network.encoder, pairs.mask.shape[1] // 2
        future = pairs.select(slice(pair_count, None)).truncate(max(horizon, 1))
        slots = self.adapter.to_slots(future.features)
        changes = slots[1:] - slots[:-1]
        self.scales.update(
            *(x[0].reshape(-1, *self.scales.rms_change.shape) for x in (slots, changes))
        )
        if (max_offset := len(self.adapter.index) - 1) > _NEIGHBOR_COUNT:
            offsets = (1 + self.rng.permutation(max_offset)[:_NEIGHBOR_COUNT]).tolist()
            encoder.graph.neighbor_offsets = self.network.decoder.graph.neighbor_offsets = offsets
        causes, losses, effect_metric = encoder.encode_pairs(steps := self._pack_steps(pairs))
        if effect_metric is not None and len(steps.states) and not self.updates % _READOUT_INTERVAL:
            states = steps.states[..., : slots.shape[-1]]
            self.readout.update(*map(to_numpy, (causes, effect_metric, states)))
        batch_mean = to_numpy(encoder.squash_causes(causes[:pair_count])).mean(0)
        self.mean_representation += self._ema_rate * (batch_mean - self.mean_representation)
        if not horizon:
            return losses
        predicted, logits = self._run_decoder(
            self.network, future.truncate(1).to_steps(), future.actions, causes[:pair_count]
        )
        target = self.to_tensor(self.scales.normalize_changes(slots[1:] - slots[0], len(changes)))
        is_stationary = np.abs(changes) <= _STATIONARY_TOLERANCE * self.scales.rms_change
        mask = self.to_tensor(future.mask[..., None, None] * self.adapter.feature_mask)
        return losses | {
            "rollout": criterion(predicted, target, mask),
            "stability": stability_loss(logits, self.to_tensor(is_stationary).float(), mask),
        }

    def update(self, rate_factor: float = 1.0, sample: Callable[[], Losses] | None = None) -> None:
        super().update(rate_factor * self.network.encoder.learning_rate_scale, sample)
        with torch.no_grad():
            torch._foreach_lerp_(self._ema_parameters, self._parameters, self._ema_rate)  # type: ignore[arg-type]
        self._on_weights_changed()

    def load_state_dict(self, progress: dict[str, Any], arrays: dict[str, Array]) -> None:
        super().load_state_dict(progress, arrays)
        self._on_weights_changed()

    @property
    def _ema_rate(self) -> float:
        # High at first, so that the random initial weights decay quickly.
        return max(_MIN_EMA_RATE, 5 / (5 + self.updates))

    def _get_total_loss(self) -> float:
        # The step loss is twice a log-likelihood, whose exponential is the size of the error.
        step_loss = self.losses.get("step")
        return super()._get_total_loss() if step_loss is None else math.exp(step_loss / 2)

    def _store_transitions(self, transitions: Transitions) -> None:
        extract_features = self.adapter.extract_features
        is_first_step = self.replay.is_sequence_ended(transitions.envs)
        if np.count_nonzero(is_first_step):
            first_steps = transitions.select(is_first_step)
            self.replay.append(first_steps.envs, {"features": extract_features(first_steps.before)})
        features = extract_features(transitions.after)
        self.replay.append(transitions.envs, {"features": features, "action": transitions.actions})

    def _sample_losses(self) -> Losses:
        settings = self.settings
        max_length = max(_MAX_SEGMENT_VALUES // self.adapter.index.size, _MIN_SEGMENT_LENGTH)
        horizon = 0 if self._is_residual and self.updates % _RESIDUAL_INTERVAL else settings.horizon
        lengths = min(settings.context, max_length), horizon or min(settings.horizon, max_length)
        pairs = sample_pairs(self.replay, settings.batch_size, *lengths, self.rng)
        return self.compute_pair_losses(pairs, horizon) if pairs else {}

    def _build_inputs(self, steps: Steps) -> EncoderInputs:
        normalizer, encoder = SlotNormalizer(self.adapter, self.scales), self.network.encoder
        return build_inputs(steps, normalizer, encoder.history, encoder.is_robust)

    def _pack_steps(self, segments: Segments) -> StepBatch:
        *inputs, mask = self._build_inputs(segments.to_steps())
        arrays = *(x[mask] for x in inputs), mask.nonzero()[1], mask, self.adapter.feature_mask
        return StepBatch(*map(self.to_tensor, arrays))

    def _run_decoder(
        self, network: CFModel, past: Steps, actions: Array, causes: Tensor
    ) -> tuple[Tensor, Tensor]:
        scales, feature_mask = self.scales, self.adapter.feature_mask
        step_size = self.to_tensor(np.minimum(scales.rms_change / scales.std, 4) * feature_mask)
        states, conditions = (self.to_tensor(x[-1]) for x in self._build_inputs(past)[:2])
        size, is_residual = feature_mask.shape[1], bool(self._is_residual)
        start = states[..., :size], (states[..., size:], conditions[..., self.action_size :])
        return network.roll_out(*start, self.to_tensor(actions), causes, step_size, is_residual)

    def _get_statistics(self) -> dict[str, Array]:
        options = {"readout.drift": self._drift, "readout.corrects": self._is_residual}
        moments = {"typical": self.mean_representation, **self.scales.get_arrays("scales")}
        return moments | self.readout.get_arrays() | options

    def _get_tensors(self) -> dict[str, Tensor]:
        ema_weights = {f"steady.{name}": weight for name, weight in self.ema.named_parameters()}
        return super()._get_tensors() | ema_weights
