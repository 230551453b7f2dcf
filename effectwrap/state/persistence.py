"""Saves, loads and reports the state of every component in a stack."""

from effectwrap.causalcf.representation import Representation
from effectwrap.checkpoint.encoding import StateDicts
from effectwrap.checkpoint.files import read_checkpoint, write_checkpoint
from effectwrap.core.component import CheckpointError, Component
from effectwrap.core.types import PathLike
from effectwrap.sb3.agent_state import unbind_agents
from effectwrap.sb3.hooks import Agent, get_agent_state
from effectwrap.wrappers.stack.persistence import get_state_dicts, load_state_dicts
from effectwrap.wrappers.stack.traversal import (
    AnyEnv,
    compute_mean_metrics,
    get_component_names,
    visit,
)


def save(env: AnyEnv, path: PathLike) -> None:
    """Write the state of all effectwrap wrappers in a stack to one file.

    Args:
        env: A stack of wrappers in any of the three forms, or the result of an offline fit.
        path: The file. A name with no extension, such as "run1", gets ".safetensors".

    Raises:
        ValueError: The env has no effectwrap wrapper, or the file is an SB3 model.

    Examples:
        >>> from effectwrap import ControlledEffectBonus, make
        >>> env = ControlledEffectBonus(make("KeyDoor"))
        >>> save(env, "run1")
    """
    require_components(env)
    write_checkpoint(path, get_state_dicts(env))


def load(env: AnyEnv, path: PathLike | Agent | Component) -> None:
    """Restore all effectwrap wrappers in a stack. If that fails, nothing is changed.

    Args:
        env: A stack of wrappers in any of the three forms.
        path: The path that was passed to `save`; an SB3 model or policy, to load its state; or
            the result of `fit_cen` or `fit_representation`.

    Raises:
        CheckpointError: The state is damaged, or does not fit the env.

    Examples:
        >>> from effectwrap import ControlledEffectBonus, make
        >>> env = ControlledEffectBonus(make("KeyDoor"))
        >>> save(env, "run1")
        >>> load(ControlledEffectBonus(make("KeyDoor")), "run1")
    """
    names, states = require_components(env), read_states(env, path)
    if isinstance(path, Agent | Component) and not names & states.keys():
        raise _create_missing_state_error(names)
    load_states(env, states, path)


def read_states(env: AnyEnv, source: PathLike | Agent | Component) -> StateDicts:
    """Return the entries in a file or an agent. An agent must have any representation in `env`."""
    if isinstance(source, Component):
        return get_state_dicts(source)
    if not isinstance(source, Agent):
        return read_checkpoint(source)
    states = state.get_entries() if (state := get_agent_state(source)) else {}
    if Representation.name in (names := require_components(env)) - states.keys():
        raise _create_missing_state_error(names)
    return states


def load_states(env: AnyEnv, states: StateDicts, source: PathLike | Agent | Component) -> None:
    """Load what `read_states` returned. An agent, unlike a file, may lack some components."""
    unbind_agents(env)
    is_agent = isinstance(source, Agent)
    load_state_dicts(env, states, states.keys() if isinstance(source, Agent | Component) else None)
    visit(env, setattr, "source", "agent" if is_agent else "user")


def _create_missing_state_error(names: set[str]) -> CheckpointError:
    return CheckpointError(
        f"This env has the wrappers {sorted(names)}, and the agent holds no state for them. "
        "Load a file from effectwrap.save."
    )


def metrics(env: AnyEnv) -> dict[str, float]:
    """Return the wrappers' metrics, as `EffectCallback` logs them, for a custom training loop.

    Args:
        env: A stack of wrappers in any of the three forms.

    Raises:
        ValueError: The env has no effectwrap wrapper.

    Examples:
        >>> from effectwrap import ControlledEffectBonus, make
        >>> env = ControlledEffectBonus(make("KeyDoor"))
        >>> metrics(env)["cen_scale"]
        0.003
    """
    require_components(env)
    return compute_mean_metrics(env)


def require_components(env: AnyEnv) -> set[str]:
    """Return the names of the components in `env`, and raise `ValueError` if there are none."""
    if not (names := set(get_component_names(env))):
        raise ValueError(f"{env} has no effectwrap wrapper. Pass the wrapped env.")
    return names
