"""CF_model: an encoder of hidden causes, and a roll-out decoder with a stability head."""

import torch
from torch import Tensor, nn

from effectwrap.causalcf.encoders.base import Encoder, EncoderOptions, ModelSizes
from effectwrap.causalcf.encoders.recurrent import RecurrentEncoder
from effectwrap.causalcf.encoders.regression import RegressionEncoder
from effectwrap.causalcf.graph import GraphNetwork
from effectwrap.causalcf.history import advance_history
from effectwrap.training.statistics import CLIP_LIMIT

_RESIDUAL_SCALE = 0.1  # small, so that the residual adds no noise to a precise base prediction


class Decoder(nn.Module):
    """Algorithms 4 and 5: a recurrent cell that predicts one step's change and stability."""

    def __init__(self, sizes: ModelSizes) -> None:
        super().__init__()
        slot_count, state_size, action_size, width, size = sizes
        self.graph = GraphNetwork(slot_count, state_size + action_size, size, width)
        self.memory = nn.GRUCell(width, width)
        self.change = nn.Linear(2 * width, state_size)
        self.stability = nn.Linear(2 * width, state_size)

    def forward(
        self, state: Tensor, action: Tensor, modulation: tuple[Tensor, ...], hidden: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (B, K, D) change and stability logits, and the next hidden state."""
        inputs = torch.cat([state, action[:, None].expand(-1, state.shape[1], -1)], -1)
        nodes = self.graph(inputs, *modulation).flatten(0, 1)
        next_hidden = self.memory(nodes, hidden)
        features = torch.cat([nodes, next_hidden], -1)
        stability = self.stability(features).view_as(state)
        # Detached, because the roll-out loss would saturate the gate at zero.
        change = (-stability.detach()).sigmoid() * self.change(features).view_as(state)
        return change, stability, next_hidden


class CFModel(nn.Module):
    """The decoder receives only the causes and one-step predictions from the encoder."""

    def __init__(self, mode: str, sizes: ModelSizes, options: EncoderOptions) -> None:
        super().__init__()
        self.encoder: Encoder = (
            RecurrentEncoder(sizes) if mode == "constant" else RegressionEncoder(sizes, options)
        )
        self.decoder = Decoder(sizes)
        if self.encoder.has_step_model:
            for weight in self.decoder.change.parameters():
                nn.init.zeros_(weight)

    def roll_out(
        self,
        state: Tensor,
        history: tuple[Tensor, Tensor],
        actions: Tensor,
        causes: Tensor,
        step_size: Tensor,
        is_residual: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return (T, B, K, D) displacements and stability logits, from a (B, K, D) `state`.

        Displacements are in RMS changes per step; `step_size` converts them to the state's units.
        If `is_residual`, the decoder only corrects the encoder's one-step predictions.
        """
        hidden, displacement = None, torch.zeros_like(state)
        displacements, stability_logits = [], []
        modulation = self.decoder.graph.compute_modulation(self.encoder.squash_causes(causes))
        for action in actions:
            current = torch.addcmul(state, displacement, step_size)
            change, stability, hidden = self.decoder(current, action, modulation, hidden)
            if is_residual:
                with torch.no_grad():
                    clipped = current.clip(-CLIP_LIMIT, CLIP_LIMIT)
                    inputs = (
                        torch.cat([clipped, history[0]], -1),
                        torch.cat([action, history[1]], -1),
                    )
                    base = self.encoder.predict_change(*inputs, causes).clip(
                        -CLIP_LIMIT, CLIP_LIMIT
                    )
                change = base + _RESIDUAL_SCALE * change
                history = advance_history(*inputs, change.detach(), action.shape[-1])
            displacement = displacement + change
            displacements.append(displacement)
            stability_logits.append(stability)
        return torch.stack(displacements), torch.stack(stability_logits)
