"""Detection of variables that affect neither observations nor rewards."""

from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from effectwrap.config.parsing import Integer, split_names
from effectwrap.core.types import Action, Env
from effectwrap.evaluation.rollouts import execute_actions, require_repeatable
from effectwrap.evaluation.task_copies import Task, TaskCopier, get_wrapper
from effectwrap.interventions.joint import InfeasibleIntervention
from effectwrap.interventions.protocols import Names
from effectwrap.interventions.registry import DECLARATION_HINT
from effectwrap.interventions.stages import Stage
from effectwrap.interventions.variables import Variable
from effectwrap.wrappers.curriculum import InterventionCurriculum
from effectwrap.wrappers.single import CausalRepWrapper

_MAX_SAMPLING_ATTEMPTS = 200
_MAX_ACTION_REPEAT = 15  # exclusive; a body makes contact only under a sustained action
_Rollout = Callable[[list[Stage]], list[Any]]
"""Returns the trajectory of a fixed seed and action sequence under curriculum stages."""


def check_variables(
    task: Task,
    variables: Names | None = None,
    *,
    episodes: int = 5,
    steps: int = 200,
    seed: int = 0,
) -> list[str]:
    """Run the same random actions at different values of each variable, on a copy of the task.

    Args:
        task: As in `evaluate_protocols`.
        variables: Names, groups or `Variable`s. By default, all that the task samples.
        episodes: The number of action sequences to try before a variable is reported.
        steps: The maximum number of steps per episode.
        seed: Seeds the actions and the episodes.

    Returns:
        The names of the variables that changed no observation and no reward.

    Raises:
        ValueError: The env is not deterministic given a seed.

    Examples:
        >>> from effectwrap import Variable
        >>> check_variables("Pendulum-v1", ["m", Variable("screen_dim", a=(100, 200))])
        ['screen_dim']
    """
    episodes, steps = Integer(1)("episodes", episodes), Integer(1)("steps", steps)
    rng = np.random.default_rng(Integer()("seed", seed))
    copier = TaskCopier(task, variables)
    with closing(copier.create_frozen_env(None, excluded_wrapper=CausalRepWrapper)) as env:
        curriculum = get_wrapper(env, InterventionCurriculum).component
        if (variables := copier.declarations) is None:
            staged = [v for stage in curriculum.stages for v in split_names(stage.variables)]
            by_name = {v.name: v for v in (*curriculum.get_reset_variables(), *staged)}
            variables = list(by_name.values())
        selected = [
            binding.variable for binding in curriculum.registry.resolve_variables(variables)
        ]
        if not selected:
            raise ValueError(f"task has no variables to check. {DECLARATION_HINT}")
        rollouts = [_sample_rollout(env, steps, rng) for _ in range(episodes)]
        require_repeatable(rollouts[0]([]), rollouts[0]([]))
        return [v.name for v in selected if not any(_has_effect(v, r, rng) for r in rollouts)]


def _sample_rollout(env: Env, step_count: int, rng: np.random.Generator) -> _Rollout:
    """Sample a reset seed and `step_count` actions, and return a function that replays them."""
    seed = int(rng.integers(2**31))
    env.action_space.seed(int(rng.integers(2**31)))
    actions: list[Action] = []
    while len(actions) < step_count:
        actions += [env.action_space.sample()] * int(rng.integers(1, _MAX_ACTION_REPEAT))

    def roll_out(stages: list[Stage]) -> list[Any]:
        get_wrapper(env, InterventionCurriculum).set_stages(stages)
        observation = deepcopy(env.reset(seed=seed)[0])
        return [observation, *map(deepcopy, execute_actions(env, actions[:step_count]))]

    return roll_out


def _has_effect(variable: Variable, roll_out: _Rollout, rng: np.random.Generator) -> bool:
    """Compare trajectories at the bounds of A and B, and at the default (None) if A is a point."""
    low, high = variable.extremes("A")[0], variable.extremes("A")[-1]
    values = [low, None if np.array_equal(low, high) else high]
    if variable.b is not None:
        values.append(variable.extremes("B")[-1])
    first, first_value = _roll_out_at_value(variable, values[0], roll_out, rng)
    others = (_roll_out_at_value(variable, value, roll_out, rng)[0] for value in values[1:])
    if all(data_equivalence(first, other, exact=True) for other in others):
        return False
    # The difference may come from state that survives a reset, as in PyBullet's solver.
    require_repeatable(first, _roll_out_at_value(variable, first_value, roll_out, rng)[0])
    return True


def _roll_out_at_value(
    variable: Variable, value: object, roll_out: _Rollout, rng: np.random.Generator
) -> tuple[list[Any], object]:
    """Return the trajectory and its value, which is sampled from A if `value` is infeasible."""
    for _ in range(_MAX_SAMPLING_ATTEMPTS):
        try:
            return roll_out([] if value is None else [Stage(variable.held_at(value))]), value
        except InfeasibleIntervention as error:
            last_error, value = error, variable.sample("A", rng)
    raise last_error
