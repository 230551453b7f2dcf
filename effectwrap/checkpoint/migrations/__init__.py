"""Upgrades stored entries to the current format, selected by their stored format version."""

from dataclasses import replace
from typing import Any

from effectwrap.checkpoint.migrations import format_1, format_4
from effectwrap.core.component import FORMAT_VERSION, Component, StateDict

# For each released version, the components whose entries differ in the next released version.
_MIGRATIONS = {1: format_1.MIGRATIONS, 4: format_4.MIGRATIONS}
READABLE_VERSIONS = (*_MIGRATIONS, FORMAT_VERSION)


def create_entry(name: str, description: dict[str, Any], file_version: int) -> StateDict:
    """Return an entry with no arrays yet. From format 5 on, each entry has its own version."""
    # Format 4 rewrote the representation of a format 1 agent without migrating or marking it.
    is_unmarked = file_version == 4 and name == "causalcf" and "direct" not in description
    return StateDict(description, {}, description.pop("format", 1 if is_unmarked else file_version))


def migrate_state(component: Component, state: StateDict) -> StateDict:
    """Return `state` in the current format. `component` supplies shapes, and is not changed."""
    stored_version = state.version
    for version, migrations in _MIGRATIONS.items():
        if stored_version <= version and component.name in migrations:
            state = migrations[component.name](component, state)
    return replace(state, version=FORMAT_VERSION)
