"""The recipe's budgets and hyperparameters: the thesis's, and cheaper ones for a CPU."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from stable_baselines3 import SAC
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

_MIN_OBSERVATION_STD = 0.1  # limits the gain on features that were constant in training
TABLE_3_2: dict[str, Any] = {
    "gamma": 0.95,
    "tau": 1e-3,
    "ent_coef": 1e-3,
    "target_entropy": "auto",
    "learning_rate": 1e-4,
    "buffer_size": 1_000_000,
    "learning_starts": 1000,
    "batch_size": 256,
    "policy_kwargs": {"net_arch": [256, 256]},
}


@dataclass(frozen=True)
class Preset:
    """A budget, SAC's settings, and the task's options. docs/causalcf.md gives the reasons."""

    steps: int
    period: int
    refresh_from: int
    sac_options: dict[str, Any]
    env_count: int = 1
    normalizes_observations: bool = False
    anneals_learning_rate: bool = False
    """The learning rate falls by an equal amount at each checkpoint."""
    task_options: dict[str, Any] = field(default_factory=dict)
    """Env options that change observations or actions, so evaluation needs them too."""
    training_options: dict[str, Any] = field(default_factory=dict)
    options_by_task: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Further env options for training, which override `training_options`."""

    def apply_normalization(self, env: VecEnv) -> VecEnv:
        """Return `env`, inside a `VecNormalize` if this preset has one."""
        if not self.normalizes_observations:
            return env
        return VecNormalize(env, norm_reward=False, epsilon=_MIN_OBSERVATION_STD**2)

    def create_agent(self, env: VecEnv, steps: int, seed: int) -> SAC:
        """Create a SAC whose replay buffer is no larger than a run of `steps` needs."""
        options = deepcopy(self.sac_options)
        options["buffer_size"] = min(options["buffer_size"], steps + self.env_count)
        return SAC("MlpPolicy", env, seed=seed, **options)


PRESETS = {
    "thesis": Preset(7_000_000, 500_000, 1_500_000, TABLE_3_2),
    "cpu": Preset(
        1_000_000,
        100_000,
        200_000,
        sac_options={
            **TABLE_3_2,
            "tau": 0.02,
            "ent_coef": "auto_0.02",
            "learning_rate": 1e-3,
            "learning_starts": 3000,
            "gradient_steps": 4,
            "policy_kwargs": {"net_arch": [128, 128], "optimizer_kwargs": {"fused": True}},
        },
        env_count=16,
        normalizes_observations=True,
        anneals_learning_rate=True,
        task_options={
            "skip_frame": 12,
            "shows_time": False,
            "joint_step": 0.2,
            "relative_positions": True,
        },
        training_options={"episode_steps": 80},
        options_by_task={
            "Pushing": {"dense_reward_weights": (400, 1000, 0), "fractional_reward_weight": 5},
            # A larger weight on centering teaches the fingers not to touch the block.
            "Picking": {
                "dense_reward_weights": (4000, 0, 250, 0, 1500, 0, 0, 0),
                "fractional_reward_weight": 10,
                "episode_steps": 40,
            },
            "Stacking2": {
                "dense_reward_weights": (400, 1000, 1000, 500, 0),
                "fractional_reward_weight": 5,
            },
        },
    ),
}
