"""Keeps the bonus, and restarted episodes, out of what monitors record."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from effectwrap.core.types import Action, Array, Info, Layer, Mask
from effectwrap.exploration.paths.follower import RESTARTED
from effectwrap.wrappers.infos import copy_infos, get_column
from effectwrap.wrappers.stack.traversal import call_sub_envs, iter_layers

EXTRINSIC, TOTAL = "extrinsic_reward", "total_reward"
MONITORS = (
    Monitor,
    VecMonitor,
    wrappers.RecordEpisodeStatistics,
    wrappers.vector.RecordEpisodeStatistics,
)
_REWARD_WRAPPERS = (gym.RewardWrapper, gym.vector.VectorRewardWrapper)
RewardLog = list[tuple[float, float]]
"""The task's reward and the total reward, for each step of a single env."""


def has_monitor(env: Layer) -> bool:
    """Return whether any layer in this stack writes `info["episode"]`."""
    if any(isinstance(layer, MONITORS) for layer in iter_layers(env)):
        return True
    # This attribute identifies a Monitor or a RecordEpisodeStatistics in a sub-env.
    return bool(call_sub_envs(env, "episode_lengths"))


def is_reward_normalizer(layer: Layer) -> bool:
    """Return whether `layer` rescales rewards for the optimizer, which is not part of the task."""
    if isinstance(layer, VecNormalize):
        return layer.norm_reward
    return isinstance(layer, wrappers.NormalizeReward | wrappers.vector.NormalizeReward)


class EpisodeRecorder:
    """Writes `info["episode"]` as a monitor would, for a stack that has none."""

    def __init__(self, num_envs: int) -> None:
        self._returns, self._lengths = np.zeros(num_envs), np.zeros(num_envs, int)
        self._start_time = time.time()

    def reset(self) -> None:
        """Start an episode in every env."""
        self._returns[:] = self._lengths[:] = 0

    def record_step(self, task_rewards: Array, dones: Mask, infos: list[Info]) -> None:
        """Count one step of every env, and write the record of each episode that it ends."""
        self._returns += task_rewards
        self._lengths += 1
        for env in dones.nonzero()[0].tolist():
            record = {"r": round(float(self._returns[env]), 6), "l": int(self._lengths[env])}
            elapsed_time = round(time.time() - self._start_time, 6)
            if not infos[env].get(RESTARTED):
                infos[env].setdefault("episode", record | {"t": elapsed_time})
            self._returns[env] = self._lengths[env] = 0


def exclude_bonus_from_monitors(outer_layers: Sequence[Any], logs: list[RewardLog] | None) -> None:
    """Patch each monitor in `outer_layers`, innermost first, to count only the task's reward.

    SB3 adds monitors outermost by itself. Each still returns the total reward to the agent.
    A single-env bonus appends its rewards to every log in `logs`.
    """
    for index, monitor in enumerate(outer_layers):
        method_name = "step_wait" if isinstance(monitor, VecEnv) else "step"
        if isinstance(monitor, MONITORS) and method_name not in vars(monitor):
            patch = _MonitorPatch(monitor, tuple(outer_layers[:index]), logs)
            vars(monitor)[method_name] = patch


@contextmanager
def bypass_monitors(monitors: Sequence[Any]) -> Iterator[None]:
    """Make a single env's `monitors`, outermost first, pass steps through uncounted."""
    originals = [vars(monitor).pop("step", None) for monitor in monitors]
    for monitor in reversed(monitors):
        monitor.step = monitor.env.step
    try:
        yield
    finally:
        for monitor, original in zip(monitors, originals, strict=True):
            del monitor.step
            vars(monitor).update({"step": original} if original else {})


