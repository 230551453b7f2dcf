"""Sets and reads the mode of a stack, and freezes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter
from typing import TypeVar, cast, get_args

from effectwrap.checkpoint.encoding import StateDicts
from effectwrap.config.parsing import OneOf
from effectwrap.core.component import Component, Mode
from effectwrap.core.types import PathLike
from effectwrap.sb3.agent_state import get_owners, unbind_agents
from effectwrap.sb3.hooks import Agent
from effectwrap.state.persistence import load_states, read_states, require_components
from effectwrap.wrappers.stack.mode import Revision, apply_mode
from effectwrap.wrappers.stack.persistence import get_state_dicts, load_state_dicts
from effectwrap.wrappers.stack.traversal import AnyEnv, get_address, is_reachable, scatter, visit

EnvT = TypeVar("EnvT", bound=AnyEnv)
_FLAGS = ("requested_mode", "source", "is_loaded")


def set_mode(env: AnyEnv, mode: str) -> None:
    """Set the mode of all effectwrap wrappers in a stack, including those in subprocesses.

    Args:
        env: A stack of wrappers in any of the three forms.
        mode: With "train", the wrappers learn and add the bonus, whoever acts. With "eval", they
            learn nothing and add no bonus. With "auto", the default, the mode follows the SB3
            agent that acts in the env. A frozen wrapper learns in no mode.

    Raises:
        ValueError: `mode` is none of those, or the env has no effectwrap wrapper.

    Examples:
        >>> from effectwrap import ControlledEffectBonus, make
        >>> set_mode(env := ControlledEffectBonus(make("KeyDoor")), "eval")
        >>> _ = env.reset(seed=0)
        >>> env.step(1)[-1]["intrinsic_reward"]
        0.0
    """
    require_components(env)
    apply_mode(env, "requested_mode", cast(Mode, OneOf(*get_args(Mode))("mode", mode)))


def get_mode(env: AnyEnv) -> str:
    """Return the mode that was set: "train", "eval" or "auto".

    Args:
        env: A stack of wrappers in any of the three forms.

    Raises:
        ValueError: The env has no effectwrap wrapper, or its wrappers' modes differ.

    Examples:
        >>> from effectwrap import ControlledEffectBonus, make
        >>> get_mode(ControlledEffectBonus(make("KeyDoor")))
        'auto'
    """
    require_components(env)
    modes: list[str] = sorted(set(visit(env, attrgetter("requested_mode"))))
    if len(modes) > 1:
        raise ValueError(
            f"The wrappers in this stack have the modes {modes}. Call set_mode on the whole stack."
        )
    return modes[0]


@contextmanager
def evaluating(env: EnvT, model: Agent | PathLike | None = None) -> Iterator[EnvT]:
    """Run a block in "eval" mode with an agent's state, and then restore the env's mode and state.

    Random generators and the episode are not restored, so reset the env in the block, and after it.

    Args:
        env: A stack of wrappers in any of the three forms. The context manager yields it.
        model: An SB3 model or policy, or a file from `save`. None keeps the env's state.

    Raises:
        CheckpointError: The state of `model` does not match the env.

    Examples:
        >>> from stable_baselines3 import A2C
        >>> from effectwrap import CausalRepWrapper, make
        >>> model = A2C("MlpPolicy", CausalRepWrapper(make("CartPole-v1"))).learn(50)
        >>> with evaluating(CausalRepWrapper(make("CartPole-v1")), model) as env:
        ...     get_mode(env), env.reset()[0].shape
        ('eval', (20,))
    """
    require_components(env)
    states = _omit_generators(get_state_dicts(env))
    flags = dict(zip(visit(env, get_address), visit(env, attrgetter(*_FLAGS)), strict=True))
    owners = {owner: (owner.bound_env, owner.version) for owner in get_owners(env)}
    try:
        if model is not None:
            load_states(env, _omit_generators(read_states(env, model)), model)
        set_mode(env, "eval")
        yield env
    finally:
        if is_reachable(env):  # the block may have closed it
            unbind_agents(env)
            load_state_dicts(env, states)
            for owner, (bound_env, version) in owners.items():
                if bound_env and owner.version == version:  # its state is still the restored one
                    owner.bind(bound_env, load=False)
            scatter(env, _restore_flags, flags)
            Revision.count += 1


def freeze(env: AnyEnv) -> None:
    """Stop all learning, statistics and curriculum progress. The bonus is still added.

    Args:
        env: A stack of wrappers in any of the three forms.

    Raises:
        ValueError: The env has no effectwrap wrapper.

    Examples:
        >>> from effectwrap import ControlledEffectBonus, make
        >>> env = ControlledEffectBonus(make("KeyDoor"))
        >>> freeze(env)
    """
    require_components(env)
    visit(env, setattr, "frozen", True)


def unfreeze(env: AnyEnv) -> None:
    """Undo `freeze`. Nothing else does.

    Args:
        env: A stack of wrappers in any of the three forms.

    Raises:
        ValueError: The env has no effectwrap wrapper.

    Examples:
        >>> from effectwrap import ControlledEffectBonus, make
        >>> env = ControlledEffectBonus(make("KeyDoor"))
        >>> unfreeze(env)
    """
    require_components(env)
    visit(env, setattr, "frozen", False)


def _omit_generators(states: StateDicts) -> StateDicts:
    """Otherwise every block would sample the same interventions."""
    return {
        name: [replace(s, is_broadcast=True) for s in entries] for name, entries in states.items()
    }


def _restore_flags(component: Component, values: tuple[object, ...]) -> None:
    vars(component).update(zip(_FLAGS, values, strict=True))
