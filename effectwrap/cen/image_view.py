"""An image as a grid of patches, each with a full-resolution window and a coarse neighborhood."""

import math

import numpy as np

from effectwrap.cen import patching
from effectwrap.cen.noise import SensorNoise
from effectwrap.cen.views import MAX_SCALE_RATIO, FrameStore, TokenBatch, Tokens, View
from effectwrap.core.types import Array, Indices
from effectwrap.spaces.parts import Part
from effectwrap.training.statistics import RunningMean

_MAX_GRID_SIZE = 21  # patches on the longer side: 4 pixels each at 84x84, 1 cell on a small grid
_COARSE_RADIUS = 4  # patches on each side whose means are in a token's context
_NEAR_RADIUS = 2  # patches around a recent change that another action might have affected
_SCENE_STD = 0.25  # of the normalized patch means about the background
_WINDOW_GAIN = 2.0  # the normalized value of a channel's peak
_BLAME_PENALTY_WEIGHT = 0.001  # low, because few of the penalized patches depend on the action
_MAX_PATCH_WEIGHT = 16  # a patch that rarely changes is not learned without upweighting
_STATIC_PATCH_WEIGHT = 0.1  # for a patch that has never changed
_TOKENS_PER_TRANSITION = (1.5, 1.25, 0.25)  # by stratum: changed, near a change, far from any
_STATISTICS_BATCH_SIZE = 8  # whole frames are expensive, and the means span many updates


