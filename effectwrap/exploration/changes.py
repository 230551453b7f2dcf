"""Finds and hashes the elements that a step changed, so that later stages skip the others."""

from collections.abc import Sequence

import numpy as np

from effectwrap.cen.image_view import ImageView
from effectwrap.cen.noise import find_changed_indices
from effectwrap.cen.views import View
from effectwrap.core.types import Array
from effectwrap.exploration.hashing import combine_hash
from effectwrap.training.jit import jit

MAX_SYMBOLS = 64
BINS_PER_STD = 4
BACKGROUND_VOTES = 4
"""A new background's vote count. One batch of resets casts at most twice as many votes."""

CHANGE = np.dtype(
    [
        ("row", "i8"),  # the index of its transition in the batch
        ("element", "i8"),  # its index among all the observation's elements
        ("before", "f8"),
        ("after", "f8"),
        ("value", "i8"),  # a hash of the element and its new value, after any binning
        ("event", "i8"),  # a hash of `value` and the action, which a continuous-tone image omits
        ("patch", "i4"),  # the index of its patch, among those of all parts
        ("patch_mean", "i4"),  # in a continuous-tone image, its (patch, channel) index; else -1
        ("intensity", "f4"),  # in a continuous-tone image, (after - background) / peak
        ("is_background", "?"),
    ],
    align=True,
)
Changes = Array
"""A `CHANGE` for each changed element in a batch of transitions, part by part."""


class Elements:
    """Indexes the values of all parts as one flat list, and discretizes them.

    A *feature* is a vector's dimension or an image's channel. Its values are exact symbols until
    it has taken more than `MAX_SYMBOLS` of them, and are binned from then on.
    """

    def __init__(self, views: Sequence[View]) -> None:
        self._views = views
        self.starts = np.cumsum([0, *(len(view.locations) for view in views)]).tolist()
        """The index of each part's first element, followed by the total element count."""
        self._patch_starts = np.cumsum([0, *(view.patch_count for view in views)]).tolist()
        sizes = [view.scene_size * isinstance(view, ImageView) for view in views]
        *self._mean_starts, self.patch_mean_count = np.cumsum([0, *sizes]).tolist()
        """The number of (patch, channel) pairs in all images."""
        self.background = np.zeros(self.starts[-1] + 1)
        """An episode's first frame, followed by its vote count, which is 0 until it is set."""
        self._previous_start: Array | None = None
        self.symbols = [np.zeros((len(view.feature_stds), MAX_SYMBOLS + 2)) for view in views]
        """Per part and feature: the symbol count, the symbols, and their peak magnitude."""

    def find_changes(
        self, before: Sequence[Array], after: Sequence[Array], actions: Array, *, learn: bool
    ) -> Changes:
        """Return the elements that differ between two batches, each a list of parts' frames."""
        part_changes = []
        for index, view in enumerate(self._views):
            old = np.ascontiguousarray(before[index]).reshape(len(actions), -1)
            new = np.ascontiguousarray(after[index]).reshape(len(actions), -1)
            part_changes.append(_find_differences(old, new, self.starts[index], view.tolerance))
            self.annotate_changes(index, part_changes[-1], actions, learn=learn)
        return part_changes[0] if len(part_changes) == 1 else np.concatenate(part_changes)

    def annotate_changes(self, part: int, changes: Changes, actions: Array, *, learn: bool) -> None:
        """Compute the other fields of one part's `changes` from `row`, `element` and `after`."""
        view = self._views[part]
        first_mean = self._mean_starts[part] if isinstance(view, ImageView) else -1
        starts = self.starts[part], self._patch_starts[part], first_mean
        tables = self.background, self.symbols[part], view.locations
        moments = view.feature_means, view.bin_scales
        _annotate_changes(changes, actions, starts, *tables, *moments, learn)

    def find_foreground(self, frames: Sequence[Array]) -> Changes:
        """Return the elements of a batch of `frames` that differ from the background."""
        before = [
            self.background[None, start:end].astype(part.dtype).repeat(len(part), 0)
            for start, end, part in zip(self.starts, self.starts[1:], frames, strict=False)
        ]
        return self.find_changes(before, frames, np.zeros(len(frames[0]), np.int64), learn=False)

    def update_background(self, frames: Sequence[Array]) -> bool:
        """Let episodes' first `frames` vote on the background. At 0 votes, replace it: return True.

        A frame votes against if it differs from the background in over twice as many elements as
        from the previous episode's first frame.
        """
        for row in range(min(len(frames[0]), 2 * BACKGROUND_VOTES)):
            start = np.concatenate([part[row].ravel() for part in frames])
            previous, self._previous_start = self._previous_start, start
            if previous is not None and self.has_background:
                typical_count = np.count_nonzero(start != previous) or 1
                is_outlier = np.count_nonzero(start != self.background[:-1]) > 2 * typical_count
                self.background[-1] += -1 if is_outlier else 1
            if not self.has_background:
                self.background[:-1], self.background[-1] = start, BACKGROUND_VOTES
                self._previous_start = None
                return True  # the other envs may start with the same outlier, so they do not vote
        return False

    @property
    def has_background(self) -> bool:
        """Whether some first frame has become the background."""
        return bool(self.background[-1])

    def has_continuous_tone(self) -> bool:
        """Return whether some image channel has taken more than `MAX_SYMBOLS` values."""
        return any(
            isinstance(view, ImageView) and symbols[:, 0].max() > MAX_SYMBOLS
            for view, symbols in zip(self._views, self.symbols, strict=True)
        )

    def get_arrays(self) -> dict[str, Array]:
        """Return references to the arrays that a checkpoint stores."""
        symbols = {f"symbols.{index}": array for index, array in enumerate(self.symbols)}
        return {"background": self.background, **symbols}


