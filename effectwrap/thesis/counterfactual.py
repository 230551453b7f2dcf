"""Counterfactual training (the thesis's Algorithms 6 and 7), as an explicit call."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import VecEnv
from tqdm.auto import tqdm

from effectwrap.causalcf.learner import CFLearner
from effectwrap.causalcf.losses import squared_loss
from effectwrap.causalcf.representation import Representation
from effectwrap.causalcf.segments import Segments
from effectwrap.config.parsing import Integer
from effectwrap.core.types import Array, Env
from effectwrap.deployment.policy import AnyPolicy, build_rollout_policy, takes_representation
from effectwrap.deployment.trained import find_trained_representation, wrap_frozen_representation
from effectwrap.envs.causalworld.actors import load_actor
from effectwrap.envs.causalworld.env import CausalWorld
from effectwrap.interventions.stages import Stage
from effectwrap.interventions.variables import Variable
from effectwrap.training.learner import Losses
from effectwrap.wrappers.curriculum import InterventionCurriculum
from effectwrap.wrappers.stack.persistence import load_state_dicts
from effectwrap.wrappers.stack.traversal import AnyEnv, call_sub_envs, iter_layers

MAX_BYTES = 8 * 2**30


@dataclass(frozen=True)
class Counterfactuals:
    """Pairs of segments that start from the same state, under the same hidden physics."""

    observed: Segments
    """From A to B."""
    altered: Segments
    """From C, which is A after an intervention, to D."""

    def __len__(self) -> int:
        return int(self.observed.mask.shape[1])

    def select_pairs(self, indices: Any) -> tuple[Segments, Segments]:
        """Return the observed and altered segments of the pairs at `indices`."""
        return self.observed.select(indices), self.altered.select(indices)


def collect_counterfactuals(
    env: AnyEnv,
    policy: AnyPolicy | None = None,
    pairs: int = 1000,
    *,
    steps: int = 30,
    hidden: Sequence[str | Variable] | str = "hidden",
    altered: Sequence[str | Variable] | str = "goal",
    space: str = "A",
    seed: int | None = 0,
    progress: bool = True,
) -> Counterfactuals:
    """Roll out pairs of segments on a clone of a CausalWorld task, rewinding within each pair.

    Args:
        env: A stack on a CausalWorld task. It is not stepped.
        policy: An SB3 model or a function. The default is the task's pretrained actor.
        pairs: The number of pairs to roll out.
        steps: The length of a segment.
        hidden: The variables that are sampled for each episode.
        altered: The variables that are resampled after each rewind.
        space: "A" or "B".
        seed: The seed for sampling.
        progress: Whether to show a progress bar.

    Raises:
        TypeError: `env` is not a CausalWorld task.
        ValueError: The pairs would take more than 8 GiB.

    Examples:
        >>> from effectwrap import CausalRepWrapper, make
        >>> env = CausalRepWrapper(make("Pushing"))
        >>> len(collect_counterfactuals(env, pairs=2, steps=3, progress=False))
        2
    """
    pairs, steps = Integer(1)("pairs", pairs), Integer(1)("steps", steps)
    with _clone_task(env) as world:
        size, action_size = len(world.feature_names), gym.spaces.flatdim(world.action_space)
        if pairs > (max_pairs := MAX_BYTES // (8 * (steps + 1) * (size + action_size))):
            raise ValueError(
                f"pairs={pairs:,} would exceed {MAX_BYTES >> 30} GiB. Pass at most {max_pairs:,}."
            )
        if steps > world.episode_steps:
            raise ValueError(f"steps={steps} exceeds the episode length, {world.episode_steps}.")
        policy = load_actor(world.task) if policy is None else policy
        curriculum = InterventionCurriculum(world, [Stage(hidden, space), Stage(altered, space)])
        rollout_env: Env = curriculum
        trained = find_trained_representation(env)
        if trained and takes_representation(policy, world.observation_space):
            rollout_env = wrap_frozen_representation(rollout_env, trained)
        appended = rollout_env is not curriculum
        actor = build_rollout_policy(policy, trained if appended else None, appended=appended)
        rows = []
        for index in tqdm(range(pairs), "Collecting", disable=not progress):
            if index % (world.episode_steps // steps) == 0:
                observation, _ = rollout_env.reset(seed=None if index else seed)
                actor.reset()
            world.mark()
            observation, *first = _record_segment(rollout_env, actor, observation, steps, size)
            world.rewind()
            curriculum.component.intervene(Stage(altered, space))
            observation = np.concatenate([world.observe(), observation[size:]])
            observation, *second = _record_segment(rollout_env, actor, observation, steps, size)
            rows.append((*first, *second))
    arrays = [np.stack(column, 1) for column in zip(*rows, strict=True)]
    mask = np.ones((steps, pairs), bool)
    observed = Segments(arrays[0], arrays[1], mask)
    return Counterfactuals(observed, altered=Segments(arrays[2], arrays[3], mask))


def train_counterfactual(
    env: AnyEnv,
    policy: AnyPolicy | None = None,
    pairs: int = 1000,
    updates: int = 1000,
    *,
    steps: int = 30,
    hidden: Sequence[str | Variable] | str = "hidden",
    altered: Sequence[str | Variable] | str = "goal",
    space: str = "A",
    seed: int | None = None,
    progress: bool = True,
) -> dict[str, float]:
    """Train a representation on fresh counterfactuals, and return its losses.

    This trains a frozen wrapper too, and leaves it frozen.

    Args:
        env: A stack with a representation, on a CausalWorld task. It is not stepped.
        policy: An SB3 model or a function. The default is the task's pretrained actor.
        pairs: The number of pairs of segments to roll out.
        updates: The number of gradient steps.
        steps: The length of a segment.
        hidden: The variables that are sampled for each episode.
        altered: The variables that are resampled after each rewind.
        space: "A" or "B".
        seed: The seed for sampling. The default comes from the wrapper's own generator.
        progress: Whether to show a progress bar.

    Raises:
        TypeError: `env` is not a CausalWorld task.
        ValueError: `env` has no representation.

    Examples:
        >>> from effectwrap import CausalRepWrapper, make
        >>> env = CausalRepWrapper(make("Pushing"))
        >>> sorted(train_counterfactual(env, pairs=2, updates=1, steps=3, progress=False))
        ['rollout', 'stability', 'step']
    """
    updates = Integer(1)("updates", updates)
    component = _clone_representation(env)
    learner = component.learner
    if seed is None:  # so that a second call does not repeat the same episodes
        seed = int(learner.rng.integers(2**31))
    data = collect_counterfactuals(
        env,
        policy,
        pairs,
        steps=steps,
        hidden=hidden,
        altered=altered,
        space=space,
        seed=seed,
        progress=progress,
    )
    label = "Fitting CF_model" if progress else None
    learner.fit(updates, label, 2, partial(_sample_losses, learner, data))
    load_state_dicts(env, {Representation.name: [component.state_dict()]}, [Representation.name])
    return dict(learner.losses)


def predict_counterfactuals(env: AnyEnv, data: Counterfactuals, *, watch: bool = True) -> Array:
    """Forecast the altered segment of each pair, as (steps, pairs, features).

    Args:
        env: A stack with a representation, on a CausalWorld task.
        data: The result of `collect_counterfactuals`.
        watch: If false, use the mean representation instead of the observed segment's.

    Raises:
        ValueError: `env` has no representation.
    """
    learner = _clone_representation(env).learner
    forecasts = []
    for start in range(0, len(data), size := learner.settings.batch_size):
        observed, altered = data.select_pairs(slice(start, start + size))
        representations = learner.infer_causes(observed)
        if not watch:
            representations = np.tile(learner.mean_representation, (len(representations), 1))
        forecasts.append(
            learner.roll_out(altered.truncate(1).to_steps(), altered.actions, representations)
        )
    return np.concatenate(forecasts, 1)


def _record_segment(
    env: Env, actor: Callable[[Array], Array], observation: Array, steps: int, size: int
) -> tuple[Array, Array, Array]:
    """Return the last observation, the first `size` values of each one, and the actions."""
    observations, actions = [observation], []
    for _ in range(steps):
        actions.append(np.clip(actor(observations[-1]), -1, 1))
        observations.append(env.step(actions[-1])[0])
    features = np.array(observations, np.float32)[:, :size]
    return observations[-1], features, np.array(actions, np.float32)


def _sample_losses(learner: CFLearner, data: Counterfactuals) -> Losses:
    indices = learner.rng.integers(len(data), size=2 * learner.settings.batch_size)
    context, target = data.select_pairs(indices)
    if learner.updates % 2:  # either segment is a counterfactual of the other
        context, target = target, context
    return learner.compute_pair_losses(context.concatenate(target), len(target.mask), squared_loss)


def _clone_representation(env: AnyEnv) -> Representation:
    if (trained := find_trained_representation(env)) is None:
        raise ValueError(f"{env} has no representation to train. Wrap it in CausalRepWrapper.")
    with _clone_task(env) as world:
        component = wrap_frozen_representation(world, trained).component
    return component


def _clone_task(env: Any) -> CausalWorld:
    *wrappers, base_env = iter_layers(env)
    for wrapper_type in (gym.ObservationWrapper, gym.ActionWrapper):
        in_sub_envs = isinstance(base_env, VecEnv) and any(base_env.env_is_wrapped(wrapper_type))
        if in_sub_envs or any(isinstance(wrapper, wrapper_type) for wrapper in wrappers):
            raise ValueError(
                f"Counterfactuals run on the unwrapped task, without your {wrapper_type.__name__}. "
                "Pass the CausalRepWrapper, with no such wrapper inside it."
            )
    if isinstance(base_env, VecEnv | VectorEnv):
        base_env = next(iter(call_sub_envs(env, "unwrapped")), base_env)
    if not isinstance(base_env, CausalWorld):
        raise TypeError(
            f"Counterfactuals need a CausalWorld task, which can be rewound, not {base_env}. On "
            "other envs, CausalRepWrapper learns online."
        )
    return deepcopy(base_env)
