"""Serializes an SB3 policy as JSON and arrays, without pickle."""

import sys
from importlib import import_module
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from effectwrap.core.component import CheckpointError, StateDict
from effectwrap.spaces.serialization import decode_space, encode_space
from effectwrap.training.torch_scope import build_seeded_network, to_numpy

_TRAINING_KWARGS = ("optimizer_class", "optimizer_kwargs", "lr_schedule")
_TRUSTED_PACKAGES = ("stable_baselines3", "sb3_contrib")


def serialize_policy(policy: BasePolicy, policy_kwargs: dict[str, Any]) -> StateDict:
    """Serialize `policy`, or raise `ValueError` if `deserialize_policy` cannot restore it."""
    # A recurrent policy omits its LSTM's sizes from its constructor parameters.
    kwargs = policy._get_constructor_parameters() | policy_kwargs
    names = [name for name in kwargs if name not in _TRAINING_KWARGS]
    description = {
        "class": _encode_value("class", type(policy)),
        "arguments": {name: _encode_value(name, kwargs[name]) for name in names},
        "takes_schedule": "lr_schedule" in kwargs,
    }
    weights = {name: to_numpy(tensor).copy() for name, tensor in policy.state_dict().items()}
    deserialize_policy(state := StateDict(description, weights))
    return state


def deserialize_policy(state: StateDict) -> BasePolicy:
    """Rebuild the policy on the CPU."""
    description = state.description
    arguments = {name: _decode_value(value) for name, value in description["arguments"].items()}
    if description["takes_schedule"]:
        arguments["lr_schedule"] = BasePolicy._dummy_schedule
    try:
        cls = _decode_value(description["class"])
        if not issubclass(cls, BasePolicy):
            raise TypeError(f"{cls} is not a subclass of BasePolicy")
        policy: BasePolicy = build_seeded_network(lambda: cls(**arguments), 0, torch.device("cpu"))
        policy.load_state_dict({k: torch.tensor(array) for k, array in state.arrays.items()})
    except (TypeError, RuntimeError) as error:
        raise CheckpointError(
            f"The policy cannot be rebuilt from its class and policy_kwargs ({error}). Define "
            "the whole network through them, as it was in training."
        ) from None
    return policy


def _encode_value(name: str, value: object) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_encode_value(name, item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode_value(name, list(value))}
    if isinstance(value, dict):
        return {"dict": [_encode_value(name, list(pair)) for pair in value.items()]}
    if isinstance(value, spaces.Space):
        return {"space": encode_space(value)}
    if isinstance(value, type) and issubclass(value, torch.nn.Module):
        return {"class": [value.__module__, value.__qualname__]}
    raise ValueError(
        f"The policy's argument {name} contains {value!r}, which requires pickle. In "
        "policy_kwargs, use only numbers, strings, lists, dicts and torch module classes."
    )


def _decode_value(value: object) -> Any:
    if isinstance(value, list):
        return [_decode_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, contents),) = value.items()
    if kind == "space":
        return decode_space(contents)
    if kind == "class":
        return _find_module_class(*contents)
    return {"tuple": tuple, "dict": dict}[kind](_decode_value(contents))


def _find_module_class(module: str, name: str) -> type:
    """Look up an already imported torch module class, so that loading a file runs no code."""
    if (package := module.partition(".")[0]) in _TRUSTED_PACKAGES:
        import_module(package)
    resolved: Any = sys.modules.get(module)
    for part in name.split("."):
        resolved = getattr(resolved, "__dict__", {}).get(part)
    if not (isinstance(resolved, type) and issubclass(resolved, torch.nn.Module)):
        raise CheckpointError(
            f"The policy requires the torch module class {module}.{name}. Define it at the "
            "top level of its module, and import that module before loading the policy."
        )
    return resolved
