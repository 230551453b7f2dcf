"""The Attentive Dynamics Model of Choi et al. (2019), at the sizes that the CEN paper gives."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate

_FEATURE_SIZE, _HIDDEN_SIZE, _ATTENTION_SIZE = 32, 64, 128
_ENTROPY_WEIGHT = 0.05
_GRID_SIZE = 8


def sparsemax(scores: Tensor) -> Tensor:
    """Project each row of `scores` onto the probability simplex (Martins and Astudillo, 2016)."""
    sorted_scores = scores.sort(-1, descending=True).values
    thresholds = (sorted_scores.cumsum(-1) - 1) / torch.arange(1, scores.shape[-1] + 1)
    support_size = (sorted_scores > thresholds).sum(-1, keepdim=True)
    return (scores - thresholds.gather(-1, support_size - 1)).relu()


def _build_head(input_size: int, hidden_size: int, output_size: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, output_size)
    )


class Adm(nn.Module):
    """Each cell of an 8x8 grid predicts the action, and sparse attention weights the cells."""

    paper_threshold = 0.01

    def __init__(self, action_count: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(
                nn.Sequential(nn.Conv2d(in_channels, _FEATURE_SIZE, 4, 2, 1), nn.LeakyReLU())
                for in_channels in (3, _FEATURE_SIZE, _FEATURE_SIZE)
            )
        )
        self.action_head = _build_head(2 * _FEATURE_SIZE, _HIDDEN_SIZE, action_count)
        self.attention_head = _build_head(_FEATURE_SIZE, _ATTENTION_SIZE, 1)

    def compute_loss(self, before: Tensor, actions: Tensor, after: Tensor) -> Tensor:
        """Return the pooled and per-cell cross-entropies, minus the weighted attention entropy."""
        pooled_logits, cell_logits, attention = self(before, after)
        cell_loss = cross_entropy(
            cell_logits.transpose(1, 2), actions[:, None].expand_as(attention)
        )
        entropy = -(attention * attention.clamp(min=1e-8).log()).sum(1).mean()
        total: Tensor = (
            cross_entropy(pooled_logits, actions) + cell_loss - _ENTROPY_WEIGHT * entropy
        )
        return total

    def compute_saliency(self, before: Tensor, actions: Tensor, after: Tensor) -> Tensor:
        """Return the attention, upsampled to (batch, 64, 64)."""
        attention = self(before, after)[2].view(-1, 1, _GRID_SIZE, _GRID_SIZE)
        resized: Tensor = interpolate(attention, before.shape[2:])
        return resized[:, 0]

    def forward(self, before: Tensor, after: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the pooled action logits, the per-cell logits and the attention weights."""
        features, next_features = (
            self.encoder(torch.cat([before, after])).flatten(2).transpose(1, 2).chunk(2)
        )
        cell_logits = self.action_head(
            torch.cat([next_features - features, next_features], -1)
        ).float()
        attention = sparsemax(self.attention_head(next_features)[..., 0].float())
        return (attention[..., None] * cell_logits).sum(1), cell_logits, attention
