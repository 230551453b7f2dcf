"""Reads and writes a vector env's infos, as either a list of dicts or a dict of arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from effectwrap.core.transitions import APPLIED_ACTION
from effectwrap.core.types import Action, Array, Info, Infos


def copy_infos(infos: Mapping[str, Any] | Sequence[Info]) -> Any:
    """Return a shallow copy that can be modified."""
    return dict(infos) if isinstance(infos, Mapping) else [dict(info) for info in infos]


def get_column(infos: Infos, key: str, num_envs: int) -> Array:
    """Return each env's scalar under `key` for the latest step, or NaN where it has none."""
    # Under SAME_STEP autoreset, the info of an episode's last step is nested in "final_info".
    if not isinstance(infos, Mapping):
        return np.array([(i.get("final_info") or i).get(key, i.get(key)) for i in infos], float)
    values = np.full(num_envs, np.nan)
    for source in (infos, infos.get("final_info", {})):
        if key in source:
            mask = source.get(f"_{key}", slice(None))
            values[mask] = np.asarray(source[key])[mask]
    return values


def get_applied_actions(actions: Action, infos: Infos) -> Action:
    """Return a batch of `actions`, with each one that `infos` report as applied in its place."""
    if isinstance(infos, Mapping):
        reports = {
            env: action
            for source in (infos, infos.get("final_info", {}))
            for env, action in enumerate(source.get(APPLIED_ACTION, ()))
            if source.get(f"_{APPLIED_ACTION}", [True] * len(actions))[env]
        }
    else:
        reports = {env: x[APPLIED_ACTION] for env, x in enumerate(infos) if APPLIED_ACTION in x}
    if reports:
        actions = np.array(actions, float)
    for env, action in reports.items():
        if np.size(action) != np.size(actions[env]):
            raise ValueError(
                f"info[{APPLIED_ACTION!r}] has shape {np.shape(action)}, expected "
                f"{np.shape(actions[env])}. Report an action of the agent's action space."
            )
        actions[env] = np.reshape(action, np.shape(actions[env]))
    return actions


def set_column(infos: Infos, key: str, values: Array) -> None:
    """Store one scalar for each env under `key`."""
    if isinstance(infos, dict):
        infos[key], infos[f"_{key}"] = np.array(values, np.float64), np.ones(len(values), bool)
    else:
        for info, value in zip(infos, np.asarray(values, float).tolist(), strict=True):
            info[key] = value


def update_infos(infos: Infos, get_info: Callable[[int | slice], Info], num_envs: int) -> None:
    """Store the entries that `get_info` returns for one env's index, or for a slice of envs."""
    if isinstance(infos, dict):
        for key, values in get_info(slice(None)).items():
            infos[key], infos[f"_{key}"] = values, np.ones(num_envs, bool)
    else:
        for env, info in enumerate(infos):
            info.update(get_info(env))
