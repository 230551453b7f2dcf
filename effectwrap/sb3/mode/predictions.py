"""Tells which agent acts in an env in a user's own loop.

An agent *reads* an env if its network is given that env's latest observation. It *acts* in the
env if the env's next action is also the one that its `predict` returned.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import numpy as np
from gymnasium import spaces

from effectwrap.core.types import Action, Observation
from effectwrap.sb3.agent_state import AgentState
from effectwrap.spaces.layout import REPRESENTATION_KEY

# A discrete action can equal a discarded prediction by chance, but hardly this often in a row.
_CONCLUSIVE_MATCH_COUNT = 16
_TIMEOUT_STEPS = 32  # without `predict`, for loops that repeat an action or take random ones


@dataclass
class _Call:
    """An agent's calls since an env's latest observation."""

    actions: dict[int | None, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The predicted actions' hashes, by the observation's hash; under None if it matched no env."""
    is_continuous: bool = False
    is_sole_env: bool = False
    """No other env has the same observation."""


class PredictionMatcher:
    """Matches calls of agents with the observations and actions of one stack."""

    def __init__(self, num_envs: int, has_representation: bool) -> None:
        self.num_envs, self.has_representation = num_envs, has_representation
        self.observations: Observation = None
        self.calls: WeakKeyDictionary[AgentState, _Call] = WeakKeyDictionary()
        self._is_exact = True
        self._hashes: list[int] = []
        self._buckets: list[WeakSet[PredictionMatcher]] = []
        self._match_counts: WeakKeyDictionary[AgentState, int] = WeakKeyDictionary()
        self._overridden: WeakSet[AgentState] = WeakSet()
        """Agents whose prediction was not carried out, since the latest reset."""
        self._actors: WeakSet[AgentState] = WeakSet()
        self._actor_actions: list[int] = []
        self._idle_steps = self._unmatched_count = 0

    def reset(self) -> None:
        """Begin an episode."""
        self._overridden.clear()
        self._actors.clear()

    def publish(self, observations: Observation, *, is_exact: bool) -> None:
        """Store the latest observations. Unless `is_exact`, an outer wrapper may transform them."""
        self.observations, self._is_exact = observations, is_exact
        self._unmatched_count = _REGISTRY.unmatched_count
        if self.calls:
            self.calls.clear()
        with _REGISTRY.lock:
            _REGISTRY.unindexed.add(self)

    def find_agents(self, actions: Action) -> tuple[list[AgentState], list[AgentState], bool]:
        """Return the agents that act in this step, and those that only read the observations.

        The last value tells whether the actors may have acted unrecognized in earlier steps.
        """
        calls = dict(self.calls) if self.calls else {}
        if not calls and self._unmatched_count != _REGISTRY.unmatched_count:
            calls = self._get_unmatched_calls()
        if not calls and not self._actors:
            return [], [], False
        hashes = _hash_rows(actions, self.num_envs)
        readers = [agent for agent, call in calls.items() if call.is_sole_env]
        predictors = {agent: call for agent, call in calls.items() if any(call.actions.values())}
        actors = [
            agent for agent, call in predictors.items() if self._is_actor(agent, call, hashes)
        ]
        is_late = any(self._match_counts[agent] == _CONCLUSIVE_MATCH_COUNT for agent in actors)
        self._idle_steps = 0 if actors else self._idle_steps + 1
        if not actors and self._idle_steps <= _TIMEOUT_STEPS:
            is_repeated = hashes == self._actor_actions
            actors = [
                agent
                for agent in self._actors
                if not (agent in self.calls and agent in predictors)
                and (is_repeated or self._match_counts[agent] >= _CONCLUSIVE_MATCH_COUNT)
            ]
        self._actors, self._actor_actions = WeakSet(actors), hashes
        return actors, readers, is_late

    def update_index(self) -> None:
        """Make the latest observations findable by their hashes."""
        for bucket in self._buckets:
            bucket.discard(self)
        self._hashes = _hash_rows(self.observations, self.num_envs)
        keys = {*self._hashes, *_hash_representation(self.observations, self.num_envs)}
        self._buckets = [_REGISTRY.index.setdefault(key, WeakSet()) for key in keys]
        for bucket in self._buckets:
            bucket.add(self)

    def _get_unmatched_calls(self) -> dict[AgentState, _Call]:
        """Return calls that may have been on transformed observations of this env."""
        return {
            agent: call
            for agent, (count, call) in list(_REGISTRY.unmatched.items())
            if count > self._unmatched_count
            and (not self._is_exact or (agent.has_representation and self.has_representation))
        }

    def _is_actor(self, agent: AgentState, call: _Call, action_hashes: list[int]) -> bool:
        is_unmatched = None in call.actions
        keys = [None] * self.num_envs if is_unmatched else self._hashes
        pairs = zip(keys, action_hashes, strict=True)
        if not all(action in call.actions[key] for key, action in pairs if call.actions.get(key)):
            self._match_counts[agent] = 0
            if not is_unmatched:
                self._overridden.add(agent)
            return False
        evidence = _CONCLUSIVE_MATCH_COUNT + 1 if call.is_continuous else 1
        self._match_counts[agent] = count = self._match_counts.get(agent, 0) + evidence
        has_read_env = not (is_unmatched and self._is_exact)
        return count >= _CONCLUSIVE_MATCH_COUNT or (has_read_env and agent not in self._overridden)


