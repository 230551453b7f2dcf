"""The wrappers for a Gymnasium `VectorEnv`."""

from effectwrap.vector.wrappers import (
    AdaptiveCurriculum,
    CausalRepWrapper,
    ControlledEffectBonus,
    PathCurriculum,
)

__all__ = ["AdaptiveCurriculum", "CausalRepWrapper", "ControlledEffectBonus", "PathCurriculum"]
