"""Maps the encoder's causes to values that any policy network can use.

Most causes are multiplicative: a reversed motor reverses the best action in every state. A tanh
network is initially an odd function, so it learns a product very slowly. Where causes are strong,
their products with the state therefore replace the last values.
"""

import numpy as np

from effectwrap.core.types import Array
from effectwrap.training.numpy_backend import Values

MAX_RANK = 16  # the most causes, and directions of the state, that enter the products
_UPDATE_RATE = 0.08  # of the moving averages
_GATE_MIDPOINT = 0.6  # the variance of the causes' effect on a normalized step at which gate = 0.5
_VARIANCE_FLOOR = 0.05  # of the products' mean variance; limits the whitening of weak directions
_PRODUCT_GAIN = 0.7


class Readout:
    """Fixed random mixtures of products, whitened in closed form from running second moments."""

    def __init__(
        self, slot_count: int, state_size: int, size: int, products: int, rng: np.random.Generator
    ) -> None:
        """With `products=0`, the readout is `tanh(causes)`."""
        self.products = np.array(products)
        self.linear = np.eye(size, dtype=np.float32)
        """Weights from the causes to the output."""
        self.bilinear = np.zeros((min(size, MAX_RANK), MAX_RANK, size), np.float32)
        """Weights from (cause, state direction) pairs to the last `products` outputs."""
        gaussian = rng.normal(size=(slot_count * state_size, MAX_RANK))
        left, singular, right = np.linalg.svd(gaussian, full_matrices=False)
        self.directions = (left @ right).reshape(slot_count, -1, MAX_RANK).astype(np.float32)
        self._mixtures = rng.normal(size=self.bilinear.shape) / len(singular) ** 0.5
        self._causes, self._effects, self._states = np.zeros((3, MAX_RANK, MAX_RANK))
        self._weight = np.zeros(())

    def update(self, causes: Array, effect_metric: Array, states: Array) -> None:
        """Refit to (B, size) `causes`, the (n, n) metric of the first n, and (N, K, D) `states`."""
        if not (count := int(self.products)):
            return
        self._weight += 1 - _UPDATE_RATE * self._weight
        n, projected = len(effect_metric), project_states(states, self.directions)
        for average, moment in (
            (self._causes[:n, :n], causes[:, :n].T @ causes[:, :n] / len(causes)),
            (self._effects[:n, :n], effect_metric),
            (self._states, projected.T @ projected / len(projected)),
        ):
            average += (moment - average) / self._weight
        # Weight each cause by its effect on a step, so that weak ones add no noise to a strong one.
        mixed = np.tensordot(_sqrt_matrix(self._effects[:n, :n]), self._mixtures[:n, :, :count], 1)
        weighted = self._states @ np.tensordot(self._causes[:n, :n], mixed, 1)
        variances, axes = np.linalg.eigh(mixed.reshape(-1, count).T @ weighted.reshape(-1, count))
        effect_variance = (self._causes * self._effects).sum()
        gate = effect_variance**4 / (effect_variance**4 + _GATE_MIDPOINT**4)
        floored = variances + _VARIANCE_FLOOR * variances.mean() + 1e-12
        whitened = _PRODUCT_GAIN * gate * mixed @ (axes / floored**0.5) @ axes.T
        self.bilinear[:n, :, -count:] = whitened
        product_fraction = gate * (axes * variances / floored) @ axes.T
        self.linear[-count:, -count:] = np.eye(count) - product_fraction

    def get_arrays(self) -> dict[str, Array]:
        """Return the state, uncopied. The attribute names are checkpoint keys."""
        return {f"readout.{name.lstrip('_')}": array for name, array in vars(self).items()}


def project_states(states: Values, directions: Values) -> Values:
    """Map (N, K, D) `states` to (N, `MAX_RANK`). Homogeneous slots are averaged first."""
    if len(directions) < states.shape[1]:
        states = states.sum(1) / states.shape[1]
    return states.reshape(len(states), -1) @ directions.reshape(-1, MAX_RANK)


def _sqrt_matrix(symmetric: Array) -> Array:
    eigenvalues, eigenvectors = np.linalg.eigh(symmetric)
    root: Array = (eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T
    return root
