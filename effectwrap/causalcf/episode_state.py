"""The encoder's state for each env's current episode, updated in constant time per step."""

import numpy as np

from effectwrap.causalcf.history import Steps
from effectwrap.causalcf.inference import WINDOW_SIZE, is_flush_due
from effectwrap.causalcf.learner import CFLearner
from effectwrap.core.types import Array, Indices
from effectwrap.training.jit import jit


class EpisodeState:
    """Each env's latest steps, its running sum of `evidence`, and the `causes` inferred from it."""

    def __init__(self, learner: CFLearner, num_envs: int) -> None:
        self._learner = learner
        evidence_size = learner.inference_model.encoder.evidence_size
        self.evidence = np.zeros((num_envs, evidence_size), np.float32)
        self.causes = np.zeros((num_envs, learner.settings.size), np.float32)
        self._step_counts, self._pending_counts = np.zeros((2, num_envs), np.int64)
        self.features = np.zeros((num_envs, learner.adapter.size), learner.adapter.dtype)
        """Each env's latest features. The caller sets them after a reset or a skipped step."""
        before = self.features.repeat(WINDOW_SIZE, 0)
        actions = np.zeros((len(before), learner.action_size), np.float32)
        self._buffers = before, actions, before.copy()

    @property
    def is_initial(self) -> bool:
        """Whether no env has taken a step, so that the output is independent of the weights."""
        return not self._step_counts.any()

    def reset(self, envs: Indices) -> None:
        """Clear the state of `envs` for a new episode."""
        for array in (self.evidence, self.causes, self._step_counts, self._pending_counts):
            array[envs] = 0

    def update(self, envs: Indices, actions: Array, after: Array) -> None:
        """Add one step of `envs`, from its encoded `actions` and the features `after` it."""
        counters = self._step_counts, self._pending_counts
        counts = _buffer_steps(envs, actions, after, self.features, self._buffers, *counters)
        if len(flushed := envs[is_flush_due(*counts)]):
            model, pending_counts = self._learner.inference_model, self._pending_counts[flushed]
            steps = self.get_steps(flushed, int(pending_counts.max()) + model.encoder.history + 1)
            evidence = model.add_evidence(self.evidence.take(flushed, 0), steps, pending_counts)
            self.evidence[flushed], self.causes[flushed] = evidence, model.infer_causes(evidence)
            self._pending_counts[flushed] = 0

    def get_steps(self, envs: Indices, count: int = WINDOW_SIZE) -> Steps:
        """Return the latest `count` steps of `envs`."""
        indices = self._step_counts[envs] + np.arange(-count, 0)[:, None]
        rows = envs * WINDOW_SIZE + indices % WINDOW_SIZE
        before, actions, after = (buffer.take(rows, 0) for buffer in self._buffers)
        return Steps(before, actions, after, indices >= 0)

    def compute_representation(self, envs: Indices) -> Array:
        """Return the (len(envs), size) values to append to the latest observations of `envs`."""
        causes, features = self.causes.take(envs, 0), self.features.take(envs, 0)
        values: Array = self._learner.inference_model.compute_representation(causes, features)
        return values


@jit
def _buffer_steps(
    envs: Indices,
    actions: Array,
    after: Array,
    features: Array,
    buffers: tuple[Array, Array, Array],
    step_counts: Array,
    pending_counts: Array,
) -> tuple[Array, Array]:
    """Write one step of `envs` to the (before, action, after) ring `buffers`, and count it."""
    for index, env in enumerate(envs):
        row = env * WINDOW_SIZE + step_counts[env] % WINDOW_SIZE
        for column in range(after.shape[1]):
            buffers[0][row, column] = features[env, column]
            buffers[2][row, column] = features[env, column] = after[index, column]
        for column in range(actions.shape[1]):
            buffers[1][row, column] = actions[index, column]
        step_counts[env] += 1
        pending_counts[env] += 1
    return step_counts[envs], pending_counts[envs]
