"""The PPO and SAC configurations that all methods use."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor

from benchmarks.exploration.minigrid_envs import CHANNEL_SIZES
from effectwrap.core.types import Env

ENV_COUNT = 8
ROLLOUT_STEPS = 128
BIN_COUNT = 20
_SAC_ENV_COUNT = 4


def build_vec_env(make_env: Callable[[], Env], agent: str) -> VecEnv:
    """Build a monitored VecEnv with the number of envs that `agent` uses."""
    return VecMonitor(DummyVecEnv([make_env] * (_SAC_ENV_COUNT if agent == "sac" else ENV_COUNT)))


def build_agent(
    agent: str, env: VecEnv, seed: int, device: str = "cpu", rollout_steps: int = ROLLOUT_STEPS
) -> PPO | SAC:
    """Build SAC ("sac") or PPO.

    PPO's network is a tanh MLP ("mlp"), a ReLU MLP ("relu"; wider, "rig"), an MLP on one-hot
    MiniGrid cells ("cells"), a `SmallCNN` ("small cnn"), or SB3's CNN in float32 ("cnn") or mixed
    precision ("bfloat16").
    """
    # Argument validation takes 10% of a small PPO's time.
    torch.distributions.Distribution.set_default_validate_args(False)
    policy_kwargs: dict[str, Any] = {"optimizer_kwargs": {"fused": True, "eps": 1e-5}}
    if agent == "sac":
        policy_kwargs["net_arch"] = [64, 64]
        return SAC("MlpPolicy", env, 1e-3, policy_kwargs=policy_kwargs, seed=seed, device=device)
    if agent == "rig":
        policy_kwargs["net_arch"] = [128, 128]
    if agent in ("relu", "rig"):
        policy_kwargs["activation_fn"] = torch.nn.ReLU
    if agent == "bfloat16":
        agent, policy_kwargs["features_extractor_class"] = "cnn", Bfloat16CNN
    if agent == "small cnn":
        policy_kwargs |= {"features_extractor_class": SmallCNN, "net_arch": []}
    if agent == "cells":
        policy_kwargs |= {
            "features_extractor_class": OneHotCellExtractor,
            "normalize_images": False,
        }
    cnn_policy = (
        "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "CnnPolicy"
    )
    return PPO(
        cnn_policy if agent == "cnn" else "MlpPolicy",
        env,
        learning_rate={"cnn": 3e-4, "rig": 7e-4, "small cnn": 7e-4}.get(agent, 1e-3),
        n_steps=rollout_steps,
        batch_size=max(256, rollout_steps),
        n_epochs=4,
        ent_coef=0.01,
        policy_kwargs=policy_kwargs,
        seed=seed,
        device=device,
    )


class SmallCNN(BaseFeaturesExtractor):
    """Two convolutions and a linear layer, at about a tenth of the cost of SB3's CNN."""

    def __init__(self, observation_space: gym.spaces.Box) -> None:
        super().__init__(observation_space, features_dim=256)
        nn = torch.nn
        self.layers = nn.Sequential(
            *(nn.Conv2d(observation_space.shape[0], 16, 4, 2), nn.ReLU()),
            *(nn.Conv2d(16, 16, 3, 2), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(16 * 9 * 9, self.features_dim), nn.ReLU()),
        )

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        features: torch.Tensor = self.layers(
            observations.contiguous(memory_format=torch.channels_last)
        )
        return features


class Bfloat16CNN(NatureCNN):
    """SB3's CNN in mixed precision, which trains three times as fast on recent CPUs."""

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        with torch.autocast(observations.device.type, torch.bfloat16):
            return super().forward(observations).float()


class OneHotCellExtractor(BaseFeaturesExtractor):
    """One-hot encodes MiniGrid's object, color and state channels from channel-first input."""

    def __init__(self, observation_space: gym.spaces.Box) -> None:
        _, height, width = observation_space.shape
        self._cell_count = height * width
        super().__init__(observation_space, sum(CHANNEL_SIZES) * self._cell_count)
        channel_offsets = torch.tensor(np.cumsum(CHANNEL_SIZES) - CHANNEL_SIZES)
        self._offsets = (
            channel_offsets[:, None] * self._cell_count + torch.arange(self._cell_count)
        ).flatten()

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        indices = observations.flatten(1).long() * self._cell_count + self._offsets
        return torch.zeros(len(observations), self.features_dim).scatter_(1, indices, 1.0)


class EpisodeRecorder(BaseCallback):
    """Records each training episode's final timestep, and its task return or success flag."""

    def __init__(self, *, record_success: bool = False) -> None:
        super().__init__()
        self._record_success = record_success
        self.end_steps: list[int] = []
        self.returns: list[float] = []

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "episode" in info:
                self.end_steps.append(self.num_timesteps)
                self.returns.append(
                    float(info["is_success"] if self._record_success else info["episode"]["r"])
                )
        return True

    def compute_curve(self, steps: int) -> list[float]:
        """Return the mean return in `BIN_COUNT` bins of `steps`, filling empty bins forward."""
        episode_counts, _ = np.histogram(self.end_steps, BIN_COUNT, (0, steps))
        return_sums, _ = np.histogram(self.end_steps, BIN_COUNT, (0, steps), weights=self.returns)
        nonempty_bins = np.flatnonzero(episode_counts)
        source_bins = nonempty_bins[
            (np.searchsorted(nonempty_bins, np.arange(BIN_COUNT), "right") - 1).clip(0)
        ]
        return [
            round(float(value), 3)
            for value in return_sums[source_bins] / episode_counts[source_bins]
        ]
