"""Finds an env's MuJoCo model, and writes factors and pushes to it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from effectwrap.core.types import Array, Env
from effectwrap.interventions.mujoco import contacts

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

Ids = tuple[int, ...] | None
"""The indices of the bodies, geoms, joints or actuators that a variable scales; None for all."""

JOINT_QUANTITIES = "damping", "frictionloss", "armature"
_MODEL_FIELDS = (
    *("body_ipos", "dof_frictionloss", "dof_armature"),
    *("body_mass", "body_inertia", "dof_damping", "dof_dampingpoly", "pair_friction"),
    *("actuator_gear", "actuator_gainprm", "actuator_biasprm", "actuator_forcerange"),
    *("jnt_actfrcrange", "tendon_actfrcrange", "geom_friction", *contacts.CONTACT_FIELDS),
)
# mj_setConst also recomputes these. That would undo edits, rescale muscles and move cameras.
_PRESERVED_FIELDS = (
    *("eq_data", "actuator_acc0", "actuator_length0", "tendon_length0", "tendon_lengthspring"),
    *("cam_pos0", "cam_poscom0", "cam_mat0", "light_pos0", "light_poscom0", "light_dir0"),
)
_MUSCLE_STRENGTH = slice(2, 4)  # columns of actuator_gainprm: peak force, and its scale


def find_physics(env: Env) -> tuple["MjModel", "MjData"] | None:
    """Return the `MjModel` and `MjData` of an unwrapped env or of its nested env, or None."""
    if (mujoco := sys.modules.get("mujoco")) is None:
        return None
    for owner in (env, getattr(env, "physics", None)):  # dm_control wraps both in `physics`
        attributes = (getattr(owner, name, None) for name in ("model", "data"))
        model, data = (getattr(value, "ptr", value) for value in attributes)
        if isinstance(model, mujoco.MjModel) and isinstance(data, mujoco.MjData):
            return model, data
    # gymnasium-robotics' mazes and kitchen store their robot as a nested env.
    nested_envs = (value for value in vars(env).values() if isinstance(value, gym.Env))
    robots = (value.unwrapped for value in nested_envs if value.unwrapped is not env)
    return next(filter(None, map(find_physics, robots)), None)


def compute_motor_mask(model: "MjModel") -> Array:
    """Mark the actuators whose force is their control times a constant gain and their gear."""
    import mujoco

    is_motor: Array = (
        (model.actuator_gaintype == mujoco.mjtGain.mjGAIN_FIXED.value)
        & (model.actuator_biastype == mujoco.mjtBias.mjBIAS_NONE.value)
        & (model.actuator_trntype != mujoco.mjtTrn.mjTRN_BODY.value)
    )
    return is_motor


class Simulator:
    """Recomputes the model at each change, from its nominal values and the active factors.

    Any external write to the model, by the user or by a variable's `apply`, becomes nominal.
    """

    def __init__(self, env: Env) -> None:
        self._env = env
        self._values: dict[tuple[str, Ids], Array] = {}
        self._nominal = self._last_written = deepcopy(self._get_arrays(*self._get_physics()))
        self._scratch_physics: tuple[MjModel, MjData] | None = None

    @classmethod
    def attach_to(cls, env: Env) -> "Simulator":
        """Return the env's only instance, cleared, so that curricula never compound factors."""
        simulator: Simulator = vars(env).setdefault("_effectwrap_simulator", cls(env))
        if simulator._values:
            with simulator.edit_model():
                simulator._values.clear()
        return simulator

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scratch_physics": None}

    @property
    def model(self) -> "MjModel":
        """The current model. It is not cached, since an env may compile a new one at reset."""
        return self._get_physics()[0]

    def set_value(self, quantity: str, indices: Ids, _env: Env, value: object) -> None:
        """Store `value`, as a variable's `apply`. It takes effect when `edit_model` exits."""
        self._values[quantity, indices] = np.asarray(value, float)

    @contextmanager
    def edit_model(self) -> Iterator[None]:
        """Restore the model's nominal values on entry, and reapply the active factors on exit."""
        model, data = self._get_physics()
        arrays = self._get_arrays(model, data)
        for name, array in arrays.items():
            if array.shape == self._last_written[name].shape:
                np.copyto(array, self._nominal[name], where=array == self._last_written[name])
        try:
            yield
        finally:
            self._nominal = deepcopy(arrays)
            self._apply_values(model, data)
            previous, self._last_written = self._last_written, deepcopy(arrays)
            names = arrays.keys() - {"xfrc_applied"}  # from which mj_setConst derives constants
            if any(arrays[name].tobytes() != previous[name].tobytes() for name in names):
                self._update_constants(model, data)

    def _apply_values(self, model: "MjModel", data: "MjData") -> None:
        single_geoms: list[int] = []
        strengths = np.ones(model.nu)
        # Sorted, so that floating-point rounding does not depend on the variables' order.
        for (quantity, indices), value in sorted(self._values.items(), key=lambda x: repr(x[0])):
            if quantity == "push":
                data.xfrc_applied[list(indices or ()), : value.size] += value
            elif quantity == "center_of_mass":
                model.body_ipos[list(indices or ())] += value
            elif (value != 1).any():
                _scale_quantity(model, quantity, indices, value)
                if quantity == "motor":
                    strengths *= _expand_factors(model.nu, indices, value)
                single_geoms += indices if quantity == "friction" and indices else ()
        if (strengths != 1).any():
            _scale_force_limits(model, strengths)
        # The geom with the lowest friction comes last, and so gets the highest priority.
        for geom in sorted(single_geoms, key=lambda geom: -model.geom_friction[geom, 0]):
            contacts.prioritize_geom(model, geom, self._nominal)

    def _update_constants(self, model: "MjModel", data: "MjData") -> None:
        import mujoco

        # mj_setConst overwrites its MjData, and allocating one costs far more than the call.
        if self._scratch_physics is None or self._scratch_physics[0] is not model:
            self._scratch_physics = model, mujoco.MjData(model)
        preserved = {name: getattr(model, name).copy() for name in _PRESERVED_FIELDS}
        camera_stats = model.stat.extent, model.stat.meansize, model.stat.center.copy()
        mujoco.mj_setConst(*self._scratch_physics)
        model.stat.extent, model.stat.meansize, model.stat.center = camera_stats
        for name, array in preserved.items():
            getattr(model, name)[...] = array
        if hasattr(self._env, "physics"):  # dm_control has already begun the next step
            mujoco.mj_step1(model, data)

    def _get_physics(self) -> tuple["MjModel", "MjData"]:
        physics = find_physics(self._env)
        assert physics is not None
        return physics

    @staticmethod
    def _get_arrays(model: "MjModel", data: "MjData") -> dict[str, Array]:
        arrays = {name: getattr(model, name) for name in _MODEL_FIELDS if hasattr(model, name)}
        return arrays | {"gravity": model.opt.gravity, "xfrc_applied": data.xfrc_applied}


