"""The state of the wrappers that an agent was trained under.

A policy is meaningless under any representation but its own. So the state belongs to the agent,
and is *bound* to its training env only until another agent, or a file, needs that env.
"""

import time
import warnings
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from effectwrap.causalcf.representation import Representation, compute_identity
from effectwrap.checkpoint.encoding import StateDicts
from effectwrap.core.component import CheckpointError, Component, Source
from effectwrap.core.memory import collect_disposable
from effectwrap.core.types import Layer
from effectwrap.sb3.pipeline import PIPELINE, describe_pipeline
from effectwrap.wrappers.stack.mode import Revision
from effectwrap.wrappers.stack.persistence import get_state_dicts, load_state_dicts
from effectwrap.wrappers.stack.traversal import (
    WORKER_ENVS,
    Address,
    AnyEnv,
    get_address,
    get_base_env,
    get_component_names,
    get_components,
    is_reachable,
    visit,
)

_MIN_SNAPSHOT_INTERVAL = 0.1  # seconds; a check for workers at every step would be slow
_SNAPSHOT_TIME_FRACTION = 0.02
_OWNERS: "WeakValueDictionary[Address, AgentState]" = WeakValueDictionary()


class RepresentationError(CheckpointError, RuntimeError):
    """An agent would act on a representation other than the one that it was trained on.

    It is also a `RuntimeError`, because SB3's `load` handles a `ValueError` as an old optimizer.
    """


class RepresentationStatus(NamedTuple):
    """Attributes of a `Representation`, which may be in another process."""

    identity: str | None
    source: Source
    is_replaceable: bool
    affects_observations: bool


