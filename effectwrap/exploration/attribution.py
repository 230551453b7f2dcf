"""Corrects CEN's blame with statistics of its past predictions. See docs/exploration.md."""

from typing import Any

import numpy as np

from effectwrap.cen.learner import CenLearner
from effectwrap.core.transitions import Transitions
from effectwrap.core.types import Array, Indices
from effectwrap.exploration.changes import Changes
from effectwrap.exploration.delayed import DelayedBlame
from effectwrap.exploration.hashing import BUCKETS, combine_hash
from effectwrap.exploration.protocols import Blame
from effectwrap.exploration.windows import STEP_WINDOW, VALUE_WINDOW
from effectwrap.training.jit import jit

# During CEN's warm-up, every change counts while blamed steps < _MIN_BLAMED_STEPS.
_MIN_BLAMED_STEPS = 256
# A change is unlearned if P(change) < _MIN_PROBABILITY and examples <= _MAX_UNLEARNED_EXAMPLES.
_MIN_PROBABILITY = 0.75
_MAX_UNLEARNED_EXAMPLES = 64
# A value is controllable if credit = mean(blamed * sign(gain)) >= _MIN_CREDIT.
_MIN_CREDIT = 0.25
# While learning, a familiar value with |credit| < _MAX_SKIPPED_CREDIT is assumed not to be blamed,
# except at one occurrence in _RECHECK_INTERVAL. In a busy game, that skips most patches.
_MAX_SKIPPED_CREDIT = 0.005  # below the credit of one blame, 1 / VALUE_WINDOW
_RECHECK_INTERVAL = 32
# An element is noise if corr(predicted, actual) < _MIN_CORRELATION and
# mean(is_repeat) < _MIN_REPEAT_RATE.
_MIN_CORRELATION = 0.3
_MIN_REPEAT_RATE = 0.05

CREDIT_RECORD = np.dtype([("count", "f4"), ("credit", "f4")])
"""The number of occurrences of a value or an event, and a value's credit."""
OUTCOME_MOMENTS = np.dtype(
    [
        ("count", "f8"),
        ("predicted_mean", "f8"),
        ("actual_mean", "f8"),
        ("predicted_variance", "f8"),
        ("actual_variance", "f8"),
        ("covariance", "f8"),
        ("squared_change", "f8"),
        ("repeat_rate", "f8"),
    ]
)
"""Running moments of one element's predicted and actual values after blamed changes."""


class CenAttribution:
    """An `Attribution` that counts a change if CEN blames it, or has not learned it yet."""

    def __init__(self, learner: CenLearner, element_count: int, delayed: DelayedBlame) -> None:
        self._learner, self._delayed = learner, delayed
        self._records = np.zeros(BUCKETS, CREDIT_RECORD)
        self._outcomes = np.zeros(element_count, OUTCOME_MOMENTS)
        self._recent_hashes = np.zeros(STEP_WINDOW, np.int64)
        self._blamed_steps = np.zeros(())

    @property
    def _is_untrained(self) -> bool:
        """Whether every value counts as controllable, because CEN cannot tell yet."""
        return bool(self._blamed_steps < _MIN_BLAMED_STEPS and self._learner.is_warming_up)

    def compute_masks(self, transitions: Transitions, changes: Changes, *, learn: bool) -> Blame:
        can_skip = learn and self._learner.has_caught_up
        predictions = self._learner.predictor.predict_elements(
            transitions, *_select_predictions(changes, self._records, can_skip)
        )
        repeats = _find_repeats(
            len(transitions), changes, self._records, self._recent_hashes, learn
        )
        caused, controllable, direct, is_signal, sources = _classify_changes(
            changes, predictions, repeats, self._records, self._outcomes, learn
        )
        is_untrained = self._is_untrained
        inherits = self._delayed.propagate_blame(
            transitions.envs, changes, sources, is_signal, learn=learn and not is_untrained
        )
        blame = Blame(*_add_inherited(caused, controllable, inherits, predictions))
        if learn and is_untrained:
            self._blamed_steps += len(np.unique(changes["row"][predictions["blamed"] & caused]))
            blame.caused[:] = blame.controllable[:] = True
        if learn and not self._learner.has_caught_up:
            _update_step_counts(self._learner.recent_steps, len(transitions), changes, direct)
        return blame

    def start_episodes(self, envs: Indices, values: Changes, *, learn: bool) -> Array:
        self._delayed.start_episodes(envs)
        is_controllable = _find_controllable(values, self._records, self._outcomes)
        return is_controllable | (learn and self._is_untrained)

    def get_arrays(self) -> dict[str, Array]:
        return {
            "attribution.records": self._records[:, None].view(np.float32),
            "attribution.outcomes": self._outcomes[:, None].view(np.float64),
            "attribution.blamed_steps": self._blamed_steps,
            **self._delayed.get_arrays(),
        }


@jit
def _select_predictions(
    changes: Changes, records: Array, can_skip: bool
) -> tuple[Indices, Indices, Array]:
    """Return the changes' rows and elements, and a mask of those that need a prediction."""
    rows, elements = np.empty(len(changes), np.int64), np.empty(len(changes), np.int64)
    is_required = np.ones(len(changes), np.bool_)
    for index, change in enumerate(changes):
        rows[index], elements[index] = change["row"], change["element"]
        value = records[change["value"] % BUCKETS]
        if can_skip and value["count"] > _MAX_UNLEARNED_EXAMPLES:
            is_due = int(value["count"]) % _RECHECK_INTERVAL == 0
            is_required[index] = is_due or abs(value["credit"]) >= _MAX_SKIPPED_CREDIT
    return rows, elements, is_required


