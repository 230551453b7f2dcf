"""Run `reload.py train` to train and save; then `reload.py evaluate`, in a new process."""

import argparse
from pathlib import Path

from progress import ProgressCallback
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from effectwrap import InterventionCurriculum, evaluate_protocols
from effectwrap.evaluation import plot_bars
from effectwrap.sb3 import VecCausalRep

TASK = "CartPole-v1"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["train", "evaluate"])
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--episodes", type=int, default=20, help="episodes per protocol")
    parser.add_argument("--output", type=Path, default=Path("output"))
    options = parser.parse_args()
    model_path = options.output / "cartpole.zip"

    if options.command == "train":
        env = VecCausalRep(make_vec_env(TASK, 8, seed=0, wrapper_class=InterventionCurriculum))
        model = PPO("MlpPolicy", env, n_steps=128, batch_size=256, seed=0, device="cpu")
        model.learn(options.steps, ProgressCallback(TASK, options.steps))
        model.save(model_path)  # includes the representation
        return

    model = PPO.load(model_path, device="cpu")
    scores = evaluate_protocols(model, TASK, episodes=options.episodes)
    print(scores)
    image_path = options.output / "cartpole_protocols.png"
    plot_bars(scores, image_path)
    print(f"Wrote {image_path}")


if __name__ == "__main__":
    main()
