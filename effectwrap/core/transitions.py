"""The batches of step results that components consume."""

from dataclasses import dataclass
from typing import NamedTuple

from effectwrap.core.types import Array, Frames, Indices, Infos, Mask

APPLIED_ACTION = "applied_action"
"""The info key by which an inner wrapper reports the action that it really carried out."""


class StepOutcome(NamedTuple):
    """The results of one step of all envs, other than their observations."""

    rewards: Array
    terminated: Mask
    done: Mask
    """Terminated or truncated."""
    is_reset: Mask
    """The step only reset the env, so its reward is a placeholder."""
    infos: Infos


@dataclass(frozen=True)
class Transitions:
    """One step of a subset of envs. It never spans a reset, and has each env at most once."""

    envs: Indices
    before: Frames
    actions: Array
    """Encoded by `ActionEncoder`."""
    after: Frames

    def __len__(self) -> int:
        return len(self.envs)

    def select(self, rows: Array) -> "Transitions":
        """Return the transitions at `rows`, which are indices or a boolean mask."""
        return Transitions(
            self.envs[rows],
            [frames[rows] for frames in self.before],
            self.actions[rows],
            [frames[rows] for frames in self.after],
        )
