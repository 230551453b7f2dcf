"""One step of a standalone policy as an exportable module, with its state in one `memory` vector.

The computations are those of the Python policy, run on tensors. Only the storage differs.
"""

import math
from collections.abc import Sequence
from copy import copy, deepcopy
from functools import reduce
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import Tensor, nn

from effectwrap.causalcf.history import Steps
from effectwrap.causalcf.inference import STEP_BATCH_SIZE, WINDOW_SIZE, is_flush_due
from effectwrap.causalcf.representation import Representation
from effectwrap.core.types import Array, Observation
from effectwrap.deployment.stages import (
    FrameStackStage,
    NormalizeStage,
    RepresentationStage,
    Stage,
    is_valid_frame,
)
from effectwrap.spaces.parts import CategoryPart, Part, map_arrays
from effectwrap.training.numpy_backend import convert_to_tensor

Memory = dict[str, Tensor]


class StepGraph(nn.Module):
    """Maps a batch of one observation, and the memory, to the action and the next memory.

    A memory of zeros begins an episode.
    """

    def __init__(self, stages: Sequence[Stage], policy: Any, probe: Array) -> None:
        super().__init__()
        self._probe = probe
        self.policy, self._stages, self.representation = policy, stages, None
        self._shapes = {"is_consecutive": (1,), "action": (1, *policy.action_space.shape)}
        for index, stage in enumerate(stages):
            if isinstance(stage, FrameStackStage):
                self._shapes |= {f"{index}.{key}": x.shape for key, x in stage.blank_stack.items()}
            elif isinstance(stage, RepresentationStage):
                self.representation = _RepresentationGraph(stage.representation)
                self._shapes |= self.representation.memory_shapes
        if len(probe):
            self._shapes["step_count"] = (1,)
        if lstm_shape := getattr(policy, "lstm_hidden_state_shape", None):
            self._shapes |= {"hidden": lstm_shape, "cell": lstm_shape}
        self.memory_size = sum(map(math.prod, self._shapes.values()))
        self.output_names = ["action", "next_memory"]
        self.output_names += self.representation.output_names if self.representation else []

    def forward(
        self, observation: Observation, memory: Tensor, applied_action: Tensor
    ) -> tuple[Tensor, ...]:
        parts = memory.split([*map(math.prod, self._shapes.values())], 1)
        old = {k: x.reshape(self._shapes[k]) for k, x in zip(self._shapes, parts, strict=True)}
        arrays = observation.values() if isinstance(observation, dict) else [observation]
        is_valid = reduce(torch.logical_and, (is_valid_frame(x.float()) for x in arrays))
        new, batch = dict(old), map_arrays(lambda _, x: x.float().where(is_valid, 0), observation)
        for index, stage in enumerate(self._stages):
            if isinstance(stage, FrameStackStage):
                stack = {key: old[f"{index}.{key}"] for key in stage.blank_stack}
                batch = stage.push_frame(batch, stack)
                new |= {f"{index}.{key}": values for key, values in stack.items()}
            elif isinstance(stage, RepresentationStage):
                assert self.representation is not None
                action = applied_action.where(is_valid_frame(applied_action), old["action"])
                batch = self.representation(batch, action, new)
            else:
                batch = stage(batch, None, False)
        action = self._select_action(batch, new)
        if length := len(self._probe):
            index, new["step_count"] = old["step_count"].long(), old["step_count"] + 1
            scripted = convert_to_tensor(self._probe)[index.clip(max=length - 1)]
            action = scripted.to(action.dtype).where(index[0] < length, action)
        action = action.where(is_valid, self._clip_action(old["action"]).to(action.dtype))
        new = {name: values.where(is_valid, old[name]) for name, values in new.items()}
        new |= {"is_consecutive": is_valid.float(), "action": action.float()}
        next_memory = torch.cat([values.reshape(1, -1) for values in new.values()], 1)
        diagnostics = self.representation.compute_diagnostics(new) if self.representation else []
        return action, next_memory, *diagnostics

    def _select_action(self, batch: Observation, memory: Memory) -> Tensor:
        """Act as `BasePolicy.predict` does, and update any LSTM's state in `memory`."""
        policy, space = self.policy, self.policy.action_space
        action: Tensor
        if "hidden" in memory:  # its `_predict` branches on the values of `episode_starts`
            features = policy.pi_features_extractor(_preprocess(policy, batch))[None]
            latent, state = policy.lstm_actor(features, (memory["hidden"], memory["cell"]))
            memory["hidden"], memory["cell"] = state
            latent = policy.mlp_extractor.forward_actor(latent[0])
            action = policy._get_action_dist_from_latent(latent).get_actions(deterministic=True)
        else:
            action = policy._predict(batch, True)
        action = action.reshape(1, *space.shape)
        if isinstance(space, spaces.Box) and policy.squash_output:
            low, high = map(convert_to_tensor, (space.low, space.high))
            return torch.addcmul(low, 0.5 * (action + 1), high - low)
        return self._clip_action(action)

    def _clip_action(self, action: Tensor) -> Tensor:
        if not isinstance(space := self.policy.action_space, spaces.Box):
            return action
        return action.clip(convert_to_tensor(space.low), convert_to_tensor(space.high))


