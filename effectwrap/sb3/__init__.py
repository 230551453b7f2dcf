"""The wrappers for an SB3 `VecEnv`, the callback, and the state that an agent keeps."""

from torch.nn.modules.module import register_module_module_registration_hook

from effectwrap.sb3.agent_state import RepresentationError
from effectwrap.sb3.callback import EffectCallback
from effectwrap.sb3.hooks import on_module_registration, unlink
from effectwrap.sb3.mode.detector import ModeDetector
from effectwrap.sb3.wrappers import (
    VecAdaptiveCurriculum,
    VecCausalRep,
    VecControlledEffectBonus,
    VecPathCurriculum,
)
from effectwrap.wrappers.stack.tracker import StackTracker

__all__ = [
    "EffectCallback",
    "RepresentationError",
    "VecAdaptiveCurriculum",
    "VecCausalRep",
    "VecControlledEffectBonus",
    "VecPathCurriculum",
    "unlink",
]

StackTracker.create_observer = ModeDetector
register_module_module_registration_hook(on_module_registration)
