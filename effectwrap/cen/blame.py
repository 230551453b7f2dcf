"""Computes blame by comparing the prediction for the action taken with those for other actions."""

import numpy as np

from effectwrap.core.types import Array
from effectwrap.training.jit import jit

_AVOIDABLE_RATIO = 0.3  # a change is avoidable if another action scales its probability below this
_PROBABILITY_FLOOR = 0.01  # added to both terms of a probability ratio, to stabilize it near 0
_MIN_THRESHOLD, _MAX_THRESHOLD = 0.02, 0.2  # of the distance between predictions, normalized

PREDICTION = np.dtype(
    [
        ("blamed", "?"),
        ("effect", "f4"),  # predicted for the action taken, in observation units
        ("normal", "f4"),  # the predicted effect averaged over actions
        ("probability", "f4"),  # that the element changes under the action taken
        ("gain", "f4"),  # in the log-likelihood of the change, from conditioning on the action
    ],
    align=True,
)
"""CEN's prediction for one element in one transition."""


@jit
def compute_blame(
    outputs: Array,
    prior: Array,
    actual_effects: Array,
    changed: Array,
    include_unchanged: bool,
    squared_errors: Array,
    effect_unit: Array,
) -> Array:
    """Apply Eq. 2: blame a changed element if another action would have had a different effect.

    `outputs` has shape (tokens, actions, 2, elements), with the action taken at index 0. Returns
    (tokens, elements) of `PREDICTION`: zero for unchanged elements, unless `include_unchanged`.
    """
    token_count, action_count, _, element_count = outputs.shape
    predictions = np.zeros((token_count, element_count), PREDICTION)
    table = np.empty((5, element_count), np.float32)
    effect_sums, probability_sums, distances, minima = table[0], table[1], table[2], table[3]
    taken_probabilities, prior_odds = table[4], prior[1]
    for token in range(token_count):
        taken_effects = outputs[token, 0, 0]
        for element in range(element_count):
            taken_probabilities[element] = _sigmoid(
                outputs[token, 0, 1, element] + prior[1, element]
            )
            effect_sums[element] = probability_sums[element] = distances[element] = 0
            minima[element] = 1
        for action in range(1, action_count):
            effects, log_odds = outputs[token, action, 0], outputs[token, action, 1]
            for element in range(element_count):
                alternative = _sigmoid(log_odds[element] + prior_odds[element])
                effect_sums[element] += effects[element]
                probability_sums[element] += alternative
                distances[element] += abs(effects[element] - taken_effects[element])
                distances[element] += abs(alternative - taken_probabilities[element])
                minima[element] = min(minima[element], alternative)
        for element in range(element_count):
            if not (include_unchanged or changed[token, element]):
                continue
            effect = taken_effects[element] + prior[0, element]
            normal = effect_sums[element] / (action_count - 1) + prior[0, element]
            probability, min_probability = taken_probabilities[element], minima[element]
            normal_probability = probability_sums[element] / (action_count - 1)
            floored = probability + _PROBABILITY_FLOOR
            is_avoidable = min_probability + _PROBABILITY_FLOOR < _AVOIDABLE_RATIO * floored
            # An element that changes under every action, such as a velocity, can still be blamed.
            threshold = min(max(np.sqrt(squared_errors[element]), _MIN_THRESHOLD), _MAX_THRESHOLD)
            depends_on_action = distances[element] / (action_count - 1) > threshold
            prediction, actual = predictions[token, element], actual_effects[token, element]
            prediction["blamed"] = changed[token, element] and (is_avoidable or depends_on_action)
            prediction["effect"] = effect * effect_unit[element]
            prediction["normal"] = normal * effect_unit[element]
            prediction["probability"] = probability
            error_reduction = (actual - normal) ** 2 - (actual - effect) ** 2
            variance = max(squared_errors[element], threshold**2)
            log_ratio = np.log(floored / (normal_probability + _PROBABILITY_FLOOR))
            prediction["gain"] = log_ratio + error_reduction / (2 * variance)
    return predictions


@jit
def _sigmoid(x: np.float32) -> np.float32:
    """Accurate to 1e-5. Unlike a call of exp, a polynomial lets the caller's loop be vectorized."""
    one, y = np.float32(1), min(max(-x, np.float32(-32)), np.float32(32)) / np.float32(64)
    power = one + y * (
        one + y * (np.float32(1 / 2) + y * (np.float32(1 / 6) + y * np.float32(1 / 24)))
    )
    for _ in range(6):  # exp(-x) = exp(y) ** 64
        power *= power
    return one / (one + power)
