"""Detects whether a controlled state is new in its episode."""

import numpy as np

from effectwrap.cen.views import MAX_SCALE_RATIO
from effectwrap.core.types import Array, Hashes, Indices, Mask
from effectwrap.exploration.changes import Changes, Elements
from effectwrap.exploration.hashing import BUCKETS, add_bucket, grow_bucket_sets
from effectwrap.exploration.windows import MEAN_WINDOW, STEP_WINDOW
from effectwrap.training.jit import jit

# An image is new if its distance to every stored one > _RADIUS * mean step distance, where the mean
# is over the last MEAN_WINDOW steps.
_RADIUS = 0.8

EPISODE_COUNTS = np.dtype([("states", "i8"), ("images", "i8")])
"""The numbers of distinct symbolic states and of stored images in an env's episode."""
STEP_DISTANCE = np.dtype(
    [("mean", "f8"), ("weight", "f8"), ("block_sum", "f8"), ("block_size", "f8")]
)
"""The running mean of the distance that a step moves an image, and its sum over recent steps."""


class EpisodicMemory:
    """Compares symbols and vectors exactly, and continuous-tone images by distance.

    A camera never repeats its pixels exactly, so an image is embedded as a fixed random projection
    of its patch means. It has two embeddings, and is new only if both are: index 0 is of its
    controllable pixels, which exclude distractors, and index 1 of all its pixels, which do not
    depend on how well blame has been learned.

    The per-env tables start small, and double when an episode fills them.
    """

    def __init__(
        self, elements: Elements, num_envs: int, embedding_size: int = 64, max_images: int = 2048
    ) -> None:
        """An episode stores its last `max_images` images, or one per element if that is fewer."""
        self._elements, element_count = elements, elements.starts[-1]
        self._max_images = min(max_images, max(element_count, embedding_size))
        if not elements.patch_mean_count:
            element_count = embedding_size = 0
        self._projection = np.random.default_rng(0).standard_normal(
            (elements.patch_mean_count, embedding_size), np.float32
        )
        self._counts = np.zeros(num_envs, EPISODE_COUNTS)
        self._visited = np.zeros((num_envs, 16), np.uint32)
        self._intensities = np.zeros((num_envs, element_count, 2), np.float32)
        """Each pixel's latest controllable value, and its latest value."""
        self._embeddings = np.zeros((num_envs, 2, embedding_size), np.float32)
        self._stored_embeddings = np.zeros((num_envs, 2, 0, embedding_size), np.float32)
        self._stored_symbols = np.zeros((num_envs, 0), np.int64)
        self._step_distance = np.zeros(1, STEP_DISTANCE)

    def start_episodes(self, envs: Indices, values: Changes, symbols: Hashes) -> None:
        """Reset `envs`, and record their first states. `values` are the non-background elements."""
        self._visited[envs] = self._intensities[envs] = self._embeddings[envs] = 0
        self._counts[envs] = 0
        if self._projection.size and not self._stored_symbols.size:
            self._grow_tables()
        self.record_visits(envs, values, np.ones(len(values), bool), symbols, learn=False)

    def record_visits(
        self, envs: Indices, changes: Changes, controllable: Mask, symbols: Hashes, *, learn: bool
    ) -> Array:
        """Record each env's state, and return a mask of those that are new in their episode.

        `symbols` hashes the controlled state, without its continuous-tone images.
        """
        images = self._intensities, self._projection, self._embeddings, self._step_distance
        tables = self._visited, self._stored_embeddings, self._stored_symbols, self._counts
        is_new, is_full = _record_visits(
            envs, changes, controllable, symbols, *images, *tables, self._max_images, learn
        )
        if is_full:
            self._grow_tables()
        return is_new

    def get_arrays(self) -> dict[str, Array]:
        """Return references to the arrays that a checkpoint stores."""
        return {"episodic.typical_step": self._step_distance.view(np.float64)[:2]}

    def _grow_tables(self) -> None:
        """Double each table in which some env has no room for another step."""
        self._visited = grow_bucket_sets(self._visited, int(self._counts["states"].max()))
        capacity = self._stored_symbols.shape[1]
        if self._counts["images"].max() < capacity or not self._elements.has_continuous_tone():
            return
        padding = 0, min(capacity or 16, self._max_images - capacity)
        self._stored_symbols = np.pad(self._stored_symbols, [(0, 0), padding])
        self._stored_embeddings = np.pad(self._stored_embeddings, [(0, 0), (0, 0), padding, (0, 0)])


