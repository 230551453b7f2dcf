"""Evaluates a trained agent, frozen, in spaces A and B and under a mid-episode change."""

from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.intervals import is_significantly_greater
from benchmarks.runner import EVALUATION_SEED_OFFSET, Result
from effectwrap import Stage, freeze


def evaluate_in_spaces(
    model: BaseAlgorithm, episodes: int, seed: int, change_step: int = 0
) -> Result:
    """Return a deterministic policy's mean return per case. `seed` fixes the interventions."""
    env: Any = model.get_env()
    freeze(env)
    if normalizer := model.get_vec_normalize_env():
        normalizer.training = False
    returns = {}
    cases = {space: [Stage(space=space)] for space in "AB"}
    if change_step:
        cases["changed"] = [Stage(), Stage(step=change_step)]
    for name, stages in cases.items():
        env.env_method("set_stages", stages)
        env.seed(EVALUATION_SEED_OFFSET + env.num_envs * seed)
        returns[name] = round(float(np.mean(evaluate_policy(model, env, episodes)[0])), 1)
    return returns


def format_gap_closed(returns: list[float], blind: list[float], oracle: list[float]) -> str:
    """Format the fraction of the blind-to-oracle gap closed; "" unless that gap is significant."""
    if not (blind and oracle and is_significantly_greater(oracle, blind)):
        return ""
    return f"{(np.mean(returns) - np.mean(blind)) / (np.mean(oracle) - np.mean(blind)):.0%}"
