"""Dataclasses whose fields each declare a type, a default and a parser in one statement."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from effectwrap.config.parsing import Parser, format_suggestion

T = TypeVar("T")


def define_setting(default: T, parser: Parser, *, mutable: bool = False) -> T:
    """Declare a field of a `Settings` class. A `mutable` one can be assigned while an env runs."""
    return field(default=default, metadata={"parser": parser, "mutable": mutable})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Parses each field on construction. A subclass may override just a field's default."""

    def __post_init__(self) -> None:
        declarations = (field for cls in type(self).__mro__[:-1] for field in fields(cls))
        parse_fields(self, **{f.name: f.metadata["parser"] for f in declarations if f.metadata})


def parse_fields(instance: object, **parsers: Parser) -> None:
    """Replace fields of a frozen dataclass with their parsed values."""
    for name, parser in parsers.items():
        object.__setattr__(instance, name, parser(name, getattr(instance, name)))


def as_dict(instance: Any) -> dict[str, Any]:
    """Return a dataclass's fields without copying them, unlike `dataclasses.asdict`."""
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def build_dataclass(cls: type[T], source: T | Mapping[str, Any] | None, **overrides: Any) -> T:
    """Build an instance of `cls` from an instance, a dict or None, and then `overrides`."""
    if isinstance(source, cls):
        values = as_dict(source)
    elif source is None or isinstance(source, Mapping):
        values = dict(source or {})
    else:
        raise TypeError(f"Expected a {cls.__name__} or a dict of its fields, not {source!r}.")
    values.update(overrides)
    field_names = [field.name for field in fields(cls)]  # type: ignore[arg-type]
    for name in values:
        if name not in field_names:
            hint = format_suggestion(name, field_names)
            raise ValueError(f"{cls.__name__} has no setting {name!r}. {hint}")
    return cls(**values)


def expand_keywords(function: Callable[..., Any], settings_class: type) -> inspect.Signature:
    """Return the signature of `function`, with the settings in place of its `**keywords`."""
    signature = inspect.signature(function)
    *parameters, _ = signature.parameters.values()
    keywords = inspect.signature(settings_class).parameters.values()
    return signature.replace(parameters=[*parameters, *keywords])
