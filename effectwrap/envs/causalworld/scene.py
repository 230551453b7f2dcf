"""Converts variable values to interventions on the upstream robot and stage."""

from collections.abc import Callable
from typing import Any

import numpy as np

from effectwrap.core.types import Array
from effectwrap.envs.causalworld.tasks import Task

Values = dict[str, Array]
_ARENA = ("floor_friction", "stage_friction", "floor_color", "stage_color")
_MOTION = ("cartesian_position", "orientation", "linear_velocity", "angular_velocity")
_SIZES = {"block_size", "goal_size"}
GOAL_GEOMETRY = {"goal_position", "goal_yaw", *_SIZES}
BODY_GEOMETRY = {"block_position", "block_yaw", "joint_positions", *_SIZES}
"""The variables that can make bodies overlap."""


class Scene:
    """A task's robot, blocks and goals."""

    def __init__(self, upstream: Any, task: Task) -> None:
        self._robot, self._stage = upstream.get_robot(), upstream.get_stage()
        bodies = self._stage.get_rigid_objects()
        self.blocks = [name for name, body in bodies.items() if body.is_not_fixed()]
        self.goals = list(self._stage.get_visual_objects())
        self._task = task
        self._default_goal_centers = self.get_states(self.goals, "cartesian_position")
        self._default_goal_orientations = self.get_states(self.goals, "orientation")

    def get_states(self, names: list[str], quantity: str) -> Array:
        """Return `quantity` for each object in `names`, one row each."""
        return np.array([self._stage.get_object_state(name, quantity) for name in names], float)

    def get_parameters(self) -> Values:
        """Return the current values of all variables except positions, orientations and sizes."""
        robot, stage = (part.get_current_variable_values() for part in (self._robot, self._stage))
        values = {name: stage[name] for name in _ARENA} | {"gravity": stage["gravity"][2]}
        values["goal_color"] = [stage[goal]["color"] for goal in self.goals]
        for quantity in ("mass", "color"):
            values[f"link_{quantity}"] = [robot[x][quantity] for x in self._robot.get_link_names()]
            values[f"block_{quantity}"] = [stage[block][quantity] for block in self.blocks]
        return {name: np.array(value, float) for name, value in values.items()}

    def apply(self, new: Values, active: Values) -> None:
        """Set the `new` values. `active` has those that were set earlier in the episode."""
        new = _link_sizes(new, active)
        self._robot.apply_interventions(self._build_robot_changes(new))
        changes: dict[str, Any] = {name: new[name][()] for name in _ARENA if name in new}
        if "gravity" in new:
            changes["gravity"] = np.array([0, 0, new["gravity"]])
        objects = self._build_block_changes(new) | self._build_goal_changes(new, active | new)
        changes |= {name: change for name, change in objects.items() if change}
        self._stage.apply_interventions(changes)

    def prepare_rollback(self, new: Values, active: Values) -> Callable[[], None]:
        """Return a function that restores the current scene after `apply(new, active)`."""
        new = _link_sizes(new, active)
        robot = self._robot.get_current_variable_values()
        # Writing a pose or a mass back rounds it, so only the values in `new` are restored.
        robot = {key: robot[key] for key in self._build_robot_changes(new)}
        stage = self._stage.get_current_variable_values()
        changes = {name: stage[name] for name in (*_ARENA, "gravity") if name in new}
        objects = self._build_block_changes(new) | self._build_goal_changes(new, new)
        for name, change in objects.items():
            motion = _MOTION if name in self.blocks and new.keys() & BODY_GEOMETRY else ()
            changes[name] = {k: v for k, v in stage[name].items() if k in change or k in motion}

        def roll_back() -> None:
            self._robot.apply_interventions(robot)
            self._stage.apply_interventions(changes)

        return roll_back

    def _build_robot_changes(self, new: Values) -> dict[str, Any]:
        changes: dict[str, Any] = {name: new[name] for name in new.keys() & {"joint_positions"}}
        links = self._robot.get_link_names()
        for quantity in ("mass", "color"):
            for link, value in zip(links, new.get(f"link_{quantity}", ()), strict=False):
                changes.setdefault(link, {})[quantity] = value
        return changes

    def _build_block_changes(self, new: Values) -> dict[str, dict[str, Any]]:
        changes = {}
        columns = {k.removeprefix("block_"): v for k, v in new.items() if k.startswith("block_")}
        for row, name in enumerate(self.blocks):
            values = {k: v[row] if len(self.blocks) > 1 else v[()] for k, v in columns.items()}
            change: dict[str, Any] = {k: values[k] for k in ("mass", "color") if k in values}
            height = self._stage.get_object_state(name, "size")[2]
            if (size := values.get("size")) is not None:
                # Upstream replaces the body, and resets it to its initial pose, at rest.
                state = self._stage.get_object_full_state(name)
                change |= {quantity: state[quantity] for quantity in _MOTION} | {"size": size}
                position = change["cartesian_position"]
                position[2] = size[2] / 2 + round(position[2] - height / 2, 12)  # same base height
                height = size[2]
            if "position" in values:
                change["cartesian_position"] = _convert_to_cartesian(values["position"], height / 2)
            if "yaw" in values:
                change["euler_orientation"] = [0, 0, values["yaw"]]
            changes[name] = change
        return changes

    def _build_goal_changes(self, new: Values, active: Values) -> dict[str, dict[str, Any]]:
        columns: dict[str, Any] = {}
        if "goal_color" in new:
            columns["color"] = new["goal_color"].reshape(-1, 3)
        if "goal_size" in new:
            columns["size"] = [new["goal_size"]]
        if new.keys() & GOAL_GEOMETRY:
            height = columns.get("size", self.get_states(self.goals[:1], "size"))[0][2]
            columns["cartesian_position"] = self._compute_goal_positions(active, height)
            if not self._task.has_separate_goals:
                yaw = active.get("goal_yaw", 0)
                columns["orientation"] = _rotate_quaternions(self._default_goal_orientations, yaw)
        return {
            name: {quantity: rows[row] for quantity, rows in columns.items()}
            for row, name in enumerate(self.goals)
        }

    def _compute_goal_positions(self, active: Values, height: float) -> Array:
        positions, position = self._default_goal_centers.copy(), active.get("goal_position")
        if position is not None and (self._task.has_separate_goals or len(position) == 3):
            rows = np.atleast_2d(position)
            return np.array([_convert_to_cartesian(row, height / 2) for row in rows])
        center, yaw = positions[:, :2].mean(0), active.get("goal_yaw", 0)
        rotation = np.array([[np.cos(yaw), np.sin(yaw)], [-np.sin(yaw), np.cos(yaw)]])
        target = center if position is None else _convert_to_cartesian(position)[:2]
        positions[:, :2] = target + (positions[:, :2] - center) @ rotation
        if active.keys() & _SIZES and self._task.has_floor_goal:
            positions[:, 2] = height / 2
        return positions


def _link_sizes(new: Values, active: Values) -> Values:
    """Copy a new block size to the goal, or the reverse, unless both have been set."""
    size_names = (new.keys() | active.keys()) & _SIZES
    if len(size_names) == 1 and (name := size_names.pop()) in new:
        return new | dict.fromkeys(_SIZES, new[name])
    return new


def _convert_to_cartesian(position: Array, resting_height: float = 0) -> Array:
    radius, angle, height = (*position, resting_height)[:3]
    return np.array([radius * np.cos(angle), radius * np.sin(angle), height])


def _rotate_quaternions(quaternions: Array, yaw: Any) -> Array:
    """Rotate rows of (x, y, z, w) by `yaw` radians about the vertical axis."""
    x, y, z, w = quaternions.T
    rotated: Array = np.cos(yaw / 2) * quaternions + np.sin(yaw / 2) * np.stack([-y, x, w, -z], 1)
    return rotated
