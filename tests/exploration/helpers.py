"""Helpers for the tests of the exploration bonus."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.nn.functional import linear


def collect_bonuses(env, actions):
    """Reset `env`, take `actions`, and return each step's bonus."""
    env.reset(seed=2)
    return np.array([env.step(action)[4]["intrinsic_reward"] for action in actions])


@contextmanager
def force_precision(precision, *, fast=True):
    """Make CEN train on images in "float32" or "bfloat16", regardless of CPU support.

    torch's bfloat16 kernels are several times slower on a CPU without native support, so `fast`
    replaces them with float32 kernels whose operands and results are rounded to bfloat16.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("effectwrap.cen.learner.has_bfloat16", lambda _: precision == "bfloat16")
        if fast:
            patch.setattr(torch.nn.functional, "linear", _apply_rounded_linear)
        yield


def _apply_rounded_linear(*operands):
    if not torch.is_autocast_enabled("cpu"):
        return linear(*operands)
    with torch.autocast("cpu", enabled=False):
        return linear(*(x.bfloat16().float() for x in operands if x is not None)).bfloat16()
