"""The indices, bounds, scaling and object slots of the structured observation."""

from typing import Any

import numpy as np
from gymnasium import spaces

from effectwrap.core.types import Array
from effectwrap.spaces.parts import MISSING_INDEX

_ROBOT_SIZE = 28  # time left, joint positions and velocities, fingertips
_POSE = {"type": 1, "size": 3, "cartesian_position": 3, "orientation": 4}
_MOTION = {"linear_velocity": 3, "angular_velocity": 3}
_POSITIONS = "cartesian_position", "end_effector_positions"
_RELATIVE_UNIT = 0.1  # meters
_DYNAMIC_PARTS = {"cartesian_position": 3, "orientation": 4} | _MOTION


class ObservationLayout:
    """The layout of one task's observation, read from the upstream env's keys and bounds."""

    def __init__(
        self, upstream: Any, blocks: list[str], *, shows_time: bool, relative_positions: bool
    ) -> None:
        task, stage = upstream.get_task(), upstream.get_stage()
        self._indices: dict[str, list[int]] = {}
        lows: list[float] = []
        highs: list[float] = []
        for keys, bounds in (
            (task._task_robot_observation_keys, upstream.get_robot()._robot_observations),
            (task._task_stage_observation_keys, stage._stage_observations),
        ):
            for key in keys:
                start = len(lows)
                lows.extend(bounds._lower_bounds[key])
                highs.extend(bounds._upper_bounds[key])
                self._indices[key] = list(range(start, len(lows)))
        self.names = tuple(
            key.replace("_", " ") + f" {index}" * (len(indices) > 1)
            for key, indices in self._indices.items()
            for index in range(len(indices))
        )
        low, high = np.array(lows, float), np.array(highs, float)
        block_indices = [i for name in blocks for i in self._get_indices(name, _DYNAMIC_PARTS)]
        self._dynamic_indices = np.array([*range(_ROBOT_SIZE), *block_indices])
        self._low, self._span = low[self._dynamic_indices], (high - low)[self._dynamic_indices]
        self._shows_time = shows_time
        origin = [f"{name}_cartesian_position" for name in blocks[:1]]
        others = [key for key in self._indices if key.endswith(_POSITIONS) and key not in origin]
        keys = origin + others if relative_positions and blocks else []
        points = np.array([i for key in keys for i in self._indices[key]], int).reshape(-1, 3)
        self._position_indices, self._position_bounds = points, (low[points], high[points])
        self.space = self._build_space(low)
        bodies = list(stage.get_rigid_objects()) or list(stage.get_visual_objects())
        self.slots = tuple(self._build_slot(name, name in blocks) for name in bodies)
        """Algorithm 1: for each object, the robot's 28 values, its own 17, and its goal's 11."""

    def build_observation(self, template: Array, raw_values: list[float]) -> Array:
        """Return a copy of `template` with scaled `raw_values` for the time, robot and blocks."""
        observation = template.copy()
        observation[self._dynamic_indices] = 2 * (raw_values - self._low) / self._span - 1
        return observation

    def apply_options(self, observation: Array) -> Array:
        """Apply `shows_time` and `relative_positions` to an upstream observation, in place."""
        # Rounding can take the remaining time below -1.
        observation[0] = max(observation[0], -1) if self._shows_time else 1
        if len(self._position_indices):
            low, high = self._position_bounds
            meters = low + (observation[self._position_indices] + 1) / 2 * (high - low)
            observation[self._position_indices[1:]] = (meters[1:] - meters[0]) / _RELATIVE_UNIT
        return observation

    def _build_space(self, lows: Array) -> spaces.Box:
        """Return the actual bounds. Upstream declares ±1, which positions and velocities exceed."""
        low, high = np.full(len(lows), -np.inf), np.full(len(lows), np.inf)
        for key, indices in self._indices.items():
            if key.endswith("_type"):
                low[indices], high[indices] = 0, lows[indices]
            elif key.endswith(("_orientation", "time_left_for_task")):
                low[indices], high[indices] = -1, 1
        return spaces.Box(low, high, dtype=np.float64)

    def _build_slot(self, name: str, is_block: bool) -> tuple[int, ...]:
        # An obstacle is fixed, so it serves as its own goal and has no velocity.
        goal = name.replace("tool", "goal") if is_block else name
        state = self._get_indices(name, _POSE | _MOTION)
        return (*range(_ROBOT_SIZE), *state, *self._get_indices(goal, _POSE))

    def _get_indices(self, name: str, parts: dict[str, int]) -> list[int]:
        return [
            index
            for part, size in parts.items()
            for index in self._indices.get(f"{name}_{part}", [MISSING_INDEX] * size)
        ]
