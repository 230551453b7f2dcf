"""Screens out corrupt frames, and gives each step the steps before it as further inputs.

Shapes use T for time, B for the batch, K for slots and D for a slot's features.
"""

from typing import NamedTuple

import numpy as np

from effectwrap.causalcf.slots import SlotNormalizer, clip_values
from effectwrap.training.numpy_backend import Values, delay_rows, get_array_namespace

MAX_HISTORY_VALUES = 128  # of each slot; wide observations get a shorter history
_HISTORY_SCALE = 0.2  # at full scale, these many inputs drown the present step's in training
_MAX_CHANGE = 30.0  # in RMS changes; a larger one is a sensor's fault


class Steps(NamedTuple):
    """(T, B) steps in the order of time, which need not be consecutive."""

    before: Values
    actions: Values
    """Encoded."""
    after: Values
    mask: Values
    """False for padding."""


class EncoderInputs(NamedTuple):
    """Normalized steps. The history follows each state and action, latest step first."""

    states: Values
    """(T, B, K, D + the earlier changes)"""
    actions: Values
    """(T, B, the action + each earlier action with a flag that it is known)"""
    changes: Values
    """(T, B, K, D)"""
    mask: Values
    """(T, B): false for padding, and for a step from or to a corrupt frame."""


def build_inputs(
    steps: Steps, normalizer: SlotNormalizer, history: int, is_robust: bool
) -> EncoderInputs:
    """A step's history is up to `history` steps. It ends at a gap, or at two corrupt frames."""
    before, actions, after, is_present = steps
    xp, changes = get_array_namespace(before), normalizer.scale_changes(after - before)
    mask = is_present
    if is_robust:
        size = _get_size(changes)
        mask = mask & (size < _MAX_CHANGE)
        if normalizer.expects_change:  # the step after a repeated frame spans two steps
            is_repeat = mask & (size == 0)
            mask = mask & ~is_repeat & ~delay_rows(is_repeat)
    changes = clip_values(changes)
    states, conditions = [normalizer.normalize_states(before)], [actions]
    if history:
        is_consecutive = (before == delay_rows(after)).all(-1)
        past_changes, is_known, is_corrupt = changes, mask, is_present & ~mask
        if xp is not np or np.count_nonzero(is_corrupt):
            is_pair_end = is_corrupt & delay_rows(is_corrupt) & is_consecutive
            past_changes, is_interpolated = _interpolate(steps, normalizer, changes, is_pair_end)
            is_known = mask | is_interpolated
        is_linked = delay_rows(is_known) & is_consecutive
        past_changes, past_actions = _describe_step(past_changes, actions)
        links = xp.asarray(is_linked[..., None], dtype=xp.float32)
        for _ in range(history):
            states.append(past_changes := delay_rows(past_changes) * links[..., None])
            conditions.append(past_actions := delay_rows(past_actions) * links)
    return EncoderInputs(xp.concatenate(states, -1), xp.concatenate(conditions, -1), changes, mask)


def advance_history(
    states: Values, actions: Values, changes: Values, action_size: int
) -> tuple[Values, Values]:
    """Return the two histories of the step that follows one with these `EncoderInputs`."""
    xp, size = get_array_namespace(states), changes.shape[-1]
    change, action = _describe_step(changes, actions[..., :action_size])
    past = actions[..., action_size:]
    past_changes = xp.concatenate([change, states[..., size:]], -1)
    past_actions = xp.concatenate([action, past], -1)
    return past_changes[..., : states.shape[-1] - size], past_actions[..., : past.shape[-1]]


def _interpolate(
    steps: Steps, normalizer: SlotNormalizer, changes: Values, is_pair_end: Values
) -> tuple[Values, Values]:
    """Give the two steps around one corrupt frame their mean change, and return a mask of them.

    A history that restarted there would distort the evidence of the next steps.
    """
    xp = get_array_namespace(changes)
    means = normalizer.scale_changes(steps.after - delay_rows(steps.before)) / 2
    is_second = is_pair_end & (_get_size(means) < _MAX_CHANGE)
    is_first, means = xp.roll(is_second, -1, 0), clip_values(means)
    changes = xp.where(is_first[..., None, None], xp.roll(means, -1, 0), changes)
    return xp.where(is_second[..., None, None], means, changes), is_first | is_second


def _get_size(changes: Values) -> Values:
    return get_array_namespace(changes).amax(abs(changes), (-2, -1))


def _describe_step(changes: Values, actions: Values) -> tuple[Values, Values]:
    """Return a step's entries in the two histories of a later one."""
    xp = get_array_namespace(actions)
    flagged = xp.concatenate([actions, xp.ones_like(actions[..., :1])], -1)
    return _HISTORY_SCALE * changes[..., :MAX_HISTORY_VALUES], _HISTORY_SCALE * flagged
