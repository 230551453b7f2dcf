"""The thesis's encoder."""

import torch
from torch import Tensor, nn

from effectwrap.causalcf.encoders.base import Encoder, ModelSizes, StepBatch
from effectwrap.causalcf.graph import GraphNetwork

_PRIOR_WEIGHT = 4.0  # pseudo-count of steps for the prior mean of zero


class RecurrentEncoder(Encoder):
    """Algorithm 3: a GRU over the segment."""

    learning_rate_scale = 1 / 3  # its gradients pass through long roll-outs

    def __init__(self, sizes: ModelSizes) -> None:
        super().__init__()
        slot_count, state_size, action_size, width, size = sizes
        self.graph = GraphNetwork(slot_count, 2 * state_size, action_size, width)
        self.memory = nn.GRU(width, width)
        self.evidence = nn.Linear(width, 2 * size)

    def infer_causes(self, steps: StepBatch) -> Tensor:
        inputs = torch.cat([steps.states, steps.changes], -1)
        packed = self.graph(inputs, *self.graph.compute_modulation(steps.actions))
        nodes = packed.new_zeros(*steps.step_mask.shape, *packed.shape[1:])
        nodes[steps.step_mask] = packed
        self.memory.flatten_parameters()
        outputs, _ = self.memory(nodes.flatten(1, 2))
        values, weights = self.evidence(outputs.view_as(nodes).mean(2)).chunk(2, -1)
        values, weights = values.tanh(), weights.sigmoid() * steps.step_mask[..., None]
        causes: Tensor = (weights * values).sum(0) / (_PRIOR_WEIGHT + weights.sum(0))
        return causes
