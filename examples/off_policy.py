"""Pretrain the representation on random actions, freeze it, and train SAC on it.

Freezing keeps the representation consistent across old and new entries of SAC's replay buffer.
"""

import argparse
from pathlib import Path

import numpy as np
from progress import ProgressCallback, plot_curves
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from tqdm.auto import trange

from effectwrap import InterventionCurriculum, freeze
from effectwrap.sb3 import VecCausalRep

ENV_COUNT = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretraining", type=int, default=30_000, help="number of random steps")
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--output", type=Path, default=Path("output"))
    options = parser.parse_args()

    envs = make_vec_env("Pendulum-v1", ENV_COUNT, seed=0, wrapper_class=InterventionCurriculum)
    env = VecCausalRep(envs)
    env.reset()
    for _ in trange(options.pretraining // ENV_COUNT, desc="Pretraining"):
        env.step(np.array([env.action_space.sample() for _ in range(ENV_COUNT)]))
    freeze(env)

    progress = ProgressCallback("SAC", options.steps)
    model = SAC("MlpPolicy", env, 1e-3, policy_kwargs={"net_arch": [64, 64]}, seed=0)
    model.learn(options.steps, progress)
    plot_curves({"SAC": progress.curve}, "Pendulum", options.output / "off_policy.png")


if __name__ == "__main__":
    main()
