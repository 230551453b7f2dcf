"""Policy evaluation on a grid of values of one or two variables."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from effectwrap.config.parsing import Integer, TupleOf, split_names
from effectwrap.core.types import PathLike
from effectwrap.deployment.policy import AnyPolicy
from effectwrap.evaluation.figures import require_plotting
from effectwrap.evaluation.protocols.evaluator import PolicyEvaluator
from effectwrap.evaluation.protocols.sweep_results import Axis, Sweep
from effectwrap.evaluation.task_copies import Task, TaskCopier
from effectwrap.interventions.distributions import Choice
from effectwrap.interventions.protocols import Names, Protocol
from effectwrap.interventions.stages import Steps
from effectwrap.interventions.variables import Variable, parse_variable
from effectwrap.wrappers.stack.traversal import AnyEnv

MAX_POINTS = 2500


def sweep(
    policy: AnyPolicy,
    task: Task,
    variables: Names | Mapping[str, Sequence[float]],
    path: PathLike | None = None,
    *,
    points: int = 9,
    episodes: int = 20,
    step: Steps = 0,
    repeat: Steps | None = None,
    duration: Steps | None = None,
    seed: int = 0,
    trained: AnyEnv | PathLike | None = None,
    jobs: int = 1,
    address: str | None = None,
    progress: bool = True,
) -> Sweep:
    """Score a policy on a grid of values of one or two variables, from the same initial states.

    Args:
        policy: An SB3 model, a `StandalonePolicy`, or a function from observation to action.
        task: A name for `make`, an env, or a function that builds one.
        variables: Names or `Variable`s, each swept over its spaces A and B. Or a dict from names
            to the values to try. A scalar is broadcast to the shape of a vector variable.
        path: The output file for a plot, or None to skip plotting.
        points: The number of values per variable, unless `variables` lists them.
        episodes: The number of episodes per grid point.
        step: When the values are set, as in `Stage`.
        repeat: As in `Stage`.
        duration: As in `Stage`.
        seed: Seeds the episodes.
        trained: As in `evaluate_protocols`.
        jobs: As in `evaluate_protocols`.
        address: As in `evaluate_protocols`.
        progress: Whether to show a progress bar.

    Raises:
        ValueError: There are not one or two variables, or a value is invalid.

    Examples:
        >>> sweep(lambda _: 0, "CartPole-v1", "length", episodes=1, progress=False).means.shape
        (9,)
    """
    points, seed = Integer(2, MAX_POINTS)("points", points), Integer()("seed", seed)
    if path is not None:
        require_plotting()
    copier = TaskCopier(task, variables)
    evaluator, variables = PolicyEvaluator(policy, copier, trained), copier.declarations
    explicit_values = variables if isinstance(variables, Mapping) else None
    items = list(explicit_values) if explicit_values else split_names(variables)
    if len(items) not in (1, 2):
        raise ValueError(f"variables must name one or two variables, not {len(items)}.")
    axes, fixed_variables = [], []
    with evaluator.open_env() as (_, curriculum):
        bindings = [curriculum.registry.resolve_variable(item) for item in items]
        swept_names = [binding.variable.name for binding in bindings]
        if len(set(swept_names)) < len(swept_names):
            raise ValueError(f"variables must name two different variables, not {swept_names}.")
        for item, binding in zip(items, bindings, strict=True):
            variable, default = binding.variable, curriculum.registry.get_default(binding)
            values = explicit_values[item] if explicit_values else None
            axes.append(axis := _build_axis(variable, default, points, values))
            # A placeholder lets each copy of the task resolve the name to its own `apply`.
            template = (
                Variable(axis.name, (0, 0)) if isinstance(item, str) else parse_variable(item)
            )
            shape = np.shape(variable.extremes("A")[0])
            fixed_variables.append([template.held_at(np.full(shape, x)) for x in axis.values])
    if (point_count := math.prod(map(len, fixed_variables))) > MAX_POINTS:
        raise ValueError(f"A sweep has at most {MAX_POINTS:,} points, not {point_count:,}.")
    seeded = [
        (Protocol("sweep", list(point), step=step, repeat=repeat, duration=duration), (seed,))
        for point in itertools.product(*fixed_variables)
    ]
    scores = evaluator.score_protocols(seeded, episodes, jobs, address, progress, swept_names)
    result = Sweep(tuple(axes), tuple(scores))
    if path is not None:
        result.plot(path)
    return result


def _build_axis(variable: Variable, default: object, point_count: int, values: Any) -> Axis:
    """Return an axis over `values`, or over the spaces of `variable` if `values` is None."""
    spaces = "A" if variable.b is None else "AB"
    extremes = {space: list(map(_to_scalar, variable.extremes(space))) for space in spaces}
    ranges = {space: (min(x), max(x)) for space, x in extremes.items() if None not in x}
    is_logarithmic = any(variable.distribution(space).is_logarithmic for space in spaces)
    if values is not None:
        values = TupleOf(lambda _, value: _to_scalar(variable.clean(value)))(variable.name, values)
    elif len(ranges) == len(spaces):
        values = _build_grid(variable, extremes, point_count, is_logarithmic)
    if values is None or None in values:
        raise ValueError(
            f"A sweep needs one number for each value of {variable.name!r}. List them in "
            f"variables, as in {{{variable.name!r}: [0.5, 1, 2]}}."
        )
    values = tuple(sorted(set(values)))
    is_logarithmic = is_logarithmic and values[0] > 0
    return Axis(variable.name, values, ranges, _to_scalar(default), is_logarithmic)


def _build_grid(
    variable: Variable, extremes: dict[str, list[Any]], point_count: int, is_logarithmic: bool
) -> list[Any]:
    """Return every option of a `Choice` space, and `point_count` values across the other spaces."""
    values, bounds = list[Any](), list[Any]()
    for space, space_extremes in extremes.items():
        is_choice = isinstance(variable.distribution(space), Choice)
        (values if is_choice else bounds).extend(space_extremes)
    if bounds:
        interpolate = np.geomspace if is_logarithmic and min(bounds) > 0 else np.linspace
        grid = interpolate(min(bounds), max(bounds), point_count)
        is_integer = all(isinstance(bound, int) for bound in bounds)
        values += [round(value) if is_integer else float(f"{value:.12g}") for value in grid]
    return values


def _to_scalar(value: Any) -> Any:
    """Return `value` as a number if it is a scalar or a constant vector, and otherwise None."""
    values = np.unique(value) if np.asarray(value).dtype.kind in "fiub" else np.zeros(0)
    return values[0].item() if len(values) == 1 else None
