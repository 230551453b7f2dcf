"""Comparison of CF_model's forecasts with the simulator's trajectories."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from effectwrap.config.parsing import Integer, OneOf, TupleOf
from effectwrap.core.types import Action, Array, Env, PathLike
from effectwrap.evaluation.figures import create_figure, finalize_figure
from effectwrap.evaluation.representation.feature_names import get_feature_names
from effectwrap.evaluation.rollouts import execute_actions
from effectwrap.evaluation.task_copies import Task, TaskCopier, get_representation, get_wrapper
from effectwrap.interventions.joint import InfeasibleIntervention
from effectwrap.wrappers.single import CausalRepWrapper
from effectwrap.wrappers.stack.traversal import AnyEnv

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PANELS = 36
_ERROR_QUANTILE = 0.9
_DEFAULT_PANEL_COUNT, _MAX_COLUMNS = 6, 3


@dataclass(frozen=True)
class Futures:
    """Arrays of shape (steps, features), by label. `actual` is shorter if the episode ends."""

    start: Array
    predicted: dict[str, Array]
    actual: dict[str, Array]
    errors: dict[str, Array]
    """The 90th percentile of absolute error on other seeds; NaN at steps that none reached."""
    names: list[str]
    """The name of each feature."""

    def plot(
        self, path: PathLike | None = None, features: Sequence[int | str] | None = None
    ) -> "Figure":
        """Plot `features`, by index or name. The default is the six with the widest range."""
        if features is None:
            ranges = np.ptp(np.vstack([self.start, *self.actual.values()]), axis=0)
            features = sorted(np.argsort(-ranges)[:_DEFAULT_PANEL_COUNT].tolist())
        features = [features] if isinstance(features, str) else features
        indices = TupleOf(self._parse_feature)("features", features)
        if len(indices) > MAX_PANELS:
            raise ValueError(f"features must have at most {MAX_PANELS} items, not {len(indices)}.")
        rows, columns = math.ceil(len(indices) / _MAX_COLUMNS), min(len(indices), _MAX_COLUMNS)
        figure = create_figure(3 * columns + 1.5, 2.3 * rows + 0.6)
        for panel, feature in enumerate(indices, 1):
            axes, lines = figure.add_subplot(rows, columns, panel), []
            for label, actual in self.actual.items():
                lines += axes.plot([self.start[feature], *actual[:, feature]])
                forecast = np.array([self.start[feature], *self.predicted[label][:, feature]])
                error, color = [0, *self.errors[label][:, feature]], lines[-1].get_color()
                axes.plot(forecast, "--", color=color)
                band = range(len(forecast)), forecast - error, forecast + error
                axes.fill_between(*band, color=color, alpha=0.2, linewidth=0)
            axes.set(title=self.names[feature], xlabel="Steps ahead")
        figure.legend(lines, list(map(str, self.actual)), loc="outside right center", frameon=False)
        figure.suptitle("Solid: the simulator. Dashed: the forecast, with 90% of its errors.")
        return finalize_figure(figure, path)

    def _parse_feature(self, name: str, feature: object) -> int:
        if isinstance(feature, str) and not feature.strip().isdigit():
            return self.names.index(OneOf(*self.names)(name, feature))
        return int(Integer(0, len(self.start) - 1)(name, feature))


def what_if(
    task: Task,
    futures: Mapping[str, Sequence[Any]],
    *,
    past: Sequence[Action] = (),
    seed: int = 0,
    alter: Callable[[Any], Any] | None = None,
    trained: AnyEnv | PathLike | None = None,
    repeats: int = 20,
) -> Futures:
    """Forecast each labeled list of actions, and then execute it on a frozen copy of the task.

    Args:
        task: A name for `make`, an env, or a function that builds one.
        futures: Lists of actions, by label.
        past: The actions of the episode so far.
        seed: That episode's seed.
        alter: Changes the state of `env.unwrapped` after the past, and returns its observation.
        trained: An env or a checkpoint with the representation, if the task has none.
        repeats: The number of additional seeds on which forecast errors are measured.

    Raises:
        ValueError: There is no trained representation, or the env is not deterministic.

    Examples:
        >>> from effectwrap import CausalRepWrapper, collect, make
        >>> _ = collect(env := CausalRepWrapper(make("Pendulum-v1")), 50, progress=False)
        >>> what_if(env, {"left": [[-2.0]] * 8}, repeats=0).predicted["left"].shape
        (8, 3)
    """
    if not isinstance(futures, Mapping) or not futures:
        raise ValueError(f"futures must be a non-empty dict of lists of actions, not {futures!r}.")
    seed, repeats = Integer()("seed", seed), Integer(0, 10_000)("repeats", repeats)
    predicted, actual, errors, starts = {}, {}, {}, []
    with closing(TaskCopier(task).create_frozen_env(get_representation(None, trained))) as env:
        for label, actions in futures.items():
            roll_out = partial(_forecast_and_execute, env, past, alter, actions)
            start, predicted[label], actual[label] = roll_out(seed)
            starts.append(start)
            residuals = []
            for repeat_seed in range(seed + 1, seed + 1 + repeats):
                with suppress(_EarlyTerminationError, InfeasibleIntervention):
                    _, forecast, trajectory = roll_out(repeat_seed)
                    residuals.append(np.abs(forecast[: len(trajectory)] - trajectory))
            errors[label] = np.full(predicted[label].shape, np.nan)
            for step in range(max(map(len, residuals), default=0)):
                step_errors = [episode[step] for episode in residuals if len(episode) > step]
                errors[label][step] = np.quantile(step_errors, _ERROR_QUANTILE, 0, method="weibull")
        adapter = get_wrapper(env, CausalRepWrapper).component.learner.adapter
        names = get_feature_names(env.unwrapped, adapter)
    if not np.allclose(starts, starts[0]):
        raise ValueError(
            "The same seed and past led to different states. Make the env sample only from its "
            "np_random, and alter set the same state each time."
        )
    return Futures(starts[0], predicted, actual, errors, names)


class _EarlyTerminationError(ValueError):
    """The episode ended during the actions in `past`."""


def _forecast_and_execute(
    env: Env,
    past: Sequence[Action],
    alter: Callable[[Any], Any] | None,
    actions: Sequence[Action],
    seed: int,
) -> tuple[Array, Array, Array]:
    """Return the features after `past`, and the predicted and actual features under `actions`."""
    representation = get_wrapper(env, CausalRepWrapper).component
    env.reset(seed=seed)
    for step, action in enumerate(past, 1):
        if any(env.step(action)[2:4]):
            raise _EarlyTerminationError(f"The episode ended at step {step} of past. Shorten it.")
    observation = alter(env.unwrapped) if alter else None
    if alter and observation is None:
        raise ValueError("alter must return the observation of the state that it set, not None.")
    start = representation.extract_features(0, observation)
    forecast = representation.predict(0, actions, observation)
    trajectory = [representation.extract_features(0) for _ in execute_actions(env, actions)]
    return start, forecast, np.array(trajectory)
