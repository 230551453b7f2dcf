"""Delayed blame: attributes a change to an action taken up to `max_lag` steps earlier.

At each step, blame propagates from a patch to the adjacent patches. That alone would also blame
nearby distractors, so a value inherits blame only if it occurs with no blame nearby far less often
than it would if it were independent of the agent.
"""

from collections.abc import Sequence

import numpy as np

from effectwrap.cen.views import View
from effectwrap.core.types import Array, Indices, Mask
from effectwrap.exploration.changes import Changes
from effectwrap.exploration.hashing import BUCKETS
from effectwrap.exploration.windows import STEP_WINDOW, VALUE_WINDOW
from effectwrap.training.jit import jit

# A value inherits blame if isolated + 2 < _MAX_ISOLATED_RATIO * expected. From about 0.6, blame on
# a distractor sustains itself.
_MAX_ISOLATED_RATIO = 0.4
# A patch propagates blame while step <= min(expiry, last blamed step + _MAX_IDLE_STEPS).
_MAX_IDLE_STEPS = 2

ARRIVAL_RECORD = np.dtype([("isolated", "f4"), ("expected", "f4")])
"""A value's decayed count of occurrences with no blame nearby, and that expected by chance."""


class DelayedBlame:
    """Propagates blame through each env's episode, for up to `max_lag` steps after the action."""

    def __init__(self, views: Sequence[View], num_envs: int, max_lag: int) -> None:
        self._max_lag, self._neighbors = max_lag, _find_neighbors(views)
        patch_count = len(self._neighbors)
        self._expiry, self._last_blamed = np.full((2, num_envs, patch_count), -1, np.int64)
        """Per env and patch: the step at which its blame expires, and its last blamed step."""
        self._steps = np.zeros(num_envs, np.int64)
        self._arrivals = np.zeros(BUCKETS, ARRIVAL_RECORD)
        self._exposure = np.zeros(patch_count + 1)
        """The fraction of recent steps with blame near each patch, then the step count."""

    def start_episodes(self, envs: Indices) -> None:
        """Reset the episode state of `envs`."""
        self._expiry[envs], self._steps[envs] = -1, 0

    def propagate_blame(
        self, envs: Indices, changes: Changes, direct: Mask, eligible: Mask, *, learn: bool
    ) -> Array:
        """Return a mask of the `eligible` changes that inherit blame from `direct` ones."""
        if not self._max_lag:
            return np.zeros(len(changes), bool)
        episodes = self._expiry, self._last_blamed, self._steps
        statistics = self._arrivals, self._exposure
        masks = direct, eligible
        return _propagate_blame(
            envs, changes, *masks, self._neighbors, *episodes, *statistics, self._max_lag, learn
        )

    def get_arrays(self) -> dict[str, Array]:
        """Return references to the arrays that a checkpoint stores."""
        arrivals = self._arrivals[:, None].view(np.float32)
        return {"delayed.arrivals": arrivals, "delayed.exposure": self._exposure}


def _find_neighbors(views: Sequence[View]) -> Array:
    """Return the (patches, 9) indices of each 3x3 neighborhood. A vector is one patch."""
    blocks, start = [], 0
    for view in views:
        grid = np.pad(start + np.arange(view.patch_count).reshape(view.grid), 1, "edge")
        blocks.append(np.lib.stride_tricks.sliding_window_view(grid, (3, 3)).reshape(-1, 9))
        start += view.patch_count
    return np.concatenate(blocks)


@jit
def _propagate_blame(
    envs: Indices,
    changes: Changes,
    direct: Mask,
    eligible: Mask,
    neighbors: Array,
    expiry: Array,
    last_blamed: Array,
    steps: Array,
    arrivals: Array,
    exposure: Array,
    max_lag: int,
    learn: bool,
) -> Array:
    for index, change in enumerate(changes):
        if direct[index]:
            env, patch = envs[change["row"]], change["patch"]
            expiry[env, patch], last_blamed[env, patch] = steps[env] + max_lag, steps[env]
    nearby = np.full((len(envs), len(neighbors)), -1, np.int64)
    for row, env in enumerate(envs):
        for patch in range(len(neighbors)):
            if steps[env] <= min(expiry[env, patch], last_blamed[env, patch] + _MAX_IDLE_STEPS):
                for neighbor in neighbors[patch]:
                    nearby[row, neighbor] = max(nearby[row, neighbor], expiry[env, patch])
        # An episode's first step has no earlier action, so it is excluded from the statistics.
        if learn and steps[env]:
            exposure[-1] = min(exposure[-1] + 1, STEP_WINDOW)
            rate = 1 / exposure[-1]
            for patch in range(len(neighbors)):
                exposure[patch] += rate * ((nearby[row, patch] >= 0) - exposure[patch])
    inherits = np.zeros(len(changes), np.bool_)
    for index, change in enumerate(changes):
        if direct[index] or not eligible[index]:
            continue
        env, patch = envs[change["row"]], change["patch"]
        deadline, record = nearby[change["row"], patch], arrivals[change["value"] % BUCKETS]
        if learn and steps[env]:
            record["isolated"] += (deadline < 0) - record["isolated"] / VALUE_WINDOW
            record["expected"] += 1 - exposure[patch] - record["expected"] / VALUE_WINDOW
        # An undecided value propagates blame too, or later values could never be tested.
        limit = _MAX_ISOLATED_RATIO * record["expected"]
        if deadline >= 0 and record["isolated"] - 1 < limit:
            inherits[index] = record["isolated"] + 2 < limit
            expiry[env, patch], last_blamed[env, patch] = deadline, steps[env]
    for env in envs:
        steps[env] += 1
    return inherits
