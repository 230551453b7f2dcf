"""The wrapper that intervenes on an env."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import gymnasium as gym
from gymnasium.utils import RecordConstructorArgs

from effectwrap.config.fields import as_dict
from effectwrap.config.parsing import Integer, Nullable, Selection
from effectwrap.core.types import Action, Env, Info, Observation, Step
from effectwrap.interventions.curriculum import Curriculum, Stages, Variables
from effectwrap.interventions.joint import INTERVENED, INTERVENTION_KEY, JointlySet
from effectwrap.interventions.registry import VariableRegistry
from effectwrap.wrappers.adapter import EnvAdapter
from effectwrap.wrappers.stack.traversal import get_components, iter_layers
from effectwrap.wrappers.stack.validation import validate_inner_env


class InterventionCurriculum(EnvAdapter):
    """Sets an env's variables to random values: by default all, from space A, at each reset.

    `info["intervention"]` maps names to the values applied, at reset and on any step that
    intervenes. `reset(seed=...)` seeds the sampling too, and
    `reset(options={"intervention": ...})` sets variables to values of your own.

    Args:
        env: A single Gymnasium env.
        stages: What to sample, and when: `Stage`s, dicts of their fields, or names of variables.
        variables: `Variable`s or names, which replace the env's default set.
        seed: Mixed into the seed of the sampling.

    Raises:
        ValueError: The env has no such variable, or a space holds impossible values.

    Examples:
        >>> from effectwrap import make
        >>> env = InterventionCurriculum(make("Pendulum-v1"), variables=["m"])
        >>> _, info = env.reset(seed=0)
        >>> info["intervention"] == {"m": env.unwrapped.m}
        True
    """

    component: Curriculum
    applied_values: dict[str, Any] | None = None
    """If set, accumulates the applied values, since an outer wrapper may drop infos."""

    def __init__(
        self,
        env: Env,
        stages: Stages = None,
        *,
        variables: Variables = None,
        seed: int | None = None,
    ) -> None:
        seed = Nullable(Integer())("seed", seed)
        # An `apply` may be a method of the env, which must not be copied with it.
        RecordConstructorArgs.__init__(
            self,
            _disable_deepcopy=True,
            stages=_convert_to_builtins(stages),
            variables=_convert_to_builtins(variables),
            seed=seed,
        )
        validate_inner_env(env, gym.Env, Curriculum, "Put one in each sub-env.")
        gym.Wrapper.__init__(self, env)
        catalogue = VariableRegistry(
            get_raw_env(env), list(iter_layers(env)), variables, self._find_signal_conflict
        )
        self.component = Curriculum(catalogue, stages, seed)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("stages", "variables", "frozen"):
            raise AttributeError(
                f"{name!r} of InterventionCurriculum is read-only. Call set_stages, or "
                "effectwrap.freeze."
            )
        super().__setattr__(name, value)

    def set_stages(self, stages: Stages) -> None:
        """Use other stages from the next reset on. `env_method` reaches this in a subprocess."""
        self.component.set_stages(stages)

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Observation, Info]:
        inner_options = dict(options or {})
        if not isinstance(overrides := inner_options.pop(INTERVENTION_KEY, None) or {}, Mapping):
            raise TypeError(f"An intervention is a dict from names to values, not {overrides!r}.")

        def reset_env(values: dict[str, Any]) -> tuple[Observation, Info]:
            merged = inner_options | {INTERVENTION_KEY: values} if values else inner_options
            return self.env.reset(seed=seed, options=merged or None)

        curriculum, signals = self.component, self.component.registry.signals
        (observation, info), values = curriculum.begin_episode(reset_env, seed, overrides)
        signals.begin_episode()
        info = {**info, INTERVENTION_KEY: self._report_values(values, info)}
        return signals.transform_observation(observation, curriculum.rng), info

    def _step(self, action: Action) -> Step:
        curriculum, signals = self.component, self.component.registry.signals
        if values := curriculum.before_step():
            for layer in iter_layers(self.env):
                if isinstance(layer, EnvAdapter):
                    layer.is_intervened = True
        action = signals.transform_action(action, curriculum.rng)
        observation, reward, terminated, truncated, info = self.env.step(action)
        if values:
            info = {**info, INTERVENTION_KEY: self._report_values(values, info), INTERVENED: True}
        return (
            signals.transform_observation(observation, curriculum.rng),
            reward,
            terminated,
            truncated,
            info,
        )

    def _find_signal_conflict(self) -> str | None:
        """Return the reason why delay and noise cannot be applied here, if there is one."""
        for component in get_components(self.env):
            if component.is_learner:
                return (
                    f"The inner {component.title} would see the env without it. Put "
                    "InterventionCurriculum inside that wrapper."
                )
        return None

    def _report_values(self, values: dict[str, Any], info: Info) -> dict[str, Any]:
        """Return the applied values. An env that sets its own variables may have adjusted them."""
        is_joint = isinstance(self.component.registry.env, JointlySet)
        report: dict[str, Any] = values | info.get(INTERVENTION_KEY, {}) if is_joint else values
        if self.applied_values is not None:
            self.applied_values |= report
        return report


def get_raw_env(env: Env) -> Any:
    """Return the unwrapped env, also inside shimmy's adapter, which forwards no assignment."""
    return vars(env.unwrapped).get("gym_env", env).unwrapped


def _convert_to_builtins(value: object) -> Any:
    """Convert stages and variables to the dicts and lists that an env spec can store."""
    if isinstance(value, Selection):
        return value.get_names()
    if is_dataclass(value):
        value = as_dict(value)
    if isinstance(value, dict):
        return {key: _convert_to_builtins(item) for key, item in value.items()}
    return (
        [_convert_to_builtins(item) for item in value] if isinstance(value, list | tuple) else value
    )
