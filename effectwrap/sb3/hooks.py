"""Attaches an `AgentState` to an SB3 model and its policy, by hooks on those instances."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from effectwrap.causalcf.representation import Representation
from effectwrap.checkpoint.encoding import StateDicts
from effectwrap.checkpoint.migrations.format_1 import decode_agent_attribute
from effectwrap.core.types import Observation
from effectwrap.sb3.agent_state import AgentState, RepresentationError, get_identities
from effectwrap.sb3.agents import CarriedState, SavedState, decode_tensor, encode_tensor
from effectwrap.sb3.mode import loops, predictions
from effectwrap.sb3.pipeline import PIPELINE
from effectwrap.wrappers.stack.inspection import get_single_spaces
from effectwrap.wrappers.stack.tracker import has_components
from effectwrap.wrappers.stack.traversal import get_children, visit

Agent = BaseAlgorithm | BasePolicy
_STATE = "effectwrap_state"
_REPRESENTATION = "effectwrap_representation"
"""The key in a state dict, and the model's attribute that prints the identity."""
_UNSAVED_MODEL_ATTRIBUTES = (_REPRESENTATION, "predict", "_excluded_save_params")


def get_policy(agent: object) -> BasePolicy | None:
    """Return a model's policy, without `torch.compile`'s wrapper; or `agent` if it is a policy."""
    policy = getattr(agent, "policy", None) if isinstance(agent, BaseAlgorithm) else agent
    policy = getattr(policy, "_orig_mod", policy)
    return policy if isinstance(policy, BasePolicy) else None


def get_agent_state(agent: object) -> AgentState | None:
    """Return the state of a model or a policy, if it has one."""
    policy = get_policy(agent)
    policy_state: AgentState | None = getattr(policy, _STATE, None)
    if not isinstance(agent, BaseAlgorithm) or policy is None:
        return policy_state
    state = _read_model_state(agent) or policy_state
    if state and (state.model is not agent or policy_state is not state):
        # The model was copied, or given another policy: the representation follows the weights.
        if policy_state and policy_state is not state:
            _replace_entries(state, policy_state.get_policy_entries())
        attach_state(state, agent)
    return state


def attach_state(state: AgentState, model: BaseAlgorithm) -> AgentState:
    """Attach `state` to a model, and to its policy if that has been built."""
    state.model, attributes = model, vars(model)
    attributes.update({_STATE: SavedState(state), _REPRESENTATION: _IdentityView(state)})
    attributes["_excluded_save_params"] = partial(_get_excluded_attributes, model)
    if type(model).predict is not BaseAlgorithm.predict:  # DQN's may bypass the policy
        attributes["predict"] = partial(_predict, model)
    if (policy := get_policy(model)) is not None:
        _attach_to_modules(state, policy, policy)
    return state


def unlink(agent: Agent) -> None:
    """Detach an agent from the state of the wrappers that it was trained under.

    It then trains on whatever its env holds, and until it does its file needs no effectwrap.

    Args:
        agent: An SB3 model, or its policy.

    Examples:
        >>> from stable_baselines3 import A2C
        >>> from effectwrap import CausalRepWrapper, make
        >>> unlink(A2C("MlpPolicy", CausalRepWrapper(make("CartPole-v1"))).learn(5))
    """
    if (policy := get_policy(agent)) is None:
        raise TypeError(f"unlink takes an SB3 model or policy, not {agent!r}.")
    if (state := get_agent_state(agent)) and state.model:
        for name in (_STATE, *_UNSAVED_MODEL_ATTRIBUTES):
            vars(state.model).pop(name, None)
    for module in _iter_modules(policy):
        if vars(module).pop(_STATE, None) and isinstance(module, BasePolicy):
            del module.predict, module.state_dict


