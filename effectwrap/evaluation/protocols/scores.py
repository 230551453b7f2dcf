"""The results of `evaluate_protocols`, and their JSON serialization."""

import json
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from effectwrap.checkpoint.files import write_atomically
from effectwrap.core.types import PathLike
from effectwrap.evaluation.bootstrap import compute_bootstrap_interval

_RESAMPLE_COUNT = 2000
Interval = tuple[float, float] | None
Values = dict[str, Any]
"""Variables' values by name, with lists for vectors."""


class Episode(NamedTuple):
    """The outcome of one evaluation episode."""

    task_return: float
    fractional_success: tuple[float, float] | None
    """The mean over steps and the last value, if the env reports it."""
    is_success: Any
    interventions: list[tuple[int, Values]]
    """(steps taken, values) at reset, and then for each mid-episode intervention."""


@dataclass(frozen=True)
class ProtocolScore:
    """One protocol's episodes. Intervals are 95% percentile bootstraps; one episode has none."""

    returns: tuple[float, ...]
    """Each episode's task return."""
    integrated: tuple[float, ...] = ()
    """Each episode's mean fractional success, if the env reports one."""
    final: tuple[float, ...] = ()
    """Each episode's fractional success at its last step."""
    is_success: tuple[bool, ...] = ()
    """Each episode's last `info["is_success"]`, if the env reports that."""
    values: tuple[Values, ...] = ()
    """The first value assigned to each variable in each episode."""
    changes: tuple[tuple[tuple[int, Values], ...], ...] = ()
    """Each episode's changes in mid-episode, as (steps taken, values)."""

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "ProtocolScore":
        """Aggregate `episodes` into a score."""
        fractions = [e.fractional_success for e in episodes if e.fractional_success]
        reports_success = any(episode.is_success is not None for episode in episodes)
        return cls(
            tuple(episode.task_return for episode in episodes),
            tuple(mean for mean, _ in fractions),
            tuple(last for _, last in fractions),
            tuple(bool(episode.is_success) for episode in episodes if reports_success),
            tuple(dict(ChainMap(*(values for _, values in e.interventions))) for e in episodes),
            tuple(tuple(episode.interventions[1:]) for episode in episodes),
        )

    @property
    def success_rate(self) -> float | None:
        """The fraction of episodes that ended with `is_success`."""
        return float(np.mean(self.is_success)) if self.is_success else None

    @property
    def metric(self) -> str:
        """The name of the quantity that `mean` averages."""
        return "integrated fractional success" if self.integrated else "return"

    @property
    def mean(self) -> float:
        """Integrated fractional success; or the return, on an env that reports none."""
        return float(np.mean(self.integrated or self.returns))

    @cached_property
    def interval(self) -> Interval:
        return _compute_mean_interval(self.integrated or self.returns)

    @property
    def last(self) -> float | None:
        """Fractional success at the last step."""
        return float(np.mean(self.final)) if self.final else None

    @cached_property
    def last_interval(self) -> Interval:
        return _compute_mean_interval(self.final)

    def __repr__(self) -> str:
        text = _format_estimate(self.mean, self.interval)
        if self.last is not None:
            text += f", last step {_format_estimate(self.last, self.last_interval)}"
        if self.success_rate is not None:
            text += f", success {self.success_rate:.0%}"
        return text


class ProtocolResults(dict[str, ProtocolScore]):
    """Each protocol's score, by its name."""

    def save(self, path: PathLike) -> None:
        """Write JSON: for each protocol, its summary statistics and then its episodes."""
        summary_keys = ("metric", "mean", "interval", "last", "last_interval", "success_rate")
        document = {
            name: {key: getattr(score, key) for key in summary_keys} | asdict(score)
            for name, score in self.items()
        }
        write_atomically(path, json.dumps(document, indent=1).encode())

    @classmethod
    def load(cls, path: PathLike) -> "ProtocolResults":
        """Read a file written by `save`."""
        contents = Path(path).expanduser().read_bytes()
        try:
            return cls((name, _parse_score(entry)) for name, entry in json.loads(contents).items())
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{path} has no protocol results ({error!r}). Use a file from ProtocolResults.save."
            ) from None

    def __str__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{name:<{width}}  {score}" for name, score in self.items())


def _parse_score(entry: dict[str, Any]) -> ProtocolScore:
    """Parse one JSON entry. Release 0.1 wrote only `returns`, `integrated` and `final`."""
    return ProtocolScore(
        returns=tuple(entry["returns"]),
        integrated=tuple(entry["integrated"]),
        final=tuple(entry["final"]),
        is_success=tuple(entry.get("is_success", ())),
        values=tuple(entry.get("values", ())),
        changes=tuple(tuple(map(tuple, episode)) for episode in entry.get("changes", ())),
    )


def _compute_mean_interval(values: Sequence[float]) -> Interval:
    if len(values) < 2:
        return None
    sample = np.array(values)
    low, high = compute_bootstrap_interval(lambda i: sample[i].mean(), len(sample), _RESAMPLE_COUNT)
    mean = sample.mean()  # rounding can put the mean of equal values outside the interval
    return float(min(low, mean)), float(max(high, mean))


def _format_estimate(mean: float, interval: Interval) -> str:
    return f"{mean:.3f}" + (f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else "")
