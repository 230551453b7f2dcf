"""Settings of CEN."""

from dataclasses import dataclass

from effectwrap.config.fields import define_setting
from effectwrap.config.parsing import Integer, Nullable, Number
from effectwrap.config.settings import LearnerSettings


@dataclass(frozen=True, kw_only=True)
class CenSettings(LearnerSettings):
    """How the network is built and trained."""

    alpha: float = define_setting(0.01, Number(0))
    """Eq. 6's weight on the error of the normal branch alone."""
    image_values: int | None = define_setting(2**15, Nullable(Integer(1)))
    """The most values in a frame: a larger image is downscaled. None disables downscaling."""
    width: int = 192
    learning_rate: float = 2e-3
    warmup_updates: int = 500

    @property
    def is_layout_pinned(self) -> bool:
        """False: CEN merges vector leaves, and uses a frame stack's known axis."""
        return False
