"""Runs the preprocessing stages that `describe_pipeline` lists, for a single env."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import StackedObservations

from effectwrap.causalcf.representation import Representation
from effectwrap.core.component import CheckpointError, StateDict
from effectwrap.core.types import Action, Array, Observation, Space
from effectwrap.deployment.trained import read_settings
from effectwrap.sb3 import pipeline
from effectwrap.spaces.layout import OBSERVATION_KEY, REPRESENTATION_KEY
from effectwrap.spaces.parts import Wrapping, map_arrays
from effectwrap.spaces.serialization import decode_space, encode_space
from effectwrap.training.numpy_backend import Values, convert_to_tensor, get_array_namespace
from effectwrap.wrappers.stack.persistence import load_state_dicts

_ENV_INDICES = np.zeros(1, int)
_MAX_VALUE = 1e18  # its square is finite in float32


def is_valid_frame(values: Values) -> Values:
    """Return whether all `values` are finite, and will stay so in a network."""
    return (abs(values) < _MAX_VALUE).all()


class Stage(Protocol):
    def __call__(self, batch: Observation, action: Action, intervened: bool) -> Observation:
        """Transform a batch of size 1. `action` is the previous action, or None after a reset."""


class RepresentationStage:
    """Infers the representation, and appends it."""

    def __init__(self, spec: pipeline.Stage, action_space: Space, state: StateDict) -> None:
        settings = replace(read_settings(state), frozen=True, channels=spec["channels"])
        space, wrapping = decode_space(spec["space"]), Wrapping(**spec["wrapping"])
        self.representation = Representation(space, action_space, wrapping, 1, settings)
        try:
            load_state_dicts(self.representation, {Representation.name: [state]})
        except CheckpointError as error:
            raise CheckpointError(f"{error} For an agent, call load(path, env).") from None

    def reset(self) -> None:
        """Discard the last episode's evidence, so that it gives no estimate for the next."""
        if state := self.representation.episode_state:
            state.reset(_ENV_INDICES)

    def __call__(self, batch: Observation, action: Action, intervened: bool) -> Observation:
        frames = self.representation.layout.read(batch)
        if action is None:
            self.representation.on_episode_start(_ENV_INDICES, frames)
        else:
            self.representation.on_transition(
                _ENV_INDICES, [action], frames, np.array([intervened])
            )
        return self.representation.transform_observations(batch, _ENV_INDICES)


class FrameStackStage:
    """Equivalent to `VecFrameStack`."""

    def __init__(self, spec: pipeline.Stage) -> None:
        space, orders = decode_space(spec["space"]), spec["order"]
        members: Any = space if isinstance(space, spaces.Dict) else {"": space}
        self.blank_stack: dict[str, Array] = {}
        self._axes: dict[str, int] = {}
        for key, member in members.items():
            order = orders[key] if isinstance(orders, Mapping) else orders
            _, axis, shape, _ = StackedObservations.compute_stacking(spec["frames"], member, order)
            self.blank_stack[key] = np.zeros((1, *shape), member.dtype)
            self._axes[key] = axis % (1 + len(shape))
        self._stack = dict(self.blank_stack)

    def __call__(self, batch: Observation, action: Action, intervened: bool) -> Observation:
        if action is None:
            self._stack = dict(self.blank_stack)
        return self.push_frame(batch, self._stack)

    def push_frame(self, batch: Observation, stack: dict[str, Values]) -> Observation:
        """Replace the oldest frame in `stack` by `batch`, and return the stacked observation."""

        def push_array(key: str, frame: Values) -> Values:
            axis = self._axes[key]
            newer = stack[key][(*[slice(None)] * axis, slice(frame.shape[axis], None))]
            stack[key] = get_array_namespace(frame).concatenate([newer, frame], axis)
            return stack[key]

        return map_arrays(push_array, batch)


class TransposeStage:
    """Equivalent to `VecTransposeImage`."""

    def __init__(self, spec: pipeline.Stage) -> None:
        space = decode_space(spec["space"])
        members = space.items() if isinstance(space, spaces.Dict) else [("", space)]
        self._image_keys = {key for key, member in members if is_image_space(member)}

    def __call__(self, batch: Observation, action: Action, intervened: bool) -> Observation:
        return map_arrays(self._transpose_array, batch)

    def _transpose_array(self, key: str, values: Values) -> Values:
        xp = get_array_namespace(values)
        return xp.moveaxis(values, 3, 1) if key in self._image_keys else values


