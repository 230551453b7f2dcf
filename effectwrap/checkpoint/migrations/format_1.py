"""Migrates entries of format 1 to format 4."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from safetensors.numpy import load as deserialize

from effectwrap.causalcf.representation import Representation
from effectwrap.cen.action_range import ActionRange
from effectwrap.checkpoint.migrations.format_1_counts import migrate_counts
from effectwrap.core.component import StateDict
from effectwrap.exploration.bonus import Bonus
from effectwrap.exploration.hashing import BUCKETS
from effectwrap.interventions.adaptive.ranges import AdaptiveRanges

_SCORE_HISTORY = 100
_NEWER_STATISTICS = {"noise", "steps_per_scale"}


def decode_agent_attribute(attribute: tuple[int, str, bytes]) -> dict[str, list[StateDict]]:
    """Decode `effectwrap_representation`, the only state in an agent's file of format 1."""
    _, description, arrays = attribute
    return {Representation.name: [StateDict(json.loads(description), deserialize(arrays), 1)]}


def _migrate_bonus(bonus: Bonus, state: StateDict) -> StateDict:
    """Keep the network at full resolution, rehash the counts, and zero all newer statistics."""
    layout = bonus.layout
    keys = tuple(getattr(layout.space, "keys", tuple)()) or None
    settings = replace(bonus.settings, image_values=None, keys=keys, novelty="counts")
    scratch = Bonus(layout.space, bonus.action_encoder.space, layout.wrapping, 1, settings)
    scratch._build_pipeline([1] * len(scratch.layout.leaves))  # format 1 merged no parts
    blank = scratch.state_dict()
    architecture = state.description["fits"] | {"blame": repr("cen")}
    state = replace(
        state, description=blank.description | state.description | {"fits": architecture}
    )
    scratch.validate_architecture(state)
    state.validate_arrays(dict.fromkeys(("lifetime", "precedents"), np.empty(BUCKETS)))
    state = replace(state, arrays=ActionRange(bonus.action_encoder).get_statistics() | state.arrays)
    learner_names = {
        name for name in scratch.learner.get_arrays() if not _NEWER_STATISTICS & {*name.split(".")}
    }
    zeros = {name: array * 0 for name, array in blank.arrays.items() if name not in learner_names}
    state = replace(state, arrays=zeros | state.arrays)
    scratch.validate_state(state)
    scratch.load_state_dict(state)
    migrate_counts(state.arrays, scratch)
    state = scratch.state_dict()
    return replace(
        state, arrays=state.arrays | {"scale.means": np.zeros(4), "scale.costs": np.zeros(4)}
    )


def _migrate_representation(representation: Representation, state: StateDict) -> StateDict:
    """Append the causes unchanged, with no products or drift, as format 1 did."""
    representation.validate_architecture(state)
    arrays = representation.learner.get_arrays()
    readout = {name: np.zeros_like(arrays[name]) for name in arrays if name.startswith("readout.")}
    readout["readout.linear"] = np.eye(representation.settings.size, dtype=np.float32)
    additions = {"owed": 0, "direct": representation.learner.adapter.index.shape[1]}
    return replace(state, description=state.description | additions, arrays=readout | state.arrays)


def _migrate_adaptive(ranges: AdaptiveRanges, state: StateDict) -> StateDict:
    """Give each element of a vector its variable's bounds. Scores had another scale, so reset."""
    blank, sizes = ranges.state_dict(), ranges.get_variable_sizes()
    if state.description["variables"] != blank.description["variables"]:
        return state  # `validate_state` reports this mismatch
    scores = np.empty(_SCORE_HISTORY)
    state.validate_arrays({"reach": np.empty((len(sizes), 2)), "first": scores, "recent": scores})
    episode_count = state.description["episodes"]
    arrays = {name: np.zeros_like(array) for name, array in blank.arrays.items()}
    arrays["bounds"] = state.arrays["reach"].repeat(sizes, 0)
    arrays["first"], arrays["outside"] = state.arrays["first"][:episode_count], np.zeros(0)
    # It was a ring buffer.
    arrays["recent"] = np.roll(state.arrays["recent"][:episode_count], -episode_count)
    return replace(state, arrays=arrays)


MIGRATIONS: dict[str, Callable[[Any, StateDict], StateDict]] = {
    Bonus.name: _migrate_bonus,
    Representation.name: _migrate_representation,
    AdaptiveRanges.name: _migrate_adaptive,
}
