"""An SB3 agent that starts as one of CausalWorld's actors."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from effectwrap.envs.causalworld.actors import Actor, load_actor
from effectwrap.wrappers.stack.inspection import describe_wrapping

_FINE_TUNING = {"learning_rate": 5e-5, "n_steps": 1024, "batch_size": 512, "n_epochs": 4}


def warm_start(env: Any, actor: Actor | str, **options: Any) -> PPO:
    """Build an SB3 PPO with the weights of one of CausalWorld's actors.

    Args:
        env: The actor's task. An appended representation starts with weights of zero.
        actor: The result of `load_actor`, or the name of its task.
        **options: Passed to PPO. The default learning rate is low, to preserve the actor's skill.

    Raises:
        ValueError: The observations are not the task's, or are normalised.

    Examples:
        >>> from effectwrap import make
        >>> warm_start(make("Pushing"), "Pushing").learning_rate
        5e-05
    """
    actor = actor if isinstance(actor, Actor) else load_actor(actor)
    space, expected_size = env.observation_space, actor.input_size + describe_wrapping(env).tail
    if not isinstance(space, spaces.Box) or space.shape != (expected_size,):
        raise ValueError(
            f"The {actor.task} actor needs its task's {actor.input_size} values, with or without a "
            f"representation, not {space}. Build the env on make({actor.task!r})."
        )
    if getattr(unwrap_vec_normalize(env), "norm_obs", False):
        raise ValueError("An actor needs unnormalised observations. Pass norm_obs=False.")
    architecture = {
        "net_arch": [len(layer.bias) for layer in actor.hidden],
        "activation_fn": torch.nn.Tanh,
    }
    policy_kwargs = options.pop("policy_kwargs", {}) | architecture
    options = _FINE_TUNING | options
    model = PPO("MlpPolicy", env, policy_kwargs=policy_kwargs, **options)
    policy: Any = model.policy
    trunks = policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net
    targets = [*trunks[0][::2], *trunks[1][::2], policy.action_net, policy.value_net]
    sources = [*actor.hidden, *actor.hidden, actor.action, actor.value]
    with torch.no_grad():
        for linear, (weight, bias) in zip(targets, sources, strict=True):
            linear.weight.zero_()[:, : len(weight)] = torch.tensor(weight.T)
            linear.bias.copy_(torch.tensor(bias))
        policy.log_std.copy_(torch.tensor(actor.log_std))
    return model
