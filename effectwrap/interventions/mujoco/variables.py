"""Built-in MuJoCo variables: factors on the whole model or on one named element, and offsets."""

import warnings
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from effectwrap.config.parsing import format_suggestion
from effectwrap.interventions.builtin import FACTOR_RANGES, POSITIVE, BuiltinVariable, Domain
from effectwrap.interventions.mujoco import contacts
from effectwrap.interventions.mujoco.simulator import (
    JOINT_QUANTITIES,
    Ids,
    Simulator,
    compute_motor_mask,
)
from effectwrap.interventions.variables import Variable, match_name

if TYPE_CHECKING:
    from mujoco import MjModel

_DEFAULT_FACTORS = "mass", "friction", "damping", "gravity", "motor"
_ELEMENT_KINDS = {
    **dict.fromkeys(("mass", "push", "center_of_mass"), "body"),
    **dict.fromkeys(JOINT_QUANTITIES, "joint"),
    **{"friction": "geom", "gravity": None, "motor": "actuator"},
}
QUANTITIES = tuple(_ELEMENT_KINDS)
_DEFAULT_OFFSET = 0.2  # of a body's radius of gyration
_DEFAULT_PUSH = 0.2 * 9.81  # newtons per kilogram of the pushed subtree


def build_factors(simulator: Simulator) -> list[BuiltinVariable]:
    """Build the whole-model factors that affect this model's dynamics."""
    quantities = (
        quantity for quantity in _DEFAULT_FACTORS if _has_effect(simulator.model, quantity, None)
    )
    return [_build_factor(simulator, quantity, quantity, None) for quantity in quantities]


def build_named_variable(simulator: Simulator, name: str) -> BuiltinVariable | None:
    """Build a variable such as "mass:torso" or "push". Return None for an unknown quantity."""
    quantity, _, element = (word.strip() for word in name.partition(":"))
    if (quantity := quantity.lower()) not in QUANTITIES:
        return None
    model, kind = simulator.model, _ELEMENT_KINDS[quantity]
    indices = None
    if element:
        if kind is None:
            raise ValueError(f"There is no variable {name!r}. Gravity is global; use 'gravity'.")
        element, indices = _find_element(model, kind, element)
    name = f"{quantity}:{element}" if element else quantity
    if quantity == "push":
        return _build_push(simulator, name, indices)
    if quantity == "center_of_mass":
        return _build_center_of_mass(simulator, name, indices)
    if quantity == "motor" and not _has_supported_actuators(model):
        raise ValueError(
            f"{name!r} scales motors, servos and muscles, and this model has another type of "
            "actuator. Give the Variable an apply function."
        )
    if not _has_effect(model, quantity, indices):
        warnings.warn(f"{name!r} has no effect: this model has nothing to scale.", stacklevel=1)
    elif quantity == "friction" and indices:
        _warn_if_friction_overridden(model, name, indices[0])
    return _build_factor(simulator, name, quantity, indices)


def _build_factor(simulator: Simulator, name: str, quantity: str, indices: Ids) -> BuiltinVariable:
    model, (a, b) = simulator.model, FACTOR_RANGES[quantity]
    lengths = {
        "mass": (model.nbody - 1, model.nbody),
        "friction": (model.ngeom,),
        **dict.fromkeys(JOINT_QUANTITIES, (model.njnt, model.nv)),
        "motor": (model.nu,),
    }.get(quantity, ())
    domain = POSITIVE if quantity == "mass" else Domain(0)
    # A negative factor reverses a motor, but makes a servo unstable.
    is_reversible = quantity == "motor" and compute_motor_mask(model)[_to_row_index(indices)].all()
    if quantity == "gravity" or is_reversible:
        domain = Domain()
    shapes = ((), *((length,) for length in lengths if not indices))
    variable = Variable(name, a, b, partial(simulator.set_value, quantity, indices), default=1.0)
    return BuiltinVariable(variable, replace(domain, shapes=shapes))


def _build_push(simulator: Simulator, name: str, indices: Ids) -> BuiltinVariable:
    model = simulator.model
    (body,) = indices or (int((model.body_subtreemass * (model.body_weldid != 0)).argmax()),)
    force = float(f"{_DEFAULT_PUSH * model.body_subtreemass[body]:.2g}")
    a, b = ([[sign * force] * 2 for sign in signs] for signs in ((-1, 1), (-2, -1)))
    # A negative index gives "push" a distinct key, so that it adds to "push:<body>".
    apply = partial(simulator.set_value, "push", indices or (body - model.nbody,))
    variable = Variable(name, a, b, apply, default=0.0)
    return BuiltinVariable(variable, Domain(shapes=((), (2,), (3,))))


