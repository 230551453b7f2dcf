"""Causal Curiosity: plans open-loop actions under which a task's variables show, with no reward."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from tqdm.auto import tqdm

from effectwrap.config.parsing import Integer
from effectwrap.core.types import Array, Observation, PathLike
from effectwrap.evaluation.causal.experiments import (
    RELATIVE_ROUNDING,
    Experiment,
    FeatureReader,
    Values,
)
from effectwrap.evaluation.figures import create_figure, finalize_figure
from effectwrap.evaluation.task_copies import Task
from effectwrap.interventions.protocols import Names
from effectwrap.interventions.registry import DECLARATION_HINT

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_VARIANT_COUNT, _MIN_VARIANTS = 48, 8
_PLAN_COUNT, _ELITE_COUNT, _PAIRS_PER_PLAN = 20, 4, 3
_MIN_DEVIATION = 0.15  # of the plans' distribution, whose actions span -1 to 1
_DIFFERENCE_FLOOR = 1e-3  # of a feature's variance: a smaller squared difference reveals little


@dataclass(frozen=True)
class Cluster:
    """Variants of the task whose trajectories under a probe are alike."""

    values: list[Values]
    """The variables' values in each variant."""
    trajectories: Array = field(repr=False)
    """(variants, steps + 1, features)"""
    probe: "Probe | None" = None
    """The probe that splits this cluster further."""


@dataclass(frozen=True)
class Probe:
    """The result of `find_probe`."""

    actions: Array = field(repr=False)
    """The open-loop sequence, for `ProbeWrapper` or `StandalonePolicy`."""
    clusters: list[Cluster] = field(repr=False)
    """Two, or one if no variable changed any trajectory."""
    silhouette: float
    """Of the clusters: 1 if they are perfectly separated."""
    steps: int
    """The env steps that were taken for it, and for its clusters' probes."""
    seed: int
    """The reset seed of the clusters' trajectories."""
    reader: FeatureReader = field(repr=False)
    scales: Array = field(repr=False)

    def classify(self, observations: Sequence[Observation]) -> int:
        """Return the index of the cluster nearest to an episode under `actions`, from its reset."""
        try:
            trajectory = _pad_trajectory(self.reader.read(observations), len(self.actions))
        except ValueError as error:
            raise ValueError(
                "observations must be a sequence of the task's own observations, without the "
                f"values that CausalRepWrapper appends. {str(error).partition('. ')[0]}."
            ) from error
        centers = np.array([cluster.trajectories.mean(0) for cluster in self.clusters])
        return int(np.square((centers - trajectory) / self.scales).sum((1, 2)).argmin())

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Plot the feature that best separates the clusters, and each cluster's variables."""
        means = np.array([cluster.trajectories.mean(0) for cluster in self.clusters])
        feature = int((means.var(0) / self.scales**2).sum(0).argmax())
        names = [name for name, x in self.clusters[0].values[0].items() if not np.ndim(x)][:4]
        figure = create_figure(4 + 2.2 * len(names), 3)
        ratios = [2, *[1] * len(names)]
        first, *others = figure.subplots(1, len(ratios), squeeze=False, width_ratios=ratios)[0]
        for index, cluster in enumerate(self.clusters):
            first.plot(cluster.trajectories[..., feature].T, color=f"C{index}", linewidth=0.7)
            for axes, name in zip(others, names, strict=True):
                values = [each[name] for each in cluster.values]
                axes.scatter([str(index)] * len(values), values, color=f"C{index}", s=12)
                axes.set(xlabel="Cluster", ylabel=name, xmargin=0.5)
        first.set(xlabel="Step", ylabel=self.reader.names[feature])
        return finalize_figure(figure, path)


