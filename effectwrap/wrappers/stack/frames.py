"""Finds the layers that enclose a wrapper. It has no reference to them, but they are its callers.

`tests/sb3/test_detection.py` fails if a name of SB3's or Gymnasium's that is used here changes.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from effectwrap.wrappers.stack.traversal import WORKER_ENVS, get_children

ENV_METHODS = {"reset", "step", "step_async", "step_wait"}
_WORKER_FUNCTIONS = {
    "_worker": "stable_baselines3.common.vec_env.subproc_vec_env",
    "_async_worker": "gymnasium.vector.async_vector_env",
}


def iter_frames() -> Iterator[FrameType]:
    """Yield the callers' frames, innermost first, up to a vector env's worker function.

    In a forked worker, the frames beyond that are stale copies of the parent's.
    """
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame
        if frame.f_code.co_name in _WORKER_FUNCTIONS and _is_worker(frame):
            return


def find_root(env: Any) -> tuple[Any, bool]:
    """Return the outermost layer whose call has reached `env`, and whether a worker serves it."""
    for frame in iter_frames():
        if frame.f_code.co_name in ENV_METHODS:
            caller = frame.f_locals.get(next(iter(frame.f_code.co_varnames), ""))  # its `self`
            if any(child is env for child in get_children(caller)):
                env = caller
    return env, _is_worker(frame) and frame.f_locals.get("env") is env


def find_constructing_vector_env() -> Any:
    """Return the innermost vector env whose constructor is running, if any."""
    owners = (f.f_locals.get("self") for f in iter_frames() if f.f_code.co_name == "__init__")
    return next(
        (x for x in owners if isinstance(x, (DummyVecEnv, SyncVectorEnv, *WORKER_ENVS))), None
    )


def is_sending_render_mode() -> bool:
    """Return whether this worker is answering its `SubprocVecEnv`'s request for `render_mode`."""
    *_, frame = iter_frames()
    variables = frame.f_locals if _is_worker(frame) else {}
    return variables.get("cmd") == "get_attr" and variables.get("data") == "render_mode"


def _is_worker(frame: FrameType) -> bool:
    return _WORKER_FUNCTIONS.get(frame.f_code.co_name, "") == frame.f_globals.get("__name__")
