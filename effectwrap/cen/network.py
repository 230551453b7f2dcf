"""The Controlled Effect Network: an encoder, two branches and a shared decoder.

The modules hold the weights. `ForwardPass` applies them, to tensors or to NumPy arrays.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import nn

from effectwrap.cen.views import TokenBatch, Tokens, View
from effectwrap.core.types import Array
from effectwrap.training.numpy_backend import Values, apply_linear, copy_to_numpy, relu, take_rows

_SCENE_WIDTH = 64


class PatchNetwork(nn.Module):
    """Predicts, for each element of a patch, its effect and the log-odds that it changes."""

    def __init__(self, view: View, width: int) -> None:
        super().__init__()
        self.context = nn.Linear(view.context_size, width)
        self.position = nn.Parameter(torch.zeros(view.patch_count, width))
        self.trunk = nn.Linear(width, width)
        self.normal_branch = nn.Linear(width, width)
        self.controlled_branch = nn.Linear(width, width)
        self.decoder = nn.Linear(width, 2 * view.element_count, bias=False)
        self.prior: Values = nn.Parameter(torch.zeros(2, view.element_count))
        nn.init.kaiming_uniform_(self.context.weight, nonlinearity="relu")
        nn.init.kaiming_uniform_(self.trunk.weight, nonlinearity="relu")
        nn.init.zeros_(self.decoder.weight)  # so that an untrained network blames nothing


class ControlledEffectNetwork(nn.Module):
    """One `PatchNetwork` for each observation part, with shared scene and action encoders."""

    def __init__(self, views: Sequence[View], action_size: int, width: int) -> None:
        super().__init__()
        self.scene = nn.Sequential(
            nn.Linear(sum(view.scene_size for view in views), _SCENE_WIDTH),
            nn.ReLU(),
            nn.Linear(_SCENE_WIDTH, width),
        )
        embedding = nn.Linear(action_size, _SCENE_WIDTH)
        nn.init.normal_(embedding.weight)
        self.action = nn.Sequential(embedding, nn.ReLU(), nn.Linear(_SCENE_WIDTH, width))
        self.parts = nn.ModuleList(PatchNetwork(view, width) for view in views)


class Branches(NamedTuple):
    """The two branches' latents, each of shape (tokens, width)."""

    normal: Values
    controlled: Values
    """Before multiplication by an action's code."""


class ForwardPass:
    """Applies the network to tensors, or, if `to_tensor` is None, a copy of it to NumPy arrays."""

    def __init__(
        self,
        network: ControlledEffectNetwork,
        alternatives: Array,
        to_tensor: Callable[[Array], Values] | None = None,
    ) -> None:
        self._alternatives = alternatives
        self._convert: Callable[[Array], Values] = to_tensor or np.asarray
        network = network if to_tensor else copy_to_numpy(network)
        self._scene, self._action = list(network.scene), list(network.action)
        self.parts = cast(list[PatchNetwork], list(network.parts))

    def encode_alternatives(self) -> tuple[Values, Values]:
        """Return the alternative actions' codes, and the offset that gives those a mean of zero.

        The decoder is linear, so the controlled effect also has mean zero, and the normal effect
        is Eq. 5's uniform mean over actions, whichever policy collected the data.
        """
        codes = self.encode_actions(self._alternatives, 0)
        offset = codes.sum(0) / len(codes)
        return codes - offset, offset

    def encode_actions(self, actions: Array, offset: Values) -> Values:
        """Return the codes of `actions`, given the `offset` from `encode_alternatives`."""
        return _apply_mlp(self._action, self._convert(actions)) - offset

    def encode_tokens(
        self,
        tokens: Sequence[Tokens],
        batches: Sequence[TokenBatch],
        location_masks: Sequence[Array | None] = (),
    ) -> Iterator[Branches]:
        """Yield each part's latents. A false `location_masks` entry omits scene and position."""
        convert = self._convert
        scene = convert(np.concatenate([batch.scene for batch in batches], 1))
        scene = _apply_mlp(self._scene, scene)
        for part, indices, batch, mask in zip_longest(self.parts, tokens, batches, location_masks):
            position = take_rows(part.position, convert(indices.patch))
            location = take_rows(scene, convert(indices.batch_index)) + position
            if mask is not None:
                location = location * convert(mask)
            hidden = apply_linear(part.context, convert(batch.context)) + location
            hidden = apply_linear(part.trunk, relu(hidden), relu=True)
            normal = apply_linear(part.normal_branch, hidden, relu=True)
            yield Branches(normal, apply_linear(part.controlled_branch, hidden, relu=True))


def decode_latents(part: PatchNetwork, latents: Values) -> Values:
    """Map (..., width) latents to (..., 2, elements) outputs, without adding `part.prior`."""
    outputs = apply_linear(part.decoder, latents.reshape(-1, latents.shape[-1]))
    return outputs.reshape(*latents.shape[:-1], *part.prior.shape)


def _apply_mlp(layers: Sequence[nn.Module], inputs: Values) -> Values:
    first, _, second = layers
    return apply_linear(second, apply_linear(first, inputs, relu=True))
