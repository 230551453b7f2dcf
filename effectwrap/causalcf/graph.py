"""The graph network at the input of CF_model's encoders and decoder. K is the slot count."""

from collections.abc import Sequence

import torch
from torch import nn

from effectwrap.training.numpy_backend import Values, get_array_namespace, relu, silu


class GraphNetwork(nn.Module):
    """Algorithm 2: embeds each slot, and adds the mean of its messages from the other slots.

    A condition shifts and also scales each embedding. Most hidden causes are multiplicative (a
    force by a mass, a control by its sign), which additive layers learn very slowly.
    """

    def __init__(
        self, slot_count: int | None, input_size: int, condition_size: int, width: int
    ) -> None:
        """`slot_count` is None for any number of homogeneous slots."""
        super().__init__()
        self.embed = nn.Linear(input_size, width)
        self.factor = nn.Linear(input_size, width)
        self.shift = nn.Linear(condition_size, width, bias=False)
        self.scale = nn.Linear(condition_size, width, bias=False)
        nn.init.normal_(self.scale.weight)
        self.identity = nn.Parameter(torch.zeros(slot_count or 1, width))
        self.interact = nn.Linear(width, 2 * width) if slot_count != 1 else None
        self.out = nn.Linear(width, width)
        self.message = nn.Linear(width, width, bias=False) if slot_count != 1 else None
        if self.message is not None:  # so that weights trained on one object transfer to several
            nn.init.zeros_(self.message.weight)
        self.neighbor_offsets: Sequence[int] | None = None
        """If set, only slots at these cyclic offsets send messages, at a cost linear in K."""

    def compute_modulation(self, values: Values) -> tuple[Values, Values]:
        """Return every slot's shift and scale, from (..., condition_size) `values`."""
        return self.shift(values)[..., None, :] + self.identity, self.scale(values)[..., None, :]

    def forward(self, slots: Values, shift: Values, scale: Values) -> Values:
        """Map (..., K, input_size) to (..., K, width)."""
        nodes = silu(self.embed(slots) + shift) + self.factor(slots) * scale
        outputs = self.out(nodes)
        if self.interact is not None and self.message is not None and nodes.shape[-2] > 1:
            projected, (count, width) = self.interact(nodes), map(int, nodes.shape[-2:])
            receivers, senders = projected[..., :width], projected[..., width:]
            tiled = get_array_namespace(senders).concatenate([senders, senders], -2)
            offsets = self.neighbor_offsets or range(1, count)
            messages = sum(relu(receivers + tiled[..., i : i + count, :]) for i in offsets)
            outputs = outputs + self.message(messages / len(offsets))
        return silu(outputs)
