"""Pixel F1 of masks against ground truth (section 4.1 of the CEN paper)."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from effectwrap.core.types import Action, Array
from effectwrap.evaluation.masks.ground_truth import Example
from effectwrap.exploration.bonus import Bonus
from effectwrap.wrappers.stack.traversal import AnyEnv, get_components

MaskFunction = Callable[[Array, Action, Array], Array]
"""Maps (observation, action, next observation) to a boolean mask of one frame."""


@dataclass(frozen=True)
class MaskScore:
    """Scores pooled over all pixels of all steps. A ratio with a zero denominator is NaN."""

    f1: float
    precision: float
    recall: float
    every_changed_pixel: float
    """The F1 of blaming the agent for every change, on the same steps."""
    steps: int


def get_bonus(model: AnyEnv) -> Bonus:
    """Return `model` if it is the result of `fit_cen`, or else the bonus in its wrapper stack."""
    for component in get_components(model):
        if isinstance(component, Bonus):
            return component
    raise ValueError(f"model must have a ControlledEffectBonus or come from fit_cen, not {model}.")


def mask_f1(model: AnyEnv | MaskFunction, examples: Iterable[Example]) -> dict[str, MaskScore]:
    """Score a model's masks against each of the examples' true masks.

    Each entity of a grid world is also scored on the steps in which it changed. Other entities'
    pixels are then excluded, so that a large entity cannot outweigh errors on a small one.

    Args:
        model: The result of `fit_cen`, an env with `ControlledEffectBonus`, or a function from
            (observation, action, next observation) to a boolean mask.
        examples: The output of `ground_truth`.

    Raises:
        ValueError: A mask is not boolean, or does not have the shape of a frame.

    Examples:
        >>> from effectwrap import make
        >>> from effectwrap.evaluation import ground_truth
        >>> examples = ground_truth(make("KeyDoor", spiders=0), 20)
        >>> mask_f1(lambda before, _, after: before != after, examples)["controlled"].f1
        1.0
    """
    predict = model if callable(model) else partial(_predict_mask, get_bonus(model))
    counts: dict[str, Array] = defaultdict(lambda: np.zeros(6, np.int64))
    for example in examples:
        mask = np.asarray(predict(example.observation, example.action, example.next_observation))
        if mask.shape != example.changed.shape or mask.dtype != bool:
            raise ValueError(
                f"A mask must be boolean with shape {example.changed.shape}, not {mask.dtype} "
                f"with shape {mask.shape}. Score the model on the env that it was trained on."
            )
        predicted, changed = _merge_channels(mask), _merge_channels(example.changed)
        for name, truth in example.masks.items():
            counts[name] += _count_pixels(predicted, changed, _merge_channels(truth))
        controlled = _merge_channels(example.masks["controlled"])
        for name, truth in example.entities.items():
            if truth.any():
                entity = _merge_channels(truth)
                included = entity | ~controlled
                counts[name] += _count_pixels(predicted & included, changed & included, entity)
    return {name: _compute_score(totals) for name, totals in counts.items()}


def _predict_mask(bonus: Bonus, *transition: Any) -> Any:
    return bonus.layout.write(
        [mask[0] for mask in bonus.compute_masks(bonus.build_transition(*transition))]
    )


def _merge_channels(mask: Array) -> Array:
    """Reduce an RGB mask to one value per pixel, which is true if any channel is."""
    return np.asarray(mask.any(-1)) if mask.ndim == 3 and mask.shape[-1] == 3 else mask


def _count_pixels(predicted: Array, changed: Array, truth: Array) -> list[int]:
    masks = truth, predicted, predicted & truth, changed, changed & truth
    return [*(int(np.count_nonzero(mask)) for mask in masks), 1]


def _compute_score(totals: Array) -> MaskScore:
    """Convert the sum over steps of `_count_pixels` to ratios."""
    actual, predicted, correct, changed, changed_correct, step_count = totals.tolist()
    numerators = [2 * correct, correct, correct, 2 * changed_correct]
    denominators = [predicted + actual, predicted, actual, changed + actual]
    with np.errstate(invalid="ignore"):
        f1, precision, recall, baseline_f1 = np.divide(numerators, denominators).tolist()
    return MaskScore(f1, precision, recall, baseline_f1, step_count)
