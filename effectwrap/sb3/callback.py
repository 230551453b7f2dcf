"""The SB3 callback that logs the wrappers' state, saves it, and copies it for evaluation."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    CheckpointCallback,
    EvalCallback,
    EventCallback,
)
from stable_baselines3.common.logger import Image, TensorBoardOutputFormat
from stable_baselines3.common.vec_env import VecEnv

from effectwrap.causalcf.representation import Representation
from effectwrap.checkpoint.files import write_checkpoint
from effectwrap.exploration.bonus import INTRINSIC
from effectwrap.exploration.paths.follower import RESTARTED
from effectwrap.sb3.agent_state import unbind_agents
from effectwrap.wrappers.monitors import EXTRINSIC, has_monitor
from effectwrap.wrappers.stack.persistence import get_state_dicts, load_state_dicts
from effectwrap.wrappers.stack.traversal import (
    compute_mean_metrics,
    get_address,
    get_component_names,
    visit,
)

SUFFIX = ".effectwrap.safetensors"
"""Replaces ".zip" in the name of the file that is saved beside a model."""
_EPISODE_WINDOW = 100
_METRICS_INTERVAL = 256  # steps; each query is a round trip to every worker
_IMAGE_INTERVAL = 10_000


class EffectCallback(BaseCallback):
    """Logs under `effectwrap/`, and works with the callbacks that are passed along with it.

    It saves the wrappers' state beside each file of a `CheckpointCallback`, and beside an
    `EvalCallback`'s best model. Before each evaluation it copies that state to the evaluation env,
    and freezes that env.

    Args:
        verbose: As for any SB3 callback.

    Raises:
        ValueError: When training starts, the env has no effectwrap wrapper, or the evaluation env
            does not match it.

    Examples:
        >>> from stable_baselines3 import A2C
        >>> from effectwrap import ControlledEffectBonus, make
        >>> model = A2C("MlpPolicy", ControlledEffectBonus(make("CartPole-v1")))
        >>> "effectwrap/cen_novelty" in model.learn(5, EffectCallback()).logger.name_to_value
        True
    """

    def __init__(self, verbose: int = 0) -> None:
        super().__init__(verbose)
        self._episodes: deque[Any] = deque(maxlen=_EPISODE_WINDOW)
        self._returns = np.zeros((0, 2))
        self._is_monitored = False
        self._patched_callbacks: list[BaseCallback] = []
        self._metrics: dict[str, float] = {}
        self._next_metrics_step = self._next_image_step = 0

    def _on_training_start(self) -> None:
        if not get_component_names(self.training_env):
            raise ValueError("EffectCallback found no effectwrap wrapper. Wrap the training env.")
        if self.locals["reset_num_timesteps"] or len(self._returns) != self.training_env.num_envs:
            self._returns = np.zeros((self.training_env.num_envs, 2))
            self._next_metrics_step = self._next_image_step = 0
        self._is_monitored = has_monitor(self.training_env)
        for callback in _iter_callbacks(self.locals["callback"]):
            if isinstance(callback, CheckpointCallback):
                self._patch_callback(callback, self._run_checkpoint_callback)
            elif isinstance(callback, EvalCallback):
                self._validate_eval_env(callback)
                self._patch_callback(callback, self._run_eval_callback)

    def _on_training_end(self) -> None:
        for callback in self._patched_callbacks:
            vars(callback).pop("on_step", None)
        self._patched_callbacks.clear()

    def _on_step(self) -> bool:
        # ARS gives its callbacks no infos.
        for env, info in enumerate(self.locals.get("infos", ())):
            if INTRINSIC in info:
                self.logger.record_mean("effectwrap/bonus", info[INTRINSIC])
            if INTRINSIC in info and not info.get(RESTARTED):
                self._returns[env] += info[EXTRINSIC], info[INTRINSIC]
                # A monitor may be inside wrappers that clip rewards, or end at a lost life.
                if "episode" in info if self._is_monitored else self.locals["dones"][env]:
                    task_return, bonus_return = self._returns[env]
                    recorded = info["episode"]["r"] if self._is_monitored else task_return
                    self._episodes.append((float(recorded), bonus_return))
                    self._returns[env] = 0
        return True

    def _on_rollout_end(self) -> None:
        has_tensorboard = any(
            isinstance(f, TensorBoardOutputFormat) for f in self.logger.output_formats
        )
        if has_tensorboard and self.num_timesteps >= self._next_image_step:
            self._record_images()
        if self._episodes:
            task_return, bonus_return = np.mean(self._episodes, 0)
            self.logger.record("effectwrap/task_return", task_return)
            self.logger.record("effectwrap/bonus_return", bonus_return)
        if self.num_timesteps >= self._next_metrics_step:
            self._next_metrics_step = self.num_timesteps + _METRICS_INTERVAL
            self._metrics = compute_mean_metrics(self.training_env)
        for key, value in self._metrics.items():
            # The console logger raises if two long keys are equal after truncation.
            excluded_formats = ("stdout", "log") if "/" in key else None
            self.logger.record(f"effectwrap/{key}", value, excluded_formats)

    def _record_images(self) -> None:
        self._next_image_step = self.num_timesteps + _IMAGE_INTERVAL
        images = visit(self.training_env, methodcaller("render_images"))
        for key, image in next(filter(None, images), {}).items():
            excluded_formats = ("stdout", "log", "json", "csv")
            self.logger.record(f"effectwrap/{key}", Image(image, "HWC"), excluded_formats)

    def _patch_callback(self, callback: BaseCallback, step: Callable[[Any], bool]) -> None:
        # Wrapping the callback's own step makes the order of the callbacks irrelevant.
        vars(callback)["on_step"] = partial(step, callback)
        self._patched_callbacks.append(callback)

    def _run_checkpoint_callback(self, callback: CheckpointCallback) -> bool:
        should_continue = type(callback).on_step(callback)
        if callback.n_calls % callback.save_freq == 0:
            stem = f"{callback.name_prefix}_{callback.num_timesteps}_steps"
            self._save_state(Path(callback.save_path, stem + SUFFIX))
        return should_continue

    def _run_eval_callback(self, callback: EvalCallback) -> bool:
        if callback.eval_freq <= 0 or (callback.n_calls + 1) % callback.eval_freq:
            return type(callback).on_step(callback)
        if get_component_names(callback.eval_env):
            self._copy_state_to(callback.eval_env)
            visit(callback.eval_env, setattr, "frozen", True)
        previous_best = callback.best_mean_reward
        should_continue = type(callback).on_step(callback)
        if callback.best_mean_reward > previous_best and callback.best_model_save_path is not None:
            self._save_state(Path(callback.best_model_save_path, "best_model" + SUFFIX))
        return should_continue

    def _validate_eval_env(self, callback: EvalCallback) -> None:
        training, evaluation = self.training_env, callback.eval_env
        if set(visit(training, get_address)) & set(visit(evaluation, get_address)):
            raise ValueError(
                "The evaluation env is the training env, so evaluating would disturb what the "
                "wrappers learn. Build a second env for EvalCallback."
            )
        if Representation.name in set(get_component_names(training)) - set(
            get_component_names(evaluation)
        ):
            raise ValueError(
                "The policy needs the causal representation, and the evaluation env has none. "
                "Give it the same wrappers as the training env."
            )
        self._copy_state_to(evaluation)  # to report a mismatch before training

    def _copy_state_to(self, env: VecEnv) -> None:
        unbind_agents(env)
        load_state_dicts(env, get_state_dicts(self.training_env))
        visit(env, setattr, "source", "agent")

    def _save_state(self, path: Path) -> None:
        write_checkpoint(path, get_state_dicts(self.training_env))


def _iter_callbacks(callback: BaseCallback | None) -> Iterator[BaseCallback]:
    if callback is None:
        return
    yield callback
    if isinstance(callback, CallbackList):
        for child in callback.callbacks:
            yield from _iter_callbacks(child)
    if isinstance(callback, EventCallback):
        yield from _iter_callbacks(callback.callback)
    if isinstance(callback, EvalCallback):
        yield from _iter_callbacks(callback.callback_on_new_best)
