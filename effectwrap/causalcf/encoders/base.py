"""The base class of CF_model's encoders.

Shapes use N for steps, B for segments, K for slots and D for a slot's features (`state_size`).
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from effectwrap.causalcf.graph import GraphNetwork
from effectwrap.training.learner import Losses


class ModelSizes(NamedTuple):
    """The dimensions of an encoder and its decoder. `size` is the number of causes."""

    slot_count: int | None
    state_size: int
    action_size: int
    width: int
    size: int


class EncoderOptions(NamedTuple):
    """The options of a `RegressionEncoder` that a checkpoint overrides."""

    skip_size: int
    """A slot's first features that have a linear skip connection. Format 1 used all of them."""
    history: int
    """The earlier steps that condition each step."""
    is_robust: bool
    """Whether corrupt frames are left out. Formats 1 and 4 read every frame."""
    annealing_updates: int
    """The updates over which the noise floor falls. Formats 1 and 4 had none."""


class StepBatch(NamedTuple):
    """The normalized steps of B segments, packed without padding."""

    states: Tensor
    """(N, K, D), followed by the history"""
    actions: Tensor
    """(N, action_size), followed by the history"""
    changes: Tensor
    """(N, K, D)"""
    segment_index: Tensor
    """(N,)"""
    step_mask: Tensor
    """(T, B): true at the N steps, in row-major order."""
    feature_mask: Tensor
    """(K, D): 0 on a slot's padding."""


class EncoderOutput(NamedTuple):
    """An encoder's result for a training batch."""

    causes: Tensor
    """(B, size)"""
    losses: Losses
    effect_metric: Tensor | None = None
    """(n, n): the Gram matrix of the first n causes' effects on a step."""


class Encoder(nn.Module, ABC):
    """Infers hidden causes from episode segments. By default, it trains through the decoder."""

    graph: GraphNetwork
    has_step_model = False
    """Whether it trains on its own one-step predictions, leaving the decoder only a residual."""
    history, is_robust = 0, False
    learning_rate_scale: float

    @abstractmethod
    def infer_causes(self, steps: StepBatch) -> Tensor:
        """Return the (B, size) causes."""

    def encode_pairs(self, steps: StepBatch) -> EncoderOutput:
        """Return causes and losses for a batch in which segments i and i + B/2 share an episode."""
        return EncoderOutput(self.infer_causes(steps), {})

    def set_update_count(self, count: int) -> None:
        """Apply any schedule that depends on the number of updates so far."""

    def squash_causes(self, causes: Tensor) -> Tensor:
        """Map `causes` to [-1, 1] for the decoder."""
        return causes

    def predict_change(self, states: Tensor, actions: Tensor, causes: Tensor) -> Tensor:
        """Return the (B, K, D) change in one step. Only an encoder with a step model has one."""
        raise NotImplementedError
