"""Infers an episode's hidden causes from the residuals of a one-step dynamics model.

The equations are in docs/representation.md. Methods that take `Values` also run on arrays.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from effectwrap.causalcf.encoders.base import (
    Encoder,
    EncoderOptions,
    EncoderOutput,
    ModelSizes,
    StepBatch,
)
from effectwrap.causalcf.graph import GraphNetwork
from effectwrap.causalcf.history import MAX_HISTORY_VALUES
from effectwrap.causalcf.losses import compute_masked_mean
from effectwrap.training.numpy_backend import (
    Values,
    detach,
    get_array_namespace,
    invert_matrices,
    matmul,
)

_MAX_SHIFTS = 16
_MAX_DIRECTIONS = 8  # rank of the causes' effect on a slot's change; bounds the cost on images
_NOISE_FLOOR = 0.05  # of the RMS change; below it, a few overconfident steps destabilize training
_STUDENT_T_DOF = 4  # degrees of freedom of the error, which is heavy-tailed under contacts
_PRIOR_STEPS = 4.0
_MEAN_PENALTY = 0.3
_REFERENCE_STATE_SIZE = 16


class Forecast(NamedTuple):
    """The one-step prediction for (N, K) slots, with all causes at zero."""

    change: Values
    """(..., D)"""
    log_noise: Values
    """(..., D)"""
    basis: Values
    """(..., directions, shifts): the Jacobian of the change with respect to the shifts."""


class RegressionEncoder(Encoder):
    """A one-step model in which causes shift the change linearly, or scale its noise.

    Bayesian linear regression gives the shifts in closed form, and a mean of the residuals'
    magnitudes gives the scales. Both need only a sum of evidence over steps.
    """

    has_step_model = True

    def __init__(self, sizes: ModelSizes, options: EncoderOptions) -> None:
        super().__init__()
        slot_count, state_size, action_size, width, size = sizes
        self.shift_count = shift_count = min(size - size // 2, _MAX_SHIFTS)
        scale_count, direction_count = size - shift_count, min(state_size, _MAX_DIRECTIONS)
        self.evidence_size, self._state_size = shift_count**2 + size + 1, state_size
        self._skip_size, self.history, self.is_robust, self._annealing_updates = options
        self._relative_floor = 0.0
        history_size = self.history * min(state_size, MAX_HISTORY_VALUES)
        action_size += self.history * (action_size + 1)
        input_size = width + self._skip_size + history_size + action_size
        # The likelihood is a mean over features, so a cause's gradient shrinks with their number.
        # The noise of large updates, or of the mean penalty, would then dominate it.
        gradient_scale = min(_REFERENCE_STATE_SIZE / state_size, 1)
        self.learning_rate_scale = max(gradient_scale, 1 / 3)
        self._mean_penalty = _MEAN_PENALTY * direction_count / state_size * gradient_scale
        self.graph = GraphNetwork(slot_count, state_size + history_size, action_size, width)
        self.change = nn.Linear(input_size, state_size)
        self.basis = nn.Linear(input_size, direction_count * shift_count)
        self.noise = nn.Linear(width, state_size)
        self.directions = nn.Parameter(torch.empty(state_size, direction_count))
        nn.init.orthogonal_(self.directions)
        self.summary = nn.Parameter(
            torch.randn(3 * state_size, scale_count) / (3 * state_size**0.5)
        )
        self.offset = nn.Parameter(torch.zeros(scale_count))
        self.scaling = nn.Parameter(torch.randn(scale_count, state_size) / (2 * size**0.5))
        self._identity: Values
        self.register_buffer("_identity", torch.eye(shift_count), persistent=False)
        with torch.no_grad():
            for layer, factor in ((self.basis, 0.3), (self.noise, 0.1)):
                layer.weight.mul_(factor)
                layer.bias.mul_(factor)

    def set_update_count(self, count: int) -> None:
        """Anneal a floor on each feature's noise, in units of the noisiest feature's.

        Without it, the first cause that is learned predicts its features so precisely that it
        takes up all the shifts, and no gradient leads to a second cause.
        """
        self._relative_floor = max(self._annealing_updates - count, 0) / (
            self._annealing_updates or 1
        )

    def infer_causes(self, steps: StepBatch) -> Tensor:
        return self._infer_posterior(self.forecast_step(steps.states, steps.actions), steps)[0]

    def encode_pairs(self, steps: StepBatch) -> EncoderOutput:
        """Compute each segment's negative log-likelihood under the causes of its paired segment.

        The posterior covariance is added to the noise, which fixes the causes' scale, and their
        mean is penalized. So the representation stays near zero where nothing is hidden; a large
        constant in the observation destabilizes PPO.
        """
        forecast = self.forecast_step(steps.states, steps.actions)
        causes, covariance = self._infer_posterior(forecast, steps)
        paired_index = (steps.segment_index + len(causes) // 2) % len(causes)
        paired = (values.index_select(0, paired_index) for values in (causes, covariance))
        variance, tail = self.compute_misfit(forecast, steps.changes, *paired, scales_noise=True)
        basis = forecast.basis
        nll = compute_masked_mean(variance.log() + tail, steps.feature_mask.expand_as(tail)) / 2
        with torch.no_grad():
            weighted_basis = (self.directions.T @ self.directions @ basis).flatten(0, -2)
            effect_metric = basis.flatten(0, -2).T @ weighted_basis / basis[..., 0, 0].numel()
        loss = 2 * (nll + self._mean_penalty * causes.mean(0).square().sum())
        return EncoderOutput(causes.detach(), {"step": loss}, effect_metric)

    def compute_misfit(
        self,
        forecast: Forecast,
        changes: Values,
        causes: Values,
        covariance: Values,
        *,
        scales_noise: bool,
    ) -> tuple[Values, Values]:
        """Return each change's variance under its posterior, and its error's Student's t term."""
        xp, basis, log_noise = get_array_namespace(changes), forecast.basis, forecast.log_noise
        error = changes - self._apply_shifts(forecast, causes)
        shift_covariance = basis @ covariance[:, None] @ basis.swapaxes(-1, -2)
        shift_variance = shift_covariance.reshape(*basis.shape[:2], basis.shape[2] ** 2)
        shift_variance = shift_variance @ self.compute_direction_products().T
        if scales_noise:
            log_noise = log_noise + (causes[:, self.shift_count :] @ self.scaling)[:, None]
        variance = self._compute_variance(log_noise) + shift_variance.clip(0)
        return variance, (_STUDENT_T_DOF + 1) * xp.log1p(error**2 / (_STUDENT_T_DOF * variance))

    def squash_causes(self, causes: Tensor) -> Tensor:
        return causes.tanh()

    def predict_change(self, states: Tensor, actions: Tensor, causes: Tensor) -> Tensor:
        change: Tensor = self._apply_shifts(self.forecast_step(states, actions), causes)
        return change

    def forecast_step(self, states: Values, actions: Values) -> Forecast:
        """Run the one-step model on the `states` and `actions` of N `EncoderInputs`."""
        xp = get_array_namespace(states)
        nodes = self.graph.forward(states, *self.graph.compute_modulation(actions))
        # Most dynamics are nearly linear in state and action, which a skip connection fits exactly.
        slot_actions = actions[:, None] + 0 * states[..., :1]
        skipped = states[..., : self._skip_size], states[..., self._state_size :]
        inputs = xp.concatenate([nodes, *skipped, slot_actions], -1)
        basis = self.basis(inputs).reshape(
            *inputs.shape[:2], self.directions.shape[1], self.shift_count
        )
        return Forecast(self.change(inputs), self.noise(nodes), basis)

    def compute_evidence(
        self, forecast: Forecast, changes: Values, direction_products: Values
    ) -> Values:
        """Return each step's sufficient statistics, (N, evidence_size), which add over steps."""
        xp, basis = get_array_namespace(changes), forecast.basis
        residual = changes - forecast.change
        weight, batch_shape = 1 / self._compute_variance(forecast.log_noise), basis.shape[:2]
        precision = matmul(weight, direction_products).reshape(*basis.shape[:3], basis.shape[2])
        information = matmul(weight * residual, self.directions)[:, :, None]
        # One product gives both the shifts' precision and, in its last row, their information.
        left = xp.concatenate([basis.swapaxes(-1, -2) @ precision, information], -2)
        gaussian = (left @ basis).reshape(*batch_shape, (self.shift_count + 1) * self.shift_count)
        squares = detach(residual) ** 2
        log_relative = xp.log1p(squares * detach(weight)) - 0.6  # 0.6 centers both near zero
        log_absolute = xp.log1p(squares / _NOISE_FLOOR**2) / 2 - 0.6
        features = xp.concatenate([log_relative, log_absolute, 3 * xp.tanh(detach(residual))], -1)
        summary = matmul(features, self.summary) + self.offset
        evidence = xp.concatenate([gaussian, summary, xp.ones_like(squares[..., :1])], -1)
        return evidence.sum(1) / batch_shape[1]

    def compute_posterior(self, evidence: Values) -> tuple[Values, Values]:
        """Return the (B, size) causes, zero without evidence, and the shifts' covariance."""
        xp, (gaussian, summary) = get_array_namespace(evidence), self._split_evidence(evidence)
        precision, information = gaussian[:, :-1], gaussian[:, -1:]
        # The second term keeps the prior above the rounding error of a large precision.
        prior = 1 + 1e-5 * xp.amax(detach(precision), (1, 2))[:, None, None]
        covariance = invert_matrices(precision + prior * self._identity)
        scales = summary[:, :-1] / (_PRIOR_STEPS + summary[:, -1:])
        return xp.concatenate([(information @ covariance)[:, 0], scales], -1), covariance

    def apply_drift(self, evidence: Values, variance: Values) -> Values:
        """Apply a Kalman filter's prediction step to the shifts, with (B, 1) process `variance`.

        Evidence of high precision decays faster, so a strong cause is tracked with less lag.
        """
        xp, (gaussian, summary) = get_array_namespace(evidence), self._split_evidence(evidence)
        decay = invert_matrices(self._identity + variance[..., None] * gaussian[:, :-1])
        return xp.concatenate([(gaussian @ decay).reshape(len(summary), -1), summary], -1)

    def compute_direction_products(self) -> Values:
        """Return the flattened outer product of each row of `directions`, as (D, directions²)."""
        products = self.directions[:, :, None] * self.directions[:, None]
        return products.reshape(len(products), -1)

    def _infer_posterior(self, forecast: Forecast, steps: StepBatch) -> tuple[Tensor, Tensor]:
        evidence = self.compute_evidence(forecast, steps.changes, self.compute_direction_products())
        total = evidence.new_zeros(steps.step_mask.shape[1], self.evidence_size)
        return self.compute_posterior(total.index_add(0, steps.segment_index, evidence))

    def _apply_shifts(self, forecast: Forecast, causes: Values) -> Values:
        shift = (forecast.basis * causes[:, None, None, : self.shift_count]).sum(-1)
        return forecast.change + shift @ self.directions.T

    def _split_evidence(self, evidence: Values) -> tuple[Values, Values]:
        """Return the precision with the information as its last row, and the summary and count."""
        size = self.shift_count
        end = (size + 1) * size
        return evidence[:, :end].reshape(-1, size + 1, size), evidence[:, end:]

    def _compute_variance(self, log_noise: Values) -> Values:
        xp = get_array_namespace(log_noise)
        variance = xp.exp(2 * log_noise.clip(None, 3))
        if self._relative_floor:
            largest = xp.amax(detach(variance), -1)[..., None].clip(None, 1)
            variance = variance + self._relative_floor**2 * largest
        return _NOISE_FLOOR**2 + variance
