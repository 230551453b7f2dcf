"""Train HalfCheetah with and without randomised physics, and plot each one's robustness."""

import argparse
from functools import partial

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from effectwrap import InterventionCurriculum, Stage, Variable, sweep
from effectwrap.evaluation import plot_sweep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=500_000)
parser.add_argument("--episodes", type=int, default=10, help="episodes per point of the plot")
parser.add_argument("--output", default="output")
options = parser.parse_args()

mass = Variable("mass:torso", a={"loguniform": [0.5, 3]}, b=(3, 6))
pushes = Stage("push", step=(20, 100), repeat=(50, 100), duration=4)
stages_by_label = {"nominal": [Stage("none")], "randomised": [Stage([mass, "friction"]), pushes]}

sweeps = {}
for label, stages in stages_by_label.items():
    wrap_env = partial(InterventionCurriculum, stages=stages)
    env = VecNormalize(make_vec_env("HalfCheetah-v5", 16, seed=0, wrapper_class=wrap_env))
    model = PPO("MlpPolicy", env, n_steps=256, batch_size=256, seed=0, verbose=1)
    model.learn(options.steps, log_interval=20)
    sweeps[label] = sweep(model, "HalfCheetah-v5", mass, episodes=options.episodes)

image_path = f"{options.output}/cheetah_robustness.png"
plot_sweep(sweeps, image_path)
print(f"Wrote {image_path}")
