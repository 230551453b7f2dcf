"""Names for the features that CF_model forecasts."""

from typing import Any

import numpy as np
from gymnasium.envs.classic_control import (
    AcrobotEnv,
    CartPoleEnv,
    Continuous_MountainCarEnv,
    MountainCarEnv,
    PendulumEnv,
)

from effectwrap.causalcf.slots import SlotAdapter

_CLASSIC_CONTROL_NAMES: dict[type, tuple[str, ...]] = {
    PendulumEnv: ("cos θ", "sin θ", "angular velocity"),
    CartPoleEnv: ("cart position", "cart velocity", "pole angle", "pole angular velocity"),
    AcrobotEnv: ("cos θ₁", "sin θ₁", "cos θ₂", "sin θ₂", "θ₁ velocity", "θ₂ velocity"),
    MountainCarEnv: ("position", "velocity"),
    Continuous_MountainCarEnv: ("position", "velocity"),
}


def get_feature_names(base_env: object, adapter: SlotAdapter) -> list[str]:
    """Return the names that `base_env` defines, if it has one per feature, or else index labels."""
    built_in = (names for cls, names in _CLASSIC_CONTROL_NAMES.items() if isinstance(base_env, cls))
    names = getattr(base_env, "feature_names", None) or _get_joint_features(base_env)
    names = names or next(built_in, ())
    return list(map(str, names)) if len(names) == adapter.size else adapter.get_feature_labels()


def _get_joint_features(base_env: Any) -> list[str]:
    """Name the features of a Gymnasium MuJoCo env from its `observation_structure`."""
    structure = dict(getattr(base_env, "observation_structure", {}))
    if list(structure)[:3] != ["skipped_qpos", "qpos", "qvel"]:
        return []
    model, names = base_env.model, {}
    for field, quantity, offsets, total in (
        ("qpos", "position", model.jnt_qposadr, model.nq),
        ("qvel", "velocity", model.jnt_dofadr, model.nv),
    ):
        counts = np.diff([*offsets, total]).tolist()
        names[field] = [
            f"{model.joint(joint).name} {quantity}" + f" {index}" * (count > 1)
            for joint, count in enumerate(counts)
            for index in range(count)
        ]
    names["qpos"] = names["qpos"][structure.pop("skipped_qpos") :]
    return [
        name
        for field, count in structure.items()
        for name in names.get(field) or (f"{field}[{index}]" for index in range(count))
    ]
