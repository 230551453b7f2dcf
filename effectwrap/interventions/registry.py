"""Resolves the names of one env's variables, and binds each to the object that it sets."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from effectwrap.config.parsing import format_suggestion, split_names
from effectwrap.interventions.builtin import BuiltinVariable, Domain
from effectwrap.interventions.bullet import BULLET_QUANTITIES, BulletSimulator, find_client_owner
from effectwrap.interventions.classic_control import build_classic_variables
from effectwrap.interventions.distributions import QUOTING_HINT
from effectwrap.interventions.joint import JointlySet
from effectwrap.interventions.mujoco.simulator import Simulator, find_physics
from effectwrap.interventions.mujoco.variables import (
    QUANTITIES,
    build_factors,
    build_named_variable,
)
from effectwrap.interventions.signals import DELAY_NAMES, SIGNAL_NAMES, SignalPerturbations
from effectwrap.interventions.variables import Variable, match_name, parse_variable

_VALUE_TYPES = (int, float, str, list, tuple, np.ndarray, np.generic)
_EMPTY_GROUP, _FULL_GROUP = "none", "everything"
DECLARATION_HINT = """Declare them, for example:

    InterventionCurriculum(env, variables=[Variable("mass", a=(0.5, 1.5), b=(1.5, 3.0))])

