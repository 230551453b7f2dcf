"""Replays the way to a goal, and reduces it to waypoints."""

import zlib
from itertools import chain

import numpy as np

from effectwrap.checkpoint.snapshots import serialize
from effectwrap.core.types import Array
from effectwrap.exploration.paths.path import SearchPath
from effectwrap.search.cells import find_nearest
from effectwrap.search.explorer import Goal, SearchState
from effectwrap.search.factored import FactoredTable
from effectwrap.search.simulator import Simulator
from effectwrap.wrappers.stack.snapshots import RESTORE_HINT

_SPACING, _LOOP_RADIUS = 0.5, 0.35  # as fractions of the mean distance within a pair
_MAX_LOOP_DISTANCE = 0.25  # squared, as a fraction of that between disjoint foregrounds


def trace_path(
    simulator: Simulator, search: SearchState, goal: Goal, seed: int, *, has_keys: bool
) -> SearchPath:
    """Take one env step per action. With `has_keys`, a loop must return to its key."""
    rows, rewards, gains, snapshots, frames = [], [], [], [], []
    keys: list[object] = []
    for state in chain([simulator.reset(seed)], map(simulator.step, goal.actions)):
        rows.append(simulator.encoder.encode(search.distractors.erase(state.frames))[0])
        keys.append(state.key if has_keys else None)
        info = {"lives": state.lives} if "lives" in state.info else {}
        contents, holds_pickles = serialize((state.snapshot, state.observation, info))
        search.holds_pickles |= holds_pickles
        snapshots.append(zlib.compress(contents, 1))
        if (image := simulator.get_image(state.observation)) is not None:
            frames.append((image.shape, zlib.compress(image.tobytes(), 1)))
        rewards.append(state.reward)
        gains.append(search.compute_gain(state))
    if not np.isclose(sum(rewards), goal.total_reward):
        raise ValueError(
            f"The env cannot be restored exactly: a path with the return {goal.total_reward:g} "
            f"gave {sum(rewards):g} when it was replayed. {RESTORE_HINT}"
        )
    is_gain = np.array([False, *(gain > 0 for gain in gains[1:])])
    features, table = np.array(rows), search.table
    segments = np.split(features, np.flatnonzero(is_gain))
    offsets = np.concatenate([each - np.median(each, 0) for each in segments])
    steps = _select_waypoints(search, features, offsets, is_gain, keys)
    return SearchPath(
        total_reward=goal.total_reward,
        actions=goal.actions,
        rewards=np.array(rewards[1:]),
        waypoint_steps=np.array(steps),
        gain_counts=np.cumsum(np.diff(is_gain.cumsum()[steps], prepend=0) > 0),
        step_cost=search.step_cost,
        reward_unit=float(np.median(np.array(gains)[is_gain])),
        snapshots=[snapshots[step] for step in steps[:-1]],
        features=features[steps],
        foregrounds=offsets[steps] != 0,
        distractors=search.distractors,
        feature_scales=table.scales[0].repeat(np.diff(table.group_starts)),
        frames=frames,
        is_exact=isinstance(table, FactoredTable),
    )


def _select_waypoints(
    search: SearchState, features: Array, offsets: Array, is_gain: Array, keys: list[object]
) -> list[int]:
    """A return to an earlier waypoint removes those since, unless there was a gain between."""
    steps, first, table, norms = [0], 0, search.table, np.square(offsets).sum(1)
    has_images = any(each.size for each in search.distractors.backgrounds)

    def find_match(step: int, candidates: list[int], radius: float) -> int | None:
        candidates = [each for each in candidates if keys[each] == keys[step]]
        stored = features[candidates], table.group_starts, table.scales[0]
        index, _ = find_nearest(features[step], *stored, radius)
        return candidates[index] if index >= 0 else None

    for step in range(1, len(features) - 1):
        if is_gain[step]:
            if not is_gain[step - 1] or find_match(step, steps[-1:], _SPACING) is None:
                steps.append(step)
            first = len(steps) - 1
            continue
        # An agent of low contrast looks alike anywhere, so a loop must also return to its position.
        earlier = offsets[steps[first:]]
        distances = np.square(earlier - offsets[step]).sum(1)
        is_nearby = distances <= _MAX_LOOP_DISTANCE * (norms[steps[first:]] + norms[step])
        nearby = np.compress(is_nearby | (not has_images), steps[first:]).tolist()
        if (match := find_match(step, nearby, _LOOP_RADIUS)) is not None:
            del steps[steps.index(match) + 1 :]
        elif find_match(step, steps[-1:], _SPACING) is None:
            steps.append(step)
    return [*steps, len(features) - 1]
