"""Train PPO on KeyDoor with and without the bonus, plot the results, then run it on MZR."""

import argparse
from pathlib import Path

import torch
from progress import ProgressCallback, plot_curves
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv

from effectwrap import CausalRepWrapper, ControlledEffectBonus, make
from effectwrap.evaluation import draw_blame
from effectwrap.sb3 import VecControlledEffectBonus


def train_agent(env: VecEnv, progress: ProgressCallback, seed: int) -> PPO:
    model = PPO(
        "MlpPolicy",
        env,
        n_steps=128,
        batch_size=256,
        n_epochs=4,
        ent_coef=0.01,
        seed=seed,
        device="cpu",
    )
    return model.learn(progress.bar.total, progress)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000, help="steps per KeyDoor run")
    parser.add_argument("--atari-steps", type=int, default=1024)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("output"))
    options = parser.parse_args()
    torch.set_num_threads(1)  # these networks are too small to benefit from more threads

    def make_mazes() -> VecEnv:
        return make_vec_env(lambda: make("KeyDoor"), n_envs=8)

    baseline_progress = ProgressCallback("PPO", options.steps)
    train_agent(make_mazes(), baseline_progress, options.seed)
    bonus_progress = ProgressCallback("PPO with the bonus", options.steps)
    bonus_env = VecControlledEffectBonus(make_mazes(), seed=options.seed)
    model = train_agent(bonus_env, bonus_progress, options.seed)

    curves = {progress.label: progress.curve for progress in (bonus_progress, baseline_progress)}
    plot_curves(curves, "KeyDoor", options.output / "learning_curves.png")
    gif_path = options.output / "blame.gif"
    draw_blame(
        bonus_env,
        make("KeyDoor"),
        gif_path,
        policy=lambda observation: model.predict(observation)[0],
    )
    print(f"Wrote {gif_path}")

    env = CausalRepWrapper(ControlledEffectBonus(make("MZR")))
    progress = ProgressCallback("Montezuma's Revenge", options.atari_steps)
    PPO("MultiInputPolicy", env, n_steps=128, n_epochs=2).learn(options.atari_steps, progress)


if __name__ == "__main__":
    main()