def _expand_factors(count: int, indices: Ids, value: Array) -> Array:
    """Return `count` factors. A vector of masses may omit the world body, at index 0."""
    factors = np.ones(count)
    factors[list(indices) if indices else slice(-value.size if value.ndim else None, None)] = value
    return factors


def _scale_force_limits(model: "MjModel", strengths: Array) -> None:
    """Scale each joint's or tendon's limit on its actuators' total force, by the strongest one."""
    import mujoco

    transmission = mujoco.mjtTrn
    for name, kinds in (
        ("jnt_actfrcrange", (transmission.mjTRN_JOINT, transmission.mjTRN_JOINTINPARENT)),
        ("tendon_actfrcrange", (transmission.mjTRN_TENDON,)),
    ):
        is_driving = np.isin(model.actuator_trntype, [kind.value for kind in kinds])
        targets = model.actuator_trnid[is_driving, 0]
        for target in set(targets.tolist()) if hasattr(model, name) else ():
            getattr(model, name)[target] *= np.abs(strengths[is_driving][targets == target]).max()


def _scale_quantity(model: "MjModel", quantity: str, indices: Ids, value: Array) -> None:
    import mujoco

    match quantity:
        case "gravity":
            model.opt.gravity[:] *= value
        case "mass":
            factors = _expand_factors(model.nbody, indices, value)
            model.body_mass[:] *= factors
            model.body_inertia[:] *= factors[:, None]
        case "friction":
            factors = _expand_factors(model.ngeom, indices, value)[:, None]
            model.geom_friction[:] *= factors
            first, second = factors[model.pair_geom1], factors[model.pair_geom2]
            model.pair_friction[:] *= first * second if indices else np.maximum(first, second)
        case _ if quantity in JOINT_QUANTITIES:
            if value.shape != (model.nv,):
                value = _expand_factors(model.njnt, indices, value)[model.dof_jntid]
            getattr(model, f"dof_{quantity}")[:] *= value
            if quantity == "damping" and hasattr(model, "dof_dampingpoly"):
                model.dof_dampingpoly[:] *= value[:, None]
        case "motor":  # a servo's gear moves its target, so its gains and force limit are scaled
            factors = _expand_factors(model.nu, indices, value)[:, None]
            is_motor = compute_motor_mask(model)
            is_muscle = model.actuator_gaintype == mujoco.mjtGain.mjGAIN_MUSCLE.value
            is_servo = ~is_motor & ~is_muscle
            model.actuator_gear[is_motor] *= factors[is_motor]
            model.actuator_gainprm[is_muscle, _MUSCLE_STRENGTH] *= factors[is_muscle]
            for name in ("actuator_gainprm", "actuator_biasprm", "actuator_forcerange"):
                getattr(model, name)[is_servo, :3] *= factors[is_servo]
