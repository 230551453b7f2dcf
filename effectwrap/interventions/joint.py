"""Envs whose variables constrain each other, and so are set together."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from effectwrap.interventions.variables import Variable

INTERVENTION_KEY = "intervention"
"""The key of the values in `reset`'s options, and in an info."""
INTERVENED = "effectwrap_intervened"
"""The info key of a step that learners must skip. Other envs may also write `INTERVENTION_KEY`."""


class InfeasibleIntervention(ValueError):
    """The values are jointly infeasible, as when two bodies would overlap."""

    def __init__(self, message: str, names: Collection[str] = ()) -> None:
        super().__init__(message)
        self.names = names
        """The variables to resample. Empty means all."""


class JointlySet(ABC):
    """An env that sets its variables itself: through `reset`'s options, and through `intervene`.

    Both raise `InfeasibleIntervention` for infeasible values. Values last until the next reset.
    """

    causal_variables: Sequence[Variable]
    optional_variables: Sequence[Variable] = ()
    """Sampled only when they are named."""

    @abstractmethod
    def get_limits(self, name: str) -> tuple[Any, Any]:
        """Return the lowest and highest valid values of the variable `name`."""

    @abstractmethod
    def get_default_value(self, name: str) -> Any:
        """Return the variable's value without interventions, or None for a position or a pose."""

    @abstractmethod
    def intervene(self, values: Mapping[str, object]) -> Any:
        """Set `values` atomically, and return the new observation."""