class AgentState:
    """Live in the env to which it is bound, and otherwise stored here as checkpoint entries."""

    def __init__(self, entries: StateDicts | None = None, model: BaseAlgorithm | None = None):
        collect_disposable()
        self.entries, self.model = entries or {}, model
        self.is_provisional = entries is None
        """The agent has neither learned nor been loaded, so it only mirrors its env's state."""
        self.is_awaiting_weights = False
        """It was read from an agent's file, whose weights SB3 has yet to load."""
        self.bound_env: Layer | None = None
        self.has_representation = Representation.name in self.entries
        self.version = 0
        """Increases with each training step, and with each load of weights."""
        self._pipeline_env: VecEnv | None = None
        self._start_time = 0.0
        self._next_snapshot = 0, 0.0
        if self.is_provisional and model and model.env:
            self.has_representation = Representation.name in get_component_names(model.env)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of a policy gets only what travels with its weights."""
        return AgentState, (self.get_policy_entries(),)

    @property
    def _live_env(self) -> Layer | None:
        return self.model.env if self.is_provisional and self.model else self.bound_env

    def get_entries(self, kind: type[Component] = Component) -> StateDicts:
        """Return all entries, with current values for the components of class `kind`."""
        if self.model and self.model.start_time != self._start_time:
            # It may have trained on an env with no wrapper of ours.
            self._pipeline_env, self._start_time = self.model.env, self.model.start_time
        if self._pipeline_env and is_reachable(self._pipeline_env):
            self.entries[PIPELINE] = [describe_pipeline(self._pipeline_env)]
        if (env := self._live_env) is None:
            return dict(self.entries)
        if is_reachable(env):
            with suppress(EOFError, OSError):  # an interrupted worker may not have exited yet
                return self.entries | get_state_dicts(env, kind)
        warnings.warn(
            "The env's workers have stopped, so the agent has the state of any wrappers in them "
            "as of its latest snapshot.",
            stacklevel=1,
        )
        return self.entries | {each.name: [each.state_dict()] for each in get_components(env)}

    def get_policy_entries(self) -> StateDicts:
        """Return the representation, with the pipeline that contains it; or nothing."""
        entries = self.get_entries(Representation) if self.has_representation else {}
        return {name: entries[name] for name in (Representation.name, PIPELINE) if name in entries}

    def get_identities(self) -> list[str]:
        """Return the trained representations' identities: several if each sub-env has one."""
        if (env := self._live_env) and is_reachable(env) and (statuses := get_statuses(env)):
            return [status.identity for status in statuses if status.identity]
        return get_identities(self.get_policy_entries())

    def is_loaded_in(self, env: AnyEnv) -> bool:
        """Return whether each representation in `env` is this agent's, or the agent has none."""
        identities = self.get_identities()
        return not identities or all(status.identity in identities for status in get_statuses(env))

    def create_mismatch_error(self, env: AnyEnv) -> RepresentationError:
        """Return the error for an env in which this agent's representation is not loaded."""
        return RepresentationError(
            f"This agent was trained on the representation {self.get_identities()[0]}, and this "
            f"env's wrapper has {get_statuses(env)[0].identity or 'an untrained one'}. Call "
            "effectwrap.load(env, model) before env.reset(), or run the agent inside `with "
            "effectwrap.evaluating(env, model):`. To train the agent on the env's representation "
            "instead, call effectwrap.sb3.unlink(model)."
        )

    def load_representation(
        self, env: AnyEnv, *, force: bool = False, has_acted: bool = False
    ) -> None:
        """Load the representation into `env`, unless it is there already.

        Without `force`, it is an error to replace one that the user trained or loaded. With
        `has_acted`, it is an error if the latest observations depend on the one in `env`.
        """
        if self.is_loaded_in(env):
            return
        for status in get_statuses(env):
            if not (force or status.is_replaceable) or (has_acted and status.affects_observations):
                raise self.create_mismatch_error(env)
        entries = self.get_policy_entries()
        unbind_agents(env)
        try:
            load_state_dicts(env, entries, [Representation.name])
        except CheckpointError as error:
            raise RepresentationError(f"The agent's representation does not fit. {error}") from None
        visit(env, setattr, "source", "agent")

    def bind(self, env: Layer, *, force: bool = False, load: bool = True) -> None:
        """Make `env` the training env: its wrappers load this state, and from then on store it.

        Without `force`, a wrapper keeps a state that the user loaded into it or froze in it.
        """
        if self.is_provisional:
            self.is_provisional = False
        elif load:
            self.unbind()
            self.load_representation(env, force=force)
        unbind_agents(env)
        names = dict.fromkeys(get_component_names(env))
        skipped = {Representation.name, *([] if force else visit(env, _get_name_if_user_chosen))}
        for name in (names.keys() & self.entries.keys()) - skipped if load else ():
            try:
                load_state_dicts(env, self.entries, [name])
            except CheckpointError as error:
                warnings.warn(f"This wrapper does not resume the agent's. {error}", stacklevel=1)
        visit(env, setattr, "source", "agent")
        _OWNERS.update(dict.fromkeys(visit(env, get_address), self))
        self.bound_env, self._next_snapshot = env, (0, 0.0)
        self.has_representation |= Representation.name in names
        for component in get_components(env):  # these are always reachable, so need no snapshot
            self.entries.pop(component.name, None)

    def unbind(self) -> None:
        """Store a copy of the state, so that the bound env can be used for another."""
        self.entries = self.get_entries()
        for address in [address for address, owner in _OWNERS.items() if owner is self]:
            del _OWNERS[address]
        self.bound_env = self._pipeline_env = None

    def record_training_step(self, env: Layer) -> None:
        """Bind to `env`, and periodically copy the state in its workers, which Ctrl-C kills."""
        if self.bound_env is not env:
            self.bind(env, load=get_owners(env) != {self})
        if self.model and self.model.env is env:
            self._pipeline_env, self._start_time = env, self.model.start_time
        self.version += 1
        next_version, next_time = self._next_snapshot
        if self.version >= next_version or time.monotonic() >= next_time:
            self._snapshot_workers(get_base_env(env))

    def _snapshot_workers(self, base_env: Layer) -> None:
        """The next is due when `version` has doubled, or sooner if snapshots are cheap."""
        start_time = time.monotonic()
        if isinstance(base_env, WORKER_ENVS):
            self.entries |= get_state_dicts(base_env)
        interval = max(
            (time.monotonic() - start_time) / _SNAPSHOT_TIME_FRACTION, _MIN_SNAPSHOT_INTERVAL
        )
        self._next_snapshot = 2 * self.version, start_time + interval


def get_owners(env: AnyEnv) -> set[AgentState]:
    """Return the agents whose state is bound to any component in `env`."""
    return {owner for address in visit(env, get_address) if (owner := _OWNERS.get(address))}


def unbind_agents(env: AnyEnv) -> None:
    """Call this before the state in `env` is replaced or lost."""
    Revision.count += 1
    for owner in get_owners(env):
        owner.unbind()


def get_identities(entries: StateDicts) -> list[str]:
    """Return the identities of the trained representations among `entries`."""
    return list(filter(None, map(compute_identity, entries.get(Representation.name, []))))


def get_statuses(env: AnyEnv) -> list[RepresentationStatus]:
    """Return the status of each representation in a stack."""
    return visit(env, _get_status, kind=Representation)


def _get_status(representation: Representation) -> RepresentationStatus:
    return RepresentationStatus(*(getattr(representation, n) for n in RepresentationStatus._fields))


def _get_name_if_user_chosen(component: Component) -> str | None:
    is_chosen = component.source == "user" or (component.frozen and component.is_trained)
    return component.name if is_chosen else None
