"""Reads and restores the state of every component in a stack."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from effectwrap.checkpoint.encoding import StateDicts
from effectwrap.checkpoint.migrations import migrate_state
from effectwrap.core.component import CheckpointError, Component, StateDict
from effectwrap.wrappers.stack.traversal import Address, AnyEnv, get_address, scatter, visit


def get_state_dicts(env: AnyEnv, kind: type[Component] = Component) -> StateDicts:
    """Return a copy of the persistent state of every component of class `kind`."""
    states = defaultdict(list)
    for name, state in visit(env, _get_named_state, kind=kind):
        states[name].append(state)
    return dict(states)


def load_state_dicts(env: AnyEnv, states: StateDicts, names: Collection[str] | None = None) -> None:
    """Validate the entries for the components in `names`, and then load them all.

    With `names=None` every component is loaded, and a missing entry is an error.
    """
    addresses = defaultdict(list)
    for name, title, is_optional, address in visit(env, _describe_component):
        if name in states and (names is None or name in names):
            addresses[name].append(address)
        elif names is None and not is_optional:
            raise CheckpointError(
                f"There is no saved state for this env's {title}, only for {sorted(states)}. Use "
                "the wrappers that it was saved from, or pass checkpoint=path to just those."
            )
    assignments: dict[Address, StateDict] = {}
    for name, targets in addresses.items():
        if len(entries := states[name]) != len(targets):
            entries = [replace(entries[0], is_broadcast=True)] * len(targets)
        assignments.update(zip(targets, entries, strict=True))
    scatter(env, _validate_state, assignments)
    scatter(env, _load_state, assignments)


def _describe_component(component: Component) -> tuple[str, str, bool, Address]:
    return component.name, component.title, component.is_optional, get_address(component)


def _get_named_state(component: Component) -> tuple[str, StateDict]:
    return component.name, component.state_dict()


def _validate_state(component: Component, state: StateDict) -> None:
    component.validate_state(migrate_state(component, state))


def _load_state(component: Component, state: StateDict) -> None:
    component.load_state_dict(migrate_state(component, state))
