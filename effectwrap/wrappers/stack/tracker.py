"""Intercepts each reset and step once per stack, at the *root*: the layer that the caller uses.

Only at the root are observations and actions exactly the agent's.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, ClassVar, Protocol

from stable_baselines3.common.vec_env import VecEnv

from effectwrap.core.types import Action, Layer, Observation
from effectwrap.wrappers.monitors import exclude_bonus_from_monitors
from effectwrap.wrappers.stack import frames
from effectwrap.wrappers.stack.settings import (
    SETTING_NAMES,
    get_setting,
    get_setting_names,
    set_setting,
)
from effectwrap.wrappers.stack.traversal import (
    WORKER_ENVS,
    ComponentHolder,
    has_reward_component,
    walk_stack,
)
from effectwrap.wrappers.stack.validation import warn_of_separate_learners

_TRACKER = "effectwrap_tracker"
_ACTIVE_LAYER_IDS: ContextVar[set[int] | None] = ContextVar("active_layer_ids", default=None)


class StackObserver(Protocol):
    """Receives a root's events. `effectwrap.sb3` implements it, so this package knows no agent."""

    def before_reset(self, env: Layer) -> None: ...

    def before_step(self, env: Layer, actions: Action) -> None: ...

    def after_call(self, env: Layer, observations: Observation, *, is_root: bool) -> None: ...

    def before_close(self, env: Layer) -> None: ...


