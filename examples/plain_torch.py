"""A policy gradient in plain PyTorch over a Gymnasium vector env, with no SB3 agent."""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from progress import plot_curves
from torch import nn
from tqdm.auto import trange

from effectwrap import InterventionCurriculum, vector

ENV_COUNT, ROLLOUT_STEPS, DISCOUNT = 16, 64, 0.98


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--output", type=Path, default=Path("output"))
    options = parser.parse_args()
    torch.manual_seed(0)

    envs = gym.make_vec(
        "CartPole-v1",
        ENV_COUNT,
        vectorization_mode="sync",
        vector_kwargs={"autoreset_mode": "SameStep"},
        wrappers=[InterventionCurriculum],
    )
    recorder = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    env = vector.CausalRepWrapper(vector.ControlledEffectBonus(recorder))
    observations, _ = env.reset(seed=0)
    policy = nn.Sequential(nn.Linear(observations.shape[1], 64), nn.ReLU(), nn.Linear(64, 2))
    optimizer, curve = torch.optim.Adam(policy.parameters(), 1e-2), []

    for update in trange(options.steps // (ENV_COUNT * ROLLOUT_STEPS), desc="Updates"):
        log_probs, transitions = [], []
        for _ in range(ROLLOUT_STEPS):
            distribution = torch.distributions.Categorical(
                logits=policy(torch.tensor(observations))
            )
            log_probs.append(distribution.log_prob(actions := distribution.sample()))
            observations, rewards, terminated, truncated, _ = env.step(actions.numpy())
            transitions.append((rewards, terminated | truncated))
        returns = [np.zeros(ENV_COUNT)]
        for rewards, dones in reversed(transitions):
            returns.insert(0, rewards + DISCOUNT * returns[0] * ~dones)
        advantages = torch.tensor(np.array(returns[:-1]))
        advantages = (advantages - advantages.mean(1, keepdim=True)) / advantages.std()
        optimizer.zero_grad()
        (-advantages * torch.stack(log_probs)).mean().backward()
        optimizer.step()
        curve.append(
            ((update + 1) * ENV_COUNT * ROLLOUT_STEPS, float(np.mean(recorder.return_queue)))
        )

    print(f"The mean return went from {curve[0][1]:.0f} to {curve[-1][1]:.0f}")
    plot_curves({"REINFORCE": curve}, "CartPole", options.output / "plain_torch.png")


if __name__ == "__main__":
    main()
