"""Describes, as JSON values, how a stack transforms observations before the agent sees them."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    VecVideoRecorder,
)

from effectwrap.causalcf.representation import Representation
from effectwrap.core.component import Component, StateDict
from effectwrap.core.types import Array
from effectwrap.spaces.serialization import encode_space
from effectwrap.wrappers.stack.traversal import ComponentHolder, call_sub_envs, iter_layers, visit

PIPELINE = "pipeline"
"""Its key in an agent's state."""
Stage = dict[str, Any]
_TRANSPARENT_WRAPPERS = (ComponentHolder, VecMonitor, VecCheckNan, VecVideoRecorder)


def describe_pipeline(env: VecEnv) -> StateDict:
    """Describe the stages, innermost first. Layers inside the first count as part of the env."""
    wrappers = [layer for layer in iter_layers(env) if isinstance(layer, VecEnvWrapper)]
    arrays: dict[str, Array] = {}
    base_env = wrappers[-1].venv if wrappers else env
    stages = _find_representation(base_env) if isinstance(base_env, VecEnv) else []
    for layer in reversed(wrappers):
        if isinstance(layer, VecNormalize):
            stages += _describe_normalization(layer, arrays, len(stages))
        elif isinstance(layer, VecFrameStack):
            stages.append(_describe_frame_stack(layer))
        elif isinstance(layer, VecTransposeImage):
            stages += [] if layer.skip else [_describe_stage("transpose", layer)]
        elif isinstance(layer, ComponentHolder):
            stages += _find_representation(layer.component)
        elif not isinstance(layer, _TRANSPARENT_WRAPPERS) and isinstance(layer.venv, VecEnv):
            spaces = [(x.observation_space, x.action_space) for x in (layer, layer.venv)]
            is_innermost = all(stage["kind"] == "beneath" for stage in stages)
            kind, name = "beneath" if is_innermost else "unknown", type(layer).__name__
            stages.append({"kind": kind, "name": name, "transforms": spaces[0] != spaces[1]})
    probes = [{"probe": actions.tolist()} for actions in call_sub_envs(env, "probe_actions")]
    return StateDict({"stages": stages, **next(iter(probes), {})}, arrays)


def _find_representation(env: VecEnv | Component) -> list[Stage]:
    return next(iter(visit(env, describe_representation, kind=Representation)), [])


def describe_representation(component: Representation) -> list[Stage]:
    """Describe a representation's stage, and the single-env wrappers outside it."""
    outer_stages = [
        {"kind": "unknown", "name": name, "transforms": is_certain, "in_env": True}
        for name, is_certain in component.outer_transforms.items()
    ]
    if any(
        component.outer_transforms.values()
    ):  # its spaces may then be ones that SB3 cannot encode
        return [{"kind": "representation"}, *outer_stages]
    layout = component.layout
    objects = tuple(tuple(map(int, slot)) for slot in layout.wrapping.objects or ())
    return [
        {
            "kind": "representation",
            "space": encode_space(layout.space),
            "wrapping": asdict(replace(layout.wrapping, objects=objects)),
            "channels": layout.channels,
        },
        *outer_stages,
    ]


def _describe_stage(kind: str, layer: VecEnvWrapper, **fields: Any) -> Stage:
    return {"kind": kind, "space": encode_space(layer.venv.observation_space), **fields}


def _describe_frame_stack(layer: VecFrameStack) -> Stage:
    stacked = layer.stacked_obs
    by_key = getattr(stacked, "sub_stacked_observations", {"": stacked})
    orders = {key: "first" if each.channels_first else "last" for key, each in by_key.items()}
    return _describe_stage(
        "frame_stack", layer, frames=stacked.n_stack, order=orders.get("", orders)
    )


def _describe_normalization(
    layer: VecNormalize, arrays: dict[str, Array], index: int
) -> list[Stage]:
    if not layer.norm_obs:
        return []
    by_key = layer.obs_rms if isinstance(layer.obs_rms, dict) else {"": layer.obs_rms}
    names = {key: {m: f"{index}.{m}.{key}" for m in ("mean", "variance")} for key in by_key}
    for key, statistics in by_key.items():
        arrays[names[key]["mean"]] = np.array(statistics.mean)
        arrays[names[key]["variance"]] = np.array(statistics.var)
    count = min(float(statistics.count) for statistics in by_key.values())
    fields = {"arrays": names, "clip": float(layer.clip_obs), "epsilon": float(layer.epsilon)}
    return [_describe_stage("normalise", layer, seen=count, **fields)]
