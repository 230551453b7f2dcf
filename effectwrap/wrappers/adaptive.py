"""The adaptive curriculum's link to the inner curricula, and its form for a single env."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from effectwrap.core.transitions import StepOutcome
from effectwrap.core.types import Array, Env, Indices, Infos, Layer
from effectwrap.interventions.adaptive.ranges import AdaptiveRanges
from effectwrap.interventions.adaptive.settings import AdaptiveSettings
from effectwrap.interventions.curriculum import Curriculum, Proposal, Quantiles
from effectwrap.wrappers.adapter import EnvAdapter
from effectwrap.wrappers.base import BaseWrapper, SettingsSource
from effectwrap.wrappers.curriculum import InterventionCurriculum
from effectwrap.wrappers.infos import get_column
from effectwrap.wrappers.monitors import EXTRINSIC, MONITORS
from effectwrap.wrappers.stack.traversal import get_component_names, visit

_SUCCESS_KEYS = ("fractional_success", "is_success", "success")


class AdaptiveController(AdaptiveRanges):
    """Records each episode's result, and sends the updated proposal to the inner curricula."""

    def __init__(self, env: Layer, num_envs: int, settings: AdaptiveSettings) -> None:
        variables = visit(env, Curriculum.get_adaptable_variables, kind=Curriculum)
        if len(variables) != num_envs or any(list(v) != list(variables[0]) for v in variables):
            raise ValueError(
                "Each env needs an InterventionCurriculum with the same variables, as from "
                "make_vec_env(name, n_envs, wrapper_class=InterventionCurriculum)."
            )
        super().__init__(variables[0], settings)
        visit(env, setattr, "proposal", self.proposal, kind=Curriculum)
        self._returns = np.zeros(num_envs)
        self._has_outer_truncation = False
        self._unfinished_infos: Infos | None = None

    def on_attach(self, outer_layers: Sequence[Layer]) -> None:
        self._has_outer_truncation = any(
            isinstance(layer, gym.Wrapper) and not isinstance(layer, (BaseWrapper, *MONITORS))
            for layer in outer_layers
        )

    def before_reset(self, inner_env: Layer, envs: Indices) -> None:
        # An outer wrapper, such as `TimeLimit`, may have ended a single env's episode.
        if self._has_outer_truncation and self._unfinished_infos is not None:
            self._finish_episodes(inner_env, envs, self._unfinished_infos)
        self._returns[envs], self._unfinished_infos = 0, None
        # A checkpoint may have been loaded since the last episode.
        visit(inner_env, _exchange_proposal, self.proposal, kind=Curriculum)

    def after_step(self, inner_env: Layer, outcome: StepOutcome) -> None:
        rewards, dones, infos = outcome.rewards, outcome.done, outcome.infos
        task_rewards = get_column(infos, EXTRINSIC, len(dones))
        self._returns += np.where(np.isnan(task_rewards), rewards, task_rewards)
        if len(finished := dones.nonzero()[0]):
            self._finish_episodes(inner_env, finished, infos)
        self._unfinished_infos = infos if self.is_learning and not len(finished) else None

    def _finish_episodes(self, inner_env: Layer, envs: Indices, infos: Infos) -> None:
        quantiles = visit(inner_env, _exchange_proposal, self.proposal, kind=Curriculum)
        flags = np.array([get_column(infos, key, len(quantiles)) for key in _SUCCESS_KEYS]).T
        for env in envs:
            success = next((float(flag) for flag in flags[env] if not np.isnan(flag)), None)
            if quantiles[env]:
                self.record_episode(quantiles[env], float(self._returns[env]), success)
        self._returns[envs] = 0


def _exchange_proposal(curriculum: Curriculum, proposal: Proposal) -> Quantiles:
    """Update the proposal, and return the quantiles that the latest episode sampled."""
    if curriculum.proposal is not None:  # `set_stages` removes it permanently
        curriculum.proposal = proposal
    return curriculum.episode_quantiles


class AdaptiveMixin(BaseWrapper):
    """The methods of every `AdaptiveCurriculum`."""

    component_class = AdaptiveController
    settings_class = AdaptiveSettings
    component: AdaptiveController

    def ranges(self) -> dict[str, tuple[Array, Array]]:
        """Return each variable's current (low, high)."""
        return self.component.get_ranges()

    def _build_component(self, env: Layer, settings: Any) -> Any:
        return AdaptiveController(env, len(self._all_envs), settings)


class AdaptiveCurriculum(AdaptiveMixin, EnvAdapter):
    """Starts near the env's defaults, and widens the ranges over space A as the agent succeeds.

    Args:
        env: A single env. If it has no `InterventionCurriculum`, the default one is added.
        settings: An `AdaptiveSettings`, or a dict of its fields.
        **keywords: Single fields, which override those of `settings`.

    Raises:
        TypeError: The env is of another kind. The message names the wrapper to use.
        ValueError: A setting is invalid, or there is no range to adapt.

    Examples:
        >>> from effectwrap import make
        >>> AdaptiveCurriculum(make("Pendulum-v1"), focus=1).ranges()["g"]
        (10.0, 10.0)
    """

    def __init__(self, env: Env, settings: SettingsSource = None, **keywords: Any) -> None:
        if isinstance(env, gym.Env) and Curriculum.name not in get_component_names(env):
            env = InterventionCurriculum(env)
        super().__init__(env, settings, **keywords)