def on_module_registration(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    """Torch calls this as any network is built. SB3 has no hook in its constructors or `load`."""
    if not isinstance(parent, BasePolicy) or child is None:
        return
    if not parent._modules:
        parent.register_load_state_dict_pre_hook(_before_loading_weights)  # type: ignore[no-untyped-call]
    if (model := loops.find_constructing_model()) is None:
        return
    if not (state := _read_model_state(model)) and model.env and has_components(model.env):
        state = AgentState(model=model)
    if state:
        state.is_awaiting_weights |= state.model is not model
        attach_state(state, model)
        _attach_to_modules(state, parent, child)


class _IdentityView:
    def __init__(self, state: AgentState) -> None:
        self._state = state

    def __repr__(self) -> str:
        return " ".join(dict.fromkeys(self._state.get_identities()))


def _read_model_state(model: BaseAlgorithm) -> AgentState | None:
    if isinstance(attribute := vars(model).get(_REPRESENTATION), tuple):
        return AgentState(decode_agent_attribute(attribute))
    if isinstance(attribute, str):  # format 4, whose state arrives with the weights
        return AgentState({})
    saved: SavedState | None = vars(model).get(_STATE)
    return saved.state if saved else None


def _iter_modules(network: nn.Module) -> Iterator[nn.Module]:
    """Skip the contents of features extractors, which may be other agents' policies."""
    yield network
    for child in () if isinstance(network, BaseFeaturesExtractor) else network.children():
        yield from _iter_modules(child)


def _attach_to_modules(state: AgentState, policy: BasePolicy, network: nn.Module) -> None:
    """Hook `policy`, and each module of `network` that acts or reads observations."""
    for module in (policy, *_iter_modules(network)):
        if isinstance(module, BasePolicy):  # SAC's actor and DQN's network are policies too
            vars(module).update(
                {_STATE: state},
                predict=partial(_predict, module),
                state_dict=partial(_get_weights, module, module is not policy),
            )
        elif isinstance(module, BaseFeaturesExtractor):  # every forward pass begins in one
            vars(module)[_STATE] = state
            if _before_forward not in module._forward_pre_hooks.values():
                module.register_forward_pre_hook(_before_forward)


def _get_excluded_attributes(model: BaseAlgorithm) -> list[str]:
    return [*type(model)._excluded_save_params(model), *_UNSAVED_MODEL_ATTRIBUTES]


def _is_called_by_user(state: AgentState) -> bool:
    """Return False within the agent's own `learn` or `evaluate_policy`, which name their env."""
    loop = loops.find_loop()
    return loop.is_overridden or getattr(get_policy(loop.agent), _STATE, None) is not state


def _predict(agent: Any, observation: Observation, *args: Any, **keywords: Any) -> Any:
    result = type(agent).predict(agent, observation, *args, **keywords)
    if (state := get_agent_state(agent)) and _is_called_by_user(state):
        predictions.record_prediction(state, agent, observation, result[0])
        _load_for_controller(state, agent)
    return result


def _load_for_controller(state: AgentState, agent: Any) -> None:
    """An agent that a wrapper calls acts in that wrapper's inner env, whoever acts in the stack."""
    for env in get_children(loops.find_calling_layer()) if state.has_representation else ():
        if get_single_spaces(env)[0] == agent.observation_space and not state.is_provisional:
            state.load_representation(env, has_acted=True)
            visit(env, setattr, "source", "controller", kind=Representation)


def _before_forward(extractor: nn.Module, inputs: tuple[Any, ...]) -> None:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return
    state = vars(extractor).get(_STATE)
    if state and state.has_representation and inputs and _is_called_by_user(state):
        with suppress(RuntimeError):  # a tensor inside `torch.func` has no values to read
            predictions.record_forward_pass(state, inputs[0])


def _is_under_construction(state: AgentState) -> bool:
    """SB3 copies weights to target networks as it builds a policy."""
    return state.model is not None and "policy" not in vars(state.model)


def _get_weights(policy: Any, is_nested: bool, *args: Any, **keywords: Any) -> Any:
    weights = type(policy).state_dict(policy, *args, **keywords)
    state, prefix = getattr(policy, _STATE), keywords.get("prefix", "")
    is_stored_by_parent = is_nested and prefix
    if state.has_representation and not (is_stored_by_parent or _is_under_construction(state)):
        weights[prefix + _REPRESENTATION] = encode_tensor(state.get_policy_entries())
    return weights


def _before_loading_weights(
    policy: BasePolicy, weights: dict[str, Any], prefix: str, metadata: object, *_: object
) -> None:
    tensor = metadata.tensor if isinstance(metadata, CarriedState) else None
    tensor = weights.pop(prefix + _REPRESENTATION, tensor)
    state: AgentState | None = getattr(policy, _STATE, None)
    if state and _is_under_construction(state):
        return
    if tensor is not None:
        entries = decode_tensor(tensor)
        if state is None:
            _attach_to_modules(AgentState(entries), policy, policy)
        else:
            _replace_entries(state, entries)
    elif state and state.is_awaiting_weights:
        _replace_entries(state, {})
    elif state and not (prefix or state.is_provisional) and state.get_identities():
        if any(name not in weights for name, _ in policy.named_parameters()):
            return  # loading a part, such as a pretrained extractor, keeps the representation
        raise RepresentationError(
            f"These weights come without their representation, the key {_REPRESENTATION!r}, and "
            "would run on this agent's. Copy that key too, or open an agent's file with the "
            "algorithm's load. Or call effectwrap.sb3.unlink(model) first, and load their "
            "representation into the env yourself."
        )


def _replace_entries(state: AgentState, entries: StateDicts) -> None:
    """Give `state` the entries that came with new weights, and load them into the model's env."""
    is_policy_only = entries.keys() <= {Representation.name, PIPELINE}  # format 4 had all entries
    is_same = is_policy_only and get_identities(entries) == state.get_identities()
    if is_same and not (state.is_awaiting_weights or state.is_provisional):
        return
    env = state.model.env if state.model else None
    state.unbind()
    if env:  # first, so that a mismatch changes nothing
        AgentState(state.entries | entries).load_representation(env, force=True)
    state.entries |= entries
    state.version += 1
    state.is_provisional = state.is_awaiting_weights = False
    state.has_representation |= Representation.name in entries
    if env:
        state.bind(env, force=True)