class _Registry:
    """All stacks' latest observations. They are hashed only once an agent is called."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.unindexed: WeakSet[PredictionMatcher] = WeakSet()
        self.index: WeakValueDictionary[int, WeakSet[PredictionMatcher]] = WeakValueDictionary()
        self.unmatched: WeakKeyDictionary[AgentState, tuple[int, _Call]] = WeakKeyDictionary()
        self.unmatched_count = 0


_REGISTRY = _Registry()


def record_prediction(
    agent: AgentState, policy: Any, observations: Observation, actions: Action
) -> None:
    """Record a call of `predict`, on one observation or on a batch."""
    row_count = np.size(actions) // math.prod(policy.action_space.shape)
    keys, action_hashes = _hash_rows(observations, row_count), _hash_rows(actions, row_count)
    is_continuous = isinstance(policy.action_space, spaces.Box)
    calls = _create_calls(agent, keys, observations)
    for key, action in zip(keys, action_hashes, strict=True):
        for call in calls.get(key, ()):
            call.actions[key].add(action)
            call.is_continuous = is_continuous
    if not calls:
        _REGISTRY.unmatched_count += 1
        call = _Call({None: set(action_hashes)}, is_continuous)
        _REGISTRY.unmatched[agent] = _REGISTRY.unmatched_count, call


def record_forward_pass(agent: AgentState, inputs: Any) -> None:
    """Record a forward pass on a batch of tensors, in which SB3 may have rescaled any image."""
    is_dict = isinstance(inputs, Mapping)
    if (tensor := inputs.get(REPRESENTATION_KEY) if is_dict else inputs) is not None:
        values = tensor.detach().float().cpu().numpy()
        # A representation of zeros says nothing of its env, and does not depend on its network.
        _create_calls(agent, _hash_rows(values, len(values)) if values.any() else [], None)


def _create_calls(
    agent: AgentState, keys: list[int], observations: Observation
) -> dict[int, list[_Call]]:
    """Return, by observation hash, the agent's call on each stack that has that observation."""
    calls = {}
    with _REGISTRY.lock:
        while _REGISTRY.unindexed:
            _REGISTRY.unindexed.pop().update_index()
        for key in keys:
            matchers = list(_REGISTRY.index.get(key, ()))
            # Envs with equal seeds start alike, and only the object's identity tells them apart.
            matchers = [each for each in matchers if each.observations is observations] or matchers
            if matchers:
                calls[key] = [matcher.calls.setdefault(agent, _Call()) for matcher in matchers]
                calls[key][0].is_sole_env |= len(matchers) == 1
    return calls


def _hash_representation(observations: Observation, row_count: int) -> list[int]:
    has_key = isinstance(observations, Mapping) and REPRESENTATION_KEY in observations
    return _hash_rows(observations[REPRESENTATION_KEY], row_count) if has_key else []


def _hash_rows(values: Any, row_count: int) -> list[int]:
    """Hash each row of a batch, ignoring its float precision and its axes of length one."""
    if isinstance(values, Mapping):
        columns = [_hash_rows(values[key], row_count) for key in sorted(values, key=str)]
        return list(map(hash, zip(*columns, strict=True)))
    try:
        array = np.asarray(values)
        is_image = array.dtype == np.uint8 and array.ndim > 1
        rows = (array if is_image else array.astype(np.float32)).reshape(row_count, -1)
    except (TypeError, ValueError, RuntimeError):  # not numbers that an SB3 agent could read
        return [0] * row_count
    return [hash(row.tobytes()) for row in rows]
