"""Complete clones of envs and policies that share no mutable state with the original.

`deepcopy` is insufficient: it rebuilds an `EzPickle` env from its constructor arguments, detaches
array views from the simulator's memory, and leaves closures bound to the original.
"""

import copyreg
import io
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from operator import methodcaller
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle
from stable_baselines3.common.monitor import ResultsWriter

from effectwrap.core.types import Array

T = TypeVar("T")
_IMMUTABLE_TYPES = (
    int,
    float,
    str,
    bytes,
    tuple,
    frozenset,
    type(None),
    np.generic,
    np.dtype,
    Enum,
    np.ufunc,
    BuiltinFunctionType,
)
_MEMORY_OWNER_TYPES = ("MjModel", "MjData")  # NumPy arrays may view these MuJoCo objects' memory
_NAMED_VIEW_PATTERN = r"_Mj(?:Model|Data)(\w+)Views"
_OPAQUE_TYPES = (gym.Space, np.random.Generator, np.random.RandomState, EnvSpec)


def create_snapshot(
    original: T, is_copyable: Callable[[Any], object] = lambda _: False
) -> Callable[[], T]:
    """Serialize `original`, and return a picklable function that returns a new clone per call.

    Raise `pickle.PicklingError` if a clone would differ from `original`.
    `is_copyable` selects the `EzPickle` envs to copy by attribute instead of reconstructing them.
    """
    try:
        first_pass = _Pickler(io.BytesIO(), is_copyable, {})
        first_pass.dump(original)
        pickler = _Pickler(file := io.BytesIO(), is_copyable, first_pass.visited)
        pickler.dump(original)
        return partial(_load_snapshot, file.getvalue(), pickler.shared)
    except (TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise pickle.PicklingError(str(error)) from error


def _load_snapshot(contents: bytes, shared: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return shared[index]

    return Unpickler(io.BytesIO(contents)).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Runs twice: the first pass, with no `members`, collects the second pass's `members`."""

    def __init__(
        self, file: io.BytesIO, is_copyable: Callable[[Any], object], members: dict[int, object]
    ) -> None:
        super().__init__(file)
        self._is_copyable, self._members = is_copyable, members
        self._owners = [m for m in members.values() if type(m).__name__ in _MEMORY_OWNER_TYPES]
        self.shared: list[Any] = []
        """Not copied: classes, modules, and the functions that hold no reference to a member."""
        self.visited: dict[int, Any] = {}
        """Every mutable object pickled so far, by id."""

    def persistent_id(self, value: object) -> int | None:
        # Unpickling a class of `__main__` by value would overwrite the original's methods.
        is_shared = isinstance(value, type | ModuleType)
        if isinstance(value, FunctionType):
            is_shared = not (self._members and self._references_member(value))
        if is_shared:
            self.shared.append(value)
            return len(self.shared) - 1
        if not isinstance(value, _IMMUTABLE_TYPES):
            self.visited[id(value)] = value
        return None

    def reducer_override(self, value: object) -> Any:
        # A clone must not write to the original's log file or window.
        if isinstance(value, ResultsWriter) or _is_window(value):
            return type(None), ()
        if type(value).__name__ == "MujocoRenderer":
            return _reduce_attributes(value, vars(value) | {"viewer": None, "_viewers": {}})
        if isinstance(value, EzPickle) and self._is_copyable(value):
            return _reduce_attributes(value, vars(value))
        if isinstance(value, EzPickle) and self._members:
            _validate_unmodified(value)
        if not isinstance(value, EzPickle) and _is_bullet_handle(value):
            raise pickle.PicklingError("a copy would share its connection to PyBullet")
        if isinstance(value, np.ndarray) and (location := _locate_view(self._owners, value)):
            return _make_view, (*location, value.shape, value.dtype, value.strides)
        if _is_named_view(value):
            reduction = _reduce_named_view(self._owners, value) or NotImplemented
            return reduction if self._members else (tuple, ())
        if isinstance(value, FunctionType) and _is_importable(value):
            raise pickle.PicklingError(f"{value.__qualname__} references it as a global variable")
        return super().reducer_override(value)

    def _references_member(self, function: FunctionType) -> bool:
        """Whether `function` transitively references a member or a view of a member's memory."""
        stack: list[object] = [function]
        visited = {}
        while stack:
            if id(value := stack.pop()) in visited or isinstance(value, type | ModuleType):
                continue
            visited[id(value)] = value
            if (
                (not isinstance(value, FunctionType) and id(value) in self._members)
                or (isinstance(value, np.ndarray) and _locate_view(self._owners, value))
                or (_is_named_view(value) and _reduce_named_view(self._owners, value))
            ):
                return True
            stack += _iter_references(value)
        return False


def _is_window(value: object) -> bool:
    cls = type(value)
    return cls.__module__.startswith("pygame") and cls.__name__ in ("Surface", "Clock")


def _is_bullet_handle(value: object) -> bool:
    """Whether `value` is a PyBullet client, or an env whose methods call that module directly."""
    if (bullet := sys.modules.get("pybullet")) is None or not isinstance(value, gym.Env):
        return type(value).__name__ == "BulletClient"
    members = (member for cls in type(value).__mro__ for member in vars(cls).values())
    methods = (member for member in members if isinstance(member, FunctionType))
    return any(
        f.__globals__.get(name) is bullet for f in methods for name in _iter_names(f.__code__)
    )


def _reduce_attributes(value: object, attributes: dict[str, Any]) -> tuple[Any, ...]:
    new = copyreg.__newobj__  # type: ignore[attr-defined]
    return new, (type(value),), attributes, None, None, _set_attributes


def _set_attributes(value: object, attributes: dict[str, Any]) -> None:
    object.__getattribute__(value, "__dict__").update(attributes)


def _validate_unmodified(env: EzPickle) -> None:
    """Raise `pickle.PicklingError` if reconstructing `env` would lose a modified attribute."""
    fresh: Any = type(env)(*env._ezpickle_args, **env._ezpickle_kwargs)
    ignored_prefixes = ("_np_random", "_ezpickle", *getattr(env, "episode_attributes", ()))
    try:
        for name, value in vars(env).items():
            if isinstance(value, _OPAQUE_TYPES) or name.startswith(ignored_prefixes):
                continue
            if hasattr(fresh, name) and _try_pickle(value) != _try_pickle(getattr(fresh, name)):
                raise pickle.PicklingError(
                    f"{type(env).__name__} can only be reconstructed, and its {name} has changed"
                )
    finally:
        getattr(fresh, "close", lambda: None)()


def _try_pickle(value: object) -> bytes | None:
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return None


def _is_importable(function: FunctionType) -> bool:
    module = sys.modules.get(function.__module__)
    return (
        function.__module__ != "__main__"
        and getattr(module, function.__qualname__, None) is function
    )


def _iter_references(value: object) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        yield from value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the cell is empty
                yield cell.cell_contents
        global_values = (value.__globals__.get(name) for name in _iter_names(value.__code__))
        # Of a library function's globals, follow only envs; the rest would span the library.
        is_library = _is_importable(value)
        yield from (item for item in global_values if isinstance(item, gym.Env) or not is_library)
    elif isinstance(value, dict | list | tuple):
        yield from value.values() if isinstance(value, dict) else value
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield value.__self__
    elif not isinstance(value, _IMMUTABLE_TYPES + _OPAQUE_TYPES):
        yield from getattr(value, "__dict__", {}).values()


def _iter_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _iter_names(constant) if isinstance(constant, CodeType) else ()


def _locate_view(owners: list[object], array: Array) -> tuple[Any, str, int] | None:
    """Return the owner, field name and byte offset of the memory that `array` views, if any."""
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    if type(base).__name__ != "PyCapsule":
        return None
    for owner in owners:
        for name in dir(owner):
            field = None if name.startswith("_") else getattr(owner, name, None)
            if isinstance(field, np.ndarray) and np.may_share_memory(array, field):
                return owner, name, array.ctypes.data - field.ctypes.data
    return None


def _make_view(owner: Any, name: str, offset: int, shape: Any, dtype: Any, strides: Any) -> Array:
    return np.ndarray(shape, dtype, getattr(owner, name), offset, strides)


def _is_named_view(value: object) -> bool:
    """Whether `value` is the result of a MuJoCo named accessor, such as `model.body("torso")`."""
    return re.fullmatch(_NAMED_VIEW_PATTERN, type(value).__name__) is not None


def _reduce_named_view(owners: list[object], view: Any) -> tuple[Any, ...] | None:
    accessor = re.sub(_NAMED_VIEW_PATTERN, r"\1", type(view).__name__).lower()
    for owner in owners:
        with suppress(IndexError, AttributeError):
            if getattr(owner, accessor)(view.id) is view:
                return methodcaller(accessor, view.id), (owner,)
    return None
