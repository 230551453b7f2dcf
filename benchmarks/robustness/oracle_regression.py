"""Supervised regression from raw transitions to the true variables: the probes' upper bound."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from effectwrap.core.types import Env

UPDATE_COUNT, _BATCH_SIZE, _WIDTH, _STEPS_PER_SAMPLE = 3000, 32, 128, 24


def compute_oracle_r2(
    env: Env, steps: int, episodes: int, window: int, seed: int
) -> dict[str, float]:
    """Train on `steps` random steps, and score on the first `window` steps of new episodes."""
    env.reset(seed=seed)
    env.action_space.seed(seed)
    torch.manual_seed(seed)
    rollouts = [_collect_episode(env, window)]
    while sum(len(rows) for rows, _ in rollouts) < steps:
        rollouts.append(_collect_episode(env, window))
    train_count, names = len(rollouts), list(rollouts[0][1])
    rollouts += [_collect_episode(env, window) for _ in range(episodes)]
    rows = nn.utils.rnn.pad_sequence([rows for rows, _ in rollouts], batch_first=True)
    lengths = torch.tensor([len(rows) for rows, _ in rollouts])[:, None]
    valid_mask = torch.arange(rows.shape[1]) < lengths
    rows = (rows - rows[valid_mask].mean(0)) / (rows[valid_mask].std(0) + 1e-9)
    targets = torch.tensor([[values[name] for name in names] for _, values in rollouts])
    targets = (targets - targets.mean(0)) / targets.std(0)

    network = _MeanPoolingRegressor(rows.shape[-1], len(names))
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, UPDATE_COUNT)
    for _ in range(UPDATE_COUNT):
        batch = torch.randint(train_count, (_BATCH_SIZE,))
        # Dropping random steps prevents the network from memorizing training episodes.
        keep_probability = (_STEPS_PER_SAMPLE / lengths[batch]).clip(max=0.8)
        keep_mask = torch.rand(_BATCH_SIZE, rows.shape[1]) < keep_probability
        predictions = network(rows[batch], valid_mask[batch] & keep_mask)
        optimizer.zero_grad()
        (predictions - targets[batch]).square().mean().backward()
        optimizer.step()
        schedule.step()
    predictions = network(rows[train_count:], valid_mask[train_count:])
    errors = (predictions - targets[train_count:]).square().mean(0)
    return dict(zip(names, (1 - errors / targets[train_count:].var(0)).tolist(), strict=True))


class _MeanPoolingRegressor(nn.Module):
    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        layers = [
            (nn.Linear(size, _WIDTH), nn.SiLU()) for size in (input_size, _WIDTH, _WIDTH, _WIDTH)
        ]
        self.step_encoder = nn.Sequential(*(layer for pair in layers[:-1] for layer in pair))
        self.head = nn.Sequential(*layers[-1], nn.Linear(_WIDTH, output_size))

    def forward(self, rows: Tensor, keep_mask: Tensor) -> Any:
        total = torch.zeros(len(rows), _WIDTH).index_add(
            0, keep_mask.nonzero()[:, 0], self.step_encoder(rows[keep_mask])
        )
        return self.head(total / keep_mask.sum(1, keepdim=True).clip(min=1))


def _collect_episode(env: Env, window: int) -> tuple[Tensor, dict[str, float]]:
    """Return one (state, action, state change) row per step, and the true variable values."""
    (observation, info), rows = env.reset(), []
    for _ in range(window):
        action = env.action_space.sample()
        next_observation, _, terminated, truncated, _ = env.step(action)
        rows.append(np.hstack([observation, action, next_observation - observation]))
        observation = next_observation
        if terminated or truncated:
            break
    return torch.tensor(np.array(rows, np.float32)), info["intervention"]
