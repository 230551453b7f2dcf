"""Inference with a trained encoder and readout, on NumPy arrays or on tensors for ONNX."""

from collections.abc import Callable

import numpy as np

from effectwrap.causalcf.encoders.regression import RegressionEncoder
from effectwrap.causalcf.history import Steps, build_inputs
from effectwrap.causalcf.readout import MAX_RANK, Readout, project_states
from effectwrap.causalcf.slots import SlotNormalizer
from effectwrap.core.types import Array
from effectwrap.training.numpy_backend import Values, get_array_namespace, map_masked

UNBATCHED_STEPS = 16  # an episode's first steps are the most informative, so none is delayed
STEP_BATCH_SIZE = 8  # later steps are encoded in batches, which cost little more than one step
WINDOW_SIZE = 32
"""The latest steps that are stored: a batch with its history, and those of the anomaly score."""
_CAUSE_WEIGHT = 0.25  # of the causes' size, in the anomaly score
_EVIDENCE_DECAY = 0.995  # per step: a time constant of 200 steps, even for a weak cause


def is_flush_due(step_counts: Values, pending_counts: Values) -> Values:
    """Return whether to add the pending steps to the evidence now."""
    return (step_counts <= UNBATCHED_STEPS) | (pending_counts == STEP_BATCH_SIZE)


class InferenceModel:
    """A stateless snapshot of the encoder and readout, unaffected by further training."""

    def __init__(
        self,
        encoder: RegressionEncoder,
        normalizer: SlotNormalizer,
        readout: Readout,
        drift: float,
        convert: Callable[[Array], Values],
    ) -> None:
        """`convert` copies an array to the back end of `encoder` and `normalizer`."""
        self.encoder, self._normalizer, self._drift = encoder, normalizer, drift
        self._direction_products = encoder.compute_direction_products()
        self._directions = convert(readout.directions)
        self._linear = convert(readout.linear)
        self._bilinear = convert(readout.bilinear.reshape(-1, len(readout.linear)))

    def add_evidence(self, evidence: Values, steps: Steps, pending_counts: Values) -> Values:
        """Discount (B, evidence_size) `evidence`, and add the last `pending_counts` of `steps`."""
        encoder, xp = self.encoder, get_array_namespace(evidence)
        *inputs, mask = build_inputs(steps, self._normalizer, encoder.history, encoder.is_robust)
        is_pending = xp.arange(len(mask), 0, -1)[:, None] <= pending_counts
        added = map_masked(self._compute_evidence, mask & is_pending, *inputs).sum(0)
        counts = xp.asarray(pending_counts[:, None], dtype=xp.float32)
        # An episode's unbatched steps add no drift.
        evidence, variance = evidence * _EVIDENCE_DECAY**counts, self._drift * (counts - 1).clip(0)
        if xp is not np or np.count_nonzero(variance):
            evidence = encoder.apply_drift(evidence, variance)
        return evidence + added

    def _compute_evidence(self, states: Values, actions: Values, changes: Values) -> Values:
        forecast = self.encoder.forecast_step(states, actions)
        return self.encoder.compute_evidence(forecast, changes, self._direction_products)

    def infer_causes(self, evidence: Values) -> Values:
        """Return the (N, size) posterior mean for summed `evidence`."""
        return self.encoder.compute_posterior(evidence)[0]

    def describe_posterior(self, evidence: Values) -> Values:
        """Return an estimator's inputs: the causes, the shifts' deviations, and the step count."""
        xp, (causes, covariance) = (
            get_array_namespace(evidence),
            self.encoder.compute_posterior(evidence),
        )
        deviations = abs(xp.diagonal(covariance, 0, 1, 2)) ** 0.5
        return xp.concatenate([causes, deviations, (1 + evidence[:, -1:]) ** -0.5], -1)

    def compute_anomaly_scores(self, evidence: Values, steps: Steps) -> Values:
        """Return how badly `steps` fit the model under one env's causes, or 0 without steps.

        Corrupt frames count here. The noise is not scaled by the causes, which would absorb it.
        """
        encoder, xp = self.encoder, get_array_namespace(evidence)
        causes, covariance = encoder.compute_posterior(evidence)
        *inputs, mask = (
            x[:, 0] for x in build_inputs(steps, self._normalizer, encoder.history, False)
        )
        forecast = encoder.forecast_step(*inputs[:2])
        _, tail = encoder.compute_misfit(
            forecast, inputs[2], causes, covariance, scales_noise=False
        )
        misfit = (tail.mean((1, 2)) * mask).sum() / mask.sum().clip(1)
        return misfit + _CAUSE_WEIGHT * xp.log1p((causes[:, : encoder.shift_count] ** 2).sum(1))

    def compute_representation(self, causes: Values, features: Values) -> Values:
        """Return the (N, size) values in [-1, 1] to append to observations with `features`."""
        projected = project_states(self._normalizer.normalize_states(features), self._directions)
        products = (causes[:, :MAX_RANK, None] * projected[:, None]).reshape(len(causes), -1)
        return get_array_namespace(causes).tanh(causes @ self._linear + products @ self._bilinear)
