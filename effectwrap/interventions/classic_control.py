"""The built-in variables of Gymnasium's classic control envs."""

from functools import partial
from typing import Any

from gymnasium.envs.classic_control import (
    AcrobotEnv,
    CartPoleEnv,
    Continuous_MountainCarEnv,
    MountainCarEnv,
    PendulumEnv,
)

from effectwrap.core.types import Env
from effectwrap.interventions.builtin import POSITIVE, BuiltinVariable, Domain
from effectwrap.interventions.distributions import Range
from effectwrap.interventions.variables import Variable

_UNBOUNDED = Domain()


def _set_cartpole_attribute(name: str, env: Any, value: float) -> None:
    setattr(env, name, value)
    # CartPole's dynamics read these derived quantities, which only its constructor computes.
    env.total_mass = env.masspole + env.masscart
    env.polemass_length = env.masspole * env.length


_RANGES_AND_DOMAINS: dict[type, dict[str, tuple[Range, Range, Domain]]] = {
    PendulumEnv: {
        "m": ((0.7, 1.3), (1.3, 1.8), POSITIVE),
        "l": ((0.7, 1.3), (1.3, 1.6), POSITIVE),
        "g": ((8, 12), (12, 15), _UNBOUNDED),
    },
    CartPoleEnv: {
        "masscart": ((0.5, 1.5), (1.5, 3), POSITIVE),
        "masspole": ((0.05, 0.3), (0.3, 1), Domain(0)),
        "length": ((0.3, 0.7), (0.7, 1.2), POSITIVE),
        "gravity": ((7, 12), (12, 18), _UNBOUNDED),
        "force_mag": ((7, 13), (3, 7), _UNBOUNDED),
    },
    AcrobotEnv: dict.fromkeys(
        ("LINK_MASS_1", "LINK_MASS_2", "LINK_MOI"), ((0.6, 1.4), (1.4, 2), POSITIVE)
    ),
    MountainCarEnv: {
        "force": ((0.0008, 0.0014), (0.0006, 0.0008), _UNBOUNDED),
        "gravity": ((0.002, 0.003), (0.003, 0.0035), _UNBOUNDED),
    },
    Continuous_MountainCarEnv: {"power": ((0.001, 0.002), (0.0006, 0.001), _UNBOUNDED)},
}


def build_classic_variables(unwrapped: Env) -> list[BuiltinVariable]:
    """Return the env's variables, or an empty list if it is not a classic control env."""
    setter = _set_cartpole_attribute if isinstance(unwrapped, CartPoleEnv) else None
    return [
        BuiltinVariable(Variable(name, a, b, partial(setter, name) if setter else None), domain)
        for env_class, rows in _RANGES_AND_DOMAINS.items()
        if isinstance(unwrapped, env_class)
        for name, (a, b, domain) in rows.items()
    ]
