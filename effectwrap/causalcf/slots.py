"""Converts any observation to flat features, and those to K normalized slots of D features."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from effectwrap.core.types import Array, Frames
from effectwrap.spaces.layout import Layout
from effectwrap.spaces.parts import MISSING_INDEX
from effectwrap.training.numpy_backend import Values, get_array_namespace
from effectwrap.training.statistics import CLIP_LIMIT, FeatureScales

MAX_SLOTS = 64
_MIN_CHANGE_RATE = 0.8  # of steps; below 1, since frames may also repeat in training
_FEATURES_PER_IMAGE = 128  # approximate, and independent of the resolution
_FREQUENCY_COUNT_RANGE = (3, 8)  # per image axis


class SlotAdapter:
    """One slot for each part of the observation, or for each declared group of features.

    If the env declares its objects, `is_homogeneous` is true: each has the same features in the
    same order, so one set of weights and statistics applies to any number of them.
    """

    def __init__(self, layout: Layout, groups: Sequence[Sequence[int]] | None) -> None:
        self._bases = [_build_bases(p.shape) if p.kind == "image" else None for p in layout.parts]
        sizes = [
            len(bases[0]) * len(bases[1]) * part.shape[2] if bases else part.shape[0]
            for part, bases in zip(layout.parts, self._bases, strict=True)
        ]
        self.size, self._parts = sum(sizes), layout.parts
        self.dtype = np.result_type(np.float32, *(part.dtype for part in layout.parts))
        objects = layout.wrapping.objects
        is_vector = len(layout.parts) == 1 and layout.parts[0].kind == "vector"
        # An inner wrapper may have changed the observation, so that `objects` does not match it.
        covered = {index for slot in objects or () for index in slot} - {MISSING_INDEX}
        self.is_homogeneous = groups is None and is_vector and covered == set(range(self.size))
        groups = objects if self.is_homogeneous else groups
        if groups is None:
            ends = np.cumsum(sizes).tolist()
            groups = [range(end - size, end) for size, end in zip(sizes, ends, strict=True)]
        elif not is_vector:
            raise ValueError(f"slots applies only to a flat Box, got {layout.space}. Omit slots.")
        elif (max_index := max(map(max, groups))) >= self.size:
            raise ValueError(
                f"slots contains index {max_index}, but the observation has {self.size} features. "
                f"Use indices from 0 to {self.size - 1}."
            )
        else:
            unassigned = sorted(set(range(self.size)).difference(*groups))
            groups = [*groups, unassigned] if unassigned else groups
        if len(groups) > MAX_SLOTS:
            raise ValueError(
                f"The observation has {len(groups)} slots, expected at most {MAX_SLOTS}. "
                "Pass fewer groups in slots, or flatten the observation."
            )
        self.index = np.zeros((len(groups), max(map(len, groups))), np.int64)
        self.feature_mask = np.zeros(self.index.shape, np.float32)
        for slot, group in enumerate(groups):
            self.index[slot, : len(group)] = group
            self.feature_mask[slot, : len(group)] = np.not_equal(group, MISSING_INDEX)

    def extract_features(
        self, observations: Frames, convert: Callable[[Array], Values] = np.asarray
    ) -> Values:
        """Return the (batch, size) features of each observation's latest frame."""
        xp, columns = get_array_namespace(observations[0]), []
        for frames, bases in zip(observations, self._bases, strict=True):
            frame = frames[:, -1]
            if bases:
                vertical, horizontal = map(convert, bases)
                bands = vertical @ xp.asarray(frame.reshape(*frame.shape[:2], -1), dtype=xp.float32)
                frame = horizontal @ bands.reshape(len(frame), len(vertical), *frame.shape[2:])
            columns.append(frame.reshape(len(frame), -1))
        return xp.concatenate(columns, 1)

    def get_feature_labels(self) -> list[str]:
        """Return a label for each feature that names its source in the observation."""
        labels = []
        for part, bases in zip(self._parts, self._bases, strict=True):
            if bases:
                indices = np.ndindex(*map(len, bases), part.shape[2])
                labels += [f"{part.label}, cosine {y}, {x} of channel {c}" for y, x, c in indices]
            else:
                labels += [f"{part.label}[{index}]" for index in range(part.shape[0])]
        return labels

    def to_slots(self, features: Array) -> Array:
        """Map (..., size) to (..., K, D), padded with zeros."""
        slots: Array = features[..., self.index] * self.feature_mask
        return slots

    def from_slots(self, slots: Array) -> Array:
        """Map (..., K, D) to (..., size). A feature in several slots is averaged."""
        mask = self.feature_mask > 0
        features = np.zeros((self.size, *slots.shape[:-2]))
        np.add.at(features, self.index[mask], np.moveaxis(slots[..., mask], -1, 0))
        averaged: Array = np.moveaxis(features, 0, -1) / np.bincount(self.index[mask])
        return averaged


class SlotNormalizer:
    """A snapshot of `scales`, applied to slots. A slot's padding is always zero."""

    def __init__(
        self,
        adapter: SlotAdapter,
        scales: FeatureScales,
        convert: Callable[[Array], Values] = np.array,
    ) -> None:
        self._index, self._mean = convert(adapter.index), convert(scales.mean)
        self._inverse_std = convert(adapter.feature_mask / scales.std)
        self._inverse_rms_change = convert(adapter.feature_mask / scales.rms_change)
        self.expects_change = bool(scales.change_rate.max() > _MIN_CHANGE_RATE)
        """Whether an exactly repeated frame is a stale one, and not a step with no effect."""

    def normalize_states(self, features: Values) -> Values:
        """Map (..., features) to (..., K, D), with zero mean and unit standard deviation."""
        return clip_values((features[..., self._index] - self._mean) * self._inverse_std)

    def scale_changes(self, differences: Values) -> Values:
        """Map (..., features) to (..., K, D), in units of each feature's RMS change per step."""
        return differences[..., self._index] * self._inverse_rms_change


def clip_values(values: Values) -> Values:
    """Clip normalized values, and cast them to float32."""
    if isinstance(values, np.ndarray):  # `np.clip` is several times slower
        return np.minimum(np.maximum(values, -CLIP_LIMIT), CLIP_LIMIT).astype(np.float32)
    return values.clip(-CLIP_LIMIT, CLIP_LIMIT).float()


def _build_bases(shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return low-frequency DCT bases, which unlike average pooling detect a one-pixel shift."""
    height, width, channels = shape
    count = int(np.clip(math.isqrt(_FEATURES_PER_IMAGE // channels), *_FREQUENCY_COUNT_RANGE))

    def build_basis(length: int) -> Array:
        angles = np.outer(np.arange(min(count, length)), np.arange(length) + 0.5) * np.pi / length
        cosines: Array = (np.cos(angles) / length).astype(np.float32)
        return cosines

    return build_basis(height), build_basis(width)
