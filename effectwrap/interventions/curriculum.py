"""Runs stages of interventions on one env."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from effectwrap.config.parsing import split_names
from effectwrap.core.component import Component, StateDict
from effectwrap.core.types import Array
from effectwrap.interventions.active import ActiveInterventions, Assignments
from effectwrap.interventions.joint import InfeasibleIntervention
from effectwrap.interventions.registry import DECLARATION_HINT, Binding, VariableRegistry
from effectwrap.interventions.stages import Stage, parse_stage, sample_steps
from effectwrap.interventions.variables import Variable

T = TypeVar("T")
Stages = Sequence[Stage | Mapping[str, Any] | str] | Stage | Mapping[str, Any] | str | None
Variables = Sequence[Variable | Mapping[str, Any] | str] | Variable | Mapping[str, Any] | str | None
AdaptableVariables = Mapping[str, tuple[Variable, Array | None]]
"""Maps a name to its variable, and to the quantile of its default if that is known."""
Quantiles = dict[str, Array]
"""A point of space A: for each variable, numbers from 0 to 1 in that variable's shape."""
Proposal = Callable[[np.random.Generator], Quantiles]
"""Samples a point with every adaptable variable. It must be picklable, to reach a subprocess."""

_MAX_ATTEMPTS = 1000
_MAX_PROPOSAL_ATTEMPTS = 20  # a proposal's narrow ranges may contain no feasible point


@dataclass(eq=False)
class _StageRun:
    """The state of one stage within one episode."""

    stage: Stage
    bindings: list[Binding]
    next_sample_step: int | None = None
    end_step: int | None = None
    assignments: Assignments = field(default_factory=dict)


