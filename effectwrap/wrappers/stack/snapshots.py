"""Captures and restores the state of a single env, with its wrappers."""

import pickle
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from effectwrap.checkpoint.snapshots import deserialize, serialize
from effectwrap.core.types import Env
from effectwrap.interventions.mujoco.simulator import find_physics
from effectwrap.interventions.mujoco.state import get_physics_state, set_physics_state
from effectwrap.spaces.actions import ActionEncoder
from effectwrap.spaces.layout import Layout
from effectwrap.wrappers.monitors import MONITORS
from effectwrap.wrappers.stack.inspection import describe_wrapping
from effectwrap.wrappers.stack.traversal import ComponentHolder, iter_layers

OBSERVERS = (
    *(ComponentHolder, *MONITORS, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker),
    *(wrappers.RecordVideo, wrappers.RenderCollection, wrappers.HumanRendering),
)
"""Wrappers whose state is not part of the task's."""
RESTORE_HINT = (
    "Draw all randomness from self.np_random, and keep all state in picklable attributes; or give "
    "the env, or the wrapper, the methods clone_state() and restore_state(state)."
)
_STATIC_TYPES = (
    gym.Space,
    gym.Env,
    type,
    BuiltinFunctionType,
    FunctionType,
    MethodType,
    ModuleType,
    partial,
)
_STATIC_PREFIXES = (
    *("_action_space", "_observation_space", "_metadata", "_cached_spec", "_saved_kwargs"),
    *("_ezpickle", "__getstate__", "effectwrap_", "_effectwrap_"),
)
_STATIC_NAMES = {"metadata", "spec", "render_mode", "mujoco_renderer", "viewer"}
_GENERATORS = np.random.Generator, np.random.RandomState


class Snapshots:
    """A layer's state is what its `clone_state` returns if it has one, and else its attributes."""

    def __init__(self, env: Env, *, allow_pickle: bool = True) -> None:
        self._layers, self._allow_pickle = list(_iter_stateful_layers(env)), allow_pickle
        self._base = base = env.unwrapped
        self._physics = None if hasattr(base, "clone_state") else find_physics(base)
        self._references = list(self._layers)
        if self._physics:
            self._references += *self._physics, getattr(base, "physics", base)
        self.holds_pickles = False
        """Whether any snapshot so far did."""

    def capture(self) -> bytes:
        """Return a snapshot, which any env with the same `describe_env` can restore."""
        states = [self._get_state(layer) for layer in self._layers]
        physics = self._physics and get_physics_state(*self._physics)
        try:
            contents, holds_pickles = serialize(
                (states, physics, self._base.np_random), self._references
            )
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ValueError(
                f"The env's state cannot be copied: {error}. {RESTORE_HINT}"
            ) from error
        self.holds_pickles |= holds_pickles
        return contents

    def restore(self, snapshot: bytes, *, keep_generators: bool = False) -> None:
        """With `keep_generators`, the env's future randomness is not that of the snapshot."""
        states, physics, generator = deserialize(
            snapshot, self._references, allow_pickle=self._allow_pickle
        )
        if keep_generators:
            generator = self._base.np_random
            saved_generator = deepcopy(generator)
        for layer, state in zip(self._layers, states, strict=True):
            if hasattr(layer, "clone_state"):
                layer.restore_state(state)
                continue
            for name, value in state.items():
                if not (keep_generators and isinstance(vars(layer).get(name), _GENERATORS)):
                    vars(layer)[name] = value
        if self._physics:
            set_physics_state(*self._physics, physics)
        # `restore_state` may have rewound it in place. dm_control's is a `RandomState`.
        if keep_generators and isinstance(generator, np.random.Generator):
            generator.bit_generator.state = saved_generator.bit_generator.state
        self._base.np_random = generator

    def prepare_undo(self, snapshot: bytes) -> Callable[[], None]:
        """Return a function that restores `snapshot`, except for attributes assigned after now."""
        return partial(self._undo, snapshot, [dict(vars(layer)) for layer in self._layers])

    def _undo(self, snapshot: bytes, earlier: list[dict[str, Any]]) -> None:
        assigned = [
            {name: value for name, value in vars(layer).items() if value is not old.get(name)}
            for layer, old in zip(self._layers, earlier, strict=True)
        ]
        self.restore(snapshot, keep_generators=True)
        for layer, attributes in zip(self._layers, assigned, strict=True):
            vars(layer).update(attributes)

    def _get_state(self, layer: Any) -> Any:
        if hasattr(layer, "clone_state"):
            return layer.clone_state()
        return {
            name: value
            for name, value in vars(layer).items()
            if not (name in _STATIC_NAMES or name.startswith(_STATIC_PREFIXES))
            and not isinstance(value, _STATIC_TYPES)
            and not _is_graphics(value)
        }


def _is_graphics(value: object) -> bool:
    """Return whether `value` is a pygame object, or a collection of them, as `render` caches."""
    if isinstance(value, list | tuple | dict):
        value = next(iter(value.values() if isinstance(value, dict) else value), None)
    return type(value).__module__.startswith("pygame")


def build_feature_layout(env: Env, channels: str) -> Layout:
    """Return the layout through which the search, and training on its paths, read `env`."""
    return Layout(env.observation_space, describe_wrapping(env), channels, merge_vectors=True)


def describe_env(env: Env, channels: str) -> dict[str, str]:
    """Return what must be equal in the env that took a snapshot and the one that restores it."""
    return {
        "layers": ", ".join(type(layer).__name__ for layer in _iter_stateful_layers(env)),
        "observations": build_feature_layout(env, channels).describe(),
        "actions": ActionEncoder(env.action_space).describe(),
        "game": str(getattr(env.unwrapped, "_game", "")) * hasattr(env.unwrapped, "ale"),
    }


def validate_env(env: Env, description: dict[str, Any]) -> None:
    """Raise unless `env` matches the `description` of an archive."""
    for name, value in describe_env(env, description["channels"]).items():
        if value != description[name]:
            raise ValueError(
                f"The archive is of an env with the {name} {description[name]!r}, and this env "
                f"has {value!r}. Use the env that was searched, and put any other wrapper outside."
            )


def _iter_stateful_layers(env: Env) -> Iterator[Any]:
    """Include envs that the base env holds as attributes, as Gymnasium-Robotics' mazes do."""
    yield from (layer for layer in iter_layers(env) if not isinstance(layer, OBSERVERS))
    for value in () if hasattr(env.unwrapped, "clone_state") else vars(env.unwrapped).values():
        if isinstance(value, gym.Env) and value.unwrapped is not env.unwrapped:
            yield from _iter_stateful_layers(value)