class NormalizeStage:
    """Equivalent to `VecNormalize` with frozen statistics."""

    def __init__(self, spec: pipeline.Stage, arrays: dict[str, Array]) -> None:
        self._clip = spec["clip"]
        self.moments = {
            key: (arrays[names["mean"]], np.sqrt(arrays[names["variance"]] + spec["epsilon"]))
            for key, names in spec["arrays"].items()
        }

    def __call__(self, batch: Observation, action: Action, intervened: bool) -> Observation:
        return map_arrays(self._normalize_array, batch)

    def _normalize_array(self, key: str, values: Values) -> Values:
        if key not in self.moments:
            return values
        xp = get_array_namespace(values)
        mean, std = self.moments[key] if xp is np else map(convert_to_tensor, self.moments[key])
        return xp.asarray(((values - mean) / std).clip(-self._clip, self._clip), dtype=xp.float32)


def build_stages(
    pipeline_state: StateDict, action_space: Space, representation: StateDict | None
) -> list[Stage]:
    """Build the stages of `pipeline_state`, innermost first."""
    specs, stages = pipeline_state.description["stages"], list[Stage]()
    for spec in specs:
        if spec["kind"] in ("unknown", "beneath"):
            _report_omitted_wrapper(spec)
    for spec in specs:
        if spec["kind"] == "representation":
            assert representation is not None
            stages.append(RepresentationStage(spec, action_space, representation))
        elif spec["kind"] == "normalise":
            stages.append(NormalizeStage(spec, pipeline_state.arrays))
        elif spec["kind"] == "frame_stack":
            stages.append(FrameStackStage(spec))
        elif spec["kind"] == "transpose":
            stages.append(TransposeStage(spec))
    return stages


def get_input_space(pipeline_state: StateDict, policy_space: Space) -> Space:
    """Return the innermost stage's observation space, or `policy_space` if there is no stage."""
    specs = pipeline_state.description["stages"]
    return next((decode_space(spec["space"]) for spec in specs if "space" in spec), policy_space)


def add_representation(pipeline_state: StateDict, policy_space: Space, size: int) -> StateDict:
    """Insert a representation of `size` values as the innermost stage, unless one is listed."""
    specs = pipeline_state.description["stages"]
    if any(spec["kind"] == "representation" for spec in specs):
        return pipeline_state
    space = get_input_space(pipeline_state, policy_space)
    if isinstance(space, spaces.Dict):
        others = {key: member for key, member in space.items() if key != REPRESENTATION_KEY}
        space = others[OBSERVATION_KEY] if set(others) == {OBSERVATION_KEY} else spaces.Dict(others)
    elif isinstance(space, spaces.Box) and len(space.shape) == 1 and space.shape[0] > size:
        space = spaces.Box(space.low[:-size], space.high[:-size], dtype=space.dtype.type)
    spec = {"kind": "representation", "space": encode_space(space), "wrapping": {}}
    return _replace_stages(pipeline_state, [spec | {"channels": "auto"}, *specs])


def drop_env_stages(pipeline_state: StateDict) -> StateDict:
    """Drop the stages that are applied by an env that appends the representation itself."""
    specs = pipeline_state.description["stages"]
    in_env = [i for i, s in enumerate(specs) if s["kind"] == "representation" or "in_env" in s]
    return _replace_stages(pipeline_state, specs[max(in_env, default=-1) + 1 :])


def _replace_stages(pipeline_state: StateDict, specs: list[pipeline.Stage]) -> StateDict:
    return replace(pipeline_state, description=pipeline_state.description | {"stages": specs})


def _report_omitted_wrapper(spec: pipeline.Stage) -> None:
    """Raise if the wrapper is known to transform data between the env and the policy, else warn."""
    if spec["kind"] == "unknown" and spec["transforms"]:
        raise ValueError(
            f"The agent was trained under a {spec['name']}, which cannot run without its env. "
            "Put it inside CausalRepWrapper, VecFrameStack and VecNormalize, so that it is part "
            "of the env. evaluate_protocols also accepts a task with all those wrappers."
        )
    message = f"The agent was trained under a {spec['name']}, which StandalonePolicy omits. "
    if spec["kind"] == "beneath":
        message += "If it changes observations or actions, the deployment env must do the same."
    else:
        message += "That is correct only if it changes neither observations nor actions."
    warnings.warn(message, stacklevel=1)