class Curriculum(Component):
    """Samples each stage's variables on its schedule, and restores them when the stage ends."""

    name = "curriculum"
    title = "InterventionCurriculum"
    is_optional = True

    def __init__(self, registry: VariableRegistry, stages: Stages, seed: int | None) -> None:
        self.registry, self._seed = registry, seed
        self._interventions = ActiveInterventions(registry)
        self.rng = np.random.default_rng(seed)
        self._runs: list[_StageRun] = []
        self._active_runs: list[_StageRun] = []
        """In sampling order. The last run that assigns a variable determines its value."""
        self.episodes = 0
        """Number of episodes with at least one step; consecutive resets count once."""
        self._step = self._frozen_episode_count = 0
        self.proposal: Proposal | None = None
        """If set, it replaces the declared distributions of space A at reset."""
        self._pending_quantiles: Quantiles = {}
        self.episode_quantiles: Quantiles = {}
        """Under a proposal, the reset-time sample of space A of the last episode with a step."""
        self.set_stages(stages)

    def set_stages(self, stages: Stages) -> None:
        """Use `stages` from the next reset on, and discard any adaptive proposal."""
        self._plan = list(map(self._bind_stage, split_names(Stage() if stages is None else stages)))
        self.proposal = None

    @property
    def stages(self) -> list[Stage]:
        """The current stages, with names resolved to `Variable`s."""
        return [
            replace(run.stage, variables=[b.variable for b in run.bindings]) for run in self._plan
        ]

    def get_reset_variables(self) -> list[Variable]:
        """Return the default variables, and any others that a stage samples only at reset."""
        bindings = self.registry.default_bindings + self._get_reset_bindings()
        names = dict.fromkeys(binding.name for binding in bindings)
        return [self.registry.resolve_variable(name).variable for name in names]

    def register_stage_ranges(self) -> None:
        """Resolve each name to its declaration in the last stage that samples it only at reset."""
        for binding in self._get_reset_bindings():
            self.registry.replace_binding(binding)

    def get_adaptable_variables(self) -> AdaptableVariables:
        """Return the variables sampled from space A at reset, without their unpicklable `apply`."""
        variables = {}
        for run in self._plan:
            for binding in run.bindings if run.stage.space == "A" and run.stage.step == 0 else ():
                default = None if binding.is_joint else self.registry.get_default(binding)
                quantile = None if default is None else binding.variable.cdf("A", default)
                variables[binding.name] = replace(binding.variable, apply=None, on=None), quantile
        return variables

    def begin_episode(
        self, reset: Callable[[dict[str, Any]], T], seed: int | None, overrides: Mapping[str, Any]
    ) -> tuple[T, dict[str, Any]]:
        """Intervene around the env's `reset`, which receives the jointly set values.

        `overrides` replace sampled values. Returns the result of `reset`, and the active values.
        """
        fixed: Assignments = {}
        for name, value in overrides.items():
            binding = self.registry.resolve_variable(name)
            fixed[binding.name] = binding, binding.variable.clean(value)
        if seed is not None:
            # The spawn key makes this stream independent of the env's, which has the same seed.
            spawn_key = (1,) if self._seed is None else (1, self._seed)
            self.rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))
        self._step, self._pending_quantiles, self._active_runs = 0, {}, []
        self._runs = [
            _StageRun(run.stage, run.bindings, sample_steps(run.stage.step, self.rng))
            for run in self._plan
            if run.stage.covers(self.episodes, self._frozen_episode_count)
        ]
        result = self._sample_until_feasible(
            [run for run in self._runs if run.next_sample_step == 0],
            lambda samples: self._interventions.begin_episode(reset, samples | fixed),
            self.proposal,
            fixed,
        )
        if fixed:
            self._active_runs.append(_StageRun(Stage(()), [], assignments=fixed))
        return result

    def before_step(self) -> dict[str, Any]:
        """Start and end the interventions scheduled for this step. Return the changed values."""
        changed_values = {}
        if self._step == 0:
            self.episode_quantiles = self._pending_quantiles
            self.episodes += self.is_learning
            self._frozen_episode_count = 0 if self.is_learning else self._frozen_episode_count + 1
        elif any(self._step in (run.next_sample_step, run.end_step) for run in self._runs):
            starting = [run for run in self._runs if run.next_sample_step == self._step]
            ending = [run for run in self._active_runs if run.end_step == self._step]
            changed_values = self._update_runs(starting, ending)
        self._step += 1
        return changed_values

    def intervene(self, stage: Stage | str) -> dict[str, Any]:
        """Sample a stage's variables now, regardless of its schedule, and return their values."""
        return self._update_runs([self._bind_stage(stage)], [])

    def state_dict(self) -> StateDict:
        return StateDict({"episodes": self.episodes, "rng": self.rng.bit_generator.state}, {})

    def validate_state(self, state: StateDict) -> None:
        """Accept any state, since an evaluation env may use other stages."""

    def load_state_dict(self, state: StateDict) -> None:
        self.episodes = state.description["episodes"]
        # One saved generator may be loaded into many envs, whose samples must differ.
        if not state.is_broadcast:
            self.rng.bit_generator.state = state.description["rng"]

    def get_metrics(self) -> dict[str, float]:
        return {"episodes": self.episodes}

    def _get_reset_bindings(self) -> list[Binding]:
        return [b for run in self._plan if not run.stage.acts_in_mid_episode for b in run.bindings]

    def _bind_stage(self, item: object) -> _StageRun:
        stage, registry = parse_stage(item), self.registry
        if stage.variables is not None:
            bindings = registry.resolve_variables(stage.variables)
        elif not (bindings := registry.default_bindings):
            raise ValueError(f"{type(registry.env).__name__} has no variables. {DECLARATION_HINT}")
        for binding in bindings:
            for value in binding.variable.extremes(stage.space):
                if message := binding.find_domain_error(value):
                    raise ValueError(f"{message} Narrow its space {stage.space}.")
            if stage.duration is not None and registry.get_default(binding) is None:
                raise ValueError(
                    f"{binding.name!r} has no default to restore after duration={stage.duration}. "
                    "Give it a default, or omit duration."
                )
        registry.register_bindings(bindings)
        return _StageRun(stage, bindings)

    def _update_runs(self, starting: list[_StageRun], ending: list[_StageRun]) -> dict[str, Any]:
        before = _merge_assignments(self._active_runs)
        self._active_runs = [run for run in self._active_runs if run not in (*ending, *starting)]
        after = _merge_assignments(self._active_runs)
        # A value that an ending stage had overridden becomes active again.
        restored = {name: after[name] for name in after if after[name] is not before[name]}

        def apply_samples(samples: Assignments) -> dict[str, Any]:
            expired = [b for name, (b, _) in before.items() if name not in after | samples]
            return self._interventions.update_values(restored | samples, expired)

        return self._sample_until_feasible(starting, apply_samples)

    def _sample_until_feasible(
        self,
        runs: list[_StageRun],
        apply_samples: Callable[[Assignments], T],
        proposal: Proposal | None = None,
        fixed_names: Collection[str] = (),
    ) -> T:
        """Resample the variables of `runs` until `apply_samples` accepts them; activate `runs`."""
        free_names = {b.name for run in runs for b in run.bindings}.difference(fixed_names)
        pending_names = free_names
        for run in runs:
            run.assignments = {}
        for attempt in range(_MAX_ATTEMPTS):
            quantiles = None
            if proposal:
                quantiles = proposal(self.rng) if attempt < _MAX_PROPOSAL_ATTEMPTS else {}
            for run in runs:
                for binding in (b for b in run.bindings if b.name in pending_names):
                    value = self._sample_value(binding.variable, run.stage.space, quantiles)
                    run.assignments[binding.name] = binding, value
            try:
                result = apply_samples(_merge_assignments(runs))
            except InfeasibleIntervention as error:
                reason = str(error)
                if not (pending_names := free_names.intersection(error.names or free_names)):
                    raise
            else:
                for run in runs:
                    self._activate_run(run)
                return result
        raise InfeasibleIntervention(
            f"None of {_MAX_ATTEMPTS} samples was feasible, so narrow the variables' ranges. "
            f"{reason}"
        )

    def _sample_value(self, variable: Variable, space: str, quantiles: Quantiles | None) -> Any:
        """Sample `variable`. With a proposal's `quantiles`, use them and record the one used."""
        if quantiles is None:
            return variable.sample(space, self.rng)
        if space == "B":  # overrides an earlier stage's sample of space A
            self._pending_quantiles.pop(variable.name, None)
            return variable.sample(space, self.rng)
        if (quantile := quantiles.get(variable.name)) is None:
            value = variable.sample(space, self.rng)
            quantile = variable.cdf(space, value)
        else:
            value = variable.quantile(space, quantile)
        self._pending_quantiles[variable.name] = quantile
        return value

    def _activate_run(self, run: _StageRun) -> None:
        run.next_sample_step, run.end_step = (
            None if steps is None else self._step + sample_steps(steps, self.rng)
            for steps in (run.stage.repeat, run.stage.duration)
        )
        self._active_runs.append(run)


def _merge_assignments(runs: list[_StageRun]) -> Assignments:
    return {name: entry for run in runs for name, entry in run.assignments.items()}
