"""Settings of the bonus."""

from collections.abc import Callable
from dataclasses import dataclass

from effectwrap.cen.settings import CenSettings
from effectwrap.config.fields import define_setting
from effectwrap.config.parsing import Integer, Nullable, Number, OneOf, parse_boolean, split_names
from effectwrap.exploration.protocols import BlameFunction, Novelty

Scale = float | Callable[[int], float] | None


def _parse_scale(name: str, value: object) -> object:
    return value if callable(value) else Nullable(Number(0))(name, value)


def _parse_keys(_: str, value: object) -> tuple[str, ...]:
    return tuple(map(str, split_names(value)))


@dataclass(frozen=True)
class _NameOrObject:
    """Parses one of `names`, or an instance that has the method `method_name`."""

    method_name: str
    names: OneOf

    def __call__(self, name: str, value: object) -> object:
        if value is None or isinstance(value, str):
            return self.names(name, value)
        if isinstance(value, type) or not callable(getattr(value, self.method_name, None)):
            raise ValueError(
                f"{name} must be one of {self.names.options}, or an instance with the method "
                f"{self.method_name}, not {value!r}."
            )
        return value


@dataclass(frozen=True, kw_only=True)
class BonusSettings(CenSettings):
    """Settings of `ControlledEffectBonus`; each is also one of its keywords."""

    scale: Scale = define_setting(None, _parse_scale, mutable=True)
    """The bonus of a step with average novelty, in the task's units, or a function from the number
    of training steps to that. With None, the task's reward is standardized instead."""
    gamma: float | None = define_setting(None, Nullable(Number(0, 1)))
    """The agent's discount factor. None reads it from an SB3 agent, and otherwise uses 0.99."""
    task_weight: float = define_setting(1.0, Number(0), mutable=True)
    """Multiplies the task's reward. With 0, the agent only explores."""
    novelty: str | Novelty = define_setting(
        "counts", _NameOrObject("compute_novelty", OneOf("counts", "latent", "rnd"))
    )
    """How novelty is measured: "counts", "latent", "rnd", or your own object."""
    blame: str | BlameFunction = define_setting(
        "cen", _NameOrObject("compute_blame", OneOf("cen", "none"))
    )
    """Which changes count: those that "cen" blames on the agent, all with "none", or your own."""
    keys: tuple[str, ...] | None = define_setting(None, Nullable(_parse_keys))
    """The keys of a Dict observation to read. None reads all but "desired_goal"."""
    event_power: float = define_setting(0.75, Number(0, 4))
    """The exponent of the lifetime count of a step's rarest event."""
    state_power: float = define_setting(0.25, Number(0, 4))
    """The exponent of the lifetime count of the controlled state."""
    max_bonus: float = define_setting(200.0, Number(0), mutable=True)
    """In multiples of `scale`. A rare event in a long episode needs a large bonus to be learned."""
    max_lag: int = define_setting(8, Integer(0, 10_000))
    """The number of steps over which blame propagates from an action. 0 disables delayed blame."""
    record: bool = define_setting(False, parse_boolean)
    """Add `novelty`, and the masks `blame` and `delayed_blame`, to each step's info."""
