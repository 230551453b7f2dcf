"""Fits the read-out behind `estimate_variables`, and stores it with the representation."""

from dataclasses import replace

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from effectwrap.causalcf.estimator import VariableEstimator
from effectwrap.causalcf.representation import Representation, compute_identity
from effectwrap.config.parsing import Integer
from effectwrap.deployment.policy import AnyPolicy
from effectwrap.deployment.trained import find_trained_representation
from effectwrap.evaluation.representation.recording import record_episodes, replay_episodes
from effectwrap.evaluation.task_copies import Task, TaskCopier
from effectwrap.interventions.protocols import Names
from effectwrap.sb3.hooks import get_agent_state
from effectwrap.wrappers.stack.traversal import AnyEnv, is_reachable, visit

_MIN_EPISODES = 20


def fit_estimator(
    model_or_env: BaseAlgorithm | AnyEnv,
    task: Task,
    *,
    policy: AnyPolicy | None = None,
    variables: Names | None = None,
    steps: int = 200,
    episodes: int = 400,
    seed: int = 0,
    progress: bool = True,
) -> None:
    """Fit a read-out from a trained representation to the task's variables, and store it there.

    The wrapper and `StandalonePolicy` then have `estimate_variables`. The read-out holds only for
    the present weights, so a representation that is passed in an env is frozen.

    Args:
        model_or_env: An SB3 model, an env with a `CausalRepWrapper`, or an offline fit.
        task: As in `evaluate_protocols`. Its variables are sampled from space A, on a copy.
        policy: What acts. The default is the model, or else random actions.
        variables: The variables to sample and estimate. By default, those of the task.
        steps: The most steps to record in each episode.
        episodes: The number of episodes, of which 30% calibrate the standard deviations.
        seed: Seeds the episodes and the fit.
        progress: Whether to show a progress bar.

    Raises:
        ValueError: There is no trained representation, or no variable varied.

    Examples:
        >>> from effectwrap import CausalRepWrapper, collect, make
        >>> _ = collect(env := CausalRepWrapper(make("Pendulum-v1")), 50, progress=False)
        >>> fit_estimator(env, "Pendulum-v1", variables="m", steps=3, episodes=20, progress=False)
        >>> mean, standard_deviation = env.estimate_variables()["m"]
    """
    shape = Integer(1)("steps", steps), Integer(_MIN_EPISODES)("episodes", episodes)
    seed, trained = Integer()("seed", seed), find_trained_representation(model_or_env)
    if trained is None or compute_identity(trained.state) is None:
        raise ValueError(
            "model_or_env has no trained representation. Train it under a CausalRepWrapper, or "
            "call effectwrap.load on that wrapper."
        )
    if policy is None and isinstance(model_or_env, BaseAlgorithm):
        policy = model_or_env
    copier, identity = TaskCopier(task, variables), compute_identity(trained.state)
    component, segments, values = record_episodes(
        copier, policy, trained, "A", shape, seed, progress
    )
    describe = component.learner.inference_model.describe_posterior
    inputs = [describe(state.evidence) for state in replay_episodes(component.learner, segments)]
    # The first row is the prior, which a query gets before an episode's first step.
    inputs.insert(0, describe(component.create_blank_evidence()).repeat(shape[1], 0))
    mask = np.vstack([np.ones(shape[1], bool), segments.mask])
    estimator = VariableEstimator.fit(np.stack(inputs), mask, values, identity, seed)
    if isinstance(model_or_env, BaseAlgorithm):
        _store_in_agent(model_or_env, estimator)
    else:
        visit(model_or_env, _store_estimator, estimator, True, kind=Representation)


def _store_in_agent(model: BaseAlgorithm, estimator: VariableEstimator) -> None:
    if model.env and is_reachable(model.env):
        visit(model.env, _store_estimator, estimator, False, kind=Representation)
    agent_state, addition = get_agent_state(model), estimator.state_dict()
    if agent_state and (states := agent_state.get_policy_entries().get(Representation.name)):
        description, arrays = states[0].description, states[0].arrays
        first = replace(
            states[0],
            description=description | addition.description,
            arrays=arrays | addition.arrays,
        )
        agent_state.entries[Representation.name] = [first, *states[1:]]


def _store_estimator(component: Representation, estimator: VariableEstimator, freeze: bool) -> None:
    if component.identity == estimator.identity:
        component.estimator, component.frozen = estimator, component.frozen or freeze
