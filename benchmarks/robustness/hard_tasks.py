"""Tasks that PPO fails to learn under uniform sampling, each with a scripted solution."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from effectwrap import Variable
from effectwrap.core.types import Array, Info, Step


class Gate(gym.Env[Array, Array]):
    """A point mass must pass through a gate in a wall and reach the goal behind it.

    Based on the point mass of self-paced deep RL (Klink et al., 2020). The dense reward leads
    straight into the wall, and a collision ends the episode.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (7,))
    action_space = spaces.Box(-1, 1, (2,))
    causal_variables = (
        Variable("position", (-4, 4)),
        Variable("width", (0.5, 1)),
        Variable("friction", (0, 4)),
    )
    MAX_STEPS, GOAL_Y = 100, -3.0

    def __init__(self) -> None:
        self.position, self.width, self.friction = 0.0, 1.0, 2.0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self.x, self.y, self.vx, self.vy, self._step_count = 0.0, 3.0, 0.0, 0.0, 0
        return self._get_observation(), {}

    def step(self, action: Array) -> Step:
        force_x, force_y = (15 * min(max(component, -1), 1) for component in action.tolist())
        crashed = False
        for _ in range(5):
            self.vx += 0.02 * (force_x - self.friction * self.vx)
            self.vy += 0.02 * (force_y - self.friction * self.vy)
            was_above = self.y > 0
            self.x = min(max(self.x + 0.02 * self.vx, -4), 4)
            self.y = min(max(self.y + 0.02 * self.vy, -4), 4)
            self.vx *= abs(self.x) < 4
            self.vy *= abs(self.y) < 4
            crashed |= was_above != (self.y > 0) and abs(self.x - self.position) > self.width / 2
        self._step_count += 1
        distance = math.hypot(self.x, self.y - self.GOAL_Y)
        info = {"is_success": not crashed and distance < 0.25}
        return (
            self._get_observation(),
            math.exp(-0.6 * distance),
            crashed,
            self._step_count == self.MAX_STEPS,
            info,
        )

    def get_scripted_action(self) -> Array:
        """Align above the gate, pass through it, and then move to the goal."""
        is_aligned = abs(self.x - self.position) + 0.2 * abs(self.vx) < self.width / 4
        x, y = (self.position, -1 if is_aligned else 1) if self.y > 0 else (0, self.GOAL_Y)
        return np.array([x - self.x - 0.4 * self.vx, y - self.y - 0.4 * self.vy])

    def _get_observation(self) -> Array:
        body = self.x / 4, self.y / 4, self.vx / 4, self.vy / 4
        gate = self.position / 4, self.width / 4 - 1, self.friction / 2 - 1
        return np.array(body + gate, np.float32)


class WideGate(Gate):
    """`Gate` with the published task's range of widths, most of which are easy."""

    causal_variables = (
        Variable("position", (-4, 4)),
        Variable("width", (0.5, 8)),
        Variable("friction", (0, 4)),
    )

    def __init__(self) -> None:
        super().__init__()
        self.width = 4.25


