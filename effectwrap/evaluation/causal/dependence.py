"""Which inputs each feature's next value depends on, given all the others."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from effectwrap.core.types import Array
from effectwrap.training.torch_scope import build_seeded_network, enable_gradients, to_numpy

UPDATE_COUNT = 2000
_WIDTH, _BATCH_SIZE, _LEARNING_RATE = 32, 128, 1e-2
_SPARSITY = 0.005  # the penalty on each input's gate, in nats
_ERROR_FLOOR = 1e-5  # of a target's variance
_HELD_OUT_FRACTION = 0.2


class _GatedNetworks(nn.Module):
    """One small network for each target. Noise replaces an input as far as its gate is shut."""

    def __init__(self, input_count: int, target_count: int) -> None:
        super().__init__()
        sizes = (input_count, _WIDTH), (_WIDTH, _WIDTH), (_WIDTH + input_count, 1)
        self.weights = nn.ParameterList(torch.randn(target_count, *x) / x[0] ** 0.5 for x in sizes)
        self.biases = nn.ParameterList(torch.zeros(target_count, 1, x[1]) for x in sizes)
        self.gates = nn.Parameter(torch.zeros(target_count, 1, input_count))
        """Each is the logarithm of a ratio of signal to noise."""

    def forward(self, inputs: Tensor, noise: Tensor, gates: Tensor) -> Tensor:
        """Map (rows, inputs) to (targets, rows)."""
        signal = (2 * gates).sigmoid()
        hidden = gated = signal * inputs + (signal * (1 - signal) + 1e-12).sqrt() * noise
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            hidden = nn.functional.silu(torch.baddbmm(bias, hidden, weight))
        return torch.baddbmm(self.biases[-1], torch.cat([hidden, gated], -1), self.weights[-1])[
            ..., 0
        ]


def measure_dependence(
    inputs: Array, targets: Array, rng: np.random.Generator, updates: Iterable[int]
) -> tuple[Array, Array]:
    """Return the (targets,) held-out errors, and the (inputs, targets) errors without each input.

    Errors are fractions of each target's variance. The loss is the logarithm of the error, plus a
    price on the information that each gate passes, so an input that another one implies is shut.
    """
    device = torch.device("cpu")
    with enable_gradients(device):
        x, y = (
            torch.tensor((a - a.mean(0)) / a.std(0).clip(1e-30)).float() for a in (inputs, targets)
        )
        sizes, seed = (x.shape[1], y.shape[1]), int(rng.integers(2**63))
        network = build_seeded_network(lambda: _GatedNetworks(*sizes), seed, device)
        held_out_count = int(_HELD_OUT_FRACTION * len(x))

        def compute_errors(rows: Array, gates: Tensor) -> Tensor:
            noise = torch.from_numpy(rng.standard_normal((len(rows), sizes[0]), np.float32))
            errors: Tensor = (network(x[rows], noise, gates) - y[rows].T).square().mean(1)
            return errors + _ERROR_FLOOR

        groups = [{"params": [*network.weights, *network.biases]}, {"params": [network.gates]}]
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        for update in updates:
            for group, factor in zip(optimizer.param_groups, (1, 3), strict=True):
                group["lr"] = factor * _LEARNING_RATE * (1 - update / UPDATE_COUNT)
            errors = compute_errors(
                rng.integers(held_out_count, len(x), _BATCH_SIZE), network.gates
            )
            information = nn.functional.softplus(2 * network.gates).sum() / 2
            optimizer.zero_grad()
            torch.autograd.backward(errors.log().sum() / 2 + _SPARSITY * information)
            optimizer.step()
        with torch.no_grad():
            rows, shut = np.arange(held_out_count), 30 * torch.eye(sizes[0], dtype=x.dtype)
            without = [compute_errors(rows, network.gates - each) for each in shut]
            return to_numpy(compute_errors(rows, network.gates)), to_numpy(torch.stack(without))