class StackTracker:
    """Belongs to one layer, and is inactive during a call that comes through an outer layer."""

    create_observer: ClassVar[Callable[[], StackObserver]]

    def __init__(self) -> None:
        self._observer = StackTracker.create_observer()
        self._layer_ids: set[int] = set()
        self._is_in_worker = False  # the parent process then observes the whole vector env
        self._watched_attributes: list[tuple[Any, set[str]]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return StackTracker, ()

    def call(self, env: Layer, name: str, method: Any, /, *args: Any, **keywords: Any) -> Any:
        """Return the result of `method`, which implements the method `name` of `env`."""
        if id(env) in (_ACTIVE_LAYER_IDS.get() or ()):
            return method(*args, **keywords)
        root, tracker = env, self
        if name == "reset":
            root, is_in_worker = frames.find_root(env)
            tracker = get_tracker(root)
            tracker._before_reset(root, is_in_worker)
        elif name != "step_wait":
            self._before_step(env, [*args, *keywords.values()][0])
        token = _ACTIVE_LAYER_IDS.set(tracker._layer_ids)
        try:
            result = method(*args, **keywords)
        finally:
            _ACTIVE_LAYER_IDS.reset(token)
        if name != "step_async":
            observations = result if name == "reset" and isinstance(env, VecEnv) else result[0]
            tracker._observer.after_call(root, observations, is_root=root is env)
        return result

    def close(self, env: Layer, method: Any, /, **keywords: Any) -> None:
        """Close a vector env with workers, whose state would then be lost."""
        self._observer.before_close(env)
        method(**keywords)

    def _before_reset(self, env: Layer, is_in_worker: bool) -> None:
        self._is_in_worker = is_in_worker
        self._forward_settings()
        self._attach_layers(env)
        _patch_layer(env)  # after any monitor's patch, so that this one runs first
        self._forward_settings()
        if not is_in_worker:
            self._observer.before_reset(env)
            warn_of_separate_learners(env)

    def _before_step(self, env: Layer, actions: Action) -> None:
        if not self._layer_ids:  # it was copied, or was last reset through an outer layer
            self._layer_ids = {id(layer) for layer, _ in walk_stack(env)}
        self._forward_settings()
        if not self._is_in_worker:
            self._observer.before_step(env, actions)

    def _attach_layers(self, env: Layer) -> None:
        self._layer_ids = set()
        outer_by_id: dict[int, Any] = {}
        for layer, outer_layers in walk_stack(env):
            self._layer_ids.add(id(layer))
            if isinstance(layer, ComponentHolder):
                layer.attach(outer_layers)
            elif not isinstance(layer, WORKER_ENVS):
                continue
            elif has_reward_component(layer):
                exclude_bonus_from_monitors(outer_layers, None)
            outer_by_id |= {id(outer): outer for outer in (layer, *outer_layers)}
        names = get_setting_names(env)
        self._watched_attributes = [
            (layer, names - _get_own_attributes(layer.__class__))
            for layer in outer_by_id.values()
            if names and type(layer).__module__.startswith(("stable_baselines3.", "gymnasium."))
        ]

    def _forward_settings(self) -> None:
        """Pass on settings that were assigned to SB3's or Gymnasium's wrappers, which keep them."""
        for layer, names in self._watched_attributes:
            for name in vars(layer).keys() & names:
                set_setting(layer, name, vars(layer).pop(name))


def get_tracker(env: Layer) -> StackTracker:
    """Return the tracker of `env`, creating it if necessary."""
    if (tracker := vars(env).get(_TRACKER)) is None:
        tracker = vars(env)[_TRACKER] = StackTracker()
    return tracker


def has_components(env: Layer) -> bool:
    """Return whether a stack has any component, without calling its workers."""
    return any(
        isinstance(layer, ComponentHolder)
        or (isinstance(layer, WORKER_ENVS) and _is_patched(layer))
        for layer, _ in walk_stack(env)
    )


def track_vector_env(render_mode: Any) -> Any:
    """Patch the vector env that is reading a sub-env's `render_mode` in its constructor.

    No other code of this package runs in the parent of a vector env with workers.
    """
    if isinstance(render_mode, _RenderModeReply):
        return render_mode
    if frames.is_sending_render_mode():
        return _RenderModeReply(render_mode)
    if (vector_env := frames.find_constructing_vector_env()) is not None:
        _patch_layer(vector_env)
    return render_mode


class _RenderModeReply:
    """A worker's render mode. Unpickling it calls `track_vector_env` in the parent process."""

    def __init__(self, render_mode: str | None) -> None:
        self._render_mode = render_mode

    def __reduce__(self) -> tuple[Any, ...]:
        return track_vector_env, (self._render_mode,)


def _patch_layer(env: Any) -> None:
    """Route the methods of another library's env instance through its tracker."""
    if isinstance(env, ComponentHolder) or _is_patched(env):
        return
    tracker, attributes = get_tracker(env), vars(env)
    names = [name for name in frames.ENV_METHODS if hasattr(type(env), name)]
    patches: dict[str, Any] = {n: partial(tracker.call, env, n, getattr(env, n)) for n in names}
    if isinstance(env, WORKER_ENVS):
        patches["close"] = partial(tracker.close, env, env.close)
    if isinstance(env, VecEnv):
        patches["set_attr"] = partial(_validate_and_set_attr, env, env.set_attr)
    originals = {name: attributes[name] for name in patches if name in attributes}
    # Copies and pickles, such as `VecNormalize.save`'s file, must not contain the patches.
    patches["__getstate__"] = partial(_get_unpatched_state, env, {*patches}, originals)
    attributes.update(patches)


@cache
def _get_own_attributes(cls: type) -> set[str]:
    """Return the names that a class defines or its constructors use, such as `WarpFrame.width`."""
    constructors = (getattr(vars(base).get("__init__"), "__code__", None) for base in cls.__mro__)
    return {*dir(cls)}.union(*(code.co_names for code in constructors if code))


def _is_patched(env: Layer) -> bool:
    return "__getstate__" in vars(env)


def _get_unpatched_state(env: Any, names: set[str], originals: dict[str, Any]) -> dict[str, Any]:
    env_class: Any = type(env)
    state, excluded = env_class.__getstate__(env), {*names, "__getstate__", _TRACKER}
    return {name: value for name, value in state.items() if name not in excluded} | originals


def _validate_and_set_attr(
    env: VecEnv, set_attr: Any, attr_name: str, value: Any, indices: Any = None
) -> None:
    """Assign a setting from here: an outer wrapper would keep it, and an error kills a worker."""
    values = get_setting(env, attr_name)
    if values and indices is None and env.get_attr(attr_name) == values:  # no wrapper shadows it
        set_setting(env, attr_name, value)
        return
    if attr_name in SETTING_NAMES and (values or not env.has_attr(attr_name)):
        set_setting(env, attr_name, value, dry_run=True)
    set_attr(attr_name, value, indices)
