"""Speeds up RLeXplore's NGU without changing its bonuses, for runs that do not measure cost."""

from typing import Any

import torch


class NearestNeighborFilter:
    """Wraps `PseudoCounts.pseudo_counts`, and passes it only the k nearest neighbors.

    The original stacks the whole episodic memory at every step, which dominates long episodes.
    """

    def __init__(self, count_module: Any) -> None:
        self._compute_counts, self._neighbor_count = count_module.pseudo_counts, count_module.k
        self._stacks: dict[int, torch.Tensor] = {}

    def __call__(self, embeddings: torch.Tensor, memory: list[torch.Tensor]) -> Any:
        # Each env has one list, which has grown by one item or been cleared since the last call.
        stack, length = self._stacks.get(id(memory), embeddings[:0]), len(memory)
        if length > len(stack):
            stack = self._stacks[id(memory)] = torch.cat([stack, stack, embeddings])
        stack[length - 1] = memory[-1]
        if length > self._neighbor_count:
            distances = torch.linalg.vector_norm(embeddings - stack[:length], dim=1)
            nearest_indices = distances.topk(self._neighbor_count, largest=False).indices
            memory = [memory[index] for index in nearest_indices.tolist()]
        return self._compute_counts(embeddings, memory)
