"""Frozen copies of a task, so that evaluation never modifies the caller's env."""

import pickle
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import gymnasium as gym
from gymnasium.wrappers import Autoreset, FrameStackObservation, NormalizeObservation
from stable_baselines3.common.base_class import BaseAlgorithm

from effectwrap.causalcf.representation import Representation
from effectwrap.config.fields import as_dict
from effectwrap.config.parsing import Selection
from effectwrap.core.types import Env, Layer, PathLike, Space
from effectwrap.deployment.cloning import create_snapshot
from effectwrap.deployment.policy import AnyPolicy
from effectwrap.deployment.trained import (
    TrainedRepresentation,
    find_trained_representation,
    wrap_frozen_representation,
)
from effectwrap.envs.registry import make
from effectwrap.interventions.mujoco.simulator import find_physics
from effectwrap.interventions.protocols import Protocol
from effectwrap.interventions.variables import Variable
from effectwrap.state.mode import freeze
from effectwrap.wrappers.curriculum import InterventionCurriculum, get_raw_env
from effectwrap.wrappers.monitors import is_reward_normalizer
from effectwrap.wrappers.path_curriculum import PathCurriculum
from effectwrap.wrappers.single import CausalRepWrapper, ControlledEffectBonus
from effectwrap.wrappers.stack.persistence import load_state_dicts
from effectwrap.wrappers.stack.traversal import AnyEnv, get_component_names, iter_layers

T = TypeVar("T")
_APPLY_FUNCTIONS_ATTRIBUTE = "_effectwrap_apply_functions"
EnvFactory = Callable[[], Env]
Task = str | Env | EnvFactory
"""A name for `make`, an env, or a function that builds one."""


class TaskCopier:
    """Creates independent copies of `task`, in any process.

    `declarations` are variables or protocols. The attribute of that name holds equivalents whose
    `apply` functions act on the copies, even if the originals refer to `task` through a closure.
    """

    def __init__(self, task: Task, declarations: Any = None) -> None:
        source, self.declarations = _resolve_task(task), declarations
        if isinstance(source, gym.Env):
            apply_functions: list[Any] = []
            self.declarations = _redirect_apply_functions(declarations, apply_functions)
            try:
                snapshot = create_snapshot((source, apply_functions), find_physics)
            except pickle.PicklingError as error:
                raise ValueError(
                    f"The env passed as task cannot be copied exactly: {error}. Pass a function "
                    "that builds a new env, with your modifications, as task."
                ) from error
            source = partial(_restore_env, snapshot)
        self.create_env: EnvFactory = source

    def create_frozen_env(
        self,
        representation: TrainedRepresentation | None,
        needs_representation: Callable[[Space], bool] = lambda _: True,
        excluded_wrapper: Any = ControlledEffectBonus,
    ) -> Env:
        """Return a copy that has a curriculum, learns nothing, and gives the task's own rewards.

        `representation` is loaded into the copy's `CausalRepWrapper`. If there is none, one is
        added where `needs_representation(observation_space)` is true.
        """
        root = gym.Wrapper[Any, Any, Any, Any](self.create_env())
        remove_wrappers(root, (ControlledEffectBonus, PathCurriculum, Autoreset, excluded_wrapper))
        stack = list(iter_layers(root))
        for layer in stack:
            if isinstance(layer, NormalizeObservation) and layer.obs_rms.count >= 1:
                layer.update_running_mean = False
        if not any(isinstance(layer, InterventionCurriculum) for layer in stack):
            # Observation noise must apply to single frames, in the base env's units.
            transforms = CausalRepWrapper | FrameStackObservation | NormalizeObservation
            outer = next((x for x in reversed(stack) if isinstance(x, transforms)), root)
            outer.env = InterventionCurriculum(outer.env, [])
        env = root.env
        if representation and Representation.name in get_component_names(env):
            load_state_dicts(env, {Representation.name: [representation[1]]}, [Representation.name])
        elif representation and needs_representation(env.observation_space):
            env = wrap_frozen_representation(env, representation)
        freeze(env)
        return env


def get_wrapper(env: Env, wrapper_class: type[T]) -> T:
    """Return the outermost wrapper of `env` that is a `wrapper_class`."""
    for layer in iter_layers(env):
        if isinstance(layer, wrapper_class):
            return layer
    raise ValueError(
        f"task has no {wrapper_class.__name__}. Pass the wrapped env as task, or pass trained= "
        "with the training env or its checkpoint."
    )


def get_representation(
    policy: AnyPolicy | None, trained: AnyEnv | PathLike | None
) -> TrainedRepresentation | None:
    """Return the representation in `trained`, or else that of `policy` if it is an SB3 model."""
    if trained is None:
        stored = find_trained_representation(policy) if isinstance(policy, BaseAlgorithm) else None
    elif (stored := find_trained_representation(trained)) is None:
        raise ValueError(f"trained={trained} contains no representation. Omit trained.")
    if stored and not stored.state.description["updates"]:
        raise ValueError(
            "The policy's CausalRepWrapper was never trained or loaded. Call "
            "effectwrap.load(env, path) on it, or pass trained=path."
        )
    return stored


def remove_wrappers(layer: Layer, wrapper_classes: tuple[type, ...]) -> None:
    """Remove `wrapper_classes` and reward normalization from the stack inside `layer`."""
    while isinstance(layer, gym.Wrapper):
        if isinstance(layer.env, wrapper_classes) or is_reward_normalizer(layer.env):
            layer.env = layer.env.env  # type: ignore[attr-defined]
        else:
            layer = layer.env


def _resolve_task(task: Task) -> Env | EnvFactory:
    """Return the env to copy, or a factory that returns a new env at each call."""
    if isinstance(task, str):
        with closing(make(task)) as env:  # workers lack the ids that the caller registered
            assert env.spec is not None
            return partial(gym.make, env.spec)
    if isinstance(task, gym.Env) or not callable(task):
        return _require_env(task)
    first, second = _require_env(task()), task()
    if first.unwrapped is second.unwrapped:  # such as `lambda: env`
        return first
    first.close()
    second.close()
    return task


def _redirect_apply_functions(value: object, apply_functions: list[Any]) -> Any:
    """Append each `apply` nested in `value` to `apply_functions`, and replace it with a proxy."""
    if isinstance(value, Selection):
        return value.get_names()
    if isinstance(value, Variable | Protocol):
        return replace(value, **_redirect_apply_functions(as_dict(value), apply_functions))
    if isinstance(value, list | tuple):
        return [_redirect_apply_functions(item, apply_functions) for item in value]
    if not isinstance(value, Mapping):
        return value
    result = {key: _redirect_apply_functions(item, apply_functions) for key, item in value.items()}
    if callable(value.get("apply")):
        result["apply"] = partial(_call_apply_function, len(apply_functions))
        apply_functions.append(value["apply"])
    return result


def _restore_env(snapshot: Callable[[], tuple[Env, list[Any]]]) -> Env:
    env, apply_functions = snapshot()
    vars(get_raw_env(env))[_APPLY_FUNCTIONS_ATTRIBUTE] = apply_functions
    return env


def _call_apply_function(index: int, target: Any, value: Any) -> None:
    vars(get_raw_env(target))[_APPLY_FUNCTIONS_ATTRIBUTE][index](target, value)


def _require_env(env: Layer) -> Env:
    if not isinstance(env, gym.Env) or isinstance(env, gym.vector.VectorEnv):
        raise TypeError(
            "task must be a name such as 'Pushing', a single Gymnasium env, or a function that "
            f"builds one, not a {type(env).__name__}. Pass a vector env as trained=."
        )
    return env