That sets env.unwrapped.mass; for anything else, pass apply=lambda env, value: ..."""


@dataclass(frozen=True)
class Binding:
    """A variable, with the env or wrapper that it is set on."""

    variable: Variable
    target: Any
    domain: Domain | None
    is_joint: bool
    """Whether a `JointlySet` env sets it together with its other variables."""

    @property
    def name(self) -> str:
        return self.variable.name

    def set_value(self, value: object) -> None:
        if self.variable.apply is None:
            setattr(self.target, self.name, deepcopy(value))
        else:
            self.variable.apply(self.target, deepcopy(value))

    def find_domain_error(self, value: object) -> str | None:
        """Return an error message if `value` is outside the domain."""
        if self.domain and (constraint := self.domain.find_violation(value)):
            return f"{self.name!r} must be {constraint}, not {np.asarray(value).tolist()!r}."
        return None


class VariableRegistry:
    """An env's default variables, the user's declarations, and the optional built-in variables.

    Args:
        unwrapped: The innermost env.
        layers: The wrappers inside the curriculum, outermost first, and then the env.
        declarations: The user's `variables` argument.
        find_signal_error: Returns the reason why this stack cannot have delay or noise, or None.
    """

    def __init__(
        self,
        unwrapped: Any,
        layers: Sequence[Any],
        declarations: object,
        find_signal_error: Callable[[], str | None],
    ) -> None:
        self.env, self._layers, self._find_signal_error = unwrapped, layers, find_signal_error
        self.signals = SignalPerturbations(layers[0].observation_space, layers[0].action_space)
        self.simulator = Simulator.attach_to(unwrapped) if find_physics(unwrapped) else None
        self._bullet = (
            BulletSimulator.attach_to(unwrapped) if find_client_owner(unwrapped) else None
        )
        self._defaults: dict[tuple[str, type | str | None], Any] = {}
        self._builtins: dict[str, BuiltinVariable] = {}
        self._bindings = _index_by_name(list(map(self._add_builtin, self._list_env_variables())))
        env_groups = getattr(unwrapped, "variable_groups", {})
        self._groups = {_EMPTY_GROUP: (), _FULL_GROUP: tuple(self._bindings)}
        self._groups |= {name.lower(): tuple(members) for name, members in env_groups.items()}
        self.default_bindings = self.resolve_variables(
            _FULL_GROUP if declarations is None else declarations
        )
        declared = _index_by_name(self.default_bindings)
        self._bindings |= declared
        self._groups[_FULL_GROUP] = tuple(dict.fromkeys((*self._groups[_FULL_GROUP], *declared)))

    def resolve_variables(self, selection: object) -> list[Binding]:
        """Resolve variables, their names or group names. A variable's name shadows a group's."""
        bindings: list[Binding] = []
        for item in split_names(selection):
            is_group = isinstance(item, str) and item not in self._bindings
            if is_group and item == "None":  # YAML reads an unquoted None as this string
                raise ValueError(
                    "'None' is ambiguous. Write 'none' for no variables; for the default ones, "
                    "omit the setting or write null."
                )
            members = self._groups.get(item.strip().lower(), [item]) if is_group else [item]
            bindings += map(self.resolve_variable, members)
        return bindings

    def resolve_variable(self, item: Any) -> Binding:
        """Resolve one variable, a dict of its fields, or its name."""
        if not isinstance(item, str):
            return self._bind_declaration(parse_variable(item))
        if name := match_name(item, self._bindings):
            return self._bindings[name]
        if builtin := self._find_optional_variable(item):
            return self._bindings.get(builtin.variable.name) or self._add_builtin(builtin)
        names = [*self._bindings, *self._groups, *SIGNAL_NAMES, *QUANTITIES * bool(self.simulator)]
        names += BULLET_QUANTITIES * bool(self._bullet)
        hint = (
            format_suggestion(item, names) if self._bindings or self._bullet else DECLARATION_HINT
        )
        raise ValueError(f"{type(self.env).__name__} has no variable {item!r}. {hint}")

    def register_bindings(self, bindings: Iterable[Binding]) -> None:
        """Make `bindings` resolvable by name. A name that is already registered is unchanged."""
        self._bindings = {binding.name: binding for binding in bindings} | self._bindings

    def replace_binding(self, binding: Binding) -> None:
        """Register `binding` under its name. Without a space B, it inherits the previous one."""
        if binding.variable.b is None and (previous := self._bindings.get(binding.name)):
            binding = replace(binding, variable=replace(binding.variable, b=previous.variable.b))
        self._bindings[binding.name] = binding

    def get_default(self, binding: Binding) -> Any:
        """Return the value to restore when an intervention ends, or None if it is unknown."""
        variable = binding.variable
        if binding.is_joint:
            return self.env.get_default_value(variable.name)
        if variable.default is not None:
            return variable.typed(variable.default)
        if (key := (variable.name, variable.on)) not in self._defaults:
            value = getattr(binding.target, variable.name, None)
            self._defaults[key] = deepcopy(value) if isinstance(value, _VALUE_TYPES) else None
        return self._defaults[key]

    def refresh_defaults(self, active_values: Mapping[str, Any]) -> None:
        """Reread the default of each attribute that the user modified since it was read or set."""
        for binding in self._bindings.values():
            if (key := (binding.name, binding.variable.on)) in self._defaults:
                value: Any = getattr(binding.target, binding.name, None)
                if not np.array_equal(value, active_values.get(binding.name, self._defaults[key])):
                    del self._defaults[key]
                    self.get_default(binding)

    def _list_env_variables(self) -> list[BuiltinVariable]:
        """List the env's `causal_variables`, or else its engine's, and then its wrappers'."""
        if hasattr(self.env, "causal_variables"):
            declared = map(parse_variable, self.env.causal_variables)
            builtins = list(map(self._attach_domain, declared))
        elif self.simulator:
            builtins = build_factors(self.simulator)
        else:
            builtins = build_classic_variables(self.env)
        for wrapper in self._layers[:-1]:
            if "causal_variables" in dir(wrapper):
                declared = map(parse_variable, wrapper.causal_variables)
                builtins += [BuiltinVariable(replace(v, on=type(wrapper))) for v in declared]
        return builtins

    def _attach_domain(self, variable: Variable) -> BuiltinVariable:
        if not isinstance(self.env, JointlySet):
            return BuiltinVariable(variable)
        low, high = self.env.get_limits(variable.name)
        return BuiltinVariable(variable, Domain(low, high, shapes=None))

    def _find_optional_variable(self, name: str) -> BuiltinVariable | None:
        """Find a built-in variable that is sampled only when it is named."""
        name_key = name.strip().lower()
        for variable in self.env.optional_variables if isinstance(self.env, JointlySet) else ():
            if variable.name == name_key:
                return self._attach_domain(variable)
        if name_key in SIGNAL_NAMES:
            if reason := self._find_signal_error():
                raise ValueError(f"{name_key!r} cannot be applied here. {reason}")
            return self.signals.build_variable(name_key)
        if self._bullet:
            return self._bullet.build_variable(name)
        return build_named_variable(self.simulator, name) if self.simulator else None

    def _add_builtin(self, builtin: BuiltinVariable) -> Binding:
        self._builtins[builtin.variable.name] = builtin
        return self._create_binding(builtin.variable, builtin.domain)

    def _bind_declaration(self, variable: Variable) -> Binding:
        """Bind a user's variable. Without `apply`, a known name changes only its distributions."""
        if variable.apply is not None:
            builtin = self._builtins.get(variable.name)
            domain = (
                builtin.domain if builtin and variable.apply is builtin.variable.apply else None
            )
            return self._create_binding(variable, domain)
        if not (overridden := self._find_overridden(variable)):
            return self._create_binding(variable, None)
        base = overridden.variable
        variable = replace(
            variable,
            name=base.name,
            on=base.on,
            apply=base.apply,  # setting only the attribute would skip the derived quantities
            when=base.when if base.apply or variable.when == "both" else variable.when,
            whole=variable.whole or (base.apply is not None and base.name in DELAY_NAMES),
            default=base.default if variable.default is None else variable.default,
        )
        return self._create_binding(variable, overridden.domain)

    def _find_overridden(self, variable: Variable) -> Binding | BuiltinVariable | None:
        """Find the registered or built-in variable that a declaration without `apply` refers to."""
        builtin = self._builtins.get(variable.name)
        if variable.on is not None:
            target = self._find_target(variable)
            return builtin if builtin and target is self._find_target(builtin.variable) else None
        registered = self._bindings.get(variable.name) or builtin
        if registered or hasattr(self.env, variable.name):
            return registered
        name = match_name(variable.name, self._builtins)
        builtin = self._builtins[name] if name else self._find_optional_variable(variable.name)
        return self._add_builtin(builtin) if builtin else None

    def _create_binding(self, variable: Variable, domain: Domain | None) -> Binding:
        target, name = self._find_target(variable), variable.name
        if variable.apply is None and isinstance(target, JointlySet) and name in self._builtins:
            return Binding(variable, target, domain, is_joint=True)
        if variable.apply is None and not hasattr(target, name):
            hint = self._format_attribute_hint(target, name)
            raise ValueError(f"{type(target).__name__} has no attribute {name!r} to set. {hint}")
        binding = Binding(variable, target, domain, is_joint=False)
        default = self.get_default(binding)  # cached now, before an intervention overwrites it
        if variable.default is not None and (message := binding.find_domain_error(default)):
            raise ValueError(f"{message} Give it another default.")
        if isinstance(default, str) and isinstance(variable.quantile("A", 0.5), bool):
            raise ValueError(
                f"{name!r} has boolean choices, but its default is {default!r}. {QUOTING_HINT}"
            )
        return binding

    def _find_target(self, variable: Variable) -> Any:
        if (on := variable.on) is None:
            return self.env
        class_name = on.strip().lower() if isinstance(on, str) else None
        matches = [
            layer
            for layer in self._layers
            if any(cls is on or cls.__name__.lower() == class_name for cls in type(layer).__mro__)
        ]
        if len(matches) != 1:
            layer_names = ", ".join(type(layer).__name__ for layer in self._layers)
            raise ValueError(
                f"Variable {variable.name!r}: on={getattr(on, '__name__', on)} must match exactly "
                f"one layer inside the InterventionCurriculum. The layers are: {layer_names}."
            )
        return matches[0]

    def _format_attribute_hint(self, target: object, name: str) -> str:
        for layer in self._layers:
            if name in dir(layer):
                return f"Its wrapper does, so pass on={type(layer).__name__}."
        names = [*self._builtins, *(key for key in vars(target) if not key.startswith("_"))]
        return f"{format_suggestion(name, names)} Or give the Variable an apply function."


def _index_by_name(bindings: list[Binding]) -> dict[str, Binding]:
    names = [binding.name for binding in bindings]
    if len(set(names)) < len(names):
        raise ValueError(f"Variable names must be unique, not {names}.")
    return dict(zip(names, bindings, strict=True))
