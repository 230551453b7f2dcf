"""Migrates entries of format 4 to format 5."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from effectwrap.causalcf.representation import Representation
from effectwrap.cen.action_range import ActionRange
from effectwrap.core.component import StateDict
from effectwrap.exploration.bonus import Bonus
from effectwrap.exploration.rewards import DEFAULT_SCALE, RewardNormalizer

_PINNED_VOTE_COUNT = 10**9


def _migrate_bonus(bonus: Bonus, state: StateDict) -> StateDict:
    """Read every key of a Dict, leave the task's reward as it is, and keep the last scale."""
    state.validate_arrays(dict.fromkeys(("scale.means", "scale.costs"), np.empty(4)))
    additions = {"excluded_keys": [], "fallback_scale": _compute_scale(state)}
    # The network was trained on the declared action range, and the counts on a fixed background.
    arrays = ActionRange(bonus.action_encoder).get_statistics() | state.arrays
    arrays |= RewardNormalizer(1).get_arrays()
    # The counts are of bins that ignore the size of a step.
    names = [name for name in arrays if re.fullmatch(r"views\.\d+\.squared_error", name)]
    arrays |= {
        name.replace("squared_error", "steps_per_scale"): np.zeros((), np.float32) for name in names
    }
    if "background" in arrays:
        arrays["background"] = background = arrays["background"].copy()
        background.reshape(-1)[-1:] *= _PINNED_VOTE_COUNT  # it was a flag
    return replace(state, description=state.description | additions, arrays=arrays)


def _compute_scale(state: StateDict) -> float:
    """Evaluate format 4's default scale, from its running means of gains and costs."""
    _, gain, squared_gain, cost = state.arrays["scale.means"].tolist()
    _, low_cost, high_cost, weight = state.arrays["scale.costs"].tolist()
    control_cost = max(min(cost, high_cost) - low_cost, 0)
    control_term, time_term = weight * 30 * control_cost, weight * 0.3 * (cost - control_cost)
    if not squared_gain:
        return float(max(control_term + time_term, DEFAULT_SCALE * cost) or DEFAULT_SCALE)
    goal_term, deficit = DEFAULT_SCALE * squared_gain / gain, 1 - gain / max(cost, gain)
    cost_term = deficit * (min(control_term, goal_term) + time_term)
    return float(goal_term / (1 + 3 * gain / goal_term) + cost_term)


def _migrate_representation(_: Representation, state: StateDict) -> StateDict:
    """Keep an encoder that reads single steps and every frame, so that its output is unchanged."""
    options = {"history": 0, "robust": False, "annealing": 0}
    return replace(state, description=state.description | options)


MIGRATIONS: dict[str, Callable[[Any, StateDict], StateDict]] = {
    Bonus.name: _migrate_bonus,
    Representation.name: _migrate_representation,
}
