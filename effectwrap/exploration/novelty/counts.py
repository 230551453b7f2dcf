"""The default novelty. Its tables have a fixed size, so the cost of a step never grows."""

import numpy as np

from effectwrap.core.types import Array, Hashes, Indices, Mask
from effectwrap.exploration.changes import Changes, Elements
from effectwrap.exploration.episodic import EpisodicMemory
from effectwrap.exploration.hashing import BUCKETS
from effectwrap.exploration.protocols import BlamedStep
from effectwrap.exploration.settings import BonusSettings
from effectwrap.training.jit import jit


class CountNovelty:
    """1 / (n^event_power * m^state_power) if the controlled state is new in its episode, else 0.

    n is the lifetime count of the rarest event that the step caused, and m that of the controlled
    state. A continuous-tone image hardly ever recurs exactly, so for one m is set to n.
    """

    def __init__(self, elements: Elements, num_envs: int, settings: BonusSettings) -> None:
        # Floats saturate at a large count, where integers would overflow to a small one.
        self._event_counts, self._state_counts = np.zeros((2, BUCKETS), np.float32)
        self._powers = settings.event_power, settings.state_power
        self._episodic_memory = EpisodicMemory(elements, num_envs)

    def record_first_states(self, envs: Indices, values: Changes, hashes: Hashes) -> None:
        """Start these envs' episodes, whose first frames differ from the background by `values`."""
        self._episodic_memory.start_episodes(envs, values, hashes[1])

    def compute_novelty(self, step: BlamedStep, learn: bool) -> Array:
        (states, symbols), changes, blame = step.state_hashes, step.changes, step.blame
        is_new = self._episodic_memory.record_visits(
            step.envs, changes, blame.controllable, symbols, learn=learn
        )
        tables = self._event_counts, self._state_counts
        return _count_step(is_new, states, changes, blame.caused, *tables, *self._powers, learn)

    def get_arrays(self) -> dict[str, Array]:
        """Return the live state."""
        counts = {"counts.events": self._event_counts, "counts.states": self._state_counts}
        return counts | self._episodic_memory.get_arrays()


@jit
def _count_step(
    is_new: Mask,
    states: Hashes,
    changes: Changes,
    caused: Mask,
    event_counts: Array,
    state_counts: Array,
    event_power: float,
    state_power: float,
    learn: bool,
) -> Array:
    min_counts, novelty = np.full(len(states), np.inf), np.zeros(len(states))
    is_continuous_tone = np.zeros(len(states), np.bool_)
    for index, change in enumerate(changes):
        row, event = change["row"], change["event"] % BUCKETS
        if caused[index] and event_counts[event] < min_counts[row]:
            min_counts[row], is_continuous_tone[row] = (
                event_counts[event],
                change["patch_mean"] >= 0,
            )
        # Unblamed events are counted too, so that noise has a low novelty if it is ever blamed.
        event_counts[event] += learn
    for row, state in enumerate(states):
        if min_counts[row] < np.inf and is_new[row]:
            n = min_counts[row] + 1
            m = n if is_continuous_tone[row] else state_counts[state % BUCKETS] + 1
            novelty[row] = n**-event_power * m**-state_power
        state_counts[state % BUCKETS] += learn
    return novelty
