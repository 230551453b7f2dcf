"""The CEN authors' bonus: the episodic count of Never Give Up, on the controlled latent."""

import numpy as np

from effectwrap.core.types import Array, Indices
from effectwrap.exploration.protocols import BlamedStep
from effectwrap.training.statistics import RunningMean


class LatentNovelty:
    """Algorithm 1 of Badia and others (2020). The defaults are that paper's constants."""

    def __init__(
        self,
        neighbor_count: int = 10,
        epsilon: float = 1e-4,
        cluster_distance: float = 0.008,
        pseudo_count: float = 1e-3,
        max_similarity: float = 8,
        capacity: int = 2048,
    ) -> None:
        self._neighbor_count, self._epsilon = neighbor_count, epsilon
        self._cluster_distance, self._pseudo_count = cluster_distance, pseudo_count
        self._max_similarity, self._capacity = max_similarity, capacity
        self._mean_distance = RunningMean()
        self._memories: dict[int, Array] = {}
        """The latest `capacity` latents of each env's episode."""

    def start_episodes(self, envs: Indices) -> None:
        """Clear these envs' memories."""
        for env in envs:
            self._memories.pop(env, None)

    def compute_novelty(self, step: BlamedStep, learn: bool) -> Array:
        novelty = np.zeros(len(step.envs))
        for row, (env, latent) in enumerate(zip(step.envs, step.latents, strict=True)):
            memory = self._memories.get(env, step.latents[:0])
            self._memories[env] = np.concatenate([latent[None], memory[: self._capacity - 1]])
            if len(distances := np.sort(np.square(memory - latent).sum(1))[: self._neighbor_count]):
                if learn:
                    self._mean_distance.update(distances.sum(), len(distances))
                distances = distances / (self._mean_distance.mean or 1) - self._cluster_distance
                kernels = self._epsilon / (np.maximum(distances, 0) + self._epsilon)
                similarity = np.sqrt(kernels.sum()) + self._pseudo_count
                novelty[row] = (similarity <= self._max_similarity) / similarity
        return novelty

    def get_arrays(self) -> dict[str, Array]:
        """Return the live state."""
        return self._mean_distance.get_arrays("latent.distance")
