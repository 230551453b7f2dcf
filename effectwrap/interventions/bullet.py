"""Built-in PyBullet variables: factors on the mass and friction of all links, or of a named one."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from effectwrap.config.parsing import format_suggestion
from effectwrap.interventions.builtin import FACTOR_RANGES, POSITIVE, BuiltinVariable, Domain
from effectwrap.interventions.variables import Variable, match_name

BULLET_QUANTITIES = "mass", "friction"
_BASE_LINK = -1
Link = tuple[int, int]
"""A body's id, and the index of one of its links."""


def find_client_owner(env: Any) -> tuple[Any, Any] | None:
    """Return a `BulletClient` that the env or one of its attributes holds, and that holder."""
    if (module := sys.modules.get("pybullet_utils.bullet_client")) is None:
        return None
    for owner in (env, *vars(env).values()):
        for value in getattr(owner, "__dict__", {}).values():
            if isinstance(value, module.BulletClient):
                return value, owner
    return None


class BulletSimulator:
    """Recomputes each link from its nominal values and the active factors.

    A value that it did not write itself, as after a reset that reloads the bodies, is nominal.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self._factors: dict[tuple[str, str], float] = {}
        self._records: dict[Link, tuple[Any, Any]] = {}
        """Each link's nominal and last written mass, friction and inertia."""

    @classmethod
    def attach_to(cls, env: Any) -> "BulletSimulator":
        """Return the env's only instance, cleared, so that curricula never compound factors."""
        simulator: BulletSimulator = vars(env).setdefault("_effectwrap_simulator", cls(env))
        if simulator._factors:
            simulator._factors.clear()
            simulator._write_links()
        return simulator

    def build_variable(self, name: str) -> BuiltinVariable | None:
        """Build a variable such as "mass:gripper". Return None for an unknown quantity."""
        quantity, _, element = (word.strip() for word in name.partition(":"))
        if (quantity := quantity.lower()) not in BULLET_QUANTITIES:
            return None
        name, apply = (
            f"{quantity}:{element}".strip(":"),
            partial(self._set_factor, quantity, element),
        )
        # A reset may create the bodies, so their names are resolved after it.
        variable = Variable(name, *FACTOR_RANGES[quantity], apply, default=1.0, when="after")
        return BuiltinVariable(variable, POSITIVE if quantity == "mass" else Domain(0))

    def _set_factor(self, quantity: str, element: str, _env: Any, value: float) -> None:
        if element:
            names = sorted({name for _, names in self._iter_links() for name in names})
            if not (match := match_name(element, names)):
                hint = format_suggestion(element, names)
                raise ValueError(f"The simulation has no body or link {element!r}. {hint}")
            element = match
        self._factors[quantity, element] = value
        self._write_links()

    def _write_links(self) -> None:
        client = self._get_client_owner()[0]
        for link, names in self._iter_links():
            current = _read_dynamics(client, link)
            nominal, written = self._records.get(link, (current, current))
            nominal, factors = np.where(current == written, nominal, current), np.ones(5)
            for (quantity, element), factor in sorted(self._factors.items()):
                if not element or element in names:
                    factors[1 if quantity == "friction" else [0, 2, 3, 4]] *= factor
            mass, friction, *inertia = target = nominal * factors
            if friction != current[1]:
                client.changeDynamics(*link, lateralFriction=friction)
            if target[0] != current[0]:  # a mass alone would derive the inertia from the shape
                client.changeDynamics(*link, mass=mass, localInertiaDiagonal=inertia)
            self._records[link] = nominal, _read_dynamics(client, link)

    def _iter_links(self) -> Iterator[tuple[Link, set[str]]]:
        """Yield each link with the names that select it: its own, and those of its body."""
        client, owner = self._get_client_owner()
        aliases = getattr(owner, "_bodies_idx", {})  # panda-gym's names; PyBullet stores none
        for body in map(client.getBodyUniqueId, range(client.getNumBodies())):
            base_name, body_name = (name.decode() for name in client.getBodyInfo(body))
            body_names = {body_name, *(name for name, index in aliases.items() if index == body)}
            yield (body, _BASE_LINK), {base_name, *body_names} - {""}
            for link in range(client.getNumJoints(body)):
                yield (
                    (body, link),
                    {client.getJointInfo(body, link)[12].decode(), *body_names} - {""},
                )

    def _get_client_owner(self) -> tuple[Any, Any]:
        client_owner = find_client_owner(self._env)
        assert client_owner is not None
        return client_owner


def _read_dynamics(client: Any, link: Link) -> Any:
    mass, friction, inertia, *_ = client.getDynamicsInfo(*link)
    return np.array([mass, friction, *inertia])
