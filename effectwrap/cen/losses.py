"""The terms of CEN's loss. Each function returns one value for each token."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def compute_effect_loss(
    normal: Tensor, controlled: Tensor, perceived: Tensor, alpha: float, weights: Tensor
) -> Tensor:
    """Return Eq. 6: MSE(controlled + normal, perceived) + alpha * MSE(normal, perceived)."""
    residual = normal - perceived
    errors = (controlled + residual).square() + alpha * residual.square()
    return (weights * errors).mean(-1)


def compute_change_loss(normal: Tensor, controlled: Tensor, changed: Tensor) -> Tensor:
    """Return the cross-entropy of `changed`, from the sum of the two branches' log-odds.

    Squared error is insensitive to a small or rare change; this term weights all changes equally.
    """
    return binary_cross_entropy_with_logits(normal + controlled, changed, reduction="none").mean(-1)


def compute_blame_penalty(controlled: Tensor, weights: Tensor) -> Tensor:
    """Return an L1 penalty on `controlled`, so that noise is not attributed to the action."""
    return (weights * controlled.abs()).flatten(1).mean(-1)
