"""Learns from paired rollouts which values of which pixels are distractors, and erases them."""

from dataclasses import dataclass

import numpy as np

from effectwrap.core.types import Array, Frames
from effectwrap.training.jit import jit


@dataclass
class DistractorFilter:
    """Holds one array for each part of the observation, which is empty unless it is an image.

    A vector's dimension needs no filter, since one that the agent never affects has no scale.
    """

    backgrounds: list[Array]
    """The episode's first frame. An estimate, such as a mode, would drift under static."""
    value_votes: list[Array]
    """(pixels, 256): negative for a value that the pixel takes whatever the agent does."""

    @classmethod
    def create(cls, frames: Frames) -> "DistractorFilter":
        """Return a filter that erases nothing yet, for observations like `frames`."""
        backgrounds = [part[0, -1].flatten()[: None if part.ndim == 5 else 0] for part in frames]
        return cls(backgrounds, [np.zeros((each.size, 256), np.int8) for each in backgrounds])

    def update(self, first: Frames, second: Frames) -> None:
        """Count the changes in two rollouts that share their start and their noise."""
        for a, b, votes in zip(first, second, self.value_votes, strict=True):
            if votes.size:
                _count_changes(_quantize(a), _quantize(b), votes)

    def erase(self, frames: Frames) -> Frames:
        """Return the newest frames, with the background in place of each distractor."""
        erased = [part[:, -1:] for part in frames]
        for index, (part, votes) in enumerate(zip(erased, self.value_votes, strict=True)):
            if votes.size:
                is_distractor = _find_distractors(_quantize(part), votes).reshape(part.shape)
                background = self.backgrounds[index].reshape(part.shape[2:])
                erased[index] = np.where(is_distractor, background, part)
        return erased


def _quantize(frames: Array) -> Array:
    """Return (rows, pixels) bytes. Both small integers and multiples of 1/255 stay distinct."""
    newest = frames[:, -1].reshape(len(frames), -1)
    values = newest if newest.dtype.kind != "f" else np.rint(255 * newest).astype(int)
    return np.ascontiguousarray(values, np.uint8)


@jit
def _count_changes(first: Array, second: Array, votes: Array) -> None:
    """Vote for values in which the rollouts differ, and against those that change alike in both.

    While the rollouts are identical, as in mid-air, a change may still be the agent's.
    """
    differs = False
    for step in range(len(first)):
        differed, differs = differs, not np.array_equal(first[step], second[step])
        for pixel in range(len(votes) * differs):
            before, a, b = first[step - 1, pixel], first[step, pixel], second[step, pixel]
            if a != b:
                for value in (a, b):
                    votes[pixel, value] = min(int(votes[pixel, value]) + 1, 127)
            elif differed and a != before == second[step - 1, pixel]:
                for value in (a, before):
                    votes[pixel, value] = max(int(votes[pixel, value]) - 1, -127)


@jit
def _find_distractors(values: Array, votes: Array) -> Array:
    is_distractor = np.empty(values.shape, np.bool_)
    for row in range(len(values)):
        for pixel in range(len(votes)):
            is_distractor[row, pixel] = votes[pixel, values[row, pixel]] < 0
    return is_distractor
