"""Parsers that convert values as users type them, in Python or YAML, to canonical form."""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Integral
from typing import Any

import numpy as np
import torch

Parser = Callable[[str, Any], Any]
"""Takes a parameter's name and its value. Returns the canonical value or raises `ValueError`."""

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)
_BYTE_SIZE = re.compile(r"([\d.]+) *(?:([kmgt])(i?))?b")


@dataclass(frozen=True)
class Number:
    """Parses a finite number in [low, high]. Accepts strings, since YAML reads `1e-4` as one."""

    low: float = -math.inf
    high: float = math.inf
    is_integer: bool = False

    def __call__(self, name: str, value: Any) -> Any:
        try:
            parsed = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError):
            parsed = math.nan
        is_in_range = math.isfinite(parsed) and self.low <= parsed <= self.high
        if not is_in_range or (self.is_integer and parsed % 1):
            raise ValueError(f"{name} must be {self._describe_range()}, not {value!r}.")
        if not self.is_integer:
            return parsed
        # A float cannot represent every 64-bit seed.
        return int(value) if isinstance(value, Integral) else int(parsed)

    def _describe_range(self) -> str:
        kind = "an integer" if self.is_integer else "a finite number"
        if self.high < math.inf:
            return f"{kind} from {self.low:g} to {self.high:g}"
        return f"{kind} of at least {self.low:g}" if self.low > -math.inf else kind


@dataclass(frozen=True)
class Integer(Number):
    """Parses an integer in [low, high]."""

    low: float = 0
    is_integer: bool = True


class OneOf:
    """Parses one of `options`, ignoring case."""

    def __init__(self, *options: str) -> None:
        self.options = options

    def __call__(self, name: str, value: object) -> str:
        for option in self.options:
            # YAML reads an empty value as None, which must not select an option named "none".
            if value is not None and str(value).strip().lower() == option.lower():
                return option
        options = ", ".join(map(repr, self.options))
        raise ValueError(f"{name} must be one of {options}, not {value!r}.")


@dataclass(frozen=True)
class Nullable:
    """Parses None, or else delegates to `parser`. YAML reads a typed `None` as a string."""

    parser: Parser

    def __call__(self, name: str, value: object) -> Any:
        is_none = value is None or (isinstance(value, str) and value.lower() in ("none", "null"))
        return None if is_none else self.parser(name, value)


@dataclass(frozen=True)
class TupleOf:
    """Parses a non-empty list, tuple, range or array, applying `parser` to each item."""

    parser: Parser
    length: int | None = None

    def __call__(self, name: str, value: object) -> tuple[Any, ...]:
        items = value.tolist() if isinstance(value, np.ndarray) else value
        if not isinstance(items, list | tuple | range) or not items:
            raise ValueError(f"{name} must be a non-empty list, not {value!r}.")
        if self.length is not None and len(items) != self.length:
            raise ValueError(f"{name} must be a list of {self.length} values, not {value!r}.")
        return tuple(self.parser(f"{name}[{index}]", item) for index, item in enumerate(items))


def parse_byte_count(name: str, value: object) -> int:
    """Parse a number of bytes, or a size such as "256 MiB" or "1.5 GB"."""
    with suppress(ValueError):
        if match := _BYTE_SIZE.fullmatch(str(value).strip().lower()):
            amount, prefix, is_binary = match.groups()
            unit = (1024 if is_binary else 1000) ** " kmgt".index(prefix or " ")
            return int(Integer(1)(name, round(float(amount) * unit)))
        return int(Integer(1)(name, value))
    raise ValueError(
        f"{name} must be a number of bytes, or a size such as '256 MiB', not {value!r}."
    )


def parse_boolean(name: str, value: object) -> bool:
    """Parse true or false, 1 or 0, or one of YAML's aliases for them."""
    parsed = _BOOLEANS.get(str(value).strip().lower())
    if parsed is None:
        raise ValueError(f"{name} must be true or false, not {value!r}.")
    return parsed


def parse_path(name: str, value: object) -> str:
    """Parse a file path to a string."""
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{name} must be the path of a file, not {value!r}.")
    return os.fspath(value)


def parse_device(name: str, value: object) -> str:
    """Parse the name of a torch device, or "auto"."""
    device_name = str(value).strip().lower()
    if device_name != "auto":
        try:
            torch.device(device_name)
        except RuntimeError:
            raise ValueError(
                f"{name} must be 'auto' or a torch device such as 'cpu' or 'cuda', not {value!r}."
            ) from None
    return device_name


class Selection(ABC):
    """An object that stands for a list of names."""

    @abstractmethod
    def get_names(self) -> list[str]:
        """Return the names."""


def split_names(value: object) -> list[Any]:
    """Return the items of a list, the names in a string such as "m, g", or else `[value]`."""
    if isinstance(value, Selection):
        return value.get_names()
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()] or [value]
    return list(value) if isinstance(value, list | tuple | range) else [value]


def format_suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Return a sentence with the valid name closest to `name`, or else with all valid names."""
    by_lower_case = {option.lower(): option for option in valid_names}
    matches = get_close_matches(str(name).lower(), by_lower_case, n=1)
    if matches:
        return f"Did you mean {by_lower_case[matches[0]]!r}?"
    return f"Choose from: {', '.join(by_lower_case.values())}."
