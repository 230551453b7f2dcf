"""Migrates the bonus's count tables of format 1, which were hashed by different keys.

A hash cannot be inverted, so this enumerates the values that each element may have taken, and
looks each one up under its old key.
"""

from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from effectwrap.cen.image_view import ImageView
from effectwrap.cen.vector_view import VectorView
from effectwrap.cen.views import View
from effectwrap.core.types import Array
from effectwrap.exploration.bonus import Bonus
from effectwrap.exploration.changes import BINS_PER_STD, CHANGE, MAX_SYMBOLS
from effectwrap.exploration.hashing import BUCKETS
from effectwrap.spaces.parts import Part

_BIN_RANGE = 10 * BINS_PER_STD  # bins on each side of a dimension's mean


def migrate_counts(old: dict[str, Array], bonus: Bonus) -> None:
    """Fill the zeroed tables of `bonus`, whose learner is loaded, from the `old` arrays."""
    learner, elements, new = bonus.learner, bonus.scorer.elements, bonus._get_extra_arrays()
    power = bonus.settings.event_power
    action_encoder, views, parts = learner.action_encoder, learner.views, learner.layout.parts
    actions = action_encoder.size if isinstance(action_encoder.space, spaces.Discrete) else 1
    events = new["counts.events"]
    for index, (view, part) in enumerate(zip(views, parts, strict=True)):
        start, symbols = elements.starts[index], elements.symbols[index]
        symbols[:, 0] = 0 if _is_symbolic(part) else MAX_SYMBOLS + 1
        if isinstance(view, VectorView):  # bins depend on the background, which is yet to be seen
            elements.background[start : start + view.element_count] = view.scales.mean
        for values, counts, credits in _enumerate_visits(old, index, part, view):
            (indices,) = counts.nonzero()
            changes = np.zeros(len(indices), CHANGE)
            changes["element"], changes["after"] = start + indices, values[indices]
            for action in range(actions):
                elements.annotate_changes(index, changes, np.array([action]), learn=False)
                np.add.at(events, changes["event"] % BUCKETS, counts[indices] / actions)
            new["attribution.records"][changes["value"] % BUCKETS] = np.c_[counts, credits][indices]
    # The table of state counts starts empty, so the mean novelty is recomputed from the events.
    new["novelty.mean"][()] = (events * (events + 1) ** -power).sum() / max(events.sum(), 1)
    new["novelty.weight"][()] = min(old["novelty.weight"], 1000)
    new["attribution.blamed_steps"][()] = old["novelty.weight"]


def _is_symbolic(part: Part) -> bool:
    """Whether this was a small grid of bytes, whose values were never rounded."""
    return part.kind == "image" and max(part.shape[:2]) <= 21 and part.dtype == np.uint8


def _enumerate_visits(
    arrays: dict[str, Array], index: int, part: Part, view: View
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield a candidate value, its count and its credit, for each element of one part."""
    indices, table = np.arange(len(view.locations)), 1 + 2 * index
    if isinstance(view, VectorView):
        exponents = np.rint(np.log2(view.feature_stds / BINS_PER_STD)).astype(np.int64)
        widths, (seen, blamed) = 2.0**exponents, arrays[f"traces.{index}.blames"]
        centers, ones = np.rint(view.scales.mean / widths), np.rint(1 / widths)
        for offset in range(-_BIN_RANGE, _BIN_RANGE + 2):
            # A rare flag's 1 lies beyond that range.
            bins = centers + offset if offset <= _BIN_RANGE else ones
            values, counts = bins * widths, np.zeros(len(indices))
            for shift in range(-2, 3):  # the standard deviation has drifted
                old_bins = np.rint(bins / 2.0**shift).astype(np.int64) * 512 + exponents + shift
                counts += arrays["lifetime"][_compute_bucket(table, indices, old_bins)] / 2 ** max(
                    shift, 0
                )
            counts *= offset <= _BIN_RANGE or abs(ones - centers) > _BIN_RANGE
            yield values, counts, blamed / np.maximum(seen, 1)
        return
    assert isinstance(view, ImageView)
    channels = indices % view.channels
    peaks = view.channel_range[channels].astype(float)
    widths = np.ones(len(indices)) if _is_symbolic(part) else 2.0 ** np.rint(np.log2(peaks / 8))
    steps = range(round((peaks / widths).max()) + 1)
    for step in steps:
        values, counts, was_blamed = (
            step * widths,
            np.zeros(len(indices)),
            np.zeros(len(indices), bool),
        )
        for edge in (0,) if _is_symbolic(part) else (-0.49, 0.49):  # a bin may span two old ones
            intensities = values + edge * widths
            old_bins = np.rint(
                intensities if _is_symbolic(part) else 8 * intensities / peaks
            ).astype(np.int64)
            arrivals = _compute_hash(channels, old_bins) if _is_symbolic(part) else old_bins
            counts = np.maximum(
                counts, arrays["lifetime"][_compute_bucket(table, 0, indices, arrivals)]
            )
            for old in steps[:16]:
                was_blamed |= (
                    arrays["precedents"][_compute_bucket(index, indices, old, old_bins)] > 0.3
                )
        # Arrivals had other keys while the agent carried an item, or if a cell's channels changed
        # together. The mask cache still shows that they occurred.
        yield values, np.where(counts > 0, counts, 32 * was_blamed), was_blamed


def _compute_hash(*columns: Array | int) -> Array:
    bits = np.ones(1, np.uint64)
    for column in columns:
        bits = bits * np.uint64(0x9E3779B97F4A7C15) + np.asarray(column).astype(np.uint64)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    hashed: Array = bits ^ (bits >> np.uint64(31))
    return hashed


def _compute_bucket(*columns: Array | int) -> Array:
    return _compute_hash(*columns).view(np.int64) % BUCKETS