def _build_center_of_mass(simulator: Simulator, name: str, indices: Ids) -> BuiltinVariable:
    import mujoco

    model = simulator.model
    if not indices or not model.body_mass[indices[0]]:
        raise ValueError(f"{name!r} needs a body with mass. Write 'center_of_mass:<body>'.")
    if tuple(map(int, mujoco.mj_versionString().split(".")[:2])) < (4, 2):
        raise ValueError(f"{name!r} relies on mj_setConst of MuJoCo 4.2. Upgrade mujoco.")
    if model.body_simple[body := indices[0]]:
        raise ValueError(
            f"{name!r} cannot move: MuJoCo compiled the body as simple. Give it simple='false'."
        )
    radius = np.sqrt(model.body_inertia[body].max() / model.body_mass[body])
    offset = float(f"{_DEFAULT_OFFSET * radius:.2g}")
    a, b = ([[factor * offset] * 3 for factor in factors] for factors in ((-1, 1), (1, 2)))
    apply = partial(simulator.set_value, "center_of_mass", indices)
    return BuiltinVariable(Variable(name, a, b, apply, default=0.0), Domain(shapes=((), (3,))))


def _find_element(model: "MjModel", kind: str, element: str) -> tuple[str, tuple[int, ...]]:
    """Return an element's canonical name and indices. A joint's name also selects its actuators."""
    import mujoco

    counts = {"body": model.nbody, "geom": model.ngeom, "joint": model.njnt, "actuator": model.nu}
    by_name: dict[str, tuple[int, ...]] = {}
    if kind == "actuator":
        joints = mujoco.mjtTrn.mjTRN_JOINT.value, mujoco.mjtTrn.mjTRN_JOINTINPARENT.value
        for index in np.flatnonzero(np.isin(model.actuator_trntype, joints)).tolist():
            joint = model.joint(model.actuator_trnid[index, 0]).name
            by_name[joint] = (*by_name.get(joint, ()), index)
    by_name |= {getattr(model, kind)(index).name: (index,) for index in range(counts[kind])}
    by_name.pop("", None)
    if not (name := match_name(element, by_name)):
        hint = format_suggestion(element, by_name) if by_name else f"No {kind} in it has a name."
        raise ValueError(f"The model has no {kind} {element!r}. {hint}")
    return name, by_name[name]


def _to_row_index(indices: Ids) -> Any:
    return list(indices) if indices else slice(None)


def _has_effect(model: "MjModel", quantity: str, indices: Ids) -> bool:
    if quantity == "friction":
        return any(contacts.has_friction(model, geom) for geom in indices or range(model.ngeom))
    if quantity in JOINT_QUANTITIES:
        is_selected = np.isin(model.dof_jntid, indices or range(model.njnt))
        return bool(getattr(model, f"dof_{quantity}")[is_selected].any())
    if quantity == "mass":
        return bool((model.body_mass * (model.body_weldid != 0))[_to_row_index(indices)].any())
    if quantity == "gravity":
        return _depends_on_gravity(model)
    return model.nu > 0 and _has_supported_actuators(model)


def _has_supported_actuators(model: "MjModel") -> bool:
    """Return whether each actuator has one control, and a fixed, affine or muscle gain and bias."""
    import mujoco

    gain, bias = mujoco.mjtGain.mjGAIN_MUSCLE.value, mujoco.mjtBias.mjBIAS_MUSCLE.value
    is_supported = (model.actuator_gaintype <= gain) & (model.actuator_biastype <= bias)
    return len(is_supported) == len(model.actuator_gear) == model.nu and bool(is_supported.all())


def _depends_on_gravity(model: "MjModel") -> bool:
    """Return whether gravity exerts a joint force. It does not on horizontal planar motion."""
    import mujoco

    data = mujoco.MjData(model)
    data.qpos += 0.1  # leave equilibria, such as an upright pole
    mujoco.mj_forward(model, data)
    return bool(np.any(abs(data.qfrc_bias) > 1e-9))


def _warn_if_friction_overridden(model: "MjModel", name: str, geom: int) -> None:
    if partners := contacts.find_dominant_partners(model, geom).tolist():
        partner = model.geom(partners[0]).name or f"geom {partners[0]}"
        warnings.warn(
            f"In this model, contacts with {partner} take its friction. Under {name!r} they "
            "take the named geom's, so even a factor near 1 changes them. To scale the model's "
            f"existing contacts, use 'friction:{partner}' or 'friction'.",
            stacklevel=1,
        )
