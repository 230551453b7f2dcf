"""Finds the components in a stack of wrappers, including those in sub-envs and workers."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from statistics import fmean
from typing import Any, TypeVar

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from effectwrap.core.component import Component
from effectwrap.core.types import Layer

T = TypeVar("T")
AnyEnv = Layer | Component
Address = tuple[int, int]
"""A process id and an object id, which identify a component across processes."""
WORKER_ENVS = SubprocVecEnv, AsyncVectorEnv


class ComponentHolder:
    """The interface through which `visit` reaches a component."""

    component: Component
    effectwrap_visitor: Any = None
    """`AsyncVectorEnv` can send each worker a different value only as an attribute."""

    def attach(self, outer_layers: Sequence[Layer]) -> None:
        """Called before the stack is reset, with the enclosing layers, innermost first."""

    def effectwrap_visit(self, function: Any, kind: type[Component]) -> list[Any] | Exception:
        """Run `visit` in a sub-env. Returns an exception, since raising would kill a worker."""
        function, self.effectwrap_visitor = function or self.effectwrap_visitor, None
        try:
            return visit(self, function, kind=kind)
        except Exception as error:
            return error


def iter_layers(env: Layer) -> Iterator[Any]:
    """Yield `env` and each inner wrapper, ending with the base env or base vector env."""
    if not isinstance(env, gym.Env | VectorEnv | VecEnv):
        raise TypeError(
            f"Expected a Gymnasium env, a Gymnasium VectorEnv or an SB3 VecEnv, not "
            f"{type(env).__name__}. For an SB3 model, pass model.get_env()."
        )
    yield env
    while isinstance(env, VecEnvWrapper | gym.Wrapper | VectorWrapper):
        yield (env := env.venv if isinstance(env, VecEnvWrapper) else env.env)


def get_base_env(env: Layer) -> Any:
    """Return the last of `iter_layers`. `unwrapped` goes further under SuperSuit and EnvPool."""
    return [*iter_layers(env)][-1]


def get_children(layer: object) -> list[Any]:
    """Return the env that `layer` wraps, or its sub-envs in this process."""
    if isinstance(layer, VecEnvWrapper):
        return [layer.venv]
    if isinstance(layer, gym.Wrapper | VectorWrapper):
        return [layer.env]
    return list(layer.envs) if isinstance(layer, DummyVecEnv | SyncVectorEnv) else []


def walk_stack(env: Layer, outer_layers: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Any]]:
    """Yield each layer in this process, with the layers that enclose it, innermost first."""
    yield env, outer_layers
    for child in get_children(env):
        yield from walk_stack(child, (env, *outer_layers))


def get_components(env: AnyEnv) -> list[Component]:
    """Return the components of `iter_layers`, without those in sub-envs."""
    if isinstance(env, Component):  # such as the result of `fit_cen`
        return [env]
    return [layer.component for layer in iter_layers(env) if isinstance(layer, ComponentHolder)]


def is_reachable(env: AnyEnv) -> bool:
    """Return False if the stack has workers, and they have exited or have a call pending."""
    base = None if isinstance(env, Component) else get_base_env(env)
    if not isinstance(base, WORKER_ENVS):
        return True
    is_busy = base.waiting if isinstance(base, SubprocVecEnv) else base._state.value != "default"
    return not (is_busy or base.closed) and all(process.is_alive() for process in base.processes)


def call_sub_envs(env: Layer, name: str, *args: object) -> list[Any]:
    """Call a method with `args`, or read an attribute, on every sub-env that has it."""
    base = get_base_env(env)
    if isinstance(base, DummyVecEnv | SyncVectorEnv):
        values = [sub.get_wrapper_attr(name) for sub in base.envs if sub.has_wrapper_attr(name)]
        return [value(*args) if callable(value) else value for value in values]
    if isinstance(base, SubprocVecEnv):
        indices = [
            i for i, exists in enumerate(base.env_method("has_wrapper_attr", name)) if exists
        ]
        if args:
            return base.env_method(name, *args, indices=indices)
        return base.get_attr(name, indices=indices)
    if isinstance(base, AsyncVectorEnv):
        if all(exists := base.call("has_wrapper_attr", name)):
            return list(base.call(name, *args))
        if any(exists):
            raise ValueError("Give every env of an AsyncVectorEnv the same wrappers.")
    return []


def visit(
    env: Any, function: Callable[..., T], *args: Any, kind: type[Component] = Component
) -> list[T]:
    """Return `function(component, *args)` for each component of class `kind` in the stack.

    `function` and `args` are pickled if the stack has workers.
    """
    function = partial(_call_with_arguments, function, args) if args else function
    results = [function(each) for each in get_components(env) if isinstance(each, kind)]
    if isinstance(env, Component):
        return results
    return results + _merge_replies(call_sub_envs(env, "effectwrap_visit", function, kind))


def scatter(env: AnyEnv, function: Callable[..., object], values: Mapping[Address, Any]) -> None:
    """Call `function(component, value)` at each address. A worker receives only its own values."""
    visitors: dict[int | None, Any] = defaultdict(lambda: partial(_call_at_address, function, {}))
    for address, value in values.items():
        visitors[address[0]].args[1][address] = value
    base = None if isinstance(env, Component) else get_base_env(env)
    if not isinstance(base, WORKER_ENVS):
        visit(env, visitors[os.getpid()])
        return
    for component in get_components(env):
        visitors[os.getpid()](component)
    if isinstance(base, SubprocVecEnv):
        for index, process in enumerate(base.processes):
            if process.pid in visitors:
                arguments = visitors[process.pid], Component
                _merge_replies(base.env_method("effectwrap_visit", *arguments, indices=index))
    elif visitors.keys() - {os.getpid()}:
        base.set_attr("effectwrap_visitor", [visitors[process.pid] for process in base.processes])
        _merge_replies(base.call("effectwrap_visit", None, Component))


def get_address(component: Component) -> Address:
    """Return the component's address."""
    return os.getpid(), id(component)


def get_component_names(env: AnyEnv) -> list[str]:
    """Return each component's name. A name repeats if each sub-env has its own component."""
    return visit(env, attrgetter("name"))


def has_reward_component(env: AnyEnv) -> bool:
    """Return whether any component in the stack modifies rewards."""
    return any(visit(env, attrgetter("modifies_rewards")))


def compute_mean_metrics(env: AnyEnv) -> dict[str, float]:
    """Return every component's metrics, averaged over sub-envs."""
    values = defaultdict(list)
    for name, metrics in visit(env, _get_named_metrics):
        for key, value in metrics.items():
            values[f"{name}_{key}"].append(value)
    return {key: fmean(samples) for key, samples in values.items()}


def _get_named_metrics(component: Component) -> tuple[str, dict[str, float]]:
    return component.name, component.get_metrics()


def _merge_replies(replies: Any) -> list[Any]:
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return [result for reply in replies for result in reply]


def _call_with_arguments(function: Callable[..., T], args: Any, component: Component) -> T:
    return function(component, *args)


def _call_at_address(function: Any, values: dict[Address, Any], component: Component) -> None:
    if (address := get_address(component)) in values:
        function(component, values[address])
