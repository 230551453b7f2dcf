"""Rejects an algorithm that would ignore a wrapper, and a sum that would not be the return."""

from operator import attrgetter

from effectwrap.causalcf.representation import Representation
from effectwrap.core.types import Layer
from effectwrap.sb3.mode.loops import Loop
from effectwrap.wrappers.monitors import is_reward_normalizer
from effectwrap.wrappers.stack.traversal import has_reward_component, visit, walk_stack


def validate_loop(loop: Loop, env: Layer) -> None:
    """Raise `ValueError` if `loop` cannot give correct results on `env`."""
    if loop.has_async_eval and not all(visit(env, attrgetter("frozen"), kind=Representation)):
        raise ValueError(
            "Each of async_eval's envs would learn a representation of its own. Leave async_eval "
            "out, or give every env the same frozen one, with checkpoint= and frozen=True."
        )
    if not has_reward_component(env):
        return
    if loop.learns_from_returns or loop.has_async_eval:
        raise ValueError(
            f"{type(loop.agent).__name__} learns from the returns that a monitor records, which "
            "never hold the bonus. Use an algorithm that learns from rewards, such as PPO, or "
            "leave out ControlledEffectBonus."
        )
    if loop.sums_rewards and any(is_reward_normalizer(layer) for layer, _ in walk_stack(env)):
        raise ValueError(
            "With no Monitor, evaluate_policy would add up normalised rewards. Put a Monitor "
            "around the env, or do not normalise the evaluation env's rewards."
        )