def find_probe(
    task: Task,
    steps: int = 60_000,
    *,
    variables: Names | None = None,
    length: int = 30,
    segments: int = 6,
    depth: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Probe:
    """Plan the actions that best reveal a task's variables, and cluster the trajectories.

    Args:
        task: A name for `make`, an env, or a function that builds one. Only a copy is stepped.
        steps: The budget of env steps.
        variables: Names or `Variable`s, sampled from space A. By default, those of the task.
        length: The probe's number of actions.
        segments: The number of equal stretches of it, each of which holds one action.
        depth: The levels of clusters. Each cluster above the last gets a probe of its own. The
            default is 1 for one variable, and otherwise 2.
        seed: Seeds the plans and the episodes.
        progress: Whether to show a progress bar.

    Raises:
        ValueError: The task has no variables, or `steps` is too small for one round of planning.

    Examples:
        >>> probe = find_probe("Pendulum-v1", 1000, variables="m", length=4, progress=False)
        >>> probe.actions.shape, len(probe.clusters)
        ((4, 1), 2)
    """
    length, seed = Integer(1)("length", length), Integer()("seed", seed)
    segments = min(Integer(1)("segments", segments), length)
    with closing(Experiment(task, variables)) as experiment:
        if not experiment.variables:
            raise ValueError(f"task has no variables to reveal. {DECLARATION_HINT}")
        depth = min(len(experiment.variables), 2) if depth is None else depth
        depth = Integer(1, 3)("depth", depth)
        level_steps = length * (
            _VARIANT_COUNT + 2 ** (depth - 1) * 2 * _PAIRS_PER_PLAN * _PLAN_COUNT
        )
        steps = Integer(depth * level_steps)("steps", steps)
        with tqdm(desc="Planning a probe", total=steps, disable=not progress) as bar:
            planner = _Planner(experiment, length, segments, np.random.default_rng(seed), bar)
            variants = [
                experiment.sample_values(planner.sample_seed()) for _ in range(_VARIANT_COUNT)
            ]
            probe = planner.find_probe(variants, steps, depth)
            bar.update(steps - bar.n)
    return probe


@dataclass
class _Planner:
    """The cross-entropy method, over one action for each segment."""

    experiment: Experiment
    length: int
    segments: int
    rng: np.random.Generator
    bar: Any

    def sample_seed(self) -> int:
        return int(self.rng.integers(2**31))

    def find_probe(self, variants: list[Values], steps: int, depth: int) -> Probe:
        from scipy.cluster.vq import kmeans, vq

        start, seed = self.experiment.step_count, self.sample_seed()
        actions = self._plan_actions(variants, steps // depth - len(variants) * self.length)
        trajectories = np.array([self._run_episode(seed, values, actions) for values in variants])
        scales = _compute_scales(trajectories)
        points = (trajectories / scales).reshape(len(variants), -1)
        labels = np.unique(vq(points, kmeans(points, 2, rng=self.rng)[0])[0], return_inverse=True)[
            1
        ]
        clusters, remaining = [], steps - (self.experiment.step_count - start)
        for label in range(labels.max() + 1):
            members = [variants[index] for index in np.flatnonzero(labels == label)]
            has_probe = depth > 1 and labels.any() and len(members) >= _MIN_VARIANTS
            probe = self.find_probe(members, remaining // 2, depth - 1) if has_probe else None
            clusters.append(Cluster(members, trajectories[labels == label], probe))
        silhouette, steps = _compute_silhouette(points, labels), self.experiment.step_count - start
        return Probe(actions, clusters, silhouette, steps, seed, self.experiment.reader, scales)

    def _plan_actions(self, variants: list[Values], steps: int) -> Array:
        """Score a plan by how far apart it drives pairs of variants from a common start."""
        space = self.experiment.env.action_space
        mean = np.zeros((self.segments, spaces.flatdim(space)))
        deviation, best = np.ones_like(mean), mean
        for _ in range(steps // (2 * _PAIRS_PER_PLAN * _PLAN_COUNT * self.length)):
            plans = self.rng.normal(mean, deviation, (_PLAN_COUNT, *mean.shape)).clip(-1, 1)
            plans[0] = best
            pairs = [self._sample_pair(variants) for _ in range(_PAIRS_PER_PLAN)]
            trajectories = np.array([
                [[self._run_episode(seed, x, actions) for x in pair] for seed, pair in pairs]
                for actions in map(self._decode_plan, plans)
            ])  # fmt: skip
            differences = np.diff(trajectories, axis=2)[:, :, 0] / _compute_scales(trajectories)
            # The logarithm rewards revealing something in each pair and feature, over much in one.
            scores = np.log(_DIFFERENCE_FLOOR + np.square(differences).mean(2)).mean((1, 2))
            elites = plans[np.argsort(-scores)[:_ELITE_COUNT]]
            mean, best = (mean + elites.mean(0)) / 2, elites[0]
            deviation = ((deviation + elites.std(0)) / 2).clip(_MIN_DEVIATION)
        return self._decode_plan(best)

    def _sample_pair(self, variants: list[Values]) -> tuple[int, list[Values]]:
        """Return a reset seed and two variants, which differ if any do."""
        first, *others = (variants[index] for index in self.rng.permutation(len(variants)))
        second = next((each for each in others if repr(each) != repr(first)), first)
        return self.sample_seed(), [first, second]

    def _decode_plan(self, plan: Array) -> Array:
        """Map values in [-1, 1] to actions. Of a discrete choice's values, the largest wins."""
        space: Any = self.experiment.env.action_space
        if isinstance(space, spaces.Box):
            low = np.where(space.bounded_below, space.low, np.minimum(space.high, 1) - 2)
            high = np.where(space.bounded_above, space.high, low + 2)
            actions = low + (high - low) * (plan.reshape(-1, *space.shape) + 1) / 2
        elif isinstance(space, spaces.MultiBinary):
            actions = plan > 0
        else:
            counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            choices = [each.argmax(1) for each in np.split(plan, counts.cumsum()[:-1], 1)]
            actions = np.transpose(choices) + np.ravel(space.start)
        actions = actions.reshape(-1, *space.shape).astype(space.dtype)
        return np.asarray(actions[np.arange(self.length) * self.segments // self.length])

    def _run_episode(self, seed: int, values: Values, actions: Array) -> Array:
        trajectory = self.experiment.run_episode(seed, values, list(actions))
        self.bar.update(len(trajectory) - 1)
        return _pad_trajectory(trajectory, self.length)


def _pad_trajectory(features: Array, length: int) -> Array:
    """Return `length` + 1 rows. An episode that ended sooner keeps its last."""
    return features.take(range(length + 1), 0, mode="clip")


def _compute_scales(trajectories: Array) -> Array:
    """Return each feature's standard deviation, or infinity if it has only rounding error."""
    rows = trajectories.reshape(-1, trajectories.shape[-1])
    deviations = rows.std(0)
    return np.where(deviations > RELATIVE_ROUNDING * np.abs(rows).max(), deviations, np.inf)


def _compute_silhouette(points: Array, labels: Array) -> float:
    from scipy.spatial.distance import cdist

    if not labels.any():
        return 0.0
    distances, is_same = cdist(points, points), labels[:, None] == labels
    within = (distances * is_same).sum(1) / (is_same.sum(1) - 1).clip(1)
    between = (distances * ~is_same).sum(1) / (~is_same).sum(1)
    return float(np.mean((between - within) / np.maximum(between, within)))
