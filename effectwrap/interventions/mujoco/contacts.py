"""Determines which geoms can have frictional contacts, and whose friction a contact uses."""

from typing import TYPE_CHECKING

import numpy as np

from effectwrap.core.types import Array

if TYPE_CHECKING:
    from mujoco import MjModel

CONTACT_FIELDS = ("geom_priority", "geom_condim", "geom_solref", "geom_solimp")
"""The model's arrays that `prioritize_geom` writes."""


def find_contact_partners(model: "MjModel", geom: int) -> Array:
    """Return the geoms that can have a frictional contact with `geom`, except explicit pairs."""
    contact_type, affinity = model.geom_contype, model.geom_conaffinity
    is_compatible = ((contact_type[geom] & affinity) | (contact_type & affinity[geom])) != 0
    body = model.body_weldid[model.geom_bodyid]
    parent = model.body_weldid[model.body_parentid[body]]
    # MuJoCo ignores contacts between a body and its parent, unless that is the world.
    is_related = (parent == body[geom]) | (parent[geom] == body)
    is_related &= (body != 0) & (body[geom] != 0)
    rank, dimensions = model.geom_priority - model.geom_priority[geom], model.geom_condim
    is_frictional = ((rank >= 0) & (dimensions > 1)) | ((rank <= 0) & (dimensions[geom] > 1))
    return np.flatnonzero(is_compatible & (body != body[geom]) & ~is_related & is_frictional)


def has_friction(model: "MjModel", geom: int) -> bool:
    """Return whether any contact of `geom` has friction."""
    import mujoco

    if model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CONTACT.value:
        return False
    is_paired = (model.pair_geom1 == geom) | (model.pair_geom2 == geom)
    return bool(len(find_contact_partners(model, geom)) or (model.pair_dim[is_paired] > 1).any())


def find_dominant_partners(model: "MjModel", geom: int) -> Array:
    """Return the geoms whose friction takes precedence in a contact with `geom`."""
    partner_ids, friction = find_contact_partners(model, geom), model.geom_friction[:, 0]
    rank = model.geom_priority[partner_ids] - model.geom_priority[geom]
    is_dominant = (rank > 0) | ((rank == 0) & (friction[partner_ids] > friction[geom]))
    return np.extract(is_dominant, partner_ids)


def prioritize_geom(model: "MjModel", geom: int, nominal: dict[str, Array]) -> None:
    """Make the contacts of `geom` use its friction, instead of the maximum of the two geoms'.

    A higher priority also imposes the geom's solver parameters, so those are set to the values
    that MuJoCo had mixed for its contact with the partner of highest friction.
    """
    priority = nominal["geom_priority"]
    if not len(partner_ids := find_dominant_partners(model, geom)):
        return
    roughest = partner_ids[model.geom_friction[partner_ids, 0].argmax()]
    is_tied = priority[roughest] == priority[geom]
    # Newer versions of MuJoCo have no geom_solmix, and use equal weights.
    geom_mix, partner_mix = getattr(model, "geom_solmix", np.ones(model.ngeom))[[geom, roughest]]
    weight = (geom_mix / (geom_mix + partner_mix) if geom_mix + partner_mix else 0.5) * is_tied
    for name in ("geom_solref", "geom_solimp"):
        mixed = weight * nominal[name][geom] + (1 - weight) * nominal[name][roughest]
        getattr(model, name)[geom] = mixed
    references = nominal["geom_solref"][[geom, roughest]]
    if is_tied and (references[:, 0] <= 0).any():  # stiffness and damping are not averaged
        model.geom_solref[geom] = references.min(0)
    dimensions = nominal["geom_condim"]
    model.geom_condim[geom] = max(dimensions[roughest], dimensions[geom] * is_tied)
    model.geom_priority[geom] = model.geom_priority.max() + 1
