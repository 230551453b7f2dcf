"""Table 2.3's variables, and the validation of their values."""

from collections.abc import Mapping, Sequence
from math import inf, pi
from typing import Any

import numpy as np

from effectwrap.config.parsing import format_suggestion
from effectwrap.core.types import Array
from effectwrap.envs.causalworld.tasks import Spaces, Task, build_cylinder_spaces
from effectwrap.interventions.variables import Variable

_LINK_COUNT = 12
_COLOR: Spaces = ((0, 0.5), (0.5, 1))
_MASS: Spaces = ((0.015, 0.045), (0.045, 0.1))
_FRICTION: Spaces = ((0.3, 0.6), (0.6, 0.8))
_SIZE: Spaces = ((0.055, 0.075), (0.075, 0.095))
_YAW: Spaces = ((-pi, pi), (-pi, pi))
_JOINT_BOUNDS = ((-1.57, -1.2, -3.0) * 3, (-0.69, 0, 0) * 3, (1.0, 1.57, 3.0) * 3)

_LIMITS: dict[str, tuple[Any, Any]] = {
    "color": (0, 1),
    "mass": (1e-4, 100),
    "friction": (0, 10),
    "size": (0.005, 0.3),
    "gravity": (-100, 100),
    "positions": (_JOINT_BOUNDS[0], _JOINT_BOUNDS[2]),
    "offsets": (-pi, pi),
    "strength": (0, 10),
    "gain": (-10, 10),
}
"""The simulator's valid ranges, keyed by the last word of a variable's name."""


ACTUATOR_VARIABLES = (
    Variable("joint_offsets", ([-0.15] * 9, [0.15] * 9), ([0.15] * 9, [0.3] * 9)),
    Variable("finger_strength", ([0.5] * 3, [1] * 3), ([0.2] * 3, [0.5] * 3)),
    Variable("finger_gain", ([0.5] * 3, [1] * 3), ([-1] * 3, [0.5] * 3)),
)
"""Actuator faults, which are not in the thesis."""
NOMINAL_ACTUATORS: dict[str, Array] = {
    "joint_offsets": np.zeros(9),
    "finger_strength": np.ones(3),
    "finger_gain": np.ones(3),
}


def get_limits(name: str) -> tuple[Any, Any]:
    """Return the lowest and highest valid values of the variable `name`."""
    return _LIMITS.get(name.rpartition("_")[2], (-inf, inf))


def declare_variables(task: Task, block_heights: list[float], goal_count: int) -> list[Variable]:
    """Return a task's variables. With several blocks or goals, a variable has a row for each."""
    block_axis = (len(block_heights),) if len(block_heights) > 1 else ()
    goal_axis = (goal_count,) if goal_count > 1 else ()
    table: dict[str, tuple[tuple[int, ...], Any]] = {
        "gravity": ((), ((-10, -7), (-7, -4))),
        "floor_friction": ((), _FRICTION),
        "stage_friction": ((), _FRICTION),
        "floor_color": ((3,), _COLOR),
        "stage_color": ((3,), _COLOR),
        "joint_positions": ((9,), (_JOINT_BOUNDS[:2], _JOINT_BOUNDS[1:])),
        "link_mass": ((_LINK_COUNT,), _MASS),
        "link_color": ((_LINK_COUNT, 3), _COLOR),
        "goal_color": ((*goal_axis, 3), _COLOR),
    }
    rows = goal_axis if task.has_separate_goals else ()
    table["goal_position"] = ((*rows, *np.shape(task.goal_spaces[0][0])), task.goal_spaces)
    if not task.has_separate_goals:
        table["goal_yaw"] = ((), _YAW)
    if block_heights:
        spaces = task.block_spaces or build_cylinder_spaces(max(block_heights))
        table["block_position"] = ((*block_axis, *np.shape(spaces[0][0])), spaces)
        table["block_yaw"] = (block_axis, _YAW)
        table["block_mass"] = (block_axis, _MASS)
        table["block_color"] = ((*block_axis, 3), _COLOR)
    if len(block_heights) == goal_count == 1:
        table["block_size"] = table["goal_size"] = ((3,), _SIZE)
    return [
        Variable(name, *([np.broadcast_to(bound, shape) for bound in space] for space in spaces))  # type: ignore[arg-type]
        for name, (shape, spaces) in table.items()
    ]


def build_groups(task: Task, variables: Sequence[Variable]) -> dict[str, tuple[str, ...]]:
    """Return the named groups. They omit `goal_size`, which follows `block_size` unless set."""
    names = [variable.name for variable in variables]
    has_yaw = "goal_yaw" in names and task.has_floor_goal
    return {
        "goal": ("goal_position", "goal_yaw") if has_yaw else ("goal_position",),
        "hidden": tuple(name for name in ("block_mass", "floor_friction") if name in names),
        "everything": tuple(name for name in names if name != "goal_size"),
    }


def parse_intervention(
    values: Mapping[str, object], shapes: dict[str, tuple[int, ...]]
) -> dict[str, Array]:
    """Validate `values`, and broadcast each to its variable's shape."""
    if not isinstance(values, Mapping):
        raise TypeError(f"An intervention must be a dict from names to values, not {values!r}.")
    parsed = {}
    for raw_name, value in values.items():
        name = str(raw_name).strip().lower()
        if name not in shapes:
            raise ValueError(
                f"Unknown variable {raw_name!r}. {format_suggestion(raw_name, shapes)}"
            )
        low, high = get_limits(name)
        try:
            array = np.broadcast_to(np.array(value, float), shapes[name]).copy()
        except (TypeError, ValueError):
            raise ValueError(
                f"{name} must be numbers of shape {shapes[name]}, not {value!r}."
            ) from None
        if not (np.isfinite(array) & (array >= low) & (array <= high)).all():
            raise ValueError(f"{name} must be finite and from {low} to {high}, not {value!r}.")
        parsed[name] = array
    return parsed