class _RepresentationGraph(nn.Module):
    """`EpisodeState`, with a shift register in place of its ring buffer."""

    def __init__(self, representation: Representation) -> None:
        super().__init__()
        self._representation, learner = representation, representation.learner
        self.memory_shapes: dict[str, tuple[int, ...]] = {}
        self.output_names: list[str] = []
        if representation.episode_state is None:
            return
        self._model = learner.build_inference_model(deepcopy, convert_to_tensor)
        self.encoder = self._model.encoder  # registers its weights for export
        self._estimator = (
            deepcopy(representation.estimator) if representation.can_estimate else None
        )
        self.estimator_network = self._estimator and self._estimator.network
        names = self._estimator.shapes if self._estimator else ()
        self.output_names = ["anomaly_score", *(f"estimate:{name}" for name in names)]
        window = WINDOW_SIZE, 1, learner.adapter.size
        self.memory_shapes = {
            "features": window[1:],
            "evidence": (1, self.encoder.evidence_size),
            "counts": (2, 1),
            **dict(
                zip(
                    Steps._fields,
                    (window, (*window[:2], learner.action_size), window, window[:2]),
                    strict=True,
                )
            ),
        }

    def forward(self, batch: Observation, action: Tensor, memory: Memory) -> Observation:
        """Append the representation to `batch`, and update `memory`."""
        representation = self._representation
        if not self.memory_shapes:
            values = convert_to_tensor(representation.learner.mean_representation[None])
            return representation.append_values(batch, values)
        layout, model = representation.layout, self._model
        frames: list[Any] = [*map(_read_newest_frame, layout.parts, layout.get_leaves(batch))]
        features = representation.learner.adapter.extract_features(frames, convert_to_tensor)
        action = representation.action_encoder.encode_tensor(action.reshape(1, -1))
        has_step = memory["is_consecutive"] > 0
        step = memory["features"], action, features, torch.ones(1)
        for name, row in zip(Steps._fields, step, strict=True):
            memory[name] = torch.cat([memory[name][1:], row[None]]).where(has_step, memory[name])
        step_count, pending_count = memory["counts"] + memory["is_consecutive"]
        is_due = has_step & is_flush_due(step_count, pending_count)
        steps = _get_steps(memory, STEP_BATCH_SIZE + self.encoder.history + 1)
        evidence = model.add_evidence(memory["evidence"], steps, pending_count)
        memory["evidence"], memory["features"] = (
            evidence.where(is_due, memory["evidence"]),
            features,
        )
        memory["counts"] = torch.stack([step_count, pending_count * ~is_due])
        values = model.compute_representation(model.infer_causes(memory["evidence"]), features)
        return representation.append_values(batch, values)

    def compute_diagnostics(self, memory: Memory) -> list[Tensor]:
        """Return the outputs in `output_names`."""
        if not self.memory_shapes:
            return []
        evidence, steps = memory["evidence"], _get_steps(memory, WINDOW_SIZE)
        outputs = [self._model.compute_anomaly_scores(evidence, steps)]
        if self._estimator:
            inputs = self._model.describe_posterior(evidence)
            outputs += self._estimator.estimate(inputs, lambda network: network).values()
        return outputs


def _get_steps(memory: Memory, count: int) -> Steps:
    before, actions, after, mask = (memory[name][-count:] for name in Steps._fields)
    return Steps(before, actions, after, mask > 0)


def _read_newest_frame(part: Part, values: Tensor) -> Tensor:
    """Equivalent to `part.read`. For a Box it selects values, whose indices it is run on."""
    if isinstance(part, CategoryPart):
        return part.encoder.encode_tensor(values.reshape(1, -1))[None]
    (part := copy(part)).dtype = np.int64
    indices = np.arange(math.prod(part.space_shape)).reshape(1, *part.space_shape)
    return values.flatten()[convert_to_tensor(part.to_canonical(indices)[:, -1:])]


def _preprocess(policy: Any, batch: Observation) -> Any:
    return preprocess_obs(batch, policy.observation_space, policy.normalize_images)


def needs_float64(stage: Stage) -> bool:
    """Whether float32 rounding error exceeds 1% of the changes in `stage`'s input."""
    if isinstance(stage, RepresentationStage) and stage.representation.episode_state:
        scales = stage.representation.learner.scales
        moments = [(scales.mean, np.where(scales.change_rate > 0, scales.rms_change, np.inf))]
    else:
        moments = [*stage.moments.values()] if isinstance(stage, NormalizeStage) else []
    return any(
        (np.spacing(np.abs(mean).astype(np.float32)) > 0.02 * change).any()
        for mean, change in moments
    )
