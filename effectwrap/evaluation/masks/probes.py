"""Attribute probes (section 4.2 of the CEN paper): classifiers on masked effects."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from effectwrap.core.types import Array, Indices
from effectwrap.training.torch_scope import build_seeded_network, enable_gradients

_SPLIT_FRACTIONS = (0.7, 0.9)  # where the training and validation sets end
_HIDDEN_SIZE, _BATCH_SIZE, _EPOCH_COUNT, _LEARNING_RATE = 64, 256, 6, 5e-3
_MIN_SAMPLES = 20
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class SparseEffect:
    """The non-zero pixels of a masked effect. Each pixel has one index per sign."""

    indices: Indices
    sizes: Array

    @classmethod
    def of(cls, effect: Array, mask: Array) -> "SparseEffect":
        """Build from a (height, width, channels) effect and mask; channels are summed."""
        elements = np.flatnonzero(mask)
        pixels, pixel_indices = np.unique(elements // mask.shape[-1], return_inverse=True)
        values = np.bincount(pixel_indices, effect.ravel()[elements], len(pixels))
        return cls((2 * pixels + (values > 0)).astype(np.int32), np.abs(values).astype(np.float32))


class _Probe(nn.Module):
    """An MLP whose first layer reads only the non-zero pixels."""

    def __init__(self, input_size: int, class_count: int) -> None:
        super().__init__()
        self.pixels = nn.EmbeddingBag(input_size, _HIDDEN_SIZE, mode="sum")
        nn.init.normal_(self.pixels.weight, std=0.02)
        self.head = nn.Sequential(
            nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE), nn.ReLU(), nn.Linear(_HIDDEN_SIZE, class_count)
        )

    def forward(self, effects: Sequence[SparseEffect], scale: float) -> Tensor:
        offsets = np.cumsum([0] + [len(effect.indices) for effect in effects[:-1]], dtype=np.int32)
        indices = np.concatenate([effect.indices for effect in effects])
        sizes = np.concatenate([effect.sizes for effect in effects]) / scale
        sums = self.pixels(*map(torch.from_numpy, (indices, offsets, sizes)))
        logits: Tensor = self.head(sums.relu())
        return logits


def probe_f1(
    effects: Sequence[SparseEffect], labels: Sequence[int] | Array, seed: int = 0
) -> float:
    """Return the test macro F1 of a classifier from `effects` to `labels`, on a 70/20/10 split.

    Args:
        effects: Each step's masked effect.
        labels: Each step's class. Balance the classes first.
        seed: Seeds the split and the classifier.

    Raises:
        ValueError: There are fewer than 20 effects, or not one label for each.

    Examples:
        >>> effects = [SparseEffect(np.int32([i % 2]), np.float32([1])) for i in range(2000)]
        >>> probe_f1(effects, [i % 2 for i in range(2000)])
        1.0
    """
    if len(effects) != len(labels) or len(effects) < _MIN_SAMPLES:
        raise ValueError(
            f"effects and labels must have the same length, at least {_MIN_SAMPLES}, not "
            f"{len(effects)} and {len(labels)}."
        )
    rng = np.random.default_rng(seed)
    classes, targets = np.unique(labels, return_inverse=True)
    boundaries = [int(fraction * len(effects)) for fraction in _SPLIT_FRACTIONS]
    train, validation, test = np.split(rng.permutation(len(effects)), boundaries)
    input_size = 1 + max(int(effect.indices.max(initial=0)) for effect in effects)
    scale = float(np.mean([effect.sizes.max(initial=0) for effect in effects])) or 1.0
    probe = build_seeded_network(lambda: _Probe(input_size, len(classes)), seed, _CPU)
    optimizer = torch.optim.Adam(probe.parameters(), _LEARNING_RATE, fused=True)

    def compute_logits(rows: Array) -> Tensor:
        return probe.forward([effects[row] for row in rows], scale)

    @torch.no_grad()
    def compute_f1(rows: Array) -> float:
        return compute_macro_f1(compute_logits(rows).argmax(1).numpy(), targets[rows])

    scores = []
    with enable_gradients(_CPU):
        for _ in range(_EPOCH_COUNT):
            for rows in np.array_split(rng.permutation(train), math.ceil(len(train) / _BATCH_SIZE)):
                optimizer.zero_grad()
                cross_entropy(compute_logits(rows), torch.from_numpy(targets[rows])).backward()
                optimizer.step()
            scores.append((compute_f1(validation), compute_f1(test)))
    return max(scores, key=lambda pair: pair[0])[1]  # at the epoch with the best validation F1


def compute_macro_f1(predicted: Array, actual: Array) -> float:
    """Return the mean F1 over the classes that occur in `predicted` or `actual`.

    >>> compute_macro_f1(np.array([0, 0, 0, 0]), np.array([0, 1, 1, 1]))
    0.2
    """
    classes = np.union1d(predicted, actual)[:, None]
    is_predicted, is_actual = predicted == classes, actual == classes
    return float(
        np.mean(2 * (is_predicted & is_actual).sum(1) / (is_predicted.sum(1) + is_actual.sum(1)))
    )
