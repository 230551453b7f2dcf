"""Base class for online training: a network, its optimizer, replay buffer and update schedule."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic

import numpy as np
import torch
from tqdm.auto import tqdm

from effectwrap.config.settings import LearnerSettings
from effectwrap.core.transitions import Transitions
from effectwrap.core.types import Array
from effectwrap.training.replay import Fields, ReplayBuffer
from effectwrap.training.schedule import UpdateSchedule
from effectwrap.training.torch_scope import (
    Module,
    build_seeded_network,
    enable_gradients,
    resolve_device,
    to_numpy,
)

Losses = dict[str, torch.Tensor]

_PEAK_RATE_FACTOR = 1.5  # offline fits decay their learning rate, so they tolerate a higher peak
_RAMP_FRACTION = 0.03
_REFILL_ROWS = 2000  # replay rows to collect after a load before updating, to avoid overfitting
_MAX_GRADIENT_NORM = 1.0
_LOSS_SMOOTHING = 0.05
_REFERENCE_ENV_COUNT = 8  # on a plateau, more envs get as many updates per step as this many


def count_scheduled_updates(transitions: int, settings: LearnerSettings, spacing: int = 8) -> int:
    """Return the total number of updates scheduled after `transitions`, regardless of batching."""
    elapsed = transitions - settings.learning_starts
    if elapsed < 0:
        return 0
    warmup = settings.warmup_updates
    decay = math.exp(-elapsed / (spacing * max(warmup, 1)))
    return 1 + int(elapsed / settings.train_every + warmup * (1 - decay))


class Learner(ABC, Generic[Module]):
    """A network with its optimizer, replay buffer and random generator."""

    warmup_spacing = 8
    """The initial number of transitions between warm-up updates."""
    plateau_stride = 1
    """With few envs, one of this many scheduled updates is run while the loss is on a plateau."""

    def __init__(
        self,
        settings: LearnerSettings,
        build_network: Callable[[], Module],
        fields: Fields,
        observation_fields: Sequence[str],
        num_envs: int,
    ) -> None:
        """`fields` defines a replay row; those in `observation_fields` are checked for outliers."""
        self.device = resolve_device(settings.device)
        self.rng = np.random.default_rng(settings.seed)
        self.replay_fields = fields
        self.replay = ReplayBuffer(fields, settings.replay_bytes, num_envs, observation_fields)
        self.transitions = 0
        self.updates = 0
        self.losses: dict[str, float] = {}
        self._settings = settings
        self._min_replay_size = self._pending_updates = 0
        self._schedule, self._env_multiple = UpdateSchedule(), num_envs // _REFERENCE_ENV_COUNT or 1
        seed = int(self.rng.integers(2**63))
        self.set_network(build_seeded_network(build_network, seed, self.device))

    def set_network(self, network: Module) -> None:
        """Replace the network and reset the optimizer."""
        self.network = network
        self._parameters = list(network.parameters())
        self._optimizer = torch.optim.Adam(
            self._parameters, self._settings.learning_rate, betas=(0.9, 0.99), fused=True
        )
        with enable_gradients(self.device):
            # Adam creates its state lazily; creating it now gives all checkpoints the same keys.
            for weight in self._parameters:
                self._optimizer.state[weight] = {
                    "step": weight.new_zeros(()),
                    "exp_avg": torch.zeros_like(weight),
                    "exp_avg_sq": torch.zeros_like(weight),
                }

    @abstractmethod
    def _store_transitions(self, transitions: Transitions) -> None:
        """Write `transitions` to the replay buffer."""

    @abstractmethod
    def _sample_losses(self) -> Losses:
        """Return the loss terms on one replay batch, or an empty dict if none can be sampled."""

    @abstractmethod
    def _get_statistics(self) -> dict[str, Array]:
        """Return references to the arrays, other than weights, that a checkpoint stores."""

    def add_transitions(self, transitions: Transitions) -> None:
        """Store and count `transitions`, without updating the network."""
        self._store_transitions(transitions)
        self.transitions += len(transitions)

    def learn(self, transitions: Transitions) -> None:
        """Store `transitions` and run the updates scheduled for them.

        After a load, updates stay pending until the replay buffer has refilled.
        """
        previous_count = self._count_scheduled_updates()
        self.add_transitions(transitions)
        self._pending_updates += self._count_scheduled_updates() - previous_count
        while self._pending_updates and len(self.replay) >= self._min_replay_size:
            self._pending_updates -= 1
            max_stride = self.plateau_stride * (1 if self.is_warming_up else self._env_multiple)
            if self._schedule.should_update(self._get_total_loss(), max_stride):
                self.update()

    @property
    def is_warming_up(self) -> bool:
        """Whether the scheduled warm-up updates are still in progress."""
        return self.transitions < 3 * self.warmup_spacing * self._settings.warmup_updates

    def _get_total_loss(self) -> float:
        """Return a positive measure of the smoothed losses."""
        return sum(self.losses.values())

    def update(self, rate_factor: float = 1.0, sample: Callable[[], Losses] | None = None) -> None:
        """Take a gradient step on `sample()` or a replay batch, at `rate_factor` times the rate."""
        with enable_gradients(self.device):
            losses = (sample or self._sample_losses)()
            if not losses:
                return
            self._optimizer.zero_grad()
            torch.autograd.backward(torch.stack(list(losses.values())).sum())
            norm = torch.nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM)
            if not torch.isfinite(norm):
                raise FloatingPointError(
                    f"{type(self.network).__name__} has diverged: its gradient norm is {norm}. "
                    f"Use a learning_rate below {self._settings.learning_rate}."
                )
            self._optimizer.param_groups[0]["lr"] = self._settings.learning_rate * rate_factor
            self._optimizer.step()
        self.updates += 1
        for name, loss in losses.items():
            value = loss.item()
            smoothed = self.losses.get(name, value)
            self.losses[name] = smoothed + _LOSS_SMOOTHING * (value - smoothed)

    def fit(
        self,
        update_count: int,
        label: str | None,
        rate_factor: float = 1.0,
        sample: Callable[[], Losses] | None = None,
    ) -> None:
        """Update offline, at a rate that rises and then decays linearly. `label` names a bar."""
        for index in (bar := tqdm(range(update_count), label, disable=not label)):
            progress = (index + 1) / (update_count + 1)
            ramp = min(progress / _RAMP_FRACTION, (1 - progress) / (1 - _RAMP_FRACTION))
            self.update(_PEAK_RATE_FACTOR * rate_factor * ramp, sample)
            bar.set_postfix(self.losses, refresh=False)

    def to_tensor(self, array: Array) -> torch.Tensor:
        """Move `array` to the network's device. float64 becomes float32, as MPS lacks it."""
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        return torch.from_numpy(array).to(self.device)

    def get_progress(self) -> dict[str, Any]:
        """Return the counters and generator state that a checkpoint stores as JSON."""
        return {
            "transitions": self.transitions,
            "updates": self.updates,
            "owed": self._pending_updates,
            "rng": self.rng.bit_generator.state,
        }

    def get_arrays(self) -> dict[str, Array]:
        """Return the weights, optimizer state and statistics, without copying where possible."""
        tensors = self._get_tensors()
        return {name: to_numpy(tensor) for name, tensor in tensors.items()} | self._get_statistics()

    def load_state_dict(self, progress: dict[str, Any], arrays: dict[str, Array]) -> None:
        """Restore the results of `get_progress` and `get_arrays`."""
        self.transitions, self.updates = progress["transitions"], progress["updates"]
        self._pending_updates = progress["owed"]
        self.rng.bit_generator.state = progress["rng"]
        self._min_replay_size = min(self.transitions, _REFILL_ROWS, self.replay.capacity)
        with torch.no_grad():
            for name, tensor in self._get_tensors().items():
                tensor.copy_(torch.tensor(arrays[name]))
        for name, array in self._get_statistics().items():
            array[...] = arrays[name]

    def _count_scheduled_updates(self) -> int:
        return count_scheduled_updates(self.transitions, self._settings, self.warmup_spacing)

    def _get_tensors(self) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = {}
        for name, weight in self.network.named_parameters():
            tensors[f"network.{name}"] = weight
            for moment, value in self._optimizer.state[weight].items():
                tensors[f"optimiser.{name}.{moment}"] = value
        return tensors
