"""Table 3.1's dense rewards, and Equation 1's fractional success."""

from collections.abc import Callable, Sequence
from math import dist, hypot
from typing import NamedTuple

import numpy as np

from effectwrap.core.types import Array

Point = Sequence[float]
Goals = Sequence[Point]
_PLACEMENT_TOLERANCE = 0.02  # meters from the lower block to its goal
_ALIGNMENT_TOLERANCE = 0.005  # meters from the upper block to the lower block's vertical axis


class RewardState(NamedTuple):
    """The inputs of a reward. At this size, lists are several times faster than arrays."""

    tips: list[float]
    """The three fingertips' coordinates, concatenated."""
    velocities: list[float]
    blocks: list[list[float]]


RewardFunction = Callable[[RewardState, RewardState, Goals], float]
"""Takes the states before and after a step, and the goals' centers."""


def compute_pushing_reward(before: RewardState, after: RewardState, goals: Goals) -> float:
    advance = dist(before.blocks[0], goals[0]) - dist(after.blocks[0], goals[0])
    return 750 * _measure_approach(before, after, 0) + 250 * advance


def compute_picking_reward(before: RewardState, after: RewardState, goals: Goals) -> float:
    centering = hypot(*before.blocks[0][:2]) - hypot(*after.blocks[0][:2])
    approach, lift = _measure_approach(before, after, 0), _measure_lift(before, after, 0, goals[0])
    return 750 * approach + 250 * lift + 125 * centering - _penalize_jerk(before, after)


def compute_stacking_reward(before: RewardState, after: RewardState, goals: Goals) -> float:
    if dist(after.blocks[0], goals[0]) >= _PLACEMENT_TOLERANCE:
        return compute_pushing_reward(before, after, goals) - _penalize_jerk(before, after)
    old_offset, offset = (dist(s.blocks[0][:2], s.blocks[1][:2]) for s in (before, after))
    lift = _measure_lift(before, after, 1, goals[1]) if offset >= _ALIGNMENT_TOLERANCE else 0
    centering = old_offset - offset if after.blocks[1][2] > goals[1][2] else 0
    approach = _measure_approach(before, after, 1)
    return 750 * approach + 250 * lift + 125 * centering - _penalize_jerk(before, after)


def compute_overlap_volume(blocks: Array, goals: Array) -> float:
    """Return the total intersection volume of two sets of axis-aligned boxes, each (n, 2, 3)."""
    low = np.maximum(blocks[:, None, 0], goals[:, 0])
    high = np.minimum(blocks[:, None, 1], goals[:, 1])
    return float(np.maximum(high - low, 0).prod(2).sum())


def _measure_approach(before: RewardState, after: RewardState, block: int) -> float:
    return dist(before.tips, 3 * before.blocks[block]) - dist(after.tips, 3 * after.blocks[block])


def _measure_lift(before: RewardState, after: RewardState, block: int, goal: Point) -> float:
    return abs(before.blocks[block][2] - goal[2]) - abs(after.blocks[block][2] - goal[2])


def _penalize_jerk(before: RewardState, after: RewardState) -> float:
    return 0.005 * dist(before.velocities, after.velocities)