class Parking(gym.Env[Array, np.int64]):
    """A car must enter a bay at the origin, aligned with it. The reward is sparse.

    The bay is a gap in a row of parked cars. Touching the row or the curb ends the episode.
    By default the car starts just outside the bay. An action selects forward or reverse, and left,
    straight or right. The env has no `is_success`, so a curriculum sees only returns.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (5,))
    action_space = spaces.Discrete(6)
    causal_variables = (
        Variable("start", ((-15, -15), (-1.5, 15))),
        Variable("heading", (-math.pi, math.pi)),
        Variable("turning_radius", (1.5, 3)),
    )
    MAX_STEPS, STEP_DISTANCE = 120, 0.4

    def __init__(self) -> None:
        self.start, self.heading, self.turning_radius = np.array([-1.5, 0.0]), 0.0, 2.0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self.x, self.y = self.start.tolist()
        self.angle, self._step_count = self.heading, 0
        return self._get_observation(), {}

    def step(self, action: np.int64) -> Step:
        gear, steering = divmod(int(action), 3)
        displacement = self.STEP_DISTANCE * (1 - 2 * gear)
        angle_change = displacement * (steering - 1) / self.turning_radius
        self.x += displacement * math.cos(self.angle + angle_change / 2)
        self.y += displacement * math.sin(self.angle + angle_change / 2)
        self.angle += angle_change
        self._step_count += 1
        parked = math.hypot(self.x, self.y) < 0.4 and math.cos(self.angle) > math.cos(0.25)
        crashed = self.x > (0.5 if abs(self.y) < 0.5 else -1)
        return (
            self._get_observation(),
            float(parked),
            parked or crashed,
            self._step_count == self.MAX_STEPS,
            {},
        )

    def get_scripted_action(self) -> int:
        """Follow the bay's axis, and reverse to retry if the car reaches the row unaligned."""
        is_aligned = abs(self.y) < 0.3 and math.cos(self.angle) > 0.9
        if self._step_count == 0 or self.x < -3 * self.turning_radius:
            self._gear = int(math.cos(self.angle) > 0 and self.x > -3 * self.turning_radius)
        elif self.x > -1.5 and not is_aligned:
            self._gear = int(math.cos(self.angle) > 0)
        sign = 1 - 2 * self._gear
        target_angle = -sign * math.atan(2 * self.y / self.turning_radius)
        error = math.remainder(target_angle - self.angle, math.tau)
        steering = round(min(max(sign * error * self.turning_radius / self.STEP_DISTANCE, -1), 1))
        return 3 * self._gear + steering + 1

    def _get_observation(self) -> Array:
        """Return the bay's pose in the car's frame, and the turning radius."""
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        ahead, left = -self.x * cos - self.y * sin, self.x * sin - self.y * cos
        return np.array([ahead / 4, left / 4, cos, sin, self.turning_radius - 2], np.float32)


class Lander(gym.Env[Array, Array]):
    """A craft must land on a pad at low speed, in a crosswind. The reward is sparse."""

    observation_space = spaces.Box(-np.inf, np.inf, (5,))
    action_space = spaces.Box(-1, 1, (2,))
    causal_variables = (
        Variable("altitude", (0.2, 40)),
        Variable("offset", (-40, 40)),
        Variable("wind", (-1, 1)),
    )
    MAX_STEPS, TIME_STEP, GRAVITY, THRUST = 150, 0.2, 1.0, 3.0

    def __init__(self) -> None:
        self.altitude, self.offset, self.wind = 0.2, 0.0, 0.0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self.position, self.velocity = np.array([self.offset, self.altitude]), np.zeros(2)
        self._step_count = 0
        return self._get_observation(), {}

    def step(self, action: Array) -> Step:
        force = self.THRUST * action.clip(-1, 1) + (self.wind, -self.GRAVITY)
        self.velocity += self.TIME_STEP * (force - 0.2 * self.velocity)
        self.position += self.TIME_STEP * self.velocity
        self._step_count += 1
        is_grounded = bool(self.position[1] <= 0)
        landed = is_grounded and bool(abs(self.position[0]) < 1) and math.hypot(*self.velocity) < 1
        info = {"is_success": landed}
        return (
            self._get_observation(),
            float(landed),
            is_grounded,
            self._step_count == self.MAX_STEPS,
            info,
        )

    def get_scripted_action(self) -> Array:
        """Hover until above the pad, and then descend at a decreasing speed."""
        x, y = self.position
        target_velocity = np.clip([-0.6 * x, 0.6 * (min(abs(x), 2) - y) - 0.4], -4, 4)
        action: Array = (
            2 * (target_velocity - self.velocity) - (self.wind, -self.GRAVITY)
        ) / self.THRUST
        return action

    def _get_observation(self) -> Array:
        return np.array([*self.position / 4, *self.velocity / 2, self.wind], np.float32)
