"""Random network distillation (Burda and others, 2018), on the controlled state."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import nn

from effectwrap.config.settings import LearnerSettings
from effectwrap.core.transitions import Transitions
from effectwrap.core.types import Array
from effectwrap.exploration.protocols import BlamedStep
from effectwrap.training.learner import Learner, Losses
from effectwrap.training.statistics import RunningMean
from effectwrap.training.torch_scope import disable_gradients, to_numpy


class RndNetwork(nn.Module):
    """A fixed random MLP, and a deeper MLP that is trained to predict it."""

    def __init__(self, input_size: int, width: int) -> None:
        super().__init__()
        self.target = nn.Sequential(
            nn.Linear(input_size, width), nn.ReLU(), nn.Linear(width, width)
        )
        self.predictor = nn.Sequential(
            nn.Linear(input_size, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, width),
        )

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return each row's mean squared prediction error."""
        with torch.no_grad():
            targets = self.target(inputs)
        errors: torch.Tensor = (self.predictor(inputs) - targets).square().mean(1)
        return errors


class RndNovelty(Learner[RndNetwork]):
    """The prediction error. It trains on a replay buffer, by the same schedule as CEN."""

    def __init__(self, element_count: int, num_envs: int, settings: LearnerSettings) -> None:
        fields = {"input": ((element_count,), np.float32)}
        super().__init__(
            settings, lambda: RndNetwork(element_count, settings.width), fields, [], num_envs
        )
        self._mean, self._mean_square = RunningMean((element_count,)), RunningMean((element_count,))

    def compute_novelty(self, step: BlamedStep, learn: bool) -> Array:
        inputs = step.controlled
        if learn:
            self._mean.update(inputs.sum(0), len(inputs))
            self._mean_square.update(np.square(inputs).sum(0), len(inputs))
        with disable_gradients(self.device):
            errors = to_numpy(self._compute_errors(inputs))
        if learn:
            self.learn(Transitions(step.envs, [], step.transitions.actions, [inputs]))
        return errors

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the networks, the optimizer and the statistics."""
        return deepcopy(self.get_arrays()) | {"counts": np.array([self.transitions, self.updates])}

    def load_state_dict(self, arrays: dict[str, Array]) -> None:  # type: ignore[override]
        """Load the result of `state_dict`."""
        transitions, updates = arrays["counts"].tolist()
        progress = self.get_progress() | {"transitions": transitions, "updates": updates}
        super().load_state_dict(progress, arrays)

    def _compute_errors(self, inputs: Array) -> torch.Tensor:
        mean = self._mean.mean
        std = np.sqrt(np.maximum(self._mean_square.mean - np.square(mean), 0))
        standardized = ((inputs - mean) / np.where(std > 0, std, 1)).clip(-5, 5)  # as in the paper
        errors: torch.Tensor = self.network(self.to_tensor(standardized))
        return errors

    def _store_transitions(self, transitions: Transitions) -> None:
        self.replay.append(transitions.envs, {"input": transitions.after[0]})

    def _sample_losses(self) -> Losses:
        rows = self.rng.integers(len(self.replay), size=self._settings.batch_size)
        return {"rnd": self._compute_errors(self.replay.arrays["input"][rows]).mean()}

    def _get_statistics(self) -> dict[str, Array]:
        return self._mean.get_arrays("mean") | self._mean_square.get_arrays("mean_square")
