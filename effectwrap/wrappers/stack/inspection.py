"""Describes an env's spaces, and what its inner wrappers do to its observations."""

import sys
from typing import Any

from gymnasium.vector import VectorEnv
from gymnasium.wrappers import FrameStackObservation
from stable_baselines3.common.vec_env import VecFrameStack

from effectwrap.causalcf.representation import Representation
from effectwrap.core.types import Layer
from effectwrap.spaces.layout import get_leaf_shapes
from effectwrap.spaces.parts import Wrapping
from effectwrap.wrappers.stack.traversal import call_sub_envs, get_base_env, iter_layers, visit


def get_single_spaces(env: Any) -> tuple[Any, Any]:
    """Return the observation and action spaces of one env, in any of the three env APIs."""
    # SuperSuit's vector envs have no `single_` spaces, and report one env's as their own.
    if isinstance(env, VectorEnv) and hasattr(env, "single_action_space"):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def get_batch_size(env: Layer) -> int:
    """Return how many envs ALE or EnvPool steps at a time: 0 for all, and for any other env."""
    if _is_ale_vector_env(base := get_base_env(env)):
        return int(base.batch_size)
    return int(_get_envpool_config(base).get("batch_size", 0))


def describe_wrapping(env: Layer) -> Wrapping:
    """Describe the frame stacking and the appended representation in `env`'s observations."""
    frame_count, is_concatenated = _find_frame_stack(env)
    slots = [layer.object_slots for layer in iter_layers(env) if "object_slots" in dir(layer)]
    objects = next(iter(slots or call_sub_envs(env, "object_slots")), None)
    stacks = [layer for layer in iter_layers(env) if isinstance(layer, VecFrameStack)]
    shapes = get_leaf_shapes(stacks[0].venv.observation_space) if stacks else ()
    for size, inner_frame_count in filter(None, visit(env, _describe_tail, kind=Representation)):
        is_in_each_frame = inner_frame_count != frame_count
        return Wrapping(frame_count, is_concatenated, size, is_in_each_frame, objects, shapes)
    return Wrapping(frame_count, is_concatenated, objects=objects, frame_shapes=shapes)


def _find_frame_stack(env: Layer) -> tuple[int, bool]:
    """Return the number of frames, and whether they are concatenated along an existing axis."""
    for layer in iter_layers(env):
        if isinstance(layer, VecFrameStack):
            return layer.stacked_obs.n_stack, True
        if isinstance(layer, FrameStackObservation):
            return layer.stack_size, False
        if _is_ale_vector_env(layer):
            return layer.single_observation_space.shape[0], False
        if config := _get_envpool_config(layer):  # MuJoCo's key differs from Atari's and ViZDoom's
            return config.get("stack_num", config.get("frame_stack", 1)), "stack_num" in config
    # Together, these two attributes identify a FrameStackObservation in a sub-env.
    sizes = call_sub_envs(env, "padding_type") and call_sub_envs(env, "stack_size")
    return (sizes[0] if sizes else 1), False


def _describe_tail(representation: Representation) -> tuple[int, int] | None:
    """Return the size appended to a flat observation, and the frame count inside the wrapper."""
    tail = representation.settings.size, representation.layout.wrapping.frames
    return tail if representation.is_flat else None


def _get_envpool_config(env: Layer) -> dict[str, Any]:
    """Return an EnvPool's settings, or an empty dict for another env, without importing EnvPool."""
    pool_class = getattr(sys.modules.get("envpool.python.envpool"), "EnvPoolMixin", ())
    return dict(env.config) if isinstance(env, pool_class) else {}


def _is_ale_vector_env(env: Layer) -> bool:
    return isinstance(env, getattr(sys.modules.get("ale_py.vector_env"), "AtariVectorEnv", ()))
