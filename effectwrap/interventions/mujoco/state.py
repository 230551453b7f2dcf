"""Reads and writes the state of a MuJoCo simulation."""

from typing import TYPE_CHECKING

import numpy as np

from effectwrap.core.types import Array

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

# A reset may place goals and obstacles by editing the model.
_MODEL_FIELDS = ("body_pos", "body_quat", "geom_pos", "geom_size", "site_pos")
# After a step these lag behind qpos, and envs read them before the next one.
_DATA_FIELDS = ("xpos", "xipos", "xquat", "xmat", "geom_xpos", "site_xpos", "site_xmat")


def get_physics_state(model: "MjModel", data: "MjData") -> dict[str, Array]:
    """Return all that the next steps depend on. The arrays may view the simulator's memory."""
    import mujoco

    components = mujoco.mjtState.mjSTATE_INTEGRATION
    mujoco.mj_getState(
        model, data, state := np.empty(mujoco.mj_stateSize(model, components)), components
    )
    return (
        {"state": state}
        | {name: getattr(model, name) for name in _MODEL_FIELDS}
        | {name: getattr(data, name) for name in _DATA_FIELDS}
    )


def set_physics_state(model: "MjModel", data: "MjData", arrays: dict[str, Array]) -> None:
    """Restore the result of `get_physics_state`."""
    import mujoco

    for name in _MODEL_FIELDS:
        getattr(model, name)[...] = arrays[name]
    components = mujoco.mjtState.mjSTATE_INTEGRATION
    mujoco.mj_setState(model, data, arrays["state"], components)
    mujoco.mj_forward(model, data)
    mujoco.mj_setState(model, data, arrays["state"], components)  # the solver's warm start
    for name in _DATA_FIELDS:
        getattr(data, name)[...] = arrays[name]
