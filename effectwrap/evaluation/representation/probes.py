"""Linear probes that estimate hidden variables from the representation."""

from collections.abc import Sequence
from copy import copy

import numpy as np

from effectwrap.causalcf.learner import CFLearner
from effectwrap.causalcf.readout import Readout
from effectwrap.causalcf.segments import Segments
from effectwrap.config.parsing import Integer, TupleOf
from effectwrap.core.types import Array, PathLike
from effectwrap.deployment.policy import AnyPolicy
from effectwrap.evaluation.representation.recording import record_episodes, replay_episodes
from effectwrap.evaluation.representation.report import Estimates, ProbeReport
from effectwrap.evaluation.task_copies import Task, TaskCopier, get_representation
from effectwrap.interventions.protocols import Names
from effectwrap.wrappers.stack.traversal import AnyEnv

_FOLD_COUNT = 5
_RIDGE_PENALTIES = 10.0 ** np.arange(-6, 3)


def probe_variables(
    task: Task,
    policy: AnyPolicy | None = None,
    *,
    variables: Names | None = None,
    space: str = "A",
    steps: Sequence[int] = (1, 3, 10, 30, 100),
    episodes: int = 400,
    seed: int = 0,
    trained: AnyEnv | PathLike | None = None,
    progress: bool = True,
) -> ProbeReport:
    """Estimate each variable from the representation by ridge regression, on held-out episodes.

    As a baseline, the report also scores an encoder with random weights on the same episodes.

    Args:
        task: A name for `make`, an env, or a function that builds one.
        policy: An SB3 model or a function. The default is random.
        variables: The variables to sample in each episode. By default, those of the task.
        space: "A" or "B".
        steps: The steps at which to probe. A shorter episode keeps its last representation.
        episodes: The number of episodes.
        seed: Seeds the episodes.
        trained: An env or a checkpoint with the representation, if the task has none.
        progress: Whether to show a progress bar.

    Raises:
        ValueError: There is no trained representation, or no variable varied.

    Examples:
        >>> from effectwrap import CausalRepWrapper, collect, make
        >>> _ = collect(env := CausalRepWrapper(make("Pendulum-v1")), 50, progress=False)
        >>> list(probe_variables(env, steps=[3], episodes=20, progress=False).r2())
        ['m', 'l', 'g']
    """
    steps = sorted(set(TupleOf(Integer(1))("steps", steps)))
    episodes, seed = Integer(4 * _FOLD_COUNT)("episodes", episodes), Integer()("seed", seed)
    representation, copier = get_representation(policy, trained), TaskCopier(task, variables)
    component, segments, values = record_episodes(
        copier, policy, representation, space, (steps[-1], episodes), seed, progress
    )
    learner, targets = component.learner, _split_elements(values)
    untrained = copy(learner)  # keeps the fitted input scales, so that the baseline is fair
    untrained.reinitialize_network(seed, learner.options)
    slot_count, feature_count = learner.scales.rms_change.shape
    untrained.readout = Readout(slot_count, feature_count, learner.settings.size, 0, learner.rng)
    encodings = [_encode_episodes(encoder, segments, steps) for encoder in (learner, untrained)]
    estimates = {
        name: [
            Estimates(_cross_validate(latent, target), _cross_validate(baseline, target), target)
            for latent, baseline in zip(*encodings, strict=True)
        ]
        for name, target in targets.items()
    }
    return ProbeReport(tuple(steps), estimates)


def _split_elements(values: dict[str, Array]) -> dict[str, Array]:
    """Return an (episodes,) array for each scalar or vector element that varies."""
    return {
        f"{name}{list(index)}" if index else name: column
        for name, array in values.items()
        for index in np.ndindex(array.shape[1:])
        if ((column := array[(slice(None), *index)]) != column[0]).any()
    }


def _encode_episodes(learner: CFLearner, segments: Segments, steps: list[int]) -> list[Array]:
    """Return the (episodes, size) representations after each of `steps`."""
    rows, states = np.arange(segments.mask.shape[1]), replay_episodes(learner, segments)
    return [
        state.compute_representation(rows).astype(float)
        for step, state in enumerate(states, 1)
        if step in steps
    ]


def _cross_validate(inputs: Array, target: Array) -> Array:
    """Return out-of-fold ridge predictions, with the penalty tuned within each training set."""
    predictions, folds = np.zeros(len(target)), np.arange(len(target)) % _FOLD_COUNT
    for is_test in (folds == fold for fold in range(_FOLD_COUNT)):
        standardized = (inputs - inputs[~is_test].mean(0)) / (inputs[~is_test].std(0) + 1e-9)
        left, singular, right = np.linalg.svd(standardized[~is_test], full_matrices=False)
        intercept = target[~is_test].mean()
        centered = target[~is_test] - intercept
        shrinkage = singular / (singular**2 + len(centered) * _RIDGE_PENALTIES[:, None])
        # The leave-one-out error of each penalty is residual / (1 - leverage).
        residuals = centered - (shrinkage * singular * (centered @ left)) @ left.T
        leverage = (shrinkage * singular) @ (left**2).T + 1 / len(centered)
        best_penalty = np.square(residuals / (1 - leverage)).sum(1).argmin()
        weights = (shrinkage[best_penalty] * (centered @ left)) @ right
        predictions[is_test] = intercept + standardized[is_test] @ weights
    return predictions
