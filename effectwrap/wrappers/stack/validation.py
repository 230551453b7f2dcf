"""Rejects stacks in which another wrapper would defeat a component."""

import warnings
from collections import Counter
from collections.abc import Sequence

import gymnasium as gym
from gymnasium import wrappers
from gymnasium.vector import VectorEnv
from stable_baselines3.common.atari_wrappers import ClipRewardEnv
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from effectwrap.core.component import Component
from effectwrap.core.types import Layer
from effectwrap.wrappers.monitors import MONITORS
from effectwrap.wrappers.stack.inspection import get_batch_size
from effectwrap.wrappers.stack.traversal import (
    ComponentHolder,
    get_component_names,
    iter_layers,
    visit,
)

_PREFIXES = {gym.Env: "effectwrap.", VectorEnv: "effectwrap.vector.", VecEnv: "effectwrap.sb3.Vec"}
# These transform neither observations nor actions.
_TRANSPARENT_WRAPPERS = (
    ComponentHolder,
    *MONITORS,
    gym.RewardWrapper,
    wrappers.NormalizeReward,
    wrappers.TimeLimit,
    wrappers.Autoreset,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.HumanRendering,
)


def validate_inner_env(env: Layer, api: type, component: type[Component], hint: str = "") -> None:
    """Raise unless `component` can wrap `env` through `api`. `hint` is for another API."""
    # An EnvPool is both an Env and a VectorEnv, and steps as a VectorEnv.
    env_class = VectorEnv if isinstance(env, VectorEnv) else type(env)
    if not issubclass(env_class, api):
        actual_api = next((other for other in _PREFIXES if issubclass(env_class, other)), None)
        if actual_api is None:
            hint = "Make one with effectwrap.make(name); for an old gym env, use shimmy."
        elif not hint:
            name = component.title.removesuffix("Wrapper" if actual_api is VecEnv else "")
            hint = f"For that, use {_PREFIXES[actual_api]}{name}."
        raise TypeError(
            f"This {component.title} wraps a {api.__name__}, not a {type(env).__name__}. {hint}"
        )
    if component.name in get_component_names(env):
        raise ValueError(
            f"This env already has a {component.title}, and a second would apply it twice. "
            "Keep only one, around either each env or the vector env."
        )
    if not component.is_learner:
        if any(isinstance(layer, wrappers.Autoreset) for layer in iter_layers(env)):
            raise ValueError(
                f"An Autoreset inside {component.title} would start episodes without it. "
                "Put it outside."
            )
    elif any(isinstance(layer, VecNormalize) for layer in iter_layers(env)):
        raise ValueError(
            f"A {component.title} cannot go outside VecNormalize: off-policy agents store "
            "VecNormalize's inputs, so they would never see it. Put VecNormalize outermost."
        )
    elif (batch_size := get_batch_size(env)) and batch_size != getattr(env, "num_envs", 1):
        raise ValueError(
            f"Each step must cover every env, but batch_size={batch_size}. Leave it unset."
        )


def validate_outer_layers(component: Component, outer_layers: Sequence[Layer]) -> None:
    """Raise if an outer wrapper would discard the output of `component`."""
    for layer in outer_layers:
        if component.modifies_rewards and isinstance(layer, ClipRewardEnv):
            raise ValueError(
                "ClipRewardEnv (part of AtariWrapper) would turn every small bonus into +1. "
                f"Put it inside {component.title}."
            )
        if component.modifies_observations and isinstance(layer, wrappers.AtariPreprocessing):
            raise ValueError(
                "AtariPreprocessing reads the screen itself, and would drop the representation. "
                f"Put it inside {component.title}, as effectwrap.make does."
            )


def find_transforms(outer_layers: Sequence[Layer]) -> dict[str, bool]:
    """Name the single-env wrappers that may transform observations or actions; True if certain."""
    return {
        type(layer).__name__: isinstance(layer, gym.ObservationWrapper | gym.ActionWrapper)
        or layer.observation_space is not layer.env.observation_space
        for layer in outer_layers
        if isinstance(layer, gym.Wrapper) and not isinstance(layer, _TRANSPARENT_WRAPPERS)
    }


def warn_of_separate_learners(env: Layer) -> None:
    """Warn if several sub-envs each train a network of the same kind."""
    for title, count in Counter(filter(None, visit(env, _get_title_if_training))).items():
        if count > 1:
            warnings.warn(
                f"Each of these envs trains a {title} of its own. To share one, wrap the vector "
                "env with its form from effectwrap.sb3 or effectwrap.vector instead.",
                stacklevel=1,
            )


def _get_title_if_training(component: Component) -> str | None:
    return component.title if component.is_learner and component.is_learning else None
