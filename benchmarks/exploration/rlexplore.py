"""Adapts RLeXplore's intrinsic rewards to SB3.

RLeXplore's example adds the bonus after the advantages are computed, and passes the next episode's
first observation instead of the terminal one. This adapter corrects both.
"""

import time
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from benchmarks.exploration.minigrid_envs import CHANNEL_SIZES
from effectwrap.core.types import Array, Observation

RLEXPLORE_METHODS = ("RND", "ICM", "E3B", "NGU")
_MIN_ATARI_SIDE = 36  # RLeXplore's default encoder fails on smaller images
_OFF_POLICY_SEGMENT_STEPS = 64  # with 4 envs, one batch of 256 and one update, as with PPO


class RLeXploreObservations(VecEnvWrapper):
    """Converts observations for RLeXplore: float32, with images channel-first in [0, 255]."""

    def __init__(self, venv: VecEnv, *, is_minigrid: bool) -> None:
        space = cast(spaces.Box, venv.observation_space)
        shape, self._channel_scales = space.shape, np.ones((), np.float32)
        self._channels_last = len(shape) == 3 and shape[2] < shape[0]
        if self._channels_last:
            shape = (shape[2], *shape[:2])
        if len(shape) == 3:
            max_values = (
                np.array(CHANNEL_SIZES) - 1 if is_minigrid else np.full(shape[0], space.high.max())
            )
            self._channel_scales = (255 / max_values).astype(np.float32)[:, None, None]
        super().__init__(venv, spaces.Box(-np.inf, np.inf, shape))

    def convert_batch(self, observations: Observation) -> Array:
        """Convert a batch from the env, or from SB3, which may already have transposed it."""
        if observations.shape[1:] != self.observation_space.shape:
            observations = observations.transpose(0, 3, 1, 2)
        converted: Array = np.multiply(
            observations, self._channel_scales, dtype=np.float32, order="C"
        )
        return converted

    def reset(self) -> Array:
        return self.convert_batch(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, *rest = self.venv.step_wait()
        return self.convert_batch(observations), *rest  # type: ignore[return-value]


class RLeXploreCallback(BaseCallback):
    """Adds `scale` times an RLeXplore bonus to each segment of stored rewards, before training.

    RND and NGU first take 2,560 random steps in each env of `warmup_env` to fit their
    normalization. These count toward neither the step budget nor `cpu_seconds`.
    """

    def __init__(
        self, name: str, scale: float, warmup_env: RLeXploreObservations, seed: int, device: str
    ) -> None:
        from rllte.xplore import reward

        super().__init__()
        torch.manual_seed(seed)
        warmup_env.seed(seed + warmup_env.num_envs)
        warmup_env.action_space.seed(seed)
        shape = warmup_env.observation_space.shape or ()
        is_small_image = len(shape) == 3 and min(shape[1:]) < _MIN_ATARI_SIDE
        encoder = "espeholt" if is_small_image else "mnih"
        self.reward_module = getattr(reward, name)(warmup_env, device, encoder_model=encoder)
        if name == "NGU":
            self.reward_module.mrs = 5  # NGU's constructor ignores this default
        self.cpu_seconds = 0.0
        self._scale, self._convert_batch, self._device = scale, warmup_env.convert_batch, device
        self._steps: list[dict[str, torch.Tensor]] = []

    def _on_step(self) -> bool:
        start, dones, infos = time.process_time(), self.locals["dones"], self.locals["infos"]
        next_observations = self.locals["new_obs"].copy()
        for env in np.flatnonzero(dones):
            next_observations[env] = infos[env]["terminal_observation"]
        truncated = np.array([info.get("TimeLimit.truncated", False) for info in infos])
        arrays = {
            "observations": self._convert_batch(self.model._last_obs),
            "actions": self.locals["actions"],
            "rewards": self.locals["rewards"],
            "terminateds": dones & ~truncated,
            "truncateds": truncated,
            "next_observations": self._convert_batch(next_observations),
        }
        step = {name: torch.as_tensor(array, device=self._device) for name, array in arrays.items()}
        self.reward_module.watch(**step)
        self._steps.append(step)
        self.cpu_seconds += time.process_time() - start
        return True

    def _on_rollout_end(self) -> None:
        model: Any = self.model
        if isinstance(model, OnPolicyAlgorithm):
            buffer = model.rollout_buffer
            buffer.rewards += self._compute_bonus()
            buffer.compute_returns_and_advantage(self.locals["values"], self.locals["dones"])
        elif len(self._steps) == _OFF_POLICY_SEGMENT_STEPS:
            rows = np.arange(-_OFF_POLICY_SEGMENT_STEPS, 0) + model.replay_buffer.pos
            model.replay_buffer.rewards[rows] += self._compute_bonus()

    def _compute_bonus(self) -> Array:
        start = time.process_time()
        samples = {
            name: torch.stack([step[name] for step in self._steps]) for name in self._steps[0]
        }
        self._steps.clear()
        bonus: Array = self._scale * self.reward_module.compute(samples).cpu().numpy()
        self.cpu_seconds += time.process_time() - start
        if not np.isfinite(bonus).all():
            raise FloatingPointError(
                f"{type(self.reward_module).__name__} returned a non-finite bonus: {bonus}."
            )
        return bonus
