"""A vector, or the one-hot code of a category, as a single patch."""

import numpy as np

from effectwrap.cen.views import MAX_SCALE_RATIO, FrameStore, TokenBatch, Tokens, View
from effectwrap.core.types import Array, Indices
from effectwrap.spaces.parts import Part
from effectwrap.training.jit import jit
from effectwrap.training.statistics import CLIP_LIMIT, FeatureScales

_BLAME_PENALTY_WEIGHT = 0.2
_CHANGE_RATE_EXPONENT = 0.75  # at 1, infrequent noise is blamed; at 0.5, the agent often is not
_MIN_ERROR = 0.02  # bounds a dimension's weight in Eq. 6, which is 1 / error
# A feature that crosses its range in a few steps, such as a velocity, needs no exploring. Fine bins
# would reward shaking in place, so it is binned as if it took this many steps to cross one std.
_STEPS_PER_SCALE, _MAX_BIN_FACTOR = 16, 8


class VectorView(View):
    """One token for each transition, whose context is the whole vector and its recent changes."""

    def __init__(self, part: Part) -> None:
        (size,) = part.shape
        self._history = part.history
        self.scales = FeatureScales(size)
        self._steps_per_scale = np.array(_STEPS_PER_SCALE, np.float32)  # saved with the counts
        self.patch_count = 1
        self.element_count = self.scene_size = size
        self.context_size = size * part.history
        self.fields = {"frame": (part.shape, part.dtype)}
        self.locations = np.column_stack([np.zeros(size), np.arange(size)]).astype(np.int32)
        self.update_normalization()

    def preprocess_frames(self, frames: Array, previous: Array) -> FrameStore:
        return {"frame": frames}

    def find_changed_tokens(self, before: Array, after: Array) -> Tokens:
        return self.get_all_tokens(len(after))

    def sample_tokens(
        self, store: FrameStore, sequences: Indices, rng: np.random.Generator
    ) -> tuple[Tokens, Array]:
        return self.get_all_tokens(len(sequences)), np.full(
            len(sequences), 1 / len(sequences), np.float32
        )

    def update_statistics(self, store: FrameStore, sequences: Indices) -> None:
        before, after = store["frame"][sequences[:, -2]], store["frame"][sequences[:, -1]]
        self.scales.update(before, after - before)
        self.update_normalization()

    def reset_stale_statistics(self, store: FrameStore, sequences: Indices) -> bool:
        before, after = store["frame"][sequences[:, -2]], store["frame"][sequences[:, -1]]
        (recent := FeatureScales(self.element_count)).update(before, after - before)
        # The floor is for a flag that has become rare: its std falls, but its change does not.
        recent_std = np.maximum(before.std(0), recent.rms_change)
        ratio = np.maximum(self.scales.std / recent_std, self.scales.rms_change / recent.rms_change)
        have_changed = (self.scales.change_rate > 0) & (recent.change_rate > 0)
        is_stale = have_changed & (ratio > MAX_SCALE_RATIO)
        self.scales.reset_features(is_stale)
        return bool(is_stale.any())

    def gather_batch(self, store: FrameStore, sequences: Indices, tokens: Tokens) -> TokenBatch:
        sequences = np.ascontiguousarray(sequences[:, -self._history - 1 :])
        units = self.scales.mean, self.feature_stds, self.effect_unit
        scene, *fields = _normalize_sequences(store["frame"], sequences, *units)
        if len(tokens.batch_index) < len(sequences):
            fields = [values[tokens.batch_index] for values in fields]
        return TokenBatch(scene, *fields)

    def update_normalization(self) -> None:
        self.feature_means, self.feature_stds = self.scales.mean, self.scales.std
        self.effect_unit = self.scales.rms_change
        self.bin_scales = (self._steps_per_scale * self.effect_unit).clip(
            self.feature_stds, _MAX_BIN_FACTOR * self.feature_stds
        )

    def compute_loss_weights(self, errors: Array) -> tuple[Array, Array]:
        # Weighting by 1 / error stops noisy dimensions from dominating. The penalty applies at
        # every step, so unless it scales with the change rate, a rare flag is never blamed.
        rate_factors = self.scales.change_rate.astype(np.float32) ** _CHANGE_RATE_EXPONENT
        return 1 / np.maximum(errors, _MIN_ERROR), _BLAME_PENALTY_WEIGHT * rate_factors

    def scatter_values(self, values: Array, tokens: Tokens, count: int) -> Array:
        return values

    def get_statistics(self, prefix: str) -> dict[str, Array]:
        return self.scales.get_arrays(prefix) | {f"{prefix}.steps_per_scale": self._steps_per_scale}


@jit
def _normalize_sequences(
    frames: Array, sequences: Indices, mean: Array, std: Array, effect_unit: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the fields of a `TokenBatch`. The context is the current frame, then past changes."""
    count, history, size = len(sequences), sequences.shape[1] - 1, len(mean)
    context = np.empty((count, history + 1, size), np.float32)
    changed = np.empty((count, size), np.bool_)
    for row, sequence in enumerate(sequences):
        for index in range(size):
            value = (frames[sequence[-2], index] - mean[index]) / std[index]
            context[row, 0, index] = min(max(value, -CLIP_LIMIT), CLIP_LIMIT)
            changed[row, index] = frames[sequence[-1], index] != frames[sequence[-2], index]
        for age in range(history):
            for index in range(size):
                change = frames[sequence[age + 1], index] - frames[sequence[age], index]
                context[row, age + 1, index] = min(
                    max(change / effect_unit[index], -CLIP_LIMIT), CLIP_LIMIT
                )
    past = context[:, :-1].copy().reshape(count, -1)
    return context[:, 0].copy(), past, context[:, -1].copy(), changed
