"""A quantity of an env that can be set, with its distributions for training and for testing."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from effectwrap.config.fields import build_dataclass, parse_fields
from effectwrap.config.parsing import Nullable, OneOf, parse_boolean
from effectwrap.core.types import Array
from effectwrap.interventions.distributions import (
    QUOTING_HINT,
    Choice,
    Distribution,
    Value,
    parse_distribution,
    parse_value,
)


@dataclass(frozen=True)
class Variable:
    """A variable of an env, sampled from space `a` (training) or `b` (held out).

    Without `apply`, it sets the attribute `name` on `env.unwrapped`.

    Raises:
        ValueError: A field is invalid, such as a range whose low exceeds its high.

    Examples:
        >>> Variable("mass", a=(0.5, 1.5), b={"loguniform": [1.5, 3]}).range("B")
        (1.5, 3.0)
    """

    name: str
    a: Any
    """`(low, high)` for a uniform range, with lists as bounds for a vector. Or a frozen scipy
    distribution, `{"loguniform": [low, high]}`, `{"normal": [mean, std]}` or `{"choice": [...]}`.
    """
    b: Any = None
    apply: Callable[[Any, Any], object] | None = None
    """Called as `apply(env.unwrapped, value)`. It must set the value, not add to it."""
    _: KW_ONLY
    default: Value | str | None = None
    """Restored when an intervention ends. None means the env's attribute `name`."""
    when: str = "both"
    """Apply "before" the env's reset, so that it sees the value, "after", so that it cannot
    erase it, or "both"."""
    whole: bool = False
    """Sample integers, both bounds included: a switch is `a=(0, 1), whole=True`."""
    on: type | str | None = None
    """A wrapper's class, or that class's name. The wrapper then replaces `env.unwrapped`."""

    def __post_init__(self) -> None:
        validate_name("A Variable's name", self.name)
        distributions = vars(self)["_distributions"] = {}

        def parse_space(field: str, spec: object) -> Any:
            distributions[field.upper()] = parse_distribution(field, spec, self.whole)
            return distributions[field.upper()].spec

        try:
            if self.apply is not None and not callable(self.apply):
                raise ValueError(f"apply must be a function of (env, value), not {self.apply!r}.")
            if not isinstance(self.on, type | str | None):
                raise ValueError(f"on must be a wrapper's class or its name, not {self.on!r}.")
            parse_fields(self, whole=parse_boolean, when=OneOf("both", "before", "after"))
            parse_fields(self, a=parse_space, b=Nullable(parse_space))
            if not (isinstance(self.default, str) and self.default in self._get_options()):
                parse_fields(self, default=Nullable(self._parse_value))  # reads "none" as None
        except ValueError as error:
            raise ValueError(f"Variable {self.name!r}: {error}") from None

    def distribution(self, space: str) -> Distribution:
        """Return the distribution of space "A" or "B"."""
        distributions: dict[str, Distribution] = vars(self)["_distributions"]
        if (space := OneOf("A", "B")("space", space)) not in distributions:
            raise ValueError(f"Variable {self.name!r} has no space B. Give it b=(low, high).")
        return distributions[space]

    def range(self, space: str) -> tuple[Any, Any]:
        """Return the (low, high) of `space`: its 1st and 99th percentiles if it is unbounded."""
        low, high = (_to_tuples(self.typed(end)) for end in self.distribution(space).bounds)
        return low, high

    def extremes(self, space: str) -> list[Any]:
        """Return the bounds of `space`, or all its options if it is a choice."""
        distribution = self.distribution(space)
        values = distribution.options if isinstance(distribution, Choice) else distribution.bounds
        return [self.typed(value) for value in values]

    def sample(self, space: str, rng: np.random.Generator) -> Any:
        """Sample a value from `space`: a scalar, or an array if the variable is a vector."""
        return self.typed(self.distribution(space).sample(rng))

    def quantile(self, space: str, u: ArrayLike) -> Any:
        """Return the value at quantile `u` of `space`. A uniform `u` is equivalent to `sample`.

        Examples:
            >>> Variable("gear", a=(1, 4), whole=True).quantile("A", 0.6)
            3
        """
        return self.typed(self.distribution(space).quantile(np.asarray(u)))

    def cdf(self, space: str, value: ArrayLike) -> Array:
        """Invert `quantile`. If an interval of quantiles gives `value`, return its midpoint."""
        return self.distribution(space).cdf(value)

    def held_at(self, value: object) -> "Variable":
        """Return a copy of the variable whose only sample is `value`."""
        return replace(self, a={"choice": [np.asarray(value).tolist()]}, b=None)

    def typed(self, value: object) -> Any:
        """Cast `value` to a Python scalar or an array, rounded to integers if `whole`."""
        array = np.array(value)
        if self.whole and array.dtype.kind == "f":
            array = np.rint(array).astype(int)
        return array if array.ndim else array.item()

    def clean(self, value: object) -> Any:
        """Validate a user's `value`, and cast it as `typed` does."""
        return self.typed(self._parse_value(self.name, value))

    def _get_options(self) -> tuple[Any, ...]:
        return self.a.get("choice", ()) if isinstance(self.a, Mapping) else ()

    def _parse_value(self, name: str, value: object) -> Any:
        options = self._get_options()
        if isinstance(value, str | bool) and any(isinstance(option, str) for option in options):
            if isinstance(value, bool):
                raise ValueError(format_type_error(name, "a string", value))
            return value
        parsed = parse_value(name, int(value) if isinstance(value, bool) else value)
        if self.whole and np.mod(parsed, 1).any():
            raise ValueError(f"{name} must be an integer, not {value!r}.")
        is_integer_valued = np.asarray(self.quantile("A", 0.5)).dtype.kind == "i"
        if is_integer_valued and not np.mod(parsed, 1).any():
            return _to_tuples(np.asarray(parsed, int))
        return next((option for option in options if option == parsed), parsed)


def parse_variable(item: object) -> Variable:
    """Parse a `Variable`, or a dict of its fields as Python, YAML or JSON gives it."""
    if isinstance(item, Variable):
        return item
    if not isinstance(item, Mapping):
        raise ValueError(format_type_error("A variable", "a name, a Variable or a dict", item))
    # YAML 1.1 reads the key `on` as True, which an env spec's JSON then stores as "true".
    fields = {"on" if key is True or key == "true" else key: value for key, value in item.items()}
    if len(fields) < len(item):
        raise ValueError(f"A variable must have the key 'on' at most once, not {dict(item)}.")
    return build_dataclass(Variable, {"name": None, "a": None} | fields)


def validate_name(parameter: str, name: object) -> None:
    """Raise `ValueError` unless `name` is a non-empty string."""
    if not isinstance(name, str) or not name:
        raise ValueError(format_type_error(parameter, "a non-empty string", name))


def format_type_error(parameter: str, expected: str, value: object) -> str:
    """Return an error message, with a hint about YAML quoting if `value` is a boolean."""
    hint = f" {QUOTING_HINT}" if isinstance(value, bool) else ""
    return f"{parameter} must be {expected}, not {value!r}.{hint}"


def match_name(name: str, names: Collection[str]) -> str | None:
    """Return the item of `names` that equals `name`, or else its unique case-insensitive match."""
    if name in names:
        return name
    matches = [candidate for candidate in names if candidate.lower() == name.strip().lower()]
    return matches[0] if len(matches) == 1 else None


def _to_tuples(value: object) -> Any:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(map(_to_tuples, items)) if isinstance(items, list) else items
