"""Reads and assigns a setting on whichever components in a stack have it."""

from dataclasses import fields, replace
from typing import Any

from stable_baselines3.common.vec_env import CloudpickleWrapper

from effectwrap.core.component import Component
from effectwrap.wrappers.stack.traversal import visit

SETTING_NAMES: set[str] = set()
MUTABLE_SETTING_NAMES: set[str] = set()
_ALTERNATIVES = {
    "frozen": "Call effectwrap.freeze or unfreeze",
    "mode": 'Pass it to the constructor; for "train" or "eval", call effectwrap.set_mode',
}


def register_settings(settings_class: Any) -> None:
    """Make wrappers intercept these names. Other attributes never cost a call to the workers."""
    SETTING_NAMES.update(field.name for field in fields(settings_class))
    MUTABLE_SETTING_NAMES.update(
        f.name for f in fields(settings_class) if f.metadata.get("mutable")
    )


def get_setting_names(env: object) -> set[str]:
    """Return the names of all settings in the stack."""
    return set().union(*visit(env, _get_field_names))


def get_setting(env: object, name: str) -> list[Any]:
    """Return a mutable setting's value in each component that has it."""
    replies = visit(env, _get_setting, name) if name in MUTABLE_SETTING_NAMES else []
    return [value for values in replies for value in values]


def set_setting(env: object, name: str, value: Any, *, dry_run: bool = False) -> bool:
    """Assign a setting, and return whether the stack has it. Raises if it is not mutable."""
    # Cloudpickle lets a lambda reach the workers.
    arguments = name, CloudpickleWrapper(value), dry_run
    return name in SETTING_NAMES and any(visit(env, _set_setting, *arguments))


def _get_field_names(component: Component) -> set[str]:
    return {field.name for field in fields(component.settings)} if component.settings else set()


def _get_setting(component: Component, name: str) -> list[Any]:
    return [component.get_setting(name)] if name in _get_field_names(component) else []


def _set_setting(component: Component, name: str, value: CloudpickleWrapper, dry_run: bool) -> bool:
    if name not in _get_field_names(component):
        return False
    if name not in MUTABLE_SETTING_NAMES:
        hint = f"Pass {name}={value.var!r} to its constructor"
        hint = _ALTERNATIVES.get(name, hint)
        raise AttributeError(f"The setting {name!r} of {component.title} is read-only. {hint}.")
    settings = replace(component.settings, **{name: value.var})
    if not dry_run:
        component.settings = settings
    return True