class ImageView(View):
    """Stores each frame with a mask of the changed patches."""

    def __init__(self, part: Part) -> None:
        if part.has_ambiguous_channels:
            raise ValueError(
                f"The {part.label} has shape {part.space_shape}, in which the first or the last "
                "axis of a frame could be its channels. Pass channels='first' or channels='last'."
            )
        self._height, self._width, self.channels = part.shape
        self._history = part.history
        self._patch_size = size = math.ceil(max(self._height, self._width) / _MAX_GRID_SIZE)
        self.grid = rows, columns = math.ceil(self._height / size), math.ceil(self._width / size)
        self._padding = max(size, 2)
        self._window_size = size + 2 * self._padding
        (row, column), (y, x) = np.divmod(np.indices((self._height, self._width)), size)
        element = (y * size + x)[..., None] * self.channels + np.arange(self.channels)
        patch = np.broadcast_to((row * columns + column)[..., None], element.shape)
        self.locations = np.stack([patch, element], -1).reshape(-1, 2).astype(np.int32)

        self.patch_count = rows * columns
        self.element_count = size * size * self.channels
        self.scene_size = self.patch_count * self.channels
        self._coarse_size = 2 * _COARSE_RADIUS + 1 if size > 1 else 0
        context_pixels = part.history * self._window_size**2 + self._coarse_size**2
        self.context_size = context_pixels * self.channels
        self.fields = {"frame": (part.shape, part.dtype), "changed": (self.grid, bool)}
        # The space's bounds are unreliable: MiniGrid declares 0..255 and uses 0..10.
        self._peak = np.zeros(self.channels, np.float32)
        self.feature_means = np.zeros(self.channels)
        self._background = RunningMean((*self.grid, self.channels))
        self._change_rate = RunningMean((self.patch_count,))
        self._scene_variance = RunningMean()
        self._squared_change = RunningMean()
        self._noise = SensorNoise()
        self.update_normalization()

    @property
    def channel_range(self) -> Array:
        """The largest magnitude observed in each channel, or 1 where that is 0."""
        return np.where(self._peak > 0, self._peak, np.float32(1))

    def measure_noise(self, before: Array, after: Array) -> None:
        self._noise.update(before[:, -1], after[:, -1])
        self.tolerance = self._noise.tolerance.item()

    def preprocess_frames(self, frames: Array, previous: Array) -> FrameStore:
        return {"frame": frames, "changed": self._find_changed_patches(previous, frames)}

    def find_changed_tokens(self, before: Array, after: Array) -> Tokens:
        changed = self._find_changed_patches(before, after).reshape(-1, self.patch_count)
        return Tokens(*np.array(changed.nonzero()))

    def _find_changed_patches(self, before: Array, after: Array) -> Array:
        before, after = np.ascontiguousarray(before), np.ascontiguousarray(after)
        return patching.find_changed_patches(before, after, self._patch_size, self.tolerance)

    def sample_tokens(
        self, store: FrameStore, sequences: Indices, rng: np.random.Generator
    ) -> tuple[Tokens, Array]:
        history = store["changed"][sequences]
        changed = history[:, -1]
        near = _dilate_masks(history.max(1), _NEAR_RADIUS)
        strata, patch_weights = (changed, near & ~changed, ~near), self._compute_patch_weights()
        samples, weights = [], []
        for stratum, rate in zip(strata, _TOKENS_PER_TRANSITION, strict=True):
            candidates = np.flatnonzero(stratum)
            if len(candidates):
                cumulative = np.cumsum(patch_weights[candidates % self.patch_count])
                sample_count = min(len(candidates), math.ceil(rate * len(sequences)))
                stride = cumulative[-1] / sample_count
                points = (np.arange(sample_count) + rng.random()) * stride
                samples.append(candidates[np.searchsorted(cumulative[:-1], points)])
                weights.append(np.full(sample_count, stride))
        total_weight = max(changed.sum(0).ravel() @ patch_weights, len(sequences))
        tokens = Tokens(*np.divmod(np.concatenate(samples), self.patch_count))
        return tokens, (np.concatenate(weights) / total_weight).astype(np.float32)

    def _compute_patch_weights(self) -> Array:
        """Return each patch's weight in the loss, which is higher where changes are rarer.

        The weights are independent of the action and its outcome, so the optimum is unchanged.
        """
        rate = self._change_rate.mean
        mean_rate = np.square(rate).sum() / max(rate.sum(), 1e-12)  # averaged over changes
        rarity = (mean_rate / np.maximum(rate, 1e-12)).clip(1, _MAX_PATCH_WEIGHT)
        return np.where(rate > 0, rarity, _STATIC_PATCH_WEIGHT)

    def update_statistics(self, store: FrameStore, sequences: Indices) -> None:
        self._change_rate.update(store["changed"][sequences[:, -1]].sum(0).ravel(), len(sequences))
        subset = sequences[:_STATISTICS_BATCH_SIZE]
        before, after = store["frame"][subset[:, -2]], store["frame"][subset[:, -1]]
        by_channel = np.ascontiguousarray(after.reshape(-1, self.channels).T)
        np.maximum(self._peak, np.abs(by_channel).max(1), out=self._peak)
        indices = np.flatnonzero(before != after)
        changes = after.ravel()[indices].astype(float) - before.ravel()[indices]
        is_signal = np.abs(changes) > self.tolerance
        changes = changes[is_signal] / self.channel_range[indices[is_signal] % self.channels]
        self._squared_change.update(np.square(changes).sum(), len(changes))
        pooled = patching.pool_patches(store["frame"], subset[:, -1].copy(), self._patch_size)
        self._background.update(pooled.sum(0, dtype=np.float64), len(subset))
        deviations = (pooled - self._background.mean) / self.channel_range
        self._scene_variance.update(np.square(deviations).sum(), deviations.size)
        self.update_normalization()

    def reset_stale_statistics(self, store: FrameStore, sequences: Indices) -> bool:
        frames = store["frame"][sequences[:, -1]]
        peak = np.abs(frames).max(0).reshape(-1, self.channels).max(0).astype(np.float32)
        is_stale = (peak > 0) & (self._peak > MAX_SCALE_RATIO * peak)
        if is_stale.any():
            self._peak[is_stale] = peak[is_stale]
            for mean in (self._background, self._scene_variance, self._squared_change):
                mean.reset()
        return bool(is_stale.any())

    def gather_batch(self, store: FrameStore, sequences: Indices, tokens: Tokens) -> TokenBatch:
        pooled = patching.pool_patches(store["frame"], sequences[:, -2].copy(), self._patch_size)
        scene = patching.normalize_scenes(pooled, self._background.mean, self._scene_gains)
        context, effect, changed = patching.extract_patches(
            store["frame"],
            np.ascontiguousarray(sequences[:, -self._history - 1 :]),
            tokens.batch_index,
            tokens.patch,
            scene.reshape(pooled.shape),
            self._window_gains,
            self._effect_gain,
            self.tolerance,
            (self._patch_size, self._padding, self._coarse_size),
        )
        return TokenBatch(scene, context, effect, changed)

    def update_normalization(self) -> None:
        self.tolerance = self._noise.tolerance.item()
        gains, rms_change = 1 / self.channel_range, math.sqrt(self._squared_change.mean) or 1.0
        scene_gain = _SCENE_STD / math.sqrt(self._scene_variance.mean + 1e-5)
        self._scene_gains = np.tile(scene_gain * gains, self.patch_count)
        self._window_gains = np.tile(_WINDOW_GAIN * gains, self._window_size)
        self._effect_gain = 1 / (_WINDOW_GAIN * rms_change)
        ranges = self.channel_range.astype(float)
        self.feature_stds = self.bin_scales = ranges / 2
        self.effect_unit = np.tile(ranges * rms_change, self._patch_size**2)

    def compute_loss_weights(self, errors: Array) -> tuple[Array, Array]:
        # Uniform: the same element of a patch shows the agent in some steps and noise in others.
        return np.ones_like(errors), np.full_like(errors, _BLAME_PENALTY_WEIGHT)

    def scatter_values(self, values: Array, tokens: Tokens, count: int) -> Array:
        (rows, columns), size = self.grid, self._patch_size
        patches = np.zeros((count, rows, size, columns, size, self.channels), values.dtype)
        row, column = np.divmod(tokens.patch, columns)
        patches[tokens.batch_index, row, :, column] = values.reshape(-1, size, size, self.channels)
        frames = patches.reshape(count, rows * size, columns * size, self.channels)
        return frames[:, : self._height, : self._width]

    def get_statistics(self, prefix: str) -> dict[str, Array]:
        return {
            f"{prefix}.peak": self._peak,
            **self._noise.get_statistics(f"{prefix}.noise"),
            **self._background.get_arrays(f"{prefix}.background"),
            **self._change_rate.get_arrays(f"{prefix}.change_rate"),
            **self._scene_variance.get_arrays(f"{prefix}.scene_variance"),
            **self._squared_change.get_arrays(f"{prefix}.squared_change"),
        }


def _dilate_masks(masks: Array, radius: int) -> Array:
    """Dilate (batch, rows, columns) masks. NumPy buffers an operand that overlaps the output."""
    masks = masks.copy()
    for _ in range(radius):
        for oriented in (masks, masks.swapaxes(1, 2)):
            oriented[:, 1:] |= oriented[:, :-1]
            oriented[:, :-1] |= oriented[:, 1:]
    return masks
