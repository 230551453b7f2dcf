"""Assigns the mode of every component in a stack, whether it was requested or detected."""

from typing import Literal

from effectwrap.core.component import Component, Mode
from effectwrap.wrappers.stack.traversal import AnyEnv, visit


class Revision:
    """Counts changes of any component's mode or state, so that caches know when they are stale."""

    count = 0


def apply_mode(
    env: AnyEnv, attribute: Literal["requested_mode", "detected_mode"], mode: Mode
) -> None:
    """Assign `mode` to one of the two attributes that determine `Component.mode`."""
    Revision.count += any(visit(env, _assign_mode, attribute, mode))


def _assign_mode(component: Component, attribute: str, mode: Mode) -> bool:
    is_changed: bool = getattr(component, attribute) != mode
    setattr(component, attribute, mode)
    return is_changed
