"""The adapter for a Gymnasium `VectorEnv`, under any autoreset mode."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from effectwrap.core.transitions import StepOutcome
from effectwrap.core.types import Action, Indices, Infos, Observation, Step
from effectwrap.interventions.joint import INTERVENED
from effectwrap.spaces.layout import select_rows
from effectwrap.wrappers.base import BaseWrapper, SettingsSource
from effectwrap.wrappers.infos import copy_infos, get_column
from effectwrap.wrappers.stack.tracker import get_tracker
from effectwrap.wrappers.stack.traversal import get_base_env

_FINAL_KEYS = ("final_obs", "terminal_observation")

if TYPE_CHECKING:
    _Wrapper = VectorWrapper[Any, Any, Any, Any, Any]
else:  # it takes no type arguments in Gymnasium 1.1
    _Wrapper = VectorWrapper


class VectorEnvAdapter(BaseWrapper, _Wrapper):
    """Drives one component from all envs of a Gymnasium vector env."""

    def __init__(
        self, env: "VectorEnv[Any, Any, Any]", settings: SettingsSource = None, **keywords: Any
    ) -> None:
        self._initialize(env, VectorEnv, settings, keywords)
        super().__init__(env)
        if self.component.modifies_observations:
            self.single_observation_space = self.component.observation_space
            self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self._next_step_resets = np.zeros(self.num_envs, bool)
        # ALE's instances share one metadata dict, so its attribute takes precedence.
        mode = getattr(get_base_env(env), "autoreset_mode", None)
        mode = mode or env.metadata.get("autoreset_mode")
        self._autoreset_mode = mode and AutoresetMode(mode)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, Any]:
        observations, infos = get_tracker(self).call(self, "reset", self._reset, seed, options)
        return observations, infos

    def step(self, actions: Action) -> Step:
        result: Step = get_tracker(self).call(self, "step", self._step, actions)
        return result

    def close(self, **keywords: Any) -> None:
        self._mark_closed()
        super().close(**keywords)

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Observation, Any]:
        # The inner env pops the mask from the options.
        envs = returned_envs = self._all_envs[(options or {}).get("reset_mask", slice(None))]
        self.component.before_reset(self.env, envs)
        observations, infos = self.env.reset(seed=seed, options=options)
        if (
            self._autoreset_mode is None
        ):  # a list of infos marks the old convention, as in SuperSuit
            is_old = not isinstance(infos, Mapping)
            self._autoreset_mode = AutoresetMode.SAME_STEP if is_old else AutoresetMode.NEXT_STEP
        frames = self.component.read_batch(observations)
        if (
            frames and len(frames[0]) == self.num_envs
        ):  # EnvPool returns only the envs that it reset
            frames, returned_envs = select_rows(frames, envs), self._all_envs
        self.component.on_episode_start(envs, frames)
        self._next_step_resets[envs] = False
        return self.component.transform_observations(observations, returned_envs), infos

    def _step(self, actions: Action) -> Step:
        # An inner layer may modify its actions in place.
        inner_actions = actions.copy() if isinstance(actions, np.ndarray) else actions
        observations, rewards, terminations, truncations, infos = self.env.step(inner_actions)
        infos, dones = copy_infos(infos), np.logical_or(terminations, truncations)
        is_same_step = self._autoreset_mode == AutoresetMode.SAME_STEP
        finals = self._process_transitions(
            np.asarray(actions),
            infos,
            self.component.read_batch(observations),
            get_column(infos, INTERVENED, self.num_envs) == 1,
            dones if is_same_step else self._next_step_resets,
            _get_final_observations(infos, self._all_envs[dones]) if is_same_step else {},
        )
        if finals and self.component.modifies_observations:
            _set_final_observations(infos, finals, self._all_envs)
        outcome = StepOutcome(
            rewards, np.asarray(terminations, bool), dones, self._next_step_resets, infos
        )
        self._next_step_resets = dones & (self._autoreset_mode == AutoresetMode.NEXT_STEP)
        rewards = self._process_rewards(self.env, outcome)
        observations = self.component.transform_observations(observations, self._all_envs)
        return observations, rewards, terminations, truncations, infos


def _get_final_observations(infos: Infos, envs: Indices) -> dict[int, Observation]:
    """Return the true successors under SAME_STEP autoreset, for the envs that report one."""
    if isinstance(infos, list):
        return {e: infos[e][key] for e in envs.tolist() for key in _FINAL_KEYS if key in infos[e]}
    if len(envs) and "final_obs" not in infos:
        raise ValueError("Under SAME_STEP autoreset, the env must give info['final_obs'].")
    return {env: infos["final_obs"][env] for env in envs.tolist()}


def _set_final_observations(infos: Infos, finals: dict[int, Observation], envs: Indices) -> None:
    if isinstance(infos, dict):  # in Gymnasium's layout; ALE's is dense and has no mask
        infos["final_obs"] = np.full(len(envs), None, object)
        infos["_final_obs"] = np.isin(envs, list(finals))
    for env, observation in finals.items():
        if isinstance(infos, dict):
            infos["final_obs"][env] = observation
        else:
            infos[env].update(dict.fromkeys(infos[env].keys() & _FINAL_KEYS, observation))
