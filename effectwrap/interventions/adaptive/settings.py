"""Settings of the adaptive curriculum."""

from dataclasses import dataclass

from effectwrap.config.fields import Settings, define_setting
from effectwrap.config.parsing import Integer, Nullable, Number


@dataclass(frozen=True, kw_only=True)
class AdaptiveSettings(Settings):
    """Settings of `AdaptiveCurriculum`; each is also one of its keywords."""

    focus: int = define_setting(2, Integer(1))
    """Number of sides that an episode samples from their boundary, within `step` of the bound."""
    window: int = define_setting(16, Integer(1))
    """Number of episodes on a side's boundary between updates of its bound."""
    success: float | None = define_setting(None, Nullable(Number()))
    """The return that counts as success. None reads success from info, or else scales returns."""
    threshold: float = define_setting(0.25, Number(0, 1))
    """The mean score at which a bound moves outward. Below it, the bound moves inward."""
    step: float = define_setting(0.2, Number(0.001, 1))
    """Size of a bound's update, as a fraction of the distance from the default to A's limit."""
    uniform: float = define_setting(0.2, Number(0, 1))
    """Fraction of episodes that are sampled from all of space A, regardless of the ranges."""
    history: int = define_setting(40, Integer(2))
    """Number of episodes from which the scale of returns and the logged score are estimated."""
