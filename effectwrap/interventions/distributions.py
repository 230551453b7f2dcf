"""The distributions from which a variable is sampled."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from effectwrap.config.parsing import Number, TupleOf, format_suggestion
from effectwrap.core.types import Array

Value = float | tuple["Value", ...]
Range = tuple[Value, Value]
_UNBOUNDED_TAIL = 0.01
_MIN_QUANTILE = 1e-4
QUOTING_HINT = "YAML reads on, off, yes and no as booleans, so quote any that is a string."


class Distribution(ABC):
    """A distribution over scalars, or over vectors with independent elements."""

    spec: Any
    """The canonical form of the user's specification."""
    is_logarithmic = False
    tail_mass = 0.0
    """The probability beyond each of `bounds`: positive if the support is unbounded."""

    @abstractmethod
    def quantile(self, u: Array) -> Any:
        """Return the values at the quantiles `u`."""

    @abstractmethod
    def cdf(self, value: object) -> Array:
        """Invert `quantile`."""

    @property
    def bounds(self) -> tuple[Any, Any]:
        return self.quantile(np.array(self.tail_mass)), self.quantile(np.array(1 - self.tail_mass))

    def sample(self, rng: np.random.Generator) -> Any:
        return self.quantile(rng.random(np.shape(self.quantile(np.array(0.5)))))


class Uniform(Distribution):
    """Continuous, or with `is_integer`, discrete with both bounds included."""

    def __init__(self, name: str, spec: object, is_integer: bool) -> None:
        self.spec, self._is_integer = _parse_range(name, spec), is_integer
        if is_integer and np.mod(self.spec, 1).any():
            raise ValueError(f"with whole=True, {name} must have integer bounds, not {spec!r}.")
        self._low, self._high = np.array(self.spec, int if is_integer else float)

    def quantile(self, u: Array) -> Any:
        value = np.minimum(self._low + u * (self._high - self._low + self._is_integer), self._high)
        return np.floor(value).astype(int) if self._is_integer else value

    def cdf(self, value: object) -> Array:
        midpoint = np.asarray(value) + self._is_integer / 2
        return _normalize(midpoint, self._low, self._high + self._is_integer)

    def sample(self, rng: np.random.Generator) -> Any:
        if self._is_integer:
            return rng.integers(self._low, self._high, endpoint=True)
        return rng.uniform(self._low, self._high)


class LogUniform(Distribution):
    is_logarithmic = True

    def __init__(self, name: str, spec: object) -> None:
        self.spec = {"loguniform": (bounds := _parse_range(name, spec))}
        self._low, self._high = np.array(bounds)
        if np.any(self._low <= 0):
            raise ValueError(f"{name} must have bounds above 0, not {spec!r}.")

    def quantile(self, u: Array) -> Any:
        return np.clip(self._low * (self._high / self._low) ** u, self._low, self._high)

    def cdf(self, value: Any) -> Array:
        return _normalize(*map(np.log, (np.maximum(value, self._low), self._low, self._high)))


class Normal(Distribution):
    tail_mass = _UNBOUNDED_TAIL

    def __init__(self, name: str, spec: object) -> None:
        mean, std = TupleOf(parse_value, length=2)(name, spec)
        if np.shape(std) not in ((), np.shape(mean)) or np.any(np.less(std, 0)):
            raise ValueError(f"{name} must be [mean, std], with std at least 0, not {spec!r}.")
        self.spec, self._mean, self._std = {"normal": (mean, std)}, np.array(mean), np.array(std)

    def quantile(self, u: Array) -> Any:
        quantiles = np.clip(u, _MIN_QUANTILE, 1 - _MIN_QUANTILE)
        return self._mean + self._std * np.vectorize(NormalDist().inv_cdf)(quantiles)

    def cdf(self, value: object) -> Array:
        z_scores = (value - self._mean) / np.where(self._std > 0, self._std, np.inf)
        return np.asarray(np.vectorize(NormalDist().cdf)(z_scores))

    def sample(self, rng: np.random.Generator) -> Any:
        return rng.normal(self._mean, self._std)


