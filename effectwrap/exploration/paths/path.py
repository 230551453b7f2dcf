"""A path to a reward, as the waypoints from which episodes can restart."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from effectwrap.core.types import Array
from effectwrap.exploration.paths.distractors import DistractorFilter
from effectwrap.training.jit import jit

LOOKAHEAD = 16
"""The most waypoints by which one step can advance."""
_MAX_DISTANCE_RATIO = 0.5
_HORIZON = 100  # steps: 1 / (1 - gamma), at gamma = 0.99


@dataclass(frozen=True)
class SearchPath:
    """One of a `StateArchive`'s best paths.

    Its *waypoints* are the states at which it enters each cell, without those on a loop. The
    first is the start of the episode, and the last is the path's end.
    """

    total_reward: float
    """The sum of the task's rewards."""
    actions: Array = field(repr=False)
    """These reproduce the path after `reset(seed=archive.seed)`, without ALE's sticky actions."""
    rewards: Array = field(repr=False)
    waypoint_steps: Array = field(repr=False)
    """The number of actions before each waypoint."""
    gain_counts: Array = field(repr=False)
    """For each waypoint, how many up to it are reached with a gain."""
    step_cost: float = field(repr=False)
    reward_unit: float = field(repr=False)
    """The size of the median gain."""
    snapshots: list[bytes] = field(repr=False)
    """For each waypoint but the last: the env's state, observation and info, compressed."""
    features: Array = field(repr=False)
    foregrounds: Array = field(repr=False)
    """For each waypoint: the features that differ from their median between two gains."""
    distractors: DistractorFilter = field(repr=False)
    feature_scales: Array = field(repr=False)
    """0 for a feature that the agent has never affected."""
    frames: list[Any] = field(repr=False)
    """A compressed image of each step, if the env renders or its observation is an image."""
    is_exact: bool = field(default=False, repr=False)
    """Whether a state reaches a waypoint only by equaling it, as the search's cells did."""

    def __len__(self) -> int:
        return len(self.actions)

    def find_progress(self, waypoint: int, features: Array, gain_count: int) -> int:
        """Return the waypoint that a state has reached, given the last one that was reached.

        An episode passes a gain on the path only by having one too, however close it looks.
        """
        counts = self.gain_counts[waypoint : waypoint + LOOKAHEAD + 1]
        stop = waypoint + int(np.searchsorted(counts, gain_count, "right"))
        waypoints = self.features[waypoint:stop], self.foregrounds[waypoint:stop]
        if self.is_exact:  # a misplaced object may block the path long after it was passed
            is_equal = ((waypoints[0] == features) | (self.feature_scales == 0)).all(1)
            offset = int(np.flatnonzero(is_equal).max(initial=0))
        else:
            offset = _find_offset(features, *waypoints, self.feature_scales)
        has_next_gain = counts[-1] >= gain_count == counts[0] + 1
        return waypoint + int(max(offset, np.searchsorted(counts, gain_count) * has_next_gain))


def compute_gain(reward: float, terminated: bool, step_cost: float) -> float:
    """Return a reward above the cost of time, which a termination also ends."""
    return reward - step_cost * (_HORIZON if terminated else 1)


@jit
def _find_offset(features: Array, waypoints: Array, foregrounds: Array, scales: Array) -> int:
    """Return the earliest waypoint whose difference from the first the state has covered, or 0.

    The shortfall must also be small in the waypoint's foreground. Otherwise, leaving a position of
    high contrast would count as arriving at one of low contrast.
    """
    for offset in range(1, len(waypoints)):
        shortfalls, totals = np.zeros(2), np.zeros(2)  # of all features, and of the foreground
        for index, scale in enumerate(scales):
            start, target = waypoints[0, index], waypoints[offset, index]
            value = min(max(features[index], min(start, target)), max(start, target))
            for subset in range((1 + foregrounds[offset, index]) * (scale > 0)):
                shortfalls[subset] += np.square((target - value) / scale)
                totals[subset] += np.square((target - start) / scale)
        if totals[0] and (shortfalls <= _MAX_DISTANCE_RATIO**2 * totals).all():
            return offset
    return 0