@jit
def _find_differences(before: Array, after: Array, start: int, tolerance: float) -> Changes:
    indices, count = np.empty(after.shape[1], np.int64), 0
    for row in range(len(after)):
        count += find_changed_indices(before[row], after[row], tolerance, indices)
    changes, count = np.empty(count, CHANGE), 0
    for row in range(len(after)):
        for index in indices[: find_changed_indices(before[row], after[row], tolerance, indices)]:
            change, count = changes[count], count + 1
            change["row"], change["element"] = row, start + index
            change["before"], change["after"] = before[row, index], after[row, index]
    return changes


@jit
def _annotate_changes(
    changes: Changes,
    actions: Array,
    starts: tuple[int, int, int],
    background: Array,
    symbols: Array,
    locations: Array,
    means: Array,
    stds: Array,
    learn: bool,
) -> None:
    start, first_patch, first_mean = starts
    for change in changes:
        feature = (change["element"] - start) % len(stds)
        value, baseline, table = change["after"], background[change["element"]], symbols[feature]
        patch = locations[change["element"] - start, 0]
        change["patch"], change["patch_mean"] = first_patch + patch, -1
        if learn and table[0] <= MAX_SYMBOLS:
            slot = 1
            while slot <= table[0] and table[slot] != value:
                slot += 1
            table[0], table[slot] = max(table[0], slot), value
            if slot > MAX_SYMBOLS:  # the unit of `intensity`, which must stay fixed
                table[slot] = np.abs(table[1:]).max()
        if table[0] > MAX_SYMBOLS:
            if first_mean >= 0:
                change["patch_mean"] = first_mean + patch * len(stds) + feature
                change["intensity"] = (value - baseline) / (table[-1] or 1)
            # Bins widen with distance, so that a drifting value visits few of them. Widths are
            # powers of two, so that the grids are nested and counts stay valid as `std` grows.
            # The distance is to the nearer reference, because the first frame may be an outlier.
            distance = min(abs(value - baseline), abs(value - means[feature]))
            std = max(stds[feature], distance / BINS_PER_STD)
            width = 2.0 ** np.rint(np.log2(std / BINS_PER_STD))
            value, baseline = np.rint(value / width) * width, np.rint(baseline / width) * width
        bits = np.float64(value + 0.0).view(np.int64)  # adding 0.0 converts -0.0 to 0.0
        change["value"] = combine_hash(change["element"] + 1, bits)
        # Even in a visited place, some (camera pose, action) pairs are rare, so omit the action.
        action = actions[change["row"]] if change["patch_mean"] < 0 else 0
        change["event"] = combine_hash(change["value"], action)
        change["is_background"] = value == baseline
