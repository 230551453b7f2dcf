"""Exports a `StepGraph` with torch's exporter."""

import math
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch.distributions import Distribution

from effectwrap.core.types import Array, Space
from effectwrap.deployment.onnx_graph import StepGraph, needs_float64
from effectwrap.deployment.stages import Stage

_OPSET = 18
_APPLIED_ACTION = "applied_action"


def export_graph(stages: Sequence[Stage], policy: Any, space: Space, probe: Array) -> bytes:
    """Return the serialized ONNX model of one step on an observation of `space`."""
    if find_spec("onnxscript") is None:
        raise gym.error.DependencyNotInstalled("export_onnx needs: pip install effectwrap[onnx].")
    members = dict(space) if isinstance(space, spaces.Dict) else {"observation": space}
    if any(x.dtype == np.float64 for x in members.values()) and any(map(needs_float64, stages)):
        raise ValueError(
            "The graph takes float32, which cannot resolve these float64 observations' "
            "changes at their offset. Use save(), or train on an env that subtracts it."
        )
    graph = StepGraph(stages, policy.float(), probe).eval()
    if reserved := members.keys() & {"memory", _APPLIED_ACTION, *graph.output_names}:
        raise ValueError(f"The graph reserves the names {sorted(reserved)}. Rename those keys.")
    inputs = {name: _create_input(member) for name, member in members.items()}
    memory = torch.zeros(1, graph.memory_size, dtype=torch.float32)
    no_action = memory.new_full((1, *policy.action_space.shape), math.nan)
    arguments = inputs if isinstance(space, spaces.Dict) else inputs["observation"]
    # A distribution's validation branches on its values, which no exported graph can do.
    was_validating = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                graph,
                (arguments, memory, no_action),
                input_names=[*members, "memory", _APPLIED_ACTION],
                output_names=graph.output_names,
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    finally:
        Distribution.set_default_validate_args(was_validating)
    from onnx import numpy_helper

    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    # An input that has an initializer is optional.
    model.graph.initializer.append(numpy_helper.from_array(no_action.numpy(), _APPLIED_ACTION))
    return bytes(model.SerializeToString())


def _create_input(space: Any) -> torch.Tensor:
    """Floats and flat vectors are float32. Anything else keeps the dtype of its space."""
    is_flat = isinstance(space, spaces.Box) and len(space.shape) == 1
    dtype = np.float32 if is_flat or space.dtype.kind == "f" else space.dtype
    return torch.from_numpy(np.zeros((1, *space.shape), dtype))
