"""The adapter for a single Gymnasium env, which it treats as a batch of one."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs
from gymnasium.wrappers import Autoreset

from effectwrap.config.fields import as_dict
from effectwrap.core.transitions import StepOutcome
from effectwrap.core.types import Action, Env, Info, Layer, Observation, Step
from effectwrap.interventions.joint import INTERVENED
from effectwrap.wrappers.base import BaseWrapper, SettingsSource
from effectwrap.wrappers.monitors import EpisodeRecorder, has_monitor
from effectwrap.wrappers.stack.tracker import get_tracker, track_vector_env
from effectwrap.wrappers.stack.traversal import iter_layers


class EnvAdapter(BaseWrapper, gym.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Drives a component from a Gymnasium env."""

    is_intervened = False
    """Set by an outer curriculum: something other than the action changes the next step."""
    _next_step_resets = _writes_records = False

    def __init__(self, env: Env, settings: SettingsSource = None, **keywords: Any) -> None:
        self._initialize(env, gym.Env, settings, keywords)
        RecordConstructorArgs.__init__(self, **as_dict(self.component.settings))
        gym.Wrapper.__init__(self, env)
        if self.component.modifies_observations:
            self.observation_space = self.component.observation_space
        self._has_autoreset = any(isinstance(layer, Autoreset) for layer in iter_layers(env))
        self._recorder, self._reward_logs = EpisodeRecorder(1), []

    @property
    def render_mode(self) -> Any:  # type: ignore[override]
        return track_vector_env(self.env.render_mode)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, Info]:
        observation, info = get_tracker(self).call(self, "reset", self._reset, seed, options)
        return observation, info

    def step(self, action: Action) -> Step:
        result: Step = get_tracker(self).call(self, "step", self._step, action)
        return result

    def close(self) -> None:
        self._mark_closed()
        super().close()

    def attach(self, outer_layers: Sequence[Layer]) -> None:
        super().attach(outer_layers)
        # Another library's outer wrapper may be a monitor, or may truncate episodes.
        self._writes_records = self.component.modifies_rewards and not (
            any(isinstance(x, gym.Wrapper) and not isinstance(x, BaseWrapper) for x in outer_layers)
            or has_monitor(self.env)
        )

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Observation, Info]:
        component = self.component
        component.before_reset(self.env, self._all_envs)
        observation, info = self.env.reset(seed=seed, options=options)
        self.is_intervened = self._next_step_resets = False
        self._recorder.reset()
        component.on_episode_start(self._all_envs, component.read_list([observation]))
        return component.transform_observations(observation, 0), info

    def _step(self, action: Action) -> Step:
        # An inner layer may modify its action in place.
        inner_action = action.copy() if isinstance(action, np.ndarray) else action
        observation, reward, terminated, truncated, info = self.env.step(inner_action)
        component, is_done, is_reset = (
            self.component,
            terminated or truncated,
            self._next_step_resets,
        )
        intervened, restarted, terminations, dones = np.array(
            [[self.is_intervened or INTERVENED in info], [is_reset], [terminated], [is_done]], bool
        )
        frames = component.read_list([observation])
        self._process_transitions([action], [info], frames, intervened, restarted, {})
        vars(self).update(is_intervened=False, _next_step_resets=self._has_autoreset and is_done)
        task_rewards, infos = np.array([float(reward)]), [dict(info)]
        outcome = StepOutcome(task_rewards, terminations, dones, restarted, infos)
        total_rewards = self._process_rewards(self.env, outcome)
        if component.modifies_rewards:
            reward, task_rewards = total_rewards.item(), self._get_task_rewards(outcome)
            for log in self._reward_logs or ():
                log.append((task_rewards.item(), reward))
            if self._writes_records and not is_reset:
                self._recorder.record_step(task_rewards, dones, infos)
        observation = component.transform_observations(observation, 0)
        return observation, reward, terminated, truncated, infos[0]