@jit
def _record_visits(
    envs: Indices,
    changes: Changes,
    controllable: Mask,
    symbols: Hashes,
    intensities: Array,
    projection: Array,
    embeddings: Array,
    step_distance: Array,
    visited: Array,
    stored_embeddings: Array,
    stored_symbols: Array,
    counts: Array,
    max_images: int,
    learn: bool,
) -> tuple[Array, bool]:
    """Return a mask of the new states, and whether a table must grow before the next step."""
    moves = _project_changes(envs, changes, controllable, intensities, projection)
    is_new, is_full, capacity = np.empty(len(envs), np.bool_), False, stored_symbols.shape[1]
    for row, env in enumerate(envs):
        count = counts[env]
        is_new[row] = add_bucket(visited[env], symbols[row] % BUCKETS)
        count["states"] += is_new[row]
        is_full |= 2 * count["states"] == visited.shape[1]
        embeddings[env] += moves[row]
        if moves[row, 0].any():
            candidates = stored_symbols[env, : count["images"]] == symbols[row]
            distance = float(np.sqrt(np.square(moves[row, 0]).sum()))
            radius = _RADIUS * _update_mean_distance(step_distance[0], distance, learn)
            is_new[row] = not (
                _has_neighbor(embeddings[env, 0], stored_embeddings[env, 0], candidates, radius)
                or _has_neighbor(embeddings[env, 1], stored_embeddings[env, 1], candidates, radius)
            )
            is_full |= capacity == 0
        if is_new[row] and capacity:
            slot = count["images"] % capacity
            stored_embeddings[env, :, slot] = embeddings[env]
            stored_symbols[env, slot] = symbols[row]
            count["images"] += 1
            is_full |= count["images"] == capacity and capacity < max_images
    return is_new, is_full


@jit
def _project_changes(
    envs: Indices, changes: Changes, controllable: Mask, intensities: Array, projection: Array
) -> Array:
    """Update `intensities`, and return the (envs, 2, embedding size) change in the embeddings."""
    means = np.zeros((len(envs), 2, len(projection)), np.float32)
    for index, change in enumerate(changes):
        if change["patch_mean"] >= 0:
            row, latest = change["row"], intensities[envs[change["row"]], change["element"]]
            for kind in range(0 if controllable[index] else 1, 2):
                means[row, kind, change["patch_mean"]] += change["intensity"] - latest[kind]
                latest[kind] = change["intensity"]
    moves = np.zeros((len(envs), 2, projection.shape[1]), np.float32)
    for row in range(len(envs)):
        for kind in range(2):
            for index, mean in enumerate(means[row, kind]):
                if mean:
                    for dimension in range(projection.shape[1]):
                        moves[row, kind, dimension] += mean * projection[index, dimension]
    return moves


@jit
def _update_mean_distance(record: Array, distance: float, learn: bool) -> float:
    """Return the running mean, which restarts if it is stale for the last block of steps."""
    if learn:
        record["weight"] = min(record["weight"] + 1, MEAN_WINDOW)
        record["mean"] += (distance - record["mean"]) / record["weight"]
        record["block_sum"] += distance
        record["block_size"] += 1
        if record["block_size"] == STEP_WINDOW:
            if record["mean"] > MAX_SCALE_RATIO * record["block_sum"] / STEP_WINDOW:
                record["mean"] = record["weight"] = 0
            record["block_sum"] = record["block_size"] = 0
    return float(record["mean"]) or distance


@jit
def _has_neighbor(embedding: Array, stored: Array, candidates: Mask, radius: float) -> bool:
    for slot in range(len(candidates) - 1, -1, -1):
        if candidates[slot]:
            squared_distance = 0.0
            for dimension in range(len(embedding)):
                squared_distance += (embedding[dimension] - stored[slot, dimension]) ** 2
                if squared_distance > radius**2:
                    break
            if squared_distance <= radius**2:
                return True
    return False
