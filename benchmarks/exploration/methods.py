"""The exploration methods, and one training run with any of them."""

import time
from collections.abc import Callable

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from benchmarks.exploration.agents import EpisodeRecorder, build_agent, build_vec_env
from benchmarks.exploration.neighbor_filter import NearestNeighborFilter
from benchmarks.exploration.rlexplore import (
    RLEXPLORE_METHODS,
    RLeXploreCallback,
    RLeXploreObservations,
)
from benchmarks.exploration.tasks import ALL_TASKS, VARIANTS
from benchmarks.runner import Result
from effectwrap import BonusSettings
from effectwrap.core.types import Env
from effectwrap.sb3 import VecControlledEffectBonus

EFFECTWRAP, NO_BONUS = "effectwrap", "none"
BASELINES = ("constant", *RLEXPLORE_METHODS, "CEN-NGU")
METHODS = (EFFECTWRAP, NO_BONUS, *BASELINES)
NO_BLAME = "no-blame"
"""The ablation: effectwrap's bonus with every change blamed."""
RND_WITHOUT_BLAME = "rnd-no-blame"
"""Our wrapper with `novelty="rnd"`."""
ABLATIONS = (NO_BLAME, RND_WITHOUT_BLAME)


class ConstantBonus(VecEnvWrapper):
    """Adds `scale` to every reward."""

    def __init__(self, venv: VecEnv, scale: float) -> None:
        super().__init__(venv)
        self._scale = scale

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, rewards + self._scale, dones, infos


def select_device(agent: str) -> str:
    """Return "cuda" for the CNN if it is available. The other networks gain nothing from it."""
    return "cuda" if agent == "cnn" and torch.cuda.is_available() else "cpu"


def apply_method(
    env: VecEnv,
    make_env: Callable[[], Env],
    agent: str,
    method: str,
    scale: float | None,
    seed: int,
    device: str,
) -> tuple[VecEnv, list[BaseCallback]]:
    """Return the env and callbacks that apply `method`. `make_env` builds the warm-up envs."""
    if method in RLEXPLORE_METHODS:
        warmup_env = RLeXploreObservations(
            build_vec_env(make_env, agent), is_minigrid=agent == "cells"
        )
        is_image = len(warmup_env.observation_space.shape or ()) == 3
        reward_device = select_device("cnn") if is_image else device
        callback = RLeXploreCallback(method, scale or 0, warmup_env, seed, reward_device)
        if method == "NGU":
            _, count_module = callback.reward_module.rewards
            count_module.pseudo_counts = NearestNeighborFilter(count_module)
        return env, [callback]
    settings = BonusSettings(scale=scale, seed=seed, device=device)
    wrappers: dict[str, Callable[[], VecEnv]] = {
        EFFECTWRAP: lambda: VecControlledEffectBonus(env, settings),
        NO_BLAME: lambda: VecControlledEffectBonus(env, settings, blame="none"),
        NO_BONUS: lambda: env,
        "constant": lambda: ConstantBonus(env, scale or 0),
        "CEN-NGU": lambda: VecControlledEffectBonus(env, settings, novelty="latent"),
        RND_WITHOUT_BLAME: lambda: VecControlledEffectBonus(
            env, settings, novelty="rnd", blame="none"
        ),
    }
    return wrappers[method](), []


def measure_learning_curve(
    task: str, method: str, scale: float | None, steps: int, seed: int
) -> Result:
    """Train one agent, and return its learning curve of task return."""
    task_spec = ALL_TASKS[task]
    env, device = build_vec_env(task_spec.make_env, task_spec.agent), select_device(task_spec.agent)
    env, callbacks = apply_method(
        env, task_spec.make_env, task_spec.agent, method, scale, seed, device
    )
    recorder, start = EpisodeRecorder(record_success=task in VARIANTS), time.process_time()
    model = build_agent(task_spec.agent, env, seed, device, task_spec.rollout_steps)
    model.learn(steps, [recorder, *callbacks])
    seconds = round(time.process_time() - start)
    return {"curve": recorder.compute_curve(steps), "cpu_seconds": seconds, "device": device}
