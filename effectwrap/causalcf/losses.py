"""CF_model's losses on (T, B, K, D) roll-outs. `mask` is 0 on padding and past an episode's end."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, smooth_l1_loss

_SMOOTH_L1_BETA = 0.1


def rollout_loss(predicted: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Smooth L1 error of the displacement per elapsed step, so that late steps do not dominate.

    Hidden causes appear in the small residual of the main motion, where a squared error would
    have almost no gradient.
    """
    steps = torch.arange(1, len(predicted) + 1, device=predicted.device).view(-1, 1, 1, 1)
    loss = smooth_l1_loss(predicted / steps, target / steps, reduction="none", beta=_SMOOTH_L1_BETA)
    return compute_masked_mean(loss, mask)


def squared_loss(predicted: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Algorithm 7's squared error, in units of each feature's RMS displacement at that step.

    It is linear beyond one unit. Much of a long roll-out is chaotic, so the mean predicts best.
    """
    rms = target.square().mean((1, 2), keepdim=True).sqrt().clamp(min=1)
    loss = smooth_l1_loss(predicted / rms, target / rms, reduction="none")
    return compute_masked_mean(loss, mask)


def stability_loss(logits: Tensor, is_stationary: Tensor, mask: Tensor) -> Tensor:
    """Binary cross-entropy of whether each feature is stationary at each step."""
    loss = binary_cross_entropy_with_logits(logits, is_stationary, reduction="none")
    return compute_masked_mean(loss, mask)


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is 1."""
    return (values * mask).sum() / mask.sum().clamp(min=1)
