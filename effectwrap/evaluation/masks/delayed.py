"""Exact ground truth for delayed blame: replace one earlier action, and replay the later ones."""

from collections import deque
from collections.abc import Hashable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from effectwrap.config.parsing import Integer
from effectwrap.core.types import Array, Env, Info
from effectwrap.evaluation.masks.atari import AtariProbe
from effectwrap.offline import Policy, iterate_steps

MAX_LAG = 64


@dataclass(frozen=True)
class DelayedExample:
    """One transition with its delayed blame. Each mask has the shape of one frame."""

    observation: Array
    action: int
    next_observation: Array
    info: Info
    changed: Array
    by_lag: Array
    """Row k marks the changes that a different action k steps earlier would have altered."""
    controlled: Array
    """The union of `by_lag` and the changes that repeating action 0 would have altered."""


class _Branch(NamedTuple):
    """A simulator state, its frame, and a key that is equal only for equal states."""

    state: Any
    frame: Array
    key: Hashable


class _Counterfactuals(NamedTuple):
    """The branches that diverged from the factual trajectory at one step."""

    replaced: list[_Branch]
    """One branch per alternative action at that step, continued with the factual actions."""
    noop: _Branch
    """The branch that takes action 0 at that step and at every later one."""


def delayed_truth(
    env: Env,
    steps: int = 1000,
    *,
    max_lag: int = 8,
    policy: Policy | None = None,
    seed: int | None = 0,
) -> Iterator[DelayedExample]:
    """Roll out `env`, and label each change with the earlier actions that it depends on.

    Args:
        env: An ALE game without sticky actions, or an env with discrete actions that `deepcopy`
            copies. Its random samples must not depend on the actions, or they count as blame.
        steps: The number of transitions to label.
        max_lag: The maximum delay between an action and its effect, in steps.
        policy: A function from an observation to an action. The default is random.
        seed: Seeds the env and the random actions.

    Raises:
        ValueError: The actions are not discrete, or a copy of `env` diverges from it.

    Examples:
        >>> from effectwrap import make
        >>> next(delayed_truth(make("Kickball"), max_lag=3)).by_lag.shape
        (4, 3, 12, 12)
    """
    steps, max_lag = Integer(1)("steps", steps), Integer(0, MAX_LAG)("max_lag", max_lag)
    if not isinstance(space := env.action_space, spaces.Discrete):
        raise ValueError(f"env.action_space must be Discrete, not {space}.")
    actions = range(space.start, space.start + space.n)
    probe = AtariProbe(env) if hasattr(env.unwrapped, "ale") else None
    return islice(_generate_examples(env, probe, actions, max_lag, policy, seed), steps)


def _generate_examples(
    env: Env,
    probe: AtariProbe | None,
    actions: range,
    max_lag: int,
    policy: Policy | None,
    seed: int | None,
) -> Iterator[DelayedExample]:
    def store_state() -> None:
        states.append(probe.state() if probe else deepcopy(env.unwrapped))

    states: list[Any] = []
    history: deque[_Counterfactuals] = deque(maxlen=max_lag)
    for step in iterate_steps(env, policy, seed, before_step=store_state):
        state, action = states.pop(), int(step.action)
        successors = [_simulate_step(probe, state, candidate) for candidate in actions]
        factual = successors[actions.index(action)]
        before = _get_last_frame(step.observation, factual.frame.ndim)
        after = _get_last_frame(step.next_observation, factual.frame.ndim)
        if not np.array_equal(after, factual.frame):
            raise ValueError(
                "A copy of env returned a different frame for the same action. Make an ALE game "
                "with repeat_action_probability=0, and other envs without observation wrappers."
            )
        if not step.is_consecutive:
            history.clear()
        changed, effect = before != after, after.astype(float) - before
        by_lag, by_noop = np.zeros((2, max_lag + 1, *changed.shape), bool)
        by_lag[0] = np.any([branch.frame != after for branch in successors], 0)
        for lag, (replaced, noop) in enumerate(list(history), 1):
            next_replaced = [_simulate_step(probe, branch.state, action) for branch in replaced]
            for old, new in zip(replaced, next_replaced, strict=True):
                by_lag[lag] |= new.frame.astype(float) - old.frame != effect
            next_noop = _simulate_step(probe, noop.state, actions[0])
            by_noop[lag] = next_noop.frame.astype(float) - noop.frame != effect
            history[lag - 1] = _Counterfactuals(_prune_branches(next_replaced, factual), next_noop)
        history.appendleft(_Counterfactuals(_prune_branches(successors, factual), successors[0]))
        controlled = changed & (by_lag | by_noop).any(0)
        transition = step.observation, action, step.next_observation, step.info
        yield DelayedExample(*transition, changed, by_lag & changed, controlled)


def _simulate_step(probe: AtariProbe | None, state: Any, action: int) -> _Branch:
    """Take `action` in `state`: an emulator's state if there is a `probe`, or else an env."""
    if probe:
        state, frame, ram = probe.advance(state, action)
        return _Branch(state, frame, ram.tobytes() + frame.tobytes())
    frame = (state := deepcopy(state)).step(action)[0]
    return _Branch(state, np.array(frame), id(state))


def _prune_branches(branches: list[_Branch], factual: _Branch) -> list[_Branch]:
    """Drop duplicates and branches equal to `factual`, since equal states evolve identically."""
    return list({branch.key: branch for branch in branches if branch.key != factual.key}.values())


def _get_last_frame(observation: Array, frame_ndim: int) -> Array:
    return observation[-1] if np.ndim(observation) > frame_ndim else observation
