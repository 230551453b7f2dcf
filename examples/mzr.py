"""Search Montezuma's Revenge for rewards, then train PPO from pixels along the best path."""

import argparse
from pathlib import Path

from progress import ProgressCallback, plot_curves
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env

from effectwrap import make, search_states
from effectwrap.sb3 import EffectCallback, VecPathCurriculum


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="MZR")
    parser.add_argument("--search-steps", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=2_000_000)
    parser.add_argument("--envs", type=int, default=16)
    parser.add_argument("--tensorboard", help="TensorBoard log directory")
    parser.add_argument("--output", type=Path, default=Path("output"))
    options = parser.parse_args()

    game = make(options.game, render_mode="rgb_array")
    archive = search_states(game, options.search_steps, save_path=options.output / "mzr_archive")
    archive.plot(options.output / "mzr_search.png")
    archive.save_video(video_path := options.output / "mzr_path.gif")
    print(f"{archive}\nWrote {video_path}")

    envs = make_vec_env(lambda: make(options.game), options.envs, seed=0)
    model = PPO(
        "CnnPolicy",
        VecPathCurriculum(envs, archive),
        learning_rate=3e-4,
        n_steps=128,
        batch_size=min(256, 128 * options.envs),
        n_epochs=4,
        ent_coef=0.01,
        tensorboard_log=options.tensorboard,
        seed=0,
    )
    checkpoints = CheckpointCallback(100_000 // options.envs, str(options.output / "mzr"))
    progress = ProgressCallback(options.game, options.steps)
    model.learn(options.steps, [EffectCallback(), checkpoints, progress])
    plot_curves({"From the true start": progress.curve}, options.game, options.output / "mzr.png")


if __name__ == "__main__":
    main()
