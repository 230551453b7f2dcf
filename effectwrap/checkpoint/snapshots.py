"""Serializes snapshots of envs, so that those of plain data can be opened without trusting them.

Arrays, random generators and emulator states are reduced to the loaders below. A stream that
names nothing else is *plain*: loading it calls no other code. Any other stream *holds pickles*.
"""

import io
import pickle
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from effectwrap.core.component import CheckpointError
from effectwrap.core.types import Array


def _load_array(dtype: str, shape: tuple[int, ...], contents: bytes) -> Array:
    return np.frombuffer(contents, dtype).reshape(shape).copy()  # it rejects object dtypes


def _load_scalar(dtype: str, contents: bytes) -> Any:
    return np.frombuffer(contents, dtype)[0]


def _load_generator(state: dict[str, Any]) -> np.random.Generator:
    generator = np.random.Generator(np.random.PCG64(0))
    generator.bit_generator.state = state
    return generator


def _load_emulator_state(state: tuple[Any, ...]) -> Any:
    from ale_py import ALEState

    emulator_state: Any = ALEState.__new__(ALEState)
    emulator_state.__setstate__(state)
    return emulator_state


_LOADERS: tuple[Callable[..., Any], ...] = (
    *(_load_array, _load_scalar, _load_generator, _load_emulator_state),
    *(deque, OrderedDict, complex, range, slice),
)
_LOADERS_BY_NAME = {(loader.__module__, loader.__name__): loader for loader in _LOADERS}
"""Stored files contain these names."""


class _Pickler(pickle.Pickler):
    holds_pickles = False
    references: dict[int, int]

    def persistent_id(self, value: object) -> int | None:
        return self.references.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and value.dtype.kind in "biufcSU":
            return _load_array, (value.dtype.str, value.shape, value.tobytes())
        if isinstance(value, np.number | np.bool_):
            return _load_scalar, (value.dtype.str, value.tobytes())
        if kind is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
            return _load_generator, (value.bit_generator.state,)
        if kind.__name__ == "ALEState":
            return _load_emulator_state, (value.__getstate__(),)
        self.holds_pickles |= not any(value is each or kind is each for each in _LOADERS)
        return NotImplemented


def serialize(value: object, references: Sequence[object] = ()) -> tuple[bytes, bool]:
    """Return a stream, and whether it holds pickles. It stores `references` by index alone."""
    pickler = _Pickler(file := io.BytesIO(), protocol=5)
    pickler.references = {id(each): index for index, each in enumerate(references)}
    pickler.dump(value)
    return file.getvalue(), pickler.holds_pickles


class _Unpickler(pickle.Unpickler):
    allow_pickle: bool
    references: Sequence[object]

    def persistent_load(self, index: int) -> object:
        return self.references[index]

    def find_class(self, module: str, name: str) -> Any:
        if self.allow_pickle or (module, name) in _LOADERS_BY_NAME:
            return super().find_class(module, name)
        raise CheckpointError(
            f"The archive is marked as plain, but names {module}.{name}. Do not use it."
        )


def deserialize(contents: bytes, references: Sequence[object] = (), *, allow_pickle: bool) -> Any:
    """Invert `serialize`. Without `allow_pickle`, reject a stream that holds pickles."""
    unpickler = _Unpickler(io.BytesIO(contents))
    unpickler.allow_pickle, unpickler.references = allow_pickle, references
    return unpickler.load()
