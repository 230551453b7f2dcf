"""Runs CEN's inference on transitions, without changing any state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from effectwrap.cen.action_range import ActionRange
from effectwrap.cen.blame import PREDICTION, compute_blame
from effectwrap.cen.network import Branches, ForwardPass
from effectwrap.cen.views import TokenBatch, Tokens, View, build_store
from effectwrap.core.transitions import Transitions
from effectwrap.core.types import Array, Indices, Mask
from effectwrap.training.jit import jit
from effectwrap.training.numpy_backend import apply_sparse_linear
from effectwrap.training.torch_scope import disable_gradients, to_numpy

_MIN_DEVICE_TOKENS = 256  # fewer do not repay the copies to and from an accelerator
_NO_TOKEN = -1


class Predictor:
    """Applies a snapshot of the network's weights to NumPy arrays."""

    def __init__(
        self,
        forward: ForwardPass,
        views: Sequence[View],
        squared_errors: Sequence[Array],
        action_range: ActionRange,
        device_forward: ForwardPass | None,
        device: torch.device,
    ) -> None:
        """`device_forward`, if given, encodes large batches on `device`."""
        self._forward, self._views, self._squared_errors = forward, views, squared_errors
        self._action_range, self.device_forward, self._device = action_range, device_forward, device
        self._alternative_codes, self._code_offset = forward.encode_alternatives()

    def predict(
        self,
        transitions: Transitions,
        tokens: Sequence[Tokens] | None = None,
        *,
        include_unchanged: bool = False,
    ) -> list[tuple[Tokens, Array, Branches]]:
        """Return each part's tokens, their (tokens, elements) `PREDICTION`s, and their latents.

        The default `tokens` are the patches that changed, or all with `include_unchanged`.
        """
        inputs = list(zip(self._views, transitions.before, transitions.after, strict=True))
        tokens = tokens or [
            view.get_all_tokens(len(after))
            if include_unchanged
            else view.find_changed_tokens(before[:, -1], after[:, -1])
            for view, before, after in inputs
        ]
        batches = [
            view.gather_batch(*build_store(before, after[:, -1:]), part_tokens)
            for (view, before, after), part_tokens in zip(inputs, tokens, strict=True)
        ]
        actions, parts = self._action_range.normalize(transitions.actions), []
        codes = self._forward.encode_actions(actions, self._code_offset), self._alternative_codes
        for index, branches in enumerate(self._encode_tokens(tokens, batches)):
            part, batch = self._forward.parts[index], batches[index]
            weight: Any = part.decoder.weight
            decoded = _decode_actions(*branches, *codes, tokens[index].batch_index, weight)
            outputs = decoded, part.prior, batch.effect, batch.changed
            scales = self._squared_errors[index], self._views[index].effect_unit
            parts.append(
                (tokens[index], compute_blame(*outputs, include_unchanged, *scales), branches)
            )
        return parts

    def compute_latents(self, transitions: Transitions) -> Array:
        """Return (rows, width): the controlled branch's latent, summed over the blamed patches."""
        actions = self._action_range.normalize(transitions.actions)
        codes = self._forward.encode_actions(actions, self._code_offset)
        latents: Array = np.zeros_like(codes)
        for tokens, predictions, branches in self.predict(transitions):
            is_blamed = predictions["blamed"].any(1)
            np.add.at(latents, tokens.batch_index[is_blamed], branches.controlled[is_blamed])
        latents *= codes
        return latents

    def predict_elements(
        self, transitions: Transitions, rows: Array, elements: Array, is_required: Mask
    ) -> Array:
        """Return a `PREDICTION` for each changed (row, element). `elements` spans all parts.

        A patch with no required element is skipped, and its predictions are zero.
        """
        out, start, tokens, sources = np.zeros(len(rows), PREDICTION), 0, [], []
        if not np.count_nonzero(is_required):
            return out
        for view in self._views:
            shape = len(transitions), view.patch_count
            *indices, source = _find_tokens(
                rows, elements, is_required, start, view.locations, shape
            )
            tokens.append(Tokens(*indices))
            sources.append(source)
            start += len(view.locations)
        for source, (_, values, _) in zip(sources, self.predict(transitions, tokens), strict=True):
            _copy_predictions(out, source, values)
        return out

    def _encode_tokens(self, tokens: Sequence[Tokens], batches: list[TokenBatch]) -> list[Branches]:
        if self.device_forward and sum(len(part.patch) for part in tokens) >= _MIN_DEVICE_TOKENS:
            with disable_gradients(self._device):
                parts = self.device_forward.encode_tokens(tokens, batches)
                return [Branches(*map(to_numpy, branches)) for branches in parts]
        return list(self._forward.encode_tokens(tokens, batches))


@jit
def _decode_actions(
    normal: Array,
    controlled: Array,
    codes: Array,
    alternatives: Array,
    batch_indices: Indices,
    weight: Array,
) -> Array:
    """Return (tokens, actions, 2, elements) outputs: for the action taken, then each alternative.

    The decoder is linear, so an action changes only the terms of the active controlled units.
    """
    normal_outputs, action_count = (
        apply_sparse_linear(normal, weight, None, False),
        1 + len(alternatives),
    )
    outputs = np.empty((len(normal), action_count, weight.shape[1]), np.float32)
    for token, batch_index in enumerate(batch_indices):
        units = np.nonzero(controlled[token])[0]
        latents = np.empty((action_count, len(units)), np.float32)
        rows = np.empty((len(units), weight.shape[1]), np.float32)
        for index, unit in enumerate(units):
            for column in range(weight.shape[1]):
                rows[index, column] = weight[unit, column]
            latents[0, index] = controlled[token, unit] * codes[batch_index, unit]
            for action in range(1, action_count):
                latents[action, index] = controlled[token, unit] * alternatives[action - 1, unit]
        decoded = apply_sparse_linear(latents, rows, normal_outputs[token], False).ravel()
        target = outputs[token].ravel()
        for index in range(len(target)):
            target[index] = decoded[index]
    return outputs.reshape(len(normal), action_count, 2, weight.shape[1] // 2)


@jit
def _find_tokens(
    rows: Array,
    elements: Array,
    is_required: Mask,
    start: int,
    locations: Array,
    shape: tuple[int, int],
) -> tuple[Array, Array, Array]:
    """Return one part's required rows and patches, and each element's (token, index in it)."""
    token_by_patch, count = np.full(shape, _NO_TOKEN, np.int32), 0
    tokens, sources = np.empty((2, len(rows)), np.int64), np.full((len(rows), 2), _NO_TOKEN)
    for index, element in enumerate(elements):
        if is_required[index] and 0 <= element - start < len(locations):
            row, patch = rows[index], locations[element - start, 0]
            if token_by_patch[row, patch] == _NO_TOKEN:
                token_by_patch[row, patch], tokens[0, count], tokens[1, count] = count, row, patch
                count += 1
    for index, element in enumerate(elements):
        if 0 <= element - start < len(locations):
            sources[index, 0] = token_by_patch[rows[index], locations[element - start, 0]]
            sources[index, 1] = locations[element - start, 1]
    return tokens[0, :count], tokens[1, :count], sources


@jit
def _copy_predictions(out: Array, sources: Array, predictions: Array) -> None:
    for index in range(len(out)):
        if sources[index, 0] != _NO_TOKEN:
            out[index] = predictions[sources[index, 0], sources[index, 1]]
