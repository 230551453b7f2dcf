"""Moves the bounds of each sampling range to where the agent starts to fail."""

import math
import re
from collections import deque
from urllib.parse import quote

import numpy as np

from effectwrap.core.component import CheckpointError, Component, StateDict
from effectwrap.core.types import Array
from effectwrap.interventions.adaptive.proposal import RangeProposal
from effectwrap.interventions.adaptive.quantile_space import QuantileSpace
from effectwrap.interventions.adaptive.score_scale import HISTORY_KEYS, compute_score
from effectwrap.interventions.adaptive.settings import AdaptiveSettings
from effectwrap.interventions.curriculum import AdaptableVariables, Quantiles

_INSIDE, _OUTSIDE = 0, 1


class AdaptiveRanges(Component):
    """Per-side arrays have shape (dimensions, 2), for each dimension's low and high side."""

    name = "adaptive"
    title = "AdaptiveCurriculum"

    def __init__(self, variables: AdaptableVariables, settings: AdaptiveSettings) -> None:
        self.settings, self._space = settings, QuantileSpace(variables)
        if not self._space.is_expandable.any():
            raise ValueError(
                "There is nothing to adapt. Give the InterventionCurriculum a stage that samples "
                "a variable from a range in space A at reset."
            )
        shape = self._space.is_expandable.shape
        self._bounds = np.zeros(shape)
        """Each side's bound, from 0 at the center to 1 at the limit of space A."""
        self._scores = np.zeros(shape)
        """The mean score in each side's last complete window."""
        self._counts, self._totals = np.zeros((2, *shape))
        self._windows = np.zeros((2, 3))
        """Rows `_INSIDE` and `_OUTSIDE` the ranges: episode count, score total, last mean score."""
        self._histories = {key: deque[float](maxlen=settings.history) for key in HISTORY_KEYS}
        self._episode_count = 0
        self.proposal = self._build_proposal()
        """The distribution from which each env should currently sample."""

    def get_ranges(self) -> dict[str, tuple[Array, Array]]:
        """Return each variable's current (low, high)."""
        low, high = map(self._space.to_values, self._space.to_quantiles(self._bounds).T)
        return {name: (low[name], high[name]) for name in low}

    def record_episode(
        self, quantiles: Quantiles, task_return: float, success: float | None
    ) -> None:
        """Score a finished episode. `success`, from 0 to 1, is the value that the env reported."""
        if not self.is_learning or quantiles.keys().isdisjoint(self._space.slices):
            return
        if self.settings.success is not None and math.isfinite(task_return):
            success = float(task_return >= self.settings.success)
        result = task_return if success is None else success
        if not math.isfinite(result):
            raise ValueError(f"An episode scored {result}. Make the env's rewards finite.")
        self._episode_count += 1
        point = self._space.to_point(quantiles)
        is_inside = self.proposal.contains_point(point)
        self._histories["recent"].append(result)
        if not is_inside or len(self._histories["first"]) < self.settings.history:
            self._histories["first" if is_inside else "outside"].append(result)
        score = compute_score(result, self._histories, is_return=success is None)
        if is_inside:
            self._score_sides(self.proposal.compute_boundary_mask(point), score)
        self._score_region(_INSIDE if is_inside else _OUTSIDE, score)

    def _score_sides(self, side_mask: Array, score: float) -> None:
        self._counts += side_mask
        self._totals += side_mask * score
        if (is_full := self._counts >= self.settings.window).any():
            self._scores[is_full] = (self._totals[is_full] / self._counts[is_full]).clip(0, 1)
            self._totals[is_full] = self._counts[is_full] = 0
            self._move_bounds(is_full * np.where(self._scores >= self.settings.threshold, 1, -1))

    def _score_region(self, region: int, score: float) -> None:
        self._windows[region, :2] += 1, score
        count, total, _ = self._windows[region]
        if count < self.settings.window:
            return
        self._windows[region] = 0, 0, total / count
        # Failure outside the ranges is attributable to no side, but success shows that all are too
        # narrow. This also widens ranges with an infeasible center, which receive no episodes.
        is_too_narrow = region == _OUTSIDE and total / count >= self.settings.threshold
        self._move_bounds(self._space.is_expandable * is_too_narrow)

    def _move_bounds(self, directions: Array) -> None:
        bounds = self._bounds + self.settings.step * directions
        self._bounds = bounds.round(12).clip(0, 1)  # ten steps of 0.1 must sum to exactly 1
        self.proposal = self._build_proposal()

    def _build_proposal(self) -> RangeProposal:
        # Even one step from the defaults can make a sparse reward too rare to learn from.
        has_started = self._bounds.any() or self._windows[_INSIDE, -1] >= self.settings.threshold
        focus = self.settings.focus if has_started else 0
        return RangeProposal(self._space, self.settings, self._bounds, self._scores, focus)

    def state_dict(self) -> StateDict:
        description = {"variables": list(self._space.slices), "episodes": self._episode_count}
        arrays = self._get_arrays() | self._histories
        return StateDict(description, {name: np.array(a, float) for name, a in arrays.items()})

    def validate_state(self, state: StateDict) -> None:
        if (saved_names := state.description["variables"]) != list(self._space.slices):
            raise CheckpointError(
                f"The checkpoint's {self.title} has the variables {saved_names}, expected "
                f"{list(self._space.slices)}. Use the same variables, in the same order."
            )
        histories = {key: np.zeros(np.size(state.arrays.get(key, ()))) for key in HISTORY_KEYS}
        state.validate_arrays(self._get_arrays() | histories)

    def load_state_dict(self, state: StateDict) -> None:
        self._episode_count = state.description["episodes"]
        for name, array in self._get_arrays().items():
            array[...] = state.arrays[name]
        size = self.settings.history  # it may differ from the checkpoint's
        histories = state.arrays | {"first": state.arrays["first"][:size]}
        self._histories = {key: deque(histories[key].tolist(), size) for key in HISTORY_KEYS}
        self.proposal = self._build_proposal()

    def get_variable_sizes(self) -> list[int]:
        """Return each variable's number of dimensions."""
        return [rows.stop - rows.start for rows in self._space.slices.values()]

    def get_metrics(self) -> dict[str, float]:
        is_expandable = self._space.is_expandable
        metrics = {"reach": float(self._bounds[is_expandable].mean())}
        if recent := self._histories["recent"]:
            metrics["score"] = float(np.mean(recent))
        for name, rows in self._space.slices.items():
            for side, side_name in enumerate(("low", "high")):
                if (row_mask := is_expandable[rows, side]).any():
                    key = f"{_escape_metric_name(name)}_{side_name}"
                    metrics[f"reach/{key}"] = float(self._bounds[rows, side][row_mask].mean())
                    metrics[f"focus/{key}"] = float(self.proposal.weights[rows, side].sum())
        return metrics

    def _get_arrays(self) -> dict[str, Array]:
        return {
            "bounds": self._bounds,
            "scores": self._scores,
            "counts": self._counts,
            "totals": self._totals,
            "windows": self._windows,
        }


def _escape_metric_name(name: str) -> str:
    """Percent-encode the characters that would corrupt SB3's unquoted CSV header.

    SB3's `read_csv` treats "#" as a comment. `urllib.parse.unquote` inverts the encoding, so
    distinct names keep distinct keys.
    """
    return "".join(
        char if char.isprintable() and char not in ',"#' else quote(char, errors="surrogatepass")
        for char in re.sub("%(?=[0-9A-Fa-f]{2})", "%25", name)
    )