class Choice(Distribution):
    """A uniform choice of numbers, vectors or strings, selected by the first element of `u`."""

    def __init__(self, name: str, spec: object) -> None:
        self.options = TupleOf(_parse_option)(name, spec)
        if {bool, str} <= set(map(type, self.options)):
            raise ValueError(f"{name} mixes booleans and strings: {spec!r}. {QUOTING_HINT}")
        if all(isinstance(option, int | float) for option in self.options):
            # Cast to one dtype, since a vector env's info takes the type of the first env's value.
            self.options = tuple(np.sort(self.options).tolist())
        self.spec = {"choice": self.options}

    def quantile(self, u: Array) -> Any:
        return self.options[min(int(np.ravel(u)[0] * len(self.options)), len(self.options) - 1)]

    def cdf(self, value: Any) -> Array:
        indices = [i for i, option in enumerate(self.options) if np.array_equal(option, value)]
        quantile = (np.mean(indices) + 0.5) / len(self.options) if indices else 0.5
        return np.full(np.shape(self.options[0]), quantile)


class Scipy(Distribution):
    """Adapts a frozen `scipy.stats` distribution."""

    def __init__(self, name: str, frozen: Any) -> None:
        self.spec = frozen
        self._is_discrete = hasattr(frozen.dist, "pmf")
        if not np.isfinite(frozen.median()).all():
            raise ValueError(f"{name} has invalid parameters: {frozen.args or frozen.kwds}.")
        self.tail_mass = 0 if np.isfinite(frozen.support()).all() else _UNBOUNDED_TAIL
        values = getattr(frozen.dist, "xk", frozen.median())
        self._is_integer = self._is_discrete and not np.mod(values, 1).any()

    def quantile(self, u: Array) -> Any:
        value = self.spec.ppf(np.clip(u, _MIN_QUANTILE, 1 - _MIN_QUANTILE))
        return np.asarray(value, int if self._is_integer else float)

    def cdf(self, value: object) -> Array:
        point_mass = self.spec.pmf(value) if self._is_discrete else 0
        return np.asarray(self.spec.cdf(value) - point_mass / 2)

    def sample(self, rng: np.random.Generator) -> Any:
        if self._is_discrete and not self._is_integer:  # `rvs` would truncate to integers
            return super().sample(rng)
        return self.spec.rvs(random_state=rng)


def parse_distribution(name: str, spec: object, is_integer: bool) -> Distribution:
    """Parse `(low, high)`, a dict such as `{"normal": [mean, std]}`, or a scipy distribution."""
    if hasattr(spec, "rvs") or hasattr(spec, "icdf"):
        if not hasattr(spec, "dist"):
            raise ValueError(
                f"{name} must be frozen and univariate, like scipy.stats.norm(0, 1), not {spec!r}."
            )
        return Scipy(name, spec)
    if not isinstance(spec, Mapping):
        return Uniform(name, spec, is_integer)
    if len(spec) != 1:
        raise ValueError(f"{name} must have one key, like {{'normal': [0, 1]}}, not {spec!r}.")
    ((key, parameters),) = spec.items()
    kind = "".join(filter(str.isalpha, str(key).lower()))
    if kind == "uniform":
        return Uniform(name, parameters, is_integer)
    classes: dict[str, Any] = {"loguniform": LogUniform, "normal": Normal, "choice": Choice}
    if kind not in classes:
        hint = format_suggestion(kind, ["uniform", *classes])
        raise ValueError(f"{name} has the unknown distribution {key!r}. {hint}")
    distribution: Distribution = classes[kind](f"{name}[{kind!r}]", parameters)
    return distribution


def parse_value(name: str, value: Any) -> Value:
    """Parse a number, or nested lists of numbers into tuples."""
    is_list = isinstance(value, list | tuple) or np.ndim(value) > 0
    parsed: Value = (TupleOf(parse_value) if is_list else Number())(name, value)
    return parsed


def _parse_option(name: str, value: object) -> Any:
    if isinstance(value, int | np.integer | np.bool_):
        return np.asarray(value).item()
    if isinstance(value, str):
        with suppress(ValueError):  # YAML reads 1e-4 as a string
            return int(value) if value.strip().lstrip("-").isdigit() else parse_value(name, value)
        return value
    return parse_value(name, value)


def _parse_range(name: str, value: object) -> Range:
    low, high = TupleOf(parse_value, length=2)(name, value)
    if np.shape(low) != np.shape(high) or np.any(np.greater(low, high)):
        raise ValueError(
            f"{name} must be (low, high), of one shape, with low <= high, not {value!r}."
        )
    return low, high


def _normalize(value: ArrayLike, low: Array, high: Array) -> Array:
    width = high - low
    return np.where(width > 0, np.clip((value - low) / np.where(width > 0, width, 1), 0, 1), 0.5)
