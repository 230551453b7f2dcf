"""The adapter for an SB3 `VecEnv`."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from effectwrap.core.transitions import StepOutcome
from effectwrap.interventions.joint import INTERVENED
from effectwrap.wrappers.base import BaseWrapper, SettingsSource
from effectwrap.wrappers.infos import copy_infos
from effectwrap.wrappers.monitors import EpisodeRecorder, has_monitor
from effectwrap.wrappers.stack.settings import MUTABLE_SETTING_NAMES, get_setting, get_setting_names
from effectwrap.wrappers.stack.tracker import get_tracker
from effectwrap.wrappers.stack.traversal import iter_layers

_TERMINAL = "terminal_observation"


class VecEnvAdapter(BaseWrapper, VecEnvWrapper):
    """Drives one component from all envs of a `VecEnv`. It also forwards `reset_infos`."""

    def __init__(self, venv: VecEnv, settings: SettingsSource = None, **keywords: Any) -> None:
        self._initialize(venv, VecEnv, settings, keywords)
        super().__init__(venv, self.component.observation_space)
        # Under SuperSuit or EnvPool, `unwrapped` is not a VecEnv.
        self._base_venv = [layer for layer in iter_layers(venv) if isinstance(layer, VecEnv)][-1]
        self._actions = np.zeros(0)
        needs_recorder = self.component.modifies_rewards and not has_monitor(venv)
        self._recorder = EpisodeRecorder(self.num_envs) if needs_recorder else None

    def __getattr__(self, name: str) -> Any:
        return VecEnvWrapper.__getattr__(self, name)

    def reset(self) -> VecEnvObs:
        observations: VecEnvObs = get_tracker(self).call(self, "reset", self._reset)
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.array(actions)
        get_tracker(self).call(self, "step_async", self.venv.step_async, actions)

    def step_wait(self) -> VecEnvStepReturn:
        result: VecEnvStepReturn = get_tracker(self).call(self, "step_wait", self._step)
        return result

    def close(self) -> None:
        self._mark_closed()
        super().close()

    def env_is_wrapped(
        self, wrapper_class: type[gym.Wrapper[Any, Any, Any, Any]], indices: VecEnvIndices = None
    ) -> list[bool]:
        """Report a `Monitor` if this writes the episode records, so that SB3 reads them."""
        if wrapper_class is Monitor and self._recorder:
            return [True for _ in self._get_indices(indices)]
        return self.venv.env_is_wrapped(wrapper_class, indices)

    def getattr_recursive(self, name: str) -> Any:
        values = get_setting(self, name)
        return values[0] if values else super().getattr_recursive(name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if get_setting(self.component, attr_name) and not self.venv.has_attr(attr_name):
            return [getattr(self, attr_name) for _ in self._get_indices(indices)]
        return self.venv.get_attr(attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        is_setting = attr_name in get_setting_names(self.component)
        is_env_attribute = is_setting and self.venv.has_attr(attr_name)
        if not is_setting or (is_env_attribute and attr_name not in MUTABLE_SETTING_NAMES):
            self.venv.set_attr(attr_name, value, indices)
        elif is_env_attribute or len({*self._get_indices(indices)}) < self.num_envs:
            raise ValueError(
                f"set_attr({attr_name!r}, indices={indices}) is ambiguous: {attr_name} is a "
                f"setting of {self.component.title}, which all envs share. Assign "
                f"env.{attr_name} to change the setting, or call "
                "env.unwrapped.set_attr to reach the sub-envs."
            )
        else:
            setattr(self, attr_name, value)

    def _reset(self) -> Any:
        self.component.before_reset(self.venv, self._all_envs)
        observations = self.venv.reset()
        self.component.on_episode_start(self._all_envs, self.component.read_batch(observations))
        if self._recorder:
            self._recorder.reset()
        return self._transform_observations(observations)

    def _step(self) -> VecEnvStepReturn:
        observations, task_rewards, dones, infos = self.venv.step_wait()
        infos, is_done = copy_infos(infos), np.asarray(dones, bool)
        # Some VecEnvs omit the terminal observation.
        finished = [env for env in is_done.nonzero()[0].tolist() if _TERMINAL in infos[env]]
        finals = self._process_transitions(
            self._actions,
            infos,
            self.component.read_batch(observations),
            np.array([INTERVENED in info for info in infos]),
            is_done,
            {env: infos[env][_TERMINAL] for env in finished},
        )
        for env, observation in finals.items():
            infos[env][_TERMINAL] = observation
        terminated = is_done & [not info.get("TimeLimit.truncated") for info in infos]
        outcome = StepOutcome(task_rewards, terminated, is_done, np.zeros_like(is_done), infos)
        rewards = self._process_rewards(self.venv, outcome)
        if self.component.modifies_rewards:
            rewards = rewards.astype(np.result_type(task_rewards, np.float32))
        if self._recorder:
            self._recorder.record_step(self._get_task_rewards(outcome), is_done, infos)
        return self._transform_observations(observations), rewards, dones, infos

    def _transform_observations(self, observations: VecEnvObs) -> Any:
        self.reset_infos = vars(self._base_venv).get("reset_infos", self.reset_infos)
        return self.component.transform_observations(observations, self._all_envs)
