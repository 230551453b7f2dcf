"""Imports the upstream package and builds its env, reverting their changes to global state."""

import logging
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

_INSTALL_HINT = (
    "CausalWorld's tasks need the package causal-world. In a clone of effectwrap, run "
    'pip install ".[causalworld]", which compiles pybullet; or, in seconds: '
    "pip install pybullet gym scipy && pip install --no-deps causal-world==1.2"
)


def find_directory() -> Path:
    """Return the package's directory, without importing it."""
    spec = find_spec("causal_world")
    if spec is None or spec.origin is None:
        raise ImportError(_INSTALL_HINT)
    return Path(spec.origin).parent


@cache
def import_dependency(name: str) -> Any:
    """Return `pybullet` or a module of the package, or raise `ImportError` with the remedy."""
    root = logging.getLogger()
    level = root.level
    with warnings.catch_warnings():  # the package sets filters, and the root logger's level
        try:
            return import_module(name)
        except ImportError as error:
            raise ImportError(f"{_INSTALL_HINT} ({error})") from None
        finally:
            root.setLevel(level)


def generate_task(identifier: str, **options: Any) -> Any:
    """Return the upstream task named `identifier`."""
    return import_dependency("causal_world.task_generators").generate_task(identifier, **options)


def build_upstream_env(task: Any, **options: Any) -> Any:
    """Build the upstream env, and restore NumPy's global generator, which its constructor seeds."""
    state = np.random.get_state()  # noqa: NPY002
    try:
        return import_dependency("causal_world.envs").CausalWorld(task, seed=0, **options)
    finally:
        np.random.set_state(state)  # noqa: NPY002
