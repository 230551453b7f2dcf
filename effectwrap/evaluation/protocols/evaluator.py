"""Rollouts of a policy on copies of a task, under protocols of interventions."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from gymnasium.spaces import flatdim
from stable_baselines3.common.base_class import BaseAlgorithm
from tqdm.auto import tqdm

from effectwrap.causalcf.representation import Representation
from effectwrap.config.parsing import Integer, split_names
from effectwrap.core.transitions import APPLIED_ACTION
from effectwrap.core.types import Env, PathLike
from effectwrap.deployment.cloning import create_snapshot
from effectwrap.deployment.policy import (
    AnyPolicy,
    StandalonePolicy,
    build_rollout_policy,
    takes_representation,
)
from effectwrap.deployment.trained import find_trained_representation
from effectwrap.evaluation.parallel import run_jobs
from effectwrap.evaluation.protocols.scores import Episode, ProtocolScore, Values
from effectwrap.evaluation.rollouts import derive_episode_seed
from effectwrap.evaluation.task_copies import TaskCopier, get_representation, get_wrapper
from effectwrap.interventions.curriculum import Curriculum
from effectwrap.interventions.joint import INTERVENED
from effectwrap.interventions.protocols import Protocol
from effectwrap.wrappers.curriculum import InterventionCurriculum
from effectwrap.wrappers.stack.traversal import AnyEnv, get_component_names

MAX_EPISODES = 100_000
_EPISODES_PER_JOB = 10


class PolicyEvaluator:
    """A policy and its task, which can be pickled for workers. Raises if their spaces differ."""

    def __init__(
        self, policy: AnyPolicy, copier: TaskCopier, trained: AnyEnv | PathLike | None
    ) -> None:
        representation = get_representation(policy, trained)
        is_model = isinstance(policy, BaseAlgorithm)
        env = copier.create_frozen_env(
            representation, lambda space: not is_model and takes_representation(policy, space)
        )
        with closing(env):
            is_appended = Representation.name in get_component_names(env)
            self._policy = build_rollout_policy(
                policy, representation or find_trained_representation(env), appended=is_appended
            )
            if isinstance(self._policy, StandalonePolicy):
                _validate_spaces(self._policy, env)
        # If the env does not append the representation, a StandalonePolicy appends its own.
        self._copier, self._representation = copier, representation if is_appended else None

    @contextmanager
    def open_env(self) -> Iterator[tuple[Env, Curriculum]]:
        """Yield a frozen copy of the task and its curriculum, and close the copy on exit."""
        with closing(self._copier.create_frozen_env(self._representation)) as env:
            curriculum = get_wrapper(env, InterventionCurriculum).component
            curriculum.register_stage_ranges()
            yield env, curriculum

    def score_protocols(
        self,
        protocols: Sequence[tuple[Protocol, Sequence[int]]],
        episodes: int,
        jobs: int,
        address: str | None,
        progress: bool,
        fixed_names: Collection[str] = (),
    ) -> list[ProtocolScore]:
        """Score each (protocol, seed entropy), removing `fixed_names` from the task's stages."""
        episodes = Integer(1, MAX_EPISODES)("episodes", episodes)
        with self.open_env() as (_, curriculum):
            for protocol, _ in protocols:  # validate every protocol before any episode runs
                curriculum.set_stages([protocol.stage(0), protocol.stage(1)])
        starts = range(0, episodes, _EPISODES_PER_JOB)
        batches = [range(episodes)[start : start + _EPISODES_PER_JOB] for start in starts]
        # Jobs may be threads, or receive read-only arrays, so each rebuilds its own evaluator.
        create_evaluator = (lambda: self) if jobs == 1 and address is None else self._snapshot()
        job_args = [
            (create_evaluator, *x, batch, fixed_names) for x in protocols for batch in batches
        ]
        results: list[list[Episode]] = [[] for _ in job_args]
        with tqdm(desc="Episodes", total=episodes * len(protocols), disable=not progress) as bar:
            for index, outcomes in run_jobs(_run_job, job_args, jobs, address):
                results[index] = outcomes
                bar.update(len(outcomes))
        ordered = chain.from_iterable(results)
        return [ProtocolScore.of(list(islice(ordered, episodes))) for _ in protocols]

    def _snapshot(self) -> Callable[[], "PolicyEvaluator"]:
        create_state = create_snapshot((self._policy, self._representation))
        return partial(_rebuild_evaluator, self._copier, create_state)

    def _run_batch(
        self, protocol: Protocol, entropy: Sequence[int], batch: range, fixed_names: Collection[str]
    ) -> list[Episode]:
        with self.open_env() as (env, curriculum):
            task_stages = [
                replace(stage, variables=free)
                for stage in curriculum.stages
                if stage.acts_in_mid_episode
                and (free := [v for v in split_names(stage.variables) if v.name not in fixed_names])
            ]
            outcomes = []
            for episode in batch:
                curriculum.set_stages([*task_stages, protocol.stage(episode)])
                outcomes.append(self.run_episode(env, derive_episode_seed(*entropy, episode)))
            return outcomes

    def run_episode(self, env: Env, seed: int) -> Episode:
        """Run one episode on the env of `open_env`, under its present stages."""
        wrapper = get_wrapper(env, InterventionCurriculum)
        wrapper.applied_values = {}
        observation, info = env.reset(seed=seed)
        self._policy.reset()
        interventions = [(0, _serialize_values(wrapper.applied_values))]
        task_return, fractions, step, done = 0.0, [], 0, False
        while not done:
            action = self._policy(
                observation, info.get(APPLIED_ACTION), intervened=INTERVENED in info
            )
            wrapper.applied_values = {}
            observation, reward, terminated, truncated, info = env.step(action)
            if wrapper.applied_values:
                interventions.append((step, _serialize_values(wrapper.applied_values)))
            if "fractional_success" in info:
                fractions.append(float(info["fractional_success"]))
            task_return, step, done = task_return + float(reward), step + 1, terminated or truncated
        fractional_success = (float(np.mean(fractions)), fractions[-1]) if fractions else None
        return Episode(task_return, fractional_success, info.get("is_success"), interventions)


def _rebuild_evaluator(copier: TaskCopier, create_state: Callable[[], Any]) -> PolicyEvaluator:
    evaluator = PolicyEvaluator.__new__(PolicyEvaluator)
    evaluator._copier, (evaluator._policy, evaluator._representation) = copier, create_state()
    return evaluator


def _run_job(create_evaluator: Callable[[], PolicyEvaluator], *arguments: Any) -> list[Episode]:
    return create_evaluator()._run_batch(*arguments)


def _serialize_values(values: Values) -> Values:
    return {name: np.asarray(value).tolist() for name, value in values.items()}


def _validate_spaces(policy: StandalonePolicy, env: Env) -> None:
    if flatdim(policy.observation_space) != flatdim(env.observation_space):
        raise ValueError(
            f"policy has observation space {policy.observation_space}, but task has "
            f"{env.observation_space}. If it was trained with CausalRepWrapper, pass trained= with "
            "that env or its checkpoint. For other wrappers, pass a task that has them."
        )
    if policy.action_space != env.action_space:
        raise ValueError(
            f"policy has action space {policy.action_space}, but task has {env.action_space}. Pass "
            "a task with the wrappers that it was trained under, such as RescaleAction."
        )
