"""A supervised read-out from the encoder's posterior to a task's variables."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from effectwrap.core.component import StateDict
from effectwrap.core.types import Array
from effectwrap.training.numpy_backend import Values, get_array_namespace, silu
from effectwrap.training.torch_scope import build_seeded_network, enable_gradients, to_numpy

ARRAY_PREFIX = "estimator."
_WIDTH, _UPDATE_COUNT, _BATCH_SIZE, _VALIDATION_INTERVAL = 32, 2000, 256, 50
_LEARNING_RATE, _WEIGHT_DECAY = 5e-3, 0.1
_HELD_OUT_FRACTION = 0.3  # of episodes, which select the weights and calibrate the deviations
_COVERAGE = math.erf(2 / math.sqrt(2))  # of two standard deviations


class _Network(nn.Module):
    """Standardizes its inputs, and returns means and standard deviations in the targets' units."""

    def __init__(self, input_size: int, target_size: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(input_size, _WIDTH)
        # The inputs also reach the output directly, so that an estimate can leave its range.
        self.output = nn.Linear(input_size + _WIDTH, 2 * target_size)
        self.input_moments: Values = nn.Buffer(torch.zeros(2, input_size))
        self.target_moments: Values = nn.Buffer(torch.zeros(3, target_size))
        """The mean, the standard deviation, and the calibration's factor."""

    def forward(self, inputs: Values) -> tuple[Values, Values]:
        xp, (center, scale, factor) = get_array_namespace(inputs), self.target_moments
        inputs = (inputs - self.input_moments[0]) / self.input_moments[1]
        outputs = self.output(xp.concatenate([inputs, silu(self.hidden(inputs))], -1))
        means, log_stds = outputs[:, : len(center)], outputs[:, len(center) :]
        return center + scale * means, scale * factor * xp.exp(log_stds.clip(-8, 2))


@dataclass(frozen=True)
class VariableEstimator:
    """Valid only for the representation with this `identity`."""

    network: _Network
    shapes: dict[str, list[int]]
    """Of each variable."""
    identity: str | None

    @classmethod
    def fit(
        cls, inputs: Array, mask: Array, values: dict[str, Array], identity: str | None, seed: int
    ) -> "VariableEstimator":
        """Fit to (T, episodes, size) `inputs`, and each variable's (episodes, ...) `values`."""
        targets = np.hstack([each.reshape(len(each), -1) for each in values.values()])
        episodes, device = mask.nonzero()[1], torch.device("cpu")
        with enable_gradients(device):
            rows, labels = (
                torch.tensor(x, dtype=torch.float32) for x in (inputs[mask], targets[episodes])
            )
            sizes = inputs.shape[-1], targets.shape[-1]
            network = build_seeded_network(lambda: _Network(*sizes), seed, device)
            is_held_out = episodes < _HELD_OUT_FRACTION * len(targets)
            _train_network(network, rows, labels, is_held_out, np.random.default_rng(seed))
        return cls(network, {name: list(x.shape[1:]) for name, x in values.items()}, identity)

    @classmethod
    def read(cls, state: StateDict, input_size: int) -> "VariableEstimator | None":
        """Return the estimator in a representation's `state`, if it has one."""
        if not (description := state.description.get("estimator")):
            return None
        shapes = dict(description["variables"])
        sizes = input_size, sum(map(math.prod, shapes.values()))
        network = build_seeded_network(lambda: _Network(*sizes), 0, torch.device("cpu"))
        estimator = cls(network, shapes, description["identity"])
        state.validate_arrays(estimator.state_dict().arrays)
        with torch.no_grad():
            for name, tensor in network.state_dict().items():
                tensor.copy_(torch.tensor(state.arrays[ARRAY_PREFIX + name]))
        return estimator

    def state_dict(self) -> StateDict:
        """Return the entries to add to a representation's state."""
        description = {"identity": self.identity, "variables": [*map(list, self.shapes.items())]}
        tensors = self.network.state_dict().items()
        arrays = {ARRAY_PREFIX + name: to_numpy(tensor).copy() for name, tensor in tensors}
        return StateDict({"estimator": description}, arrays)

    def estimate(self, inputs: Values, copy_network: Callable[[Any], Any]) -> dict[str, Values]:
        """Return each variable's mean and standard deviation, as (B, 2, ...)."""
        moments = get_array_namespace(inputs).stack(copy_network(self.network).forward(inputs), 1)
        ends = np.cumsum([*map(math.prod, self.shapes.values())]).tolist()
        return {
            name: moments[..., end - math.prod(shape) : end].reshape(len(inputs), 2, *shape)
            for (name, shape), end in zip(self.shapes.items(), ends, strict=True)
        }


def _train_network(
    network: _Network, inputs: Values, targets: Values, is_held_out: Array, rng: np.random.Generator
) -> None:
    """Minimize the Gaussian negative log-likelihood. The steps of an episode share a target."""
    scales = targets.std(0).clip(1e-12)
    network.input_moments[:] = torch.stack([inputs.mean(0), inputs.std(0).clip(1e-3)])
    network.target_moments[:] = torch.stack([targets.mean(0), scales, torch.ones_like(scales)])
    training_rows, held_out_rows = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)

    def compute_errors(rows: Array) -> tuple[Values, Values]:
        means, stds = network(inputs[rows])
        errors = (targets[rows] - means) / stds
        return errors, (errors.square() / 2 + stds.log()).mean()

    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    best_loss, best_weights = math.inf, deepcopy(network.state_dict())
    for update in range(_UPDATE_COUNT):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - update / _UPDATE_COUNT)
        optimizer.zero_grad()
        compute_errors(rng.choice(training_rows, _BATCH_SIZE))[1].backward()
        optimizer.step()
        is_due = not (update + 1) % _VALIDATION_INTERVAL
        if is_due and (loss := compute_errors(held_out_rows)[1].item()) < best_loss:
            best_loss, best_weights = loss, deepcopy(network.state_dict())
    network.load_state_dict(best_weights)
    errors = np.abs(to_numpy(compute_errors(held_out_rows)[0]))
    network.target_moments[2] = torch.tensor(np.quantile(errors, _COVERAGE, 0) / 2)
