"""Discovers which features, actions and variables directly affect which features."""

from collections.abc import Iterator
from contextlib import closing, suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from tqdm.auto import tqdm

from effectwrap.config.parsing import Integer
from effectwrap.core.types import Action, Array, PathLike
from effectwrap.evaluation.causal.dependence import UPDATE_COUNT, measure_dependence
from effectwrap.evaluation.causal.experiments import RELATIVE_ROUNDING, Experiment, Values
from effectwrap.evaluation.figures import create_figure, finalize_figure
from effectwrap.evaluation.rollouts import require_repeatable
from effectwrap.evaluation.task_copies import Task
from effectwrap.interventions.joint import InfeasibleIntervention
from effectwrap.interventions.protocols import Names
from effectwrap.spaces.actions import ActionEncoder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_FEATURES = 128
_EPISODE_STEPS, _MAX_PREFIX_STEPS, _TRIAL_COUNT = 100, 20, 48
_MIN_INFORMATION = 0.015  # nats that a feature must add to all other inputs
_MIN_FITTED_STRENGTH = 0.02  # below it, a correlated feature may only offset the gates' noise
_MIN_STRENGTH = 1e-4  # of an intervention's effect; rounding error is below it
Edge = tuple[str, str]


@dataclass(frozen=True)
class CausalGraph:
    """The result of `discover_graph`. An edge leads from a cause to a feature one step later."""

    features: list[str]
    strengths: dict[Edge, float]
    """The standard deviation that resampling the cause adds to the effect, as a fraction of that
    of the effect's change per step, or of the effect if its change is fixed. Strongest first."""

    @property
    def edges(self) -> list[Edge]:
        """(cause, effect) pairs of names. A feature that persists has an edge to itself."""
        return list(self.strengths)

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Draw causes on the left and effects on the right, with wider lines for stronger edges."""
        import networkx

        edges = [(cause, effect) for cause, effect in self.edges if cause != effect]
        causes = [*self.features, *sorted({cause for cause, _ in edges} - {*self.features})]
        figure = create_figure(7, 1 + 0.3 * len(causes))
        axes, graph = figure.subplots(), networkx.DiGraph()
        positions = {
            (name, column): (column, -row * (len(causes) - 1) / max(len(names) - 1, 1))
            for column, names in enumerate((causes, self.features))
            for row, name in enumerate(names)
        }
        graph.add_nodes_from(positions)
        graph.add_edges_from(((cause, 0), (effect, 1)) for cause, effect in edges)
        widths = [0.4 + 3 * min(self.strengths[a[0], b[0]], 1) for a, b in graph.edges]
        colors = ["C0" if name in self.features else "C1" for name, _ in graph]
        options = {"node_size": 50, "node_color": colors, "width": widths, "edge_color": "0.4"}
        networkx.draw_networkx(graph, positions, with_labels=False, ax=axes, **options)
        for (name, column), (x, y) in positions.items():
            axes.text(x + 0.08 * column - 0.04, y, name, ha=("right", "left")[column], va="center")
        axes.set(title="From one step to the next, without edges to self", xlim=(-0.7, 1.7))
        axes.set_axis_off()
        return finalize_figure(figure, path)


def discover_graph(
    task: Task,
    steps: int = 20_000,
    *,
    variables: Names | None = None,
    seed: int = 0,
    progress: bool = True,
) -> CausalGraph:
    """Find the direct causes of each feature: other features, `action[i]`, and variables.

    Actions and variables are tested by intervention. Features cannot be set, so their edges come
    from a regression on random episodes.

    Args:
        task: A name for `make`, an env, or a function that builds one. Only a copy is stepped.
        steps: The random steps for the regression. Each action and variable takes up to 1,000 more.
        variables: Names or `Variable`s, sampled from space A. By default, those of the task.
        seed: Seeds the episodes and the regression.
        progress: Whether to show progress bars.

    Raises:
        ValueError: The env is not repeatable under a seed, or has over 128 features.

    Examples:
        >>> graph = discover_graph("MountainCar-v0", 500, progress=False)
        >>> ("action[0]", "velocity") in graph.edges
        True
    """
    steps, rng = Integer(500)("steps", steps), np.random.default_rng(Integer()("seed", seed))
    with closing(Experiment(task, variables)) as experiment:
        names = experiment.reader.names
        if len(names) > MAX_FEATURES:
            raise ValueError(
                f"The observation has {len(names)} features, expected at most {MAX_FEATURES}. "
                "Select some in a wrapper."
            )
        experiment.env.action_space.seed(int(rng.integers(2**31)))
        effects: dict[str, list[Array]] = {}
        for _ in tqdm(range(_TRIAL_COUNT), "Intervening", disable=not progress):
            for cause, difference in _run_trial(experiment, rng):
                effects.setdefault(cause, []).append(difference)
        inputs, after = _collect_transitions(experiment, steps, rng, progress)
    changes = after - inputs[:, : len(names)]
    regressed = _regress_features(inputs, changes, after, rng, progress)
    interventional = {cause: np.sqrt(np.square(x).mean(0) / 2) for cause, x in effects.items()}
    # A feature with no variance in its change, such as a goal, takes the next unit that it has.
    candidates = np.array([changes.std(0), after.std(0), np.max([*interventional.values()], 0)])
    is_valid = candidates > RELATIVE_ROUNDING * np.abs(after).max(0)
    units = np.select(list(is_valid), list(candidates), np.inf)
    fitted = regressed / units
    by_cause = dict(zip(names, fitted * (fitted > _MIN_FITTED_STRENGTH), strict=True))
    by_cause |= {cause: deviations / units for cause, deviations in interventional.items()}
    strengths = {
        (cause, effect): float(strength)
        for cause, row in by_cause.items()
        for effect, strength in zip(names, row, strict=True)
        if strength > _MIN_STRENGTH
    }
    return CausalGraph(names, dict(sorted(strengths.items(), key=lambda item: -item[1])))


def _regress_features(
    inputs: Array, changes: Array, after: Array, rng: np.random.Generator, progress: bool
) -> Array:
    """Return the (cause, effect) standard deviations that resampling a feature would add."""
    persists = changes.var(0) < after.var(0)
    targets = np.where(persists, changes, after)
    updates = tqdm(range(UPDATE_COUNT), "Regressing", disable=not progress)
    errors, errors_without = measure_dependence(inputs, targets, rng, updates)
    is_edge = np.log(errors_without / errors) / 2 > _MIN_INFORMATION
    deviations = np.sqrt((errors_without - errors) * is_edge)[: len(persists)] * targets.std(0)
    np.fill_diagonal(deviations, np.where(persists, after.std(0), deviations.diagonal()))
    return np.asarray(deviations)


def _run_trial(experiment: Experiment, rng: np.random.Generator) -> Iterator[tuple[str, Array]]:
    """Replay one short episode with each cause resampled in its last step. Yield the effects."""
    (seed, other_seed), space = rng.integers(2**31, size=2).tolist(), experiment.env.action_space
    values, other_values = map(experiment.sample_values, (seed, other_seed))
    actions = [space.sample() for _ in range(rng.integers(2, _MAX_PREFIX_STEPS + 1))]
    factual = experiment.run_episode(seed, values, actions)
    actions = actions[: len(factual) - 1]

    def measure_effect(actions: list[Action], last_values: Values | None = None) -> Array:
        features = experiment.run_episode(seed, values, actions, last_values)
        if len(actions) > 1:
            require_repeatable(features[:-1], factual[:-1])
        return np.asarray(features[-1] - factual[-1])

    for index, other in enumerate(np.ravel(space.sample())):
        (action := np.array(deepcopy(actions[-1]))).flat[index] = other
        yield f"action[{index}]", measure_effect([*actions[:-1], action[()]])
    for name, value in other_values.items():
        with suppress(InfeasibleIntervention):
            yield name, measure_effect(actions, {name: value})


def _collect_transitions(
    experiment: Experiment, steps: int, rng: np.random.Generator, progress: bool
) -> tuple[Array, Array]:
    """Return rows of features, encoded action and numeric variables; and the next features."""
    space, inputs, successors = experiment.env.action_space, [], []
    encoder = ActionEncoder(space)
    with tqdm(desc="Collecting", total=steps, disable=not progress) as bar:
        while steps > 0:
            values = experiment.sample_values(seed := int(rng.integers(2**31)))
            actions = [space.sample() for _ in range(min(_EPISODE_STEPS, steps))]
            features = experiment.run_episode(seed, values, actions)
            numbers = [x for x in map(np.ravel, values.values()) if x.dtype.kind in "fiub"]
            count = len(features) - 1
            context = np.tile(np.concatenate([np.zeros(0), *numbers]), (count, 1))
            inputs.append(np.hstack([features[:-1], encoder.encode(actions[:count]), context]))
            successors.append(features[1:])
            steps -= count
            bar.update(count)
    return np.concatenate(inputs), np.concatenate(successors)
