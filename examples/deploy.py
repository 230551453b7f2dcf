"""Train on Pendulum, then run the agent without wrappers: from a single file, and in ONNX."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from progress import ProgressCallback
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from effectwrap import InterventionCurriculum, StandalonePolicy, make
from effectwrap.sb3 import VecCausalRep

TASK = "Pendulum-v1"


class OnnxPolicy:
    """Runs the exported policy with onnxruntime, passing its recurrent state between steps."""

    def __init__(self, path: Path) -> None:
        self.session = onnxruntime.InferenceSession(path)

    def reset(self) -> None:
        self.memory = np.zeros(self.session.get_inputs()[1].shape, np.float32)

    def __call__(self, observation: Any) -> Any:
        inputs = {"observation": np.array([observation], np.float32), "memory": self.memory}
        action, self.memory = self.session.run(["action", "next_memory"], inputs)
        return action[0]


def run_episode(policy: StandalonePolicy | OnnxPolicy) -> float:
    env, episode_return, done = make(TASK), 0.0, False
    observation, _ = env.reset(seed=0)
    policy.reset()
    while not done:
        observation, reward, terminated, truncated, _ = env.step(policy(observation))
        episode_return, done = episode_return + float(reward), terminated or truncated
    return episode_return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--output", type=Path, default=Path("output"))
    options = parser.parse_args()
    policy_path, onnx_path = (
        options.output / "pendulum.safetensors",
        options.output / "pendulum.onnx",
    )

    envs = make_vec_env(TASK, 8, seed=0, wrapper_class=InterventionCurriculum)
    env = VecNormalize(VecCausalRep(envs), gamma=0.9)
    model = PPO("MlpPolicy", env, 1e-3, n_steps=256, batch_size=256, gamma=0.9, seed=0)
    model.learn(options.steps, ProgressCallback(TASK, options.steps))

    policy = StandalonePolicy(model)
    policy.save(policy_path)
    policy.export_onnx(onnx_path)
    print(f"Return from {policy_path}: {run_episode(StandalonePolicy.load(policy_path)):.1f}")
    print(f"Return from {onnx_path}: {run_episode(OnnxPolicy(onnx_path)):.1f}")


if __name__ == "__main__":
    main()
