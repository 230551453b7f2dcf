"""JIT compilation for per-step loops, in which NumPy's per-call overhead would dominate."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])


class _CompilationNotice(event.Listener):
    """Explains the pause, once per process. Loading cached machine code triggers no event."""

    is_shown = False

    def on_start(self, compilation: Any) -> None:
        module_name = compilation.data["dispatcher"].py_func.__module__ or ""
        if not self.is_shown and module_name.startswith("effectwrap."):
            self.is_shown = True
            logging.getLogger("effectwrap").warning(
                "effectwrap is compiling its loops with Numba, which takes up to 30 seconds. "
                "Later runs load them from a cache."
            )

    def on_end(self, compilation: Any) -> None:
        pass


_NOTICE = _CompilationNotice()
event.register("numba:compile", _NOTICE)  # type: ignore[no-untyped-call]


def jit(function: Function) -> Function:
    """Compile `function` with Numba on its first call, and cache the machine code on disk."""
    dispatcher = numba.njit(error_model="numpy", nogil=True)(function)
    if dispatcher is function:  # NUMBA_DISABLE_JIT=1
        # Match compiled code, which does not warn about overflow or division by zero.
        return np.errstate(all="ignore")(function)
    with suppress(RuntimeError):  # no writable cache directory, as in some containers
        dispatcher.enable_caching()
    return cast(Function, dispatcher)
