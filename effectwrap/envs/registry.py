"""`make`, and the Gymnasium ids of the built-in envs."""

from contextlib import suppress
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from effectwrap.config.parsing import format_suggestion
from effectwrap.core.types import Env
from effectwrap.envs.atari import import_ale
from effectwrap.envs.causalworld.tasks import TASKS
from effectwrap.envs.worlds.games import GAMES

_ATARI = "effectwrap.envs.atari:make_atari"
_CAUSALWORLD = "effectwrap.envs.causalworld.env:CausalWorld"
_GRID_WORLD = "effectwrap.envs.worlds.world:GridWorld"
_REGISTRATIONS: dict[str, dict[str, Any]] = {
    "MZR": {"entry_point": _ATARI, "kwargs": {"game": "ALE/MontezumaRevenge-v5"}},
    "KeyDoor": {"entry_point": "effectwrap.envs.keydoor:KeyDoor", "max_episode_steps": 200},
    "Kickball": {"entry_point": "effectwrap.envs.kickball:Kickball", "max_episode_steps": 50},
    **{
        name: {
            "entry_point": _GRID_WORLD,
            "kwargs": {"game": name},
            "max_episode_steps": game.timeout,
        }
        for name, game in GAMES.items()
    },
    # Gymnasium's passive checker breaks if a first reset raises, as an infeasible sample does.
    **{
        task: {"entry_point": _CAUSALWORLD, "kwargs": {"task": task}, "disable_env_checker": True}
        for task in TASKS
    },
}


def register_envs() -> None:
    """Register each built-in env as `effectwrap/<Name>-v0`, and ALE's ids if it is installed."""
    # SB3's `make_atari_env` looks ids up in Gymnasium's registry, which ale-py fills on import.
    with suppress(gym.error.DependencyNotInstalled):
        import_ale()
    for name, registration in _REGISTRATIONS.items():
        gym.register(_format_gym_id(name), **registration)


def make(name: str, **kwargs: Any) -> Env:
    """Create a built-in env, an `ALE/...` game with standard preprocessing, or any Gymnasium env.

    Args:
        name: The env's name or id. Letter case and underscores are ignored.
        **kwargs: Passed to `gymnasium.make`.

    Raises:
        ValueError: `name` is unknown. The message suggests the closest match.
        gymnasium.error.DependencyNotInstalled: The env needs a package that is missing.

    Examples:
        >>> make("KeyDoor").observation_space.shape
        (6, 12, 15)
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, such as 'KeyDoor', not {name!r}.")
    name = name.strip()
    if name.lower().startswith("ale/"):
        game = name if "-" in name else f"{name}-v5"
        return gym.make(EnvSpec(game, _ATARI, kwargs={"game": game}), **kwargs)
    if "noframeskip" in name.lower():
        import_ale()  # reports a missing ale-py, instead of an unknown id
    ids = {key: key for key in gym.registry} | {key: _format_gym_id(key) for key in _REGISTRATIONS}
    ids_by_normalized_name = {_normalize_name(key): gym_id for key, gym_id in ids.items()}
    gym_id = ids.get(name) or ids_by_normalized_name.get(_normalize_name(name), name)
    if gym_id in map(_format_gym_id, TASKS) and "max_episode_steps" in kwargs:
        # CausalWorld's observation includes the remaining time, so the env applies the limit.
        kwargs["episode_steps"] = kwargs.pop("max_episode_steps")
    try:
        return gym.make(gym_id, **kwargs)
    except (gym.error.NameNotFound, gym.error.NamespaceNotFound):
        raise ValueError(f"Unknown env {name!r}. {_format_name_hint(name, list(ids))}") from None


def _normalize_name(name: str) -> str:
    return name.lower().replace("_", "")


def _format_gym_id(name: str) -> str:
    return f"effectwrap/{name}-v0"


def _format_name_hint(name: str, valid_names: list[str]) -> str:
    if _normalize_name(name).startswith("montezuma"):
        return "Did you mean 'MZR', which is Montezuma's Revenge?"
    suggestion = format_suggestion(name, valid_names)
    if suggestion.startswith("Did"):
        return suggestion
    suggestion = format_suggestion(name, _REGISTRATIONS)
    return f"{suggestion} For another package's env, import that package first."
