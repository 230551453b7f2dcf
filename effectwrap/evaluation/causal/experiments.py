"""Open-loop episodes on a copy of a task, at chosen values of its variables."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from effectwrap.causalcf.settings import RepresentationSettings
from effectwrap.causalcf.slots import SlotAdapter
from effectwrap.core.online_learner import build_layout
from effectwrap.core.types import Action, Array, Observation
from effectwrap.evaluation.representation.feature_names import get_feature_names
from effectwrap.evaluation.rollouts import execute_actions
from effectwrap.evaluation.task_copies import Task, TaskCopier, get_wrapper
from effectwrap.interventions.curriculum import Curriculum
from effectwrap.interventions.joint import INTERVENTION_KEY
from effectwrap.interventions.protocols import Names
from effectwrap.interventions.stages import Stage
from effectwrap.interventions.variables import Variable
from effectwrap.wrappers.curriculum import InterventionCurriculum
from effectwrap.wrappers.probe import ProbeWrapper
from effectwrap.wrappers.single import CausalRepWrapper
from effectwrap.wrappers.stack.inspection import describe_wrapping

Values = dict[str, Any]
RELATIVE_ROUNDING = 1e-6  # of a feature's magnitude; float32 has 1e-7


def resolve_variables(curriculum: Curriculum, declarations: Names | None) -> list[Variable]:
    """Return the declared variables, or else those that the task samples at reset."""
    curriculum.register_stage_ranges()
    if declarations is None:
        return curriculum.get_reset_variables()
    return [binding.variable for binding in curriculum.registry.resolve_variables(declarations)]


class FeatureReader:
    """Converts raw observations to the features that the representation would read."""

    def __init__(self, env: Any) -> None:
        settings = RepresentationSettings()
        self._layout = build_layout(env.observation_space, describe_wrapping(env), settings)
        self._adapter = SlotAdapter(self._layout, None)
        self.names = get_feature_names(env.unwrapped, self._adapter)

    def read(self, observations: Sequence[Observation]) -> Array:
        """Return (len(observations), features)."""
        return np.asarray(
            self._adapter.extract_features(self._layout.read_each(observations)), float
        )


class Experiment:
    """Counts its steps. Close it after use."""

    def __init__(self, task: Task, variables: Names | None) -> None:
        copier = TaskCopier(task, variables)
        self.env = copier.create_frozen_env(None, excluded_wrapper=(CausalRepWrapper, ProbeWrapper))
        self._curriculum = get_wrapper(self.env, InterventionCurriculum).component
        self.variables = resolve_variables(self._curriculum, copier.declarations)
        self.reader, self.step_count = FeatureReader(self.env), 0

    def close(self) -> None:
        """Close the copy."""
        self.env.close()

    def sample_values(self, seed: int) -> Values:
        """Return feasible values from space A. Unlike `run_episode`, it takes no step."""
        self._curriculum.set_stages(Stage(self.variables))
        applied = self.env.reset(seed=seed)[1][INTERVENTION_KEY]
        return {variable.name: applied[variable.name] for variable in self.variables}

    def run_episode(
        self,
        seed: int,
        values: Values,
        actions: Sequence[Action],
        last_values: Values | None = None,
    ) -> Array:
        """Return the features of each observation, until the actions or the episode end.

        `last_values` replace some of `values` just before the last action.
        """
        stages = [Stage(self._hold_values(values))]
        if last_values:
            stages.append(Stage(self._hold_values(last_values), step=len(actions) - 1))
        self._curriculum.set_stages(stages)
        # Each observation is read at once, since some envs reuse one buffer.
        rows = [self.reader.read([self.env.reset(seed=seed)[0]])]
        rows += [self.reader.read([step[0]]) for step in execute_actions(self.env, actions)]
        self.step_count += len(rows) - 1
        return np.concatenate(rows)

    def _hold_values(self, values: Values) -> list[Variable]:
        return [each.held_at(values[each.name]) for each in self.variables if each.name in values]
