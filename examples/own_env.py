"""Train on a custom env with custom variables, probe the representation, and run `what_if`."""

import argparse
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from progress import ProgressCallback
from stable_baselines3 import PPO

from effectwrap import AdaptiveCurriculum, CausalRepWrapper, Variable
from effectwrap.evaluation import probe_variables, what_if


class Puck(gym.Env[Any, Any]):
    """Push a puck to the origin. Its mass and the table's slope are hidden."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    mass, slope = 1.0, 0.0
    causal_variables = (
        Variable("mass", a=(0.5, 1.5), b=(1.5, 2)),
        Variable("slope", a=(-0.3, 0.3), b=(0.3, 0.45)),
    )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.velocity = self.np_random.uniform(-1, 1), 0.0
        return np.array([self.position, self.velocity], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.velocity = 0.9 * self.velocity + 0.2 * (float(action[0]) / self.mass + self.slope)
        self.position += 0.2 * self.velocity
        observation = np.array([self.position, self.velocity], np.float32)
        return observation, -abs(self.position), False, False, {}


def make_env() -> gym.Env[Any, Any]:
    return gym.wrappers.TimeLimit(Puck(), 40)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--episodes", type=int, default=200, help="number of probe episodes")
    parser.add_argument("--output", type=Path, default=Path("output"))
    options = parser.parse_args()

    env = CausalRepWrapper(AdaptiveCurriculum(make_env()))
    model = PPO("MlpPolicy", env, n_steps=256, seed=0, device="cpu")
    model.learn(options.steps, ProgressCallback("Puck", options.steps))

    report = probe_variables(make_env, model, steps=(1, 3, 10, 30), episodes=options.episodes)
    print(report)
    report.plot(options.output / "puck_probe.png")
    action_sequences = {"left": [[-1.0]] * 8, "nothing": [[0.0]] * 8, "right": [[1.0]] * 8}
    forecasts = what_if(make_env, action_sequences, past=[[1.0], [-1.0]] * 4, trained=env)
    forecasts.plot(options.output / "puck_what_if.png")
    print(f"Wrote the plots to {options.output}")


if __name__ == "__main__":
    main()
