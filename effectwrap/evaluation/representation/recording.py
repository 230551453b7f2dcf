"""Records episodes with known variables, and replays them through an encoder."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from effectwrap.causalcf.episode_state import EpisodeState
from effectwrap.causalcf.learner import CFLearner
from effectwrap.causalcf.representation import Representation
from effectwrap.causalcf.segments import Segments
from effectwrap.core.transitions import APPLIED_ACTION
from effectwrap.core.types import Array, Env
from effectwrap.deployment.policy import AnyPolicy, RolloutPolicy, build_rollout_policy
from effectwrap.deployment.trained import TrainedRepresentation
from effectwrap.evaluation.rollouts import derive_episode_seed
from effectwrap.evaluation.task_copies import TaskCopier, get_wrapper
from effectwrap.interventions.joint import INTERVENED, INTERVENTION_KEY
from effectwrap.interventions.stages import Stage
from effectwrap.wrappers.curriculum import InterventionCurriculum
from effectwrap.wrappers.single import CausalRepWrapper

MAX_RECORDED_BYTES = 2 * 2**30


class Recording(NamedTuple):
    """The first steps of several episodes."""

    representation: Representation
    segments: Segments
    values: dict[str, Array]
    """The (episodes, ...) values of each numeric variable that varies."""


def record_episodes(
    copier: TaskCopier,
    policy: AnyPolicy | None,
    trained: TrainedRepresentation | None,
    space: str,
    shape: tuple[int, int],
    seed: int,
    progress: bool,
) -> Recording:
    """Record (steps, episodes) of `shape`, sampling the variables from `space` at each reset."""
    with closing(copier.create_frozen_env(trained)) as env:
        get_wrapper(env, InterventionCurriculum).set_stages(Stage(copier.declarations, space))
        component = get_wrapper(env, CausalRepWrapper).component
        component.get_episode_state()
        if policy is None:  # random actions need no online inference, and batches are faster
            component.episode_state, policy = None, lambda _: env.action_space.sample()
        agent = build_rollout_policy(policy, trained, appended=True)
        segments, interventions = _roll_out(env, agent, *shape, seed, progress)
    columns = {name: np.array([each[name] for each in interventions]) for name in interventions[0]}
    values = {k: x for k, x in columns.items() if x.dtype.kind in "fiub" and (x != x[0]).any()}
    if not values:
        raise ValueError("No variable varied between episodes. Pass variables that have a range.")
    return Recording(component, segments, values)


def replay_episodes(learner: CFLearner, segments: Segments) -> Iterator[EpisodeState]:
    """Yield one state with a row for each episode, after each step."""
    rows = np.arange(segments.mask.shape[1])
    state = EpisodeState(learner, len(rows))
    state.features[:] = segments.features[0]
    for is_active, actions, after in zip(
        segments.mask, segments.actions, segments.features[1:], strict=True
    ):
        state.update(rows[is_active], actions[is_active], after[is_active])
        state.features[:] = after
        yield state


def _roll_out(
    env: Env, policy: RolloutPolicy, steps: int, episodes: int, seed: int, progress: bool
) -> tuple[Segments, list[dict[str, Any]]]:
    component = get_wrapper(env, CausalRepWrapper).component
    adapter, action_encoder = component.learner.adapter, component.action_encoder
    if 8 * steps * episodes * (adapter.size + action_encoder.size) > MAX_RECORDED_BYTES:
        raise ValueError(f"episodes={episodes} of steps={steps} exceed 2 GiB. Reduce either.")
    segments = Segments(
        np.zeros((steps + 1, episodes, adapter.size), adapter.dtype),
        np.zeros((steps, episodes, action_encoder.size), np.float32),
        np.zeros((steps, episodes), bool),
    )
    env.action_space.seed(seed)
    interventions = []
    for episode in tqdm(range(episodes), "Recording", disable=not progress):
        observation, info = env.reset(seed=derive_episode_seed(seed, episode))
        policy.reset()
        interventions.append(info[INTERVENTION_KEY])
        segments.features[0, episode] = component.extract_features(0)
        for step in range(steps):
            action = policy(observation, info.get(APPLIED_ACTION))
            observation, _, terminated, truncated, info = env.step(action)
            segments.features[step + 1, episode] = component.extract_features(0)
            action = info.get(APPLIED_ACTION, action)
            segments.actions[step, episode] = action_encoder.encode([action])[0]
            segments.mask[step, episode] = INTERVENED not in info  # as the wrapper skips these
            if terminated or truncated:
                segments.features[step + 1 :, episode] = segments.features[step + 1, episode]
                break
    return segments, interventions
