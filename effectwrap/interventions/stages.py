"""When to intervene, and on what."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from effectwrap.config.fields import Settings, build_dataclass, define_setting, parse_fields
from effectwrap.config.parsing import Integer, Nullable, OneOf, TupleOf, split_names
from effectwrap.interventions.variables import Variable, format_type_error, parse_variable

Steps = int | tuple[int, int]
"""A number of steps, or an inclusive range (low, high) from which it is sampled."""


def sample_steps(steps: Steps, rng: np.random.Generator) -> int:
    """Return `steps` if it is an integer, or else a sample from its range."""
    return steps if isinstance(steps, int) else int(rng.integers(*steps, endpoint=True))


def _parse_steps(minimum: int, name: str, value: object) -> Any:
    if not isinstance(value, list | tuple | np.ndarray):
        return Integer(minimum)(name, value)
    low, high = TupleOf(Integer(minimum), length=2)(name, value)
    if low > high:
        raise ValueError(f"{name} must be (low, high), with low <= high, not {value!r}.")
    return low if low == high else (low, high)


def _parse_variables(_name: str, value: object) -> tuple[str | Variable, ...] | None:
    if value is None:
        return None
    return tuple(v if isinstance(v, str) else parse_variable(v) for v in split_names(value))


@dataclass(frozen=True)
class Stage(Settings):
    """Interventions over a span of one env's episodes. Each lasts at most one episode.

    Examples:
        >>> stage = Stage(["m", "l"], start=100, stop=200, every=2)
        >>> stage.covers(100), stage.covers(101), stage.covers(200)
        (True, False, False)
    """

    variables: Sequence[str | Variable] | Variable | str | None = None
    """`Variable`s, or names of variables or groups. None means the default variables."""
    space: str = define_setting("A", OneOf("A", "B"))
    _: KW_ONLY
    start: int = define_setting(0, Integer())
    """The first episode, counted from 0."""
    stop: int | None = None
    """The first episode after the stage. None means never."""
    every: int = define_setting(1, Integer(1))
    """Intervene in one episode of this many."""
    step: Steps = define_setting(0, partial(_parse_steps, 0))
    """Intervene after this many steps of the episode; 0 is at reset."""
    repeat: Steps | None = define_setting(None, Nullable(partial(_parse_steps, 1)))
    """Resample this many steps after each sample. None samples once."""
    duration: Steps | None = define_setting(None, Nullable(partial(_parse_steps, 1)))
    """End each intervention after this many steps. None keeps it until the episode ends."""

    def __post_init__(self) -> None:
        parse_fields(self, variables=_parse_variables)
        super().__post_init__()
        parse_fields(self, stop=Nullable(Integer(self.start + 1)))

    @property
    def acts_in_mid_episode(self) -> bool:
        """Whether the stage changes a value at any step after reset."""
        return (self.step, self.repeat, self.duration) != (0, None, None)

    def covers(self, episode: int, repeats: int = 0) -> bool:
        """Return whether it intervenes in `episode`, which a frozen curriculum `repeats`."""
        is_in_span = self.start <= episode and (self.stop is None or episode < self.stop)
        return is_in_span and (episode + repeats - self.start) % self.every == 0


def parse_stage(item: object) -> Stage:
    """Parse a `Stage`, a dict of its fields, or the name of a variable or a group."""
    if not isinstance(item, Stage | Mapping | str):
        raise ValueError(format_type_error("A stage", "a name, a Stage or a dict", item))
    return Stage(item) if isinstance(item, str) else build_dataclass(Stage, item)