@dataclass(frozen=True, eq=False)
class _MonitorPatch:
    """Steps the monitor's inner env, and then replays that step with the task's reward."""

    monitor: Any
    intermediate_layers: tuple[Any, ...]
    logs: list[RewardLog] | None

    def __call__(self, *args: Action, **keywords: Action) -> tuple[Any, ...]:
        monitor, actions = self.monitor, (*args, *keywords.values())
        inner_name, method_name = ("env", "step") if actions else ("venv", "step_wait")
        is_vector = isinstance(monitor, VecEnv | VectorEnv)
        step = self._step_vector if is_vector else self._step_single
        (observation, reward, *flags, info), task_reward = step(*actions)
        is_restarted = get_column(info if is_vector else [info], RESTARTED, np.size(reward)) == 1
        if not is_vector and is_restarted.item():
            return observation, reward, *flags, info
        counted_flags = [flag & ~is_restarted for flag in flags] if is_restarted.any() else flags
        if key := vars(monitor).get("_stats_key"):  # Gymnasium refuses to overwrite a record
            info = copy_infos(info)
            info.pop(key, None), info.pop(f"_{key}", None)
        inner_env = getattr(monitor, inner_name)
        replay = _StepReplay(inner_env, (observation, task_reward, *counted_flags, info))
        setattr(monitor, inner_name, replay)
        try:
            observation, *_, info = getattr(type(monitor), method_name)(monitor, *actions)
        finally:
            setattr(monitor, inner_name, inner_env)
        if is_restarted.any():
            monitor.episode_returns[is_restarted] = monitor.episode_lengths[is_restarted] = 0
            if isinstance(monitor, VectorEnv):  # so that it skips a step that only resets
                vars(monitor)["prev_dones"] = np.logical_or(*flags)
        return observation, reward, *flags, info

    def _step_single(self, action: Action) -> tuple[Any, Any]:
        """Return the result and the task's reward. Intermediate layers may repeat the action."""
        assert self.logs is not None
        self.logs.append(log := RewardLog())
        try:
            result = self.monitor.env.step(action)
        finally:
            self.logs.pop()
        if not log:  # an intermediate Autoreset used this step for a reset
            return result, result[1]
        if len(log) > 1 and any(map(self._get_transform, self.intermediate_layers)):
            raise self._create_error()  # it may apply to each reward, or to their sum
        task_reward, total_reward = map(sum, zip(*log, strict=True))
        return result, float(self._transform_task_reward(result[1], task_reward, total_reward))

    def _step_vector(self, *actions: Action) -> tuple[Any, Any]:
        """As `_step_single`. The bonus may be in other processes, so this reads its infos."""
        monitor = self.monitor
        result = monitor.env.step(*actions) if actions else monitor.venv.step_wait()
        task, total = (get_column(result[-1], key, monitor.num_envs) for key in (EXTRINSIC, TOTAL))
        transformed = self._transform_task_reward(result[1], task, total)
        return result, np.where(np.isnan(task), result[1], transformed)

    def _transform_task_reward(self, received: Any, task: Any, total: Any) -> Any:
        """Apply the intermediate transforms to `task`, if they turn `total` into `received`."""
        has_normalizer = any(map(is_reward_normalizer, self.intermediate_layers))
        for layer in self.intermediate_layers:
            if is_reward_normalizer(layer):
                return task
            if transform := self._get_transform(layer):
                task, total = transform(task), transform(total)
            elif has_normalizer and isinstance(layer, _REWARD_WRAPPERS):
                raise self._create_error()  # normalization would hide it from the check below
        tolerance = 1e-5 * abs(received) + 1e-8 * (1 + abs(task))  # a VecEnv rounds to float32
        if np.any(abs(received - total) > tolerance):
            raise self._create_error()
        return task

    def _get_transform(self, layer: Layer) -> Callable[[Any], Any] | None:
        """Return the reward function of `layer`, if it is known to be stateless."""
        if isinstance(layer, wrappers.TransformReward):
            is_single = isinstance(self.monitor, gym.Env)
            return layer.reward if is_single else np.vectorize(layer.reward, [float])
        vector = wrappers.vector
        if isinstance(layer, vector.TransformReward | vector.VectorizeTransformReward):
            return lambda rewards: layer.rewards(rewards.copy())
        return None

    def _create_error(self) -> ValueError:
        name = type(self.monitor).__name__
        return ValueError(
            f"A wrapper between ControlledEffectBonus and a {name} changes rewards, so the {name} "
            f"cannot tell the task's return from the bonus. Put that wrapper, or the {name}, "
            "inside the bonus. SB3 adds no outer Monitor if it finds an inner one."
        )


class _StepReplay:
    """Replaces a monitor's inner env for one call, and returns a step that was already taken."""

    def __init__(self, env: Layer, result: tuple[Any, ...]) -> None:
        self._env, self._result = env, result

    def step(self, *_: object) -> tuple[Any, ...]:
        return self._result

    step_wait = step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)
