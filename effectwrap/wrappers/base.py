"""The logic that the adapters for all three env APIs share."""

import inspect
from collections.abc import Mapping, Sequence
from functools import wraps
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from effectwrap.checkpoint.files import read_checkpoint
from effectwrap.config.fields import Settings, build_dataclass, expand_keywords
from effectwrap.core.memory import collect_disposable, mark_disposable
from effectwrap.core.transitions import StepOutcome
from effectwrap.core.types import Action, Array, Frames, Infos, Layer, Mask, Observation
from effectwrap.spaces.layout import select_rows
from effectwrap.wrappers.infos import get_applied_actions, get_column, set_column, update_infos
from effectwrap.wrappers.monitors import EXTRINSIC, TOTAL, RewardLog, exclude_bonus_from_monitors
from effectwrap.wrappers.stack.inspection import describe_wrapping, get_single_spaces
from effectwrap.wrappers.stack.persistence import load_state_dicts
from effectwrap.wrappers.stack.settings import (
    SETTING_NAMES,
    get_setting,
    register_settings,
    set_setting,
)
from effectwrap.wrappers.stack.traversal import ComponentHolder, get_children, has_reward_component
from effectwrap.wrappers.stack.validation import validate_inner_env, validate_outer_layers

SettingsSource = Settings | Mapping[str, Any] | None


class BaseWrapper(ComponentHolder):
    """Builds a component, drives its hooks, and exposes its settings as attributes."""

    component_class: ClassVar[Any]
    settings_class: ClassVar[Any] = None
    _reward_logs: list[RewardLog] | None = None
    _has_inner_shaping = False

    def __init_subclass__(cls) -> None:
        """List the settings in the constructor's signature, for `help` and `inspect`."""
        super().__init_subclass__()
        constructor = cls.__init__
        if cls.settings_class and {"settings", "keywords"} <= {*inspect.signature(cls).parameters}:
            register_settings(cls.settings_class)
            expanded = wraps(constructor)(lambda *args, **keywords: constructor(*args, **keywords))
            vars(expanded)["__signature__"] = expand_keywords(constructor, cls.settings_class)
            cls.__init__ = expanded  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        # `step` and `seed` name both a setting and a method, which users may patch.
        is_candidate = name in SETTING_NAMES and not (callable(value) and hasattr(type(self), name))
        if not (is_candidate and "component" in vars(self) and set_setting(self, name, value)):
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if values := get_setting(self, name):
            return values[0]
        return object.__getattribute__(self, name)

    def attach(self, outer_layers: Sequence[Layer]) -> None:
        validate_outer_layers(self.component, outer_layers)
        self.component.on_attach(outer_layers)
        if self.component.modifies_rewards:
            self._has_inner_shaping = has_reward_component(*get_children(self))
            exclude_bonus_from_monitors(outer_layers, self._reward_logs)

    def _initialize(self, env: Any, api: type, settings: SettingsSource, keywords: Any) -> None:
        """Validate `env` and the settings, and build the component."""
        settings = build_dataclass(self.settings_class, settings, **keywords)
        validate_inner_env(env, api, self.component_class)
        self._all_envs = np.arange(1 if api is gym.Env else env.num_envs)
        collect_disposable()
        self.component = self._build_component(env, settings)

    def _build_component(self, env: Layer, settings: Any) -> Any:
        """Build an `OnlineLearner`. Another kind of component overrides this."""
        arguments = *get_single_spaces(env), describe_wrapping(env), len(self._all_envs), settings
        component = self.component_class(*arguments)
        if settings.checkpoint is not None:
            load_state_dicts(component, read_checkpoint(settings.checkpoint))
        return component

    def _mark_closed(self) -> None:
        if self.component.is_learner:
            mark_disposable(self.component)

    def _process_transitions(
        self,
        actions: Action,
        infos: Infos,
        frames: Frames,
        intervened: Mask,
        restarted: Mask,
        final_observations: Mapping[int, Observation],
    ) -> dict[int, Observation]:
        """Pass one step of all envs to the hooks, and return the transformed final observations.

        Where `restarted` is true, `frames` start the next episode, and the true successor is in
        `final_observations` if the env reports it.
        """
        component, envs = self.component, self._all_envs
        if component.reads_applied_actions:
            actions = get_applied_actions(actions, infos)
        if not np.count_nonzero(restarted):
            component.on_transition(envs, actions, frames, intervened)
            return {}
        first_frames, has_successor = select_rows(frames, restarted), ~restarted
        if finished := list(final_observations):
            final_frames = component.read_list(list(final_observations.values()))
            for part, final_part in zip(frames, final_frames, strict=True):
                part[finished] = final_part
            has_successor[finished] = True
        component.on_skipped_step(envs[~has_successor])
        if len(stepped := envs[has_successor]):
            successors = select_rows(frames, stepped)
            component.on_transition(stepped, actions[stepped], successors, intervened[stepped])
        transformed = {
            env: component.transform_observations(observation, env)
            for env, observation in final_observations.items()
        }
        component.on_episode_start(envs[restarted], first_frames)
        return transformed

    def _get_task_rewards(self, outcome: StepOutcome) -> Array:
        """Return the rewards before any of our wrappers changed them."""
        if not self._has_inner_shaping:
            return outcome.rewards
        rewards = get_column(outcome.infos, EXTRINSIC, len(outcome.rewards))
        return np.where(np.isnan(rewards), outcome.rewards, rewards)

    def _process_rewards(self, inner_env: Layer, outcome: StepOutcome) -> Array:
        """Return the agent's rewards for one step of all envs, and add their parts to the infos."""
        component, rewards, infos = self.component, outcome.rewards, outcome.infos
        component.after_step(inner_env, outcome)
        if not component.modifies_rewards:
            return rewards
        total_rewards = component.transform_rewards(outcome)
        set_column(infos, EXTRINSIC, self._get_task_rewards(outcome))
        set_column(infos, TOTAL, total_rewards)
        update_infos(infos, component.get_info, len(total_rewards))
        return total_rewards
