"""Applies values to an env, and restores the defaults when their interventions end."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from copy import deepcopy
from typing import Any, TypeVar

import numpy as np

from effectwrap.interventions.joint import InfeasibleIntervention
from effectwrap.interventions.registry import Binding, VariableRegistry

T = TypeVar("T")
Assignments = dict[str, tuple[Binding, Any]]
"""Maps a variable's name to its binding and its value."""


class ActiveInterventions:
    """The values that interventions have currently assigned in one env."""

    def __init__(self, registry: VariableRegistry) -> None:
        self._registry = registry
        self._assignments: Assignments = {}
        self._is_first_reset = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _is_first_reset=True)

    def begin_episode(
        self, reset: Callable[[dict[str, Any]], T], assignments: Assignments
    ) -> tuple[T, dict[str, Any]]:
        """Apply `assignments` around `reset`, which receives the jointly set values.

        Returns the result of `reset`, and the active values.
        """
        _validate_assignments(assignments)
        if self._is_first_reset:  # later, the env itself may have changed an attribute
            self._registry.refresh_defaults(_copy_values(self._assignments))
            self._is_first_reset = False
        joint_values, direct = _split_joint(assignments)
        expired = {name: entry for name, entry in self._assignments.items() if name not in direct}
        defaults = self._get_defaults(binding for binding, _ in expired.values())
        # A variable without a default keeps its last value.
        self._assignments = _omit_names(expired, defaults) | direct
        changes = (defaults | self._assignments).values()
        self._set_values([(b, v) for b, v in changes if b.variable.when != "after"], True)
        result = reset(joint_values)
        self._set_values([(b, v) for b, v in changes if b.variable.when != "before"])
        return result, _copy_values(self._assignments) | joint_values

    def update_values(self, assignments: Assignments, expired: Iterable[Binding]) -> dict[str, Any]:
        """Apply `assignments` and restore `expired` in mid-episode. Return the changed values."""
        _validate_assignments(assignments)
        defaults = self._get_defaults(expired)
        joint_values, direct = _split_joint(defaults | assignments)
        if joint_values:
            self._registry.env.intervene(joint_values)
        self._set_values(list(direct.values()))
        self._assignments = _omit_names(self._assignments | direct, defaults)
        return _copy_values(direct) | joint_values

    def _get_defaults(self, bindings: Iterable[Binding]) -> Assignments:
        return {
            binding.name: (binding, _cast_to_sample_type(binding, default))
            for binding in bindings
            if (default := self._registry.get_default(binding)) is not None
        }

    def _set_values(self, changes: list[tuple[Binding, Any]], before_reset: bool = False) -> None:
        simulator = self._registry.simulator
        with simulator.edit_model() if simulator and changes else nullcontext():
            for binding, value in changes:
                try:
                    binding.set_value(value)
                except Exception as error:
                    if not before_reset or isinstance(error, InfeasibleIntervention):
                        raise
                    raise RuntimeError(
                        f"Setting the variable {binding.name!r} before the env's reset failed: "
                        f"{error!r}. If it needs objects that reset creates, declare it with "
                        "when='after'."
                    ) from error


def _cast_to_sample_type(binding: Binding, default: Any) -> Any:
    """Match a sample's shape and type, since a vector env batches infos by the first env's."""
    sample = binding.variable.quantile("A", 0.5)
    if isinstance(sample, float) and type(default) is int:
        return float(default)
    is_builtin_vector = binding.domain is not None and np.ndim(sample) > np.ndim(default)
    return np.full(np.shape(sample), default) if is_builtin_vector else default


def _validate_assignments(assignments: Assignments) -> None:
    for name, (binding, value) in assignments.items():
        if message := binding.find_domain_error(value):
            raise InfeasibleIntervention(message, [name])


def _split_joint(assignments: Assignments) -> tuple[dict[str, Any], Assignments]:
    """Return the values that a `JointlySet` env sets itself, and the remaining assignments."""
    values = {name: value for name, (binding, value) in assignments.items() if binding.is_joint}
    return values, _omit_names(assignments, values)


def _omit_names(assignments: Assignments, names: dict[str, Any]) -> Assignments:
    return {name: entry for name, entry in assignments.items() if name not in names}


def _copy_values(assignments: Assignments) -> dict[str, Any]:
    return {name: deepcopy(value) for name, (_, value) in assignments.items()}
