"""Finds the representation and preprocessing of an agent's training, in a model, env or file."""

import os
from ast import literal_eval
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from effectwrap.causalcf.representation import Representation, compute_identity
from effectwrap.causalcf.settings import RepresentationSettings
from effectwrap.checkpoint.files import read_checkpoint
from effectwrap.core.component import StateDict
from effectwrap.core.types import Env, Observation, PathLike
from effectwrap.sb3.agent_state import RepresentationError
from effectwrap.sb3.hooks import get_agent_state
from effectwrap.sb3.pipeline import PIPELINE, describe_pipeline
from effectwrap.wrappers.single import CausalRepWrapper
from effectwrap.wrappers.stack.persistence import load_state_dicts
from effectwrap.wrappers.stack.traversal import AnyEnv, is_reachable, visit


class TrainedRepresentation(NamedTuple):
    settings: RepresentationSettings
    state: StateDict


def find_trained_representation(
    source: AnyEnv | BaseAlgorithm | PathLike,
) -> TrainedRepresentation | None:
    """Return the representation in a wrapper stack, a model or a checkpoint, if any."""
    if isinstance(source, str | os.PathLike):
        states = read_checkpoint(source)
    elif not isinstance(source, BaseAlgorithm):
        return next(iter(visit(source, _get_representation, kind=Representation)), None)
    elif agent_state := get_agent_state(source):
        states = agent_state.get_policy_entries()
    else:
        return find_trained_representation(source.env) if source.env else None
    copies = states.get(Representation.name)
    return TrainedRepresentation(read_settings(copies[0]), copies[0]) if copies else None


def validate_representation(model: BaseAlgorithm, trained: TrainedRepresentation) -> None:
    """Raise `RepresentationError` if `model` stores a representation other than `trained`."""
    expected = agent_state.get_identities() if (agent_state := get_agent_state(model)) else []
    if expected and (actual := compute_identity(trained.state)) not in expected:
        raise RepresentationError(
            f"This agent was trained on the representation {expected[0]}, but got {actual}. "
            "It holds its own, so omit the other, or call effectwrap.load(env, model) first."
        )


def read_settings(state: StateDict) -> RepresentationSettings:
    """Return the architecture settings stored in `state`, with defaults for the others."""
    fits = state.description["fits"]
    architecture = {name: literal_eval(fits[name]) for name in Representation.architecture}
    return RepresentationSettings(**architecture)


def wrap_frozen_representation(env: Env, trained: TrainedRepresentation) -> CausalRepWrapper:
    """Wrap `env` in a frozen copy of `trained`."""
    settings, state = trained
    wrapper = CausalRepWrapper(env, replace(settings, checkpoint=None, frozen=True))
    load_state_dicts(wrapper.component, {Representation.name: [state]})
    return wrapper


def find_training_pipeline(model: BaseAlgorithm) -> StateDict:
    """Return the stages of `model`'s training env. Live statistics override stored ones."""
    agent_state = get_agent_state(model)
    stored = (
        agent_state.get_entries(Representation).get(PIPELINE, [None])[0] if agent_state else None
    )
    live = describe_pipeline(model.env) if model.env and is_reachable(model.env) else None
    if stored and not (live and _is_normalized(live)):
        return stored
    pipeline = live or StateDict({"stages": []}, {})
    if not _is_normalized(pipeline) and _was_normalized(model):
        raise ValueError(
            "This agent was trained under VecNormalize, whose statistics SB3 saves separately. "
            "Load them with model.set_env(VecNormalize.load(path, env))."
        )
    return pipeline


def _is_normalized(pipeline: StateDict) -> bool:
    """Whether a stage has fitted statistics, unlike a newly constructed `VecNormalize`."""
    return any(stage.get("seen", 0) >= 1 for stage in pipeline.description["stages"])


def _was_normalized(model: BaseAlgorithm) -> bool:
    """Detect `VecNormalize` by comparing `model`'s last raw and preprocessed observations."""
    processed, original = model._last_obs, model._last_original_obs
    if original is None:
        return False
    if processed is None:  # `load` with an env clears it
        normalizer = model.get_vec_normalize_env()
        return not isinstance(model, OffPolicyAlgorithm) and (not normalizer or normalizer.norm_obs)
    if not isinstance(model, OffPolicyAlgorithm):
        pairs = zip(_list_arrays(processed), _list_arrays(original), strict=True)
        return not all(np.array_equal(*pair) for pair in pairs)
    # Off-policy, the two are a step apart and always differ; only a value out of bounds is proof.
    space = model.observation_space
    return _is_in_space(original, space) and not _is_in_space(processed, space)


def _list_arrays(batch: Observation) -> list[Any]:
    return list(batch.values()) if isinstance(batch, Mapping) else [batch]


def _is_in_space(batch: Any, space: Any) -> bool:
    if isinstance(batch, Mapping):
        return all(_is_in_space(values, space[key]) for key, values in batch.items())
    return batch.dtype == space.dtype and all(row in space for row in batch)


def _get_representation(component: Representation) -> TrainedRepresentation:
    return TrainedRepresentation(component.settings, component.state_dict())
