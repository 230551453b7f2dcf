"""A CausalWorld task as a Gymnasium env."""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle

from effectwrap.config.parsing import (
    Integer,
    Nullable,
    Number,
    OneOf,
    TupleOf,
    format_suggestion,
    parse_boolean,
)
from effectwrap.core.types import Array, Info
from effectwrap.envs.causalworld import package, variables
from effectwrap.envs.causalworld.observations import ObservationLayout
from effectwrap.envs.causalworld.scene import BODY_GEOMETRY, GOAL_GEOMETRY, Scene, Values
from effectwrap.envs.causalworld.simulator import Simulator
from effectwrap.envs.causalworld.tasks import TASKS, Task
from effectwrap.interventions.joint import (
    INTERVENED,
    INTERVENTION_KEY,
    InfeasibleIntervention,
    JointlySet,
)

_PHYSICS_RATE = 250  # Hz
_JOINT_COUNT = 9
_MAX_IMAGE_SIZE = 4096  # pixels
_SUCCESS_THRESHOLD = 0.9
_MAX_BLOCK_RADIUS = 0.17  # meters from the arena's center


class CausalWorld(gym.Env[Array, Array], JointlySet, EzPickle):
    """Actions are nine joint positions in [-1, 1]; observations are upstream's structured ones.

    `episode_steps` defaults to the upstream limit, of ten seconds for each body. `width` and
    `height` are those of a rendered image. Without `shows_time`, the time left is always 1.
    With `joint_step`, an action moves each joint's target up to that many radians from where the
    joint is. `relative_positions` measures other positions from the first block's, in decimeters.
    Other keywords go to the upstream task, such as `tool_block_mass` or `dense_reward_weights`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": _PHYSICS_RATE / 3}  # noqa: RUF012
    episode_attributes = ("_",)
    """Prefixes of the attributes that `reset` restores, which a clone may therefore omit."""

    def __init__(
        self,
        task: str,
        skip_frame: int = 3,
        episode_steps: int | None = None,
        render_mode: str | None = None,
        width: int = 320,
        height: int = 240,
        shows_time: bool = True,
        joint_step: float | None = None,
        relative_positions: bool = False,
        **options: Any,
    ) -> None:
        arguments = task, skip_frame, episode_steps, render_mode, width, height, shows_time
        EzPickle.__init__(self, *arguments, joint_step, relative_positions, **options)
        joint_step = Nullable(Number(0, np.pi))("joint_step", joint_step)
        shows_time = parse_boolean("shows_time", shows_time)
        relative = parse_boolean("relative_positions", relative_positions)
        parse_size = Integer(1, _MAX_IMAGE_SIZE)
        self._image_size = parse_size("width", width), parse_size("height", height)
        self.task = OneOf(*TASKS)("task", task)
        config = TASKS[self.task]
        skip_frame = Integer(1, _PHYSICS_RATE)("skip_frame", skip_frame)
        steps = Nullable(Integer(1))("episode_steps", episode_steps)
        self.render_mode = Nullable(OneOf("rgb_array"))("render_mode", render_mode)
        self.metadata = {**self.metadata, "render_fps": _PHYSICS_RATE / skip_frame}

        # Upstream reads this limit as seconds in its observation, and as steps in `done`.
        seconds = steps and steps * (1 / _PHYSICS_RATE * skip_frame)
        generator = package.generate_task(config.identifier, **_parse_task_options(config, options))
        upstream = package.build_upstream_env(
            generator, skip_frame=skip_frame, max_episode_length=seconds
        )
        self.episode_steps: int = steps or upstream._max_episode_length
        self._scene = scene = Scene(upstream, config)
        reward = None if "dense_reward_weights" in options else config.reward
        layout = ObservationLayout(
            upstream, scene.blocks, shows_time=shows_time, relative_positions=relative
        )
        self._simulator = Simulator(upstream, scene, reward, layout, joint_step)

        self.observation_space = layout.space
        self.action_space = spaces.Box(-1, 1, (_JOINT_COUNT,), np.float32)
        self.object_slots = layout.slots
        self.feature_names = layout.names
        heights = [size[2] for size in scene.get_states(scene.blocks, "size")]
        self.causal_variables = variables.declare_variables(config, heights, len(scene.goals))
        self.variable_groups = variables.build_groups(config, self.causal_variables)
        self.optional_variables = variables.ACTUATOR_VARIABLES
        declared = (*self.causal_variables, *self.optional_variables)
        self._shapes = {variable.name: np.shape(variable.a[0]) for variable in declared}
        self._defaults = scene.get_parameters() | variables.NOMINAL_ACTUATORS
        self._active_values: Values | None = None
        self._pending_report: Values = {}
        self._step_count = self._marked_step = 0

    @property
    def client(self) -> int:
        """The pybullet client's id, for reading the simulator."""
        return self._require_open().client

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Info]:
        """Reset to the task's defaults, overridden by any values in `options["intervention"]`."""
        super().reset(seed=Integer()("seed", seed) if seed is not None else None)
        values = variables.parse_intervention(
            (options or {}).get(INTERVENTION_KEY, {}), self._shapes
        )
        simulator = self._require_open()
        self._active_values, self._pending_report, self._step_count = None, {}, 0
        simulator.reset()
        if values:
            self._scene.apply(values, {})
        if error := self._find_geometry_error(values):
            raise error
        if values.keys() & BODY_GEOMETRY:  # undoes the overlap test's step, faster than a snapshot
            simulator.reset()
            self._scene.apply(values, {})
        self._set_active_values(values)
        info = {INTERVENTION_KEY: _format_values(values)} if values else {}
        return simulator.refresh_observation(), info

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Info]:
        simulator, joints = self._require_episode(), np.asarray(action)
        if joints.shape != (_JOINT_COUNT,) or not np.isfinite(joints).all():
            raise ValueError(
                f"action must be {_JOINT_COUNT} finite numbers, not {action!r}. If it is NaN, the "
                "agent has diverged: lower its learning rate."
            )
        observation, reward, success = simulator.step(joints)
        self._step_count += 1
        info: Info = {"fractional_success": success, "is_success": success > _SUCCESS_THRESHOLD}
        if self._pending_report:
            info[INTERVENTION_KEY], self._pending_report = _format_values(self._pending_report), {}
            info[INTERVENED] = True
        return observation, reward, False, self._step_count >= self.episode_steps, info

    def intervene(self, values: Mapping[str, object]) -> Array:
        """Set variables until the episode ends, and return the observation.

        Infeasible values raise `InfeasibleIntervention`, and leave the episode unchanged.
        """
        simulator, new = self._require_episode(), variables.parse_intervention(values, self._shapes)
        assert self._active_values is not None
        simulator.free_snapshot()
        roll_back = self._scene.prepare_rollback(new, self._active_values)
        self._scene.apply(new, self._active_values)
        if new.keys() & BODY_GEOMETRY:  # the overlap test advances the physics
            simulator.save_snapshot()
        error = self._find_geometry_error(new)
        if simulator.snapshot:
            simulator.restore_snapshot()
            simulator.free_snapshot()
        if error:
            roll_back()
            simulator.refresh_observation()
            raise error
        self._set_active_values(self._active_values | new)
        self._pending_report |= new
        return simulator.refresh_observation()

    def get_limits(self, name: str) -> tuple[Any, Any]:
        return variables.get_limits(name)

    def get_default_value(self, name: str) -> Any:
        return self._defaults[name].reshape(self._shapes[name]) if name in self._defaults else None

    def observe(self) -> Array:
        """Return the current observation."""
        return self._require_episode().refresh_observation()

    def mark(self) -> None:
        """Save the current state for `rewind`, until the next mark, intervention or reset."""
        self._require_episode().save_snapshot()
        self._marked_step = self._step_count

    def rewind(self) -> Array:
        """Restore the state that `mark` saved, and return its observation."""
        simulator = self._require_episode()
        if simulator.snapshot is None:
            raise RuntimeError("Call mark() before rewind(), with no intervention in between.")
        self._step_count = self._marked_step
        simulator.restore_snapshot()
        return simulator.refresh_observation()

    def clone_state(self) -> dict[str, Any]:
        """Return a snapshot for `search_states`: the bodies' motion, without the variables."""
        state = self._require_episode().clone_state() | {"step_count": self._step_count}
        self.restore_state(state)  # so that this env, too, continues without cached contacts
        return state

    def restore_state(self, state: dict[str, Any]) -> None:
        """Restore the result of `clone_state`, which may be another env's."""
        self._require_episode().restore_state(state)
        self._step_count = state["step_count"]

    def render(self) -> Any:
        return self._require_open().render(*self._image_size) if self.render_mode else None

    def close(self) -> None:
        self._simulator.close()

    def _set_active_values(self, values: Values) -> None:
        self._active_values = values
        defaults = variables.NOMINAL_ACTUATORS.items()
        self._simulator.set_actuators(**{name: values.get(name, value) for name, value in defaults})

    def _find_geometry_error(self, values: Values) -> InfeasibleIntervention | None:
        simulator, position = self._simulator, values.get("block_position")
        disjoint = TASKS[self.task].has_separate_goals and bool(self._scene.blocks)
        if (names := values.keys() & GOAL_GEOMETRY) and not simulator.are_goals_feasible(disjoint):
            reason = "a goal is outside the arena, below its floor or inside another goal"
        elif position is not None and np.abs(position[..., 0]).max() > _MAX_BLOCK_RADIUS:
            names = {"block_position"}
            reason = f"a block's radius exceeds {_MAX_BLOCK_RADIUS}, where the wall is"
        elif (names := values.keys() & BODY_GEOMETRY) and not simulator.are_bodies_feasible():
            reason = "bodies overlap"
        else:
            return None
        settings = ", ".join(f"{name}={values[name].tolist()}" for name in sorted(names))
        return InfeasibleIntervention(f"With {settings}, {reason}. Choose other values.", names)

    def _require_open(self) -> Simulator:
        if not self._simulator.close.alive:
            raise RuntimeError("This env is closed. Create a new one with make().")
        return self._simulator

    def _require_episode(self) -> Simulator:
        if self._active_values is None:
            raise gym.error.ResetNeeded("Call reset() first.")
        return self._require_open()


def _format_values(values: Values) -> dict[str, Any]:
    return {name: value.copy() if value.ndim else float(value) for name, value in values.items()}


def _parse_task_options(task: Task, raw_options: dict[str, Any]) -> dict[str, Any]:
    """Parse the upstream task's keywords, each to the type and shape of its default."""
    parameters = inspect.signature(type(package.generate_task(task.identifier))).parameters
    options: dict[str, Any] = {}
    for name, value in (task.options | raw_options).items():
        if name not in parameters or name == "variables_space":
            names = {*parameters, *inspect.signature(CausalWorld).parameters}
            hint = format_suggestion(name, sorted(names - {"task", "options", "variables_space"}))
            raise ValueError(f"This task has no option {name!r}. {hint}")
        default = parameters[name].default
        is_count = name.startswith("num")
        if isinstance(default, bool):
            options[name] = parse_boolean(name, value)
        elif default is None or np.ndim(default):
            length = _JOINT_COUNT if default is None else len(default)
            parse_vector = TupleOf(Integer(1) if is_count else Number(), length)
            options[name] = np.array(parse_vector(name, value))
        else:
            options[name] = (Integer(1) if is_count else Number(0))(name, value)
    return options