@jit
def _classify_changes(
    changes: Changes,
    predictions: Array,
    repeats: Array,
    records: Array,
    outcomes: Array,
    learn: bool,
) -> tuple[Array, Array, Array, Array, Array]:
    """Return the masks: caused, controllable, caused directly, not noise, and propagates blame."""
    caused, controllable, direct, is_signal, sources = np.empty((5, len(changes)), np.bool_)
    for index, change in enumerate(changes):
        prediction, moments = predictions[index], outcomes[change["element"]]
        value, event = records[change["value"] % BUCKETS], records[change["event"] % BUCKETS]
        count, credit = value["count"] + 1, value["credit"]
        # An overfitted network also blames noise, but then its gain is negative half of the time.
        score = prediction["blamed"] * np.sign(prediction["gain"])
        credit += (score - credit) / min(count, VALUE_WINDOW)
        if learn:
            value["count"], value["credit"] = count, credit
            event["count"] += 1
            if prediction["blamed"]:
                _update_moments(moments, change, prediction["effect"], repeats[change["row"]])
        is_noise = _is_noise(moments)
        has_credit = credit >= _MIN_CREDIT and not is_noise
        is_rare = (event["count"] if has_credit else count) <= _MAX_UNLEARNED_EXAMPLES
        is_unlearned = learn and prediction["probability"] < _MIN_PROBABILITY and is_rare
        # Any moving object uncovers the background, so background values gain no credit.
        is_background = change["is_background"] and not is_noise
        controllable[index] = is_unlearned or has_credit or is_background
        caused[index] = is_unlearned or (prediction["blamed"] and controllable[index])
        direct[index], is_signal[index] = prediction["blamed"] and has_credit, not is_noise
        sources[index] = direct[index] or (score > 0 and not is_noise)
    return caused, controllable, direct, is_signal, sources


@jit
def _add_inherited(
    caused: Array, controllable: Array, inherits: Array, predictions: Array
) -> tuple[Array, Array, Array]:
    """Return the fields of a `Blame`, from `_classify_changes` and the delayed blame."""
    return caused | inherits, controllable | inherits, inherits & ~predictions["blamed"]


@jit
def _find_repeats(
    row_count: int, changes: Changes, records: Array, recent_hashes: Array, learn: bool
) -> Array:
    """Return a mask of the rows whose set of credited changes equals that of a recent step."""
    hashes, repeats = np.zeros(row_count, np.int64), np.empty(row_count, np.bool_)
    for change in changes:
        if records[change["value"] % BUCKETS]["credit"] >= _MIN_CREDIT:
            bits = np.float64(change["after"]).view(np.int64)
            hashes[change["row"]] += combine_hash(change["element"] + 1, bits)
    for row, row_hash in enumerate(hashes):
        repeats[row] = recent_hashes[row_hash % len(recent_hashes)] == row_hash
        if learn:
            recent_hashes[row_hash % len(recent_hashes)] = row_hash
    return repeats


@jit
def _update_step_counts(counts: Array, row_count: int, changes: Changes, blamed: Array) -> None:
    """Update the two decayed `counts`: of steps with any change, and with any `blamed` change."""
    flags = np.zeros((2, row_count))
    for index, change in enumerate(changes):
        flags[0, change["row"]] = 1
        flags[1, change["row"]] = max(flags[1, change["row"]], blamed[index])
    for kind in range(2):
        counts[kind] = counts[kind] * (1 - 1 / STEP_WINDOW) ** row_count + flags[kind].sum()


@jit
def _find_controllable(values: Changes, records: Array, outcomes: Array) -> Array:
    mask = np.empty(len(values), np.bool_)
    for index, value in enumerate(values):
        credit = records[value["value"] % BUCKETS]["credit"]
        mask[index] = credit >= _MIN_CREDIT and not _is_noise(outcomes[value["element"]])
    return mask


@jit
def _update_moments(moments: Any, change: Array, effect: float, is_repeat: bool) -> None:
    predicted, actual = change["before"] + effect, change["after"]
    moments["count"] += 1
    rate = 1 / min(moments["count"], VALUE_WINDOW)
    x, y = predicted - moments["predicted_mean"], actual - moments["actual_mean"]
    moments["predicted_mean"] += rate * x
    moments["actual_mean"] += rate * y
    moments["predicted_variance"] = (1 - rate) * (moments["predicted_variance"] + rate * (x * x))
    moments["actual_variance"] = (1 - rate) * (moments["actual_variance"] + rate * (y * y))
    moments["covariance"] = (1 - rate) * (moments["covariance"] + rate * (x * y))
    squared_change = (actual - change["before"]) ** 2
    moments["squared_change"] += rate * (squared_change - moments["squared_change"])
    moments["repeat_rate"] += rate * (is_repeat - moments["repeat_rate"])


@jit
def _is_noise(moments: Any) -> bool:
    """Return whether the action determines when this element changes, but not its new value."""
    floor = moments["squared_change"] / 100  # a nearly constant outcome counts as predicted
    variances = (moments["predicted_variance"] + floor) * (moments["actual_variance"] + floor)
    is_uncorrelated: bool = moments["covariance"] + floor < _MIN_CORRELATION * np.sqrt(variances)
    has_few_repeats: bool = moments["repeat_rate"] < _MIN_REPEAT_RATE
    is_mature: bool = moments["count"] >= VALUE_WINDOW
    return is_mature and has_few_repeats and is_uncorrelated
