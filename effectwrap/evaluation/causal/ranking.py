"""Sobol indices: the share of the variance in a policy's return that each variable causes."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm.auto import tqdm

from effectwrap.config.parsing import Integer, Selection
from effectwrap.core.types import Array, PathLike
from effectwrap.deployment.policy import AnyPolicy
from effectwrap.evaluation.causal.experiments import resolve_variables
from effectwrap.evaluation.figures import create_figure, finalize_figure
from effectwrap.evaluation.protocols.evaluator import PolicyEvaluator
from effectwrap.evaluation.rollouts import derive_episode_seed
from effectwrap.evaluation.task_copies import Task, TaskCopier
from effectwrap.interventions.joint import InfeasibleIntervention
from effectwrap.interventions.protocols import Names
from effectwrap.interventions.registry import DECLARATION_HINT
from effectwrap.interventions.stages import Stage
from effectwrap.interventions.variables import Variable
from effectwrap.wrappers.stack.traversal import AnyEnv

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MIN_RELATIVE_SHARE = 0.1  # of the largest


class VariableRanking(dict[str, float], Selection):
    """Maps each variable to its share of the variance in return, largest first.

    As a curriculum's `stages` or a `Stage`'s variables, it stands for `get_names()`.
    """

    def get_names(self) -> list[str]:
        """Return the variables whose share is over a tenth of the largest."""
        limit = _MIN_RELATIVE_SHARE * max(self.values())
        return [name for name, share in self.items() if share > limit]

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Plot the shares as bars, and save to any `path`."""
        figure = create_figure(6, 1 + 0.35 * len(self))
        (axes := figure.subplots()).barh(list(self)[::-1], list(self.values())[::-1])
        axes.set(xlabel="Share of the variance in return")
        return finalize_figure(figure, path)


def rank_variables(
    policy: AnyPolicy,
    task: Task,
    variables: Names | None = None,
    *,
    space: str = "A",
    samples: int = 64,
    seed: int = 0,
    trained: AnyEnv | PathLike | None = None,
    progress: bool = True,
) -> VariableRanking:
    """Rank a task's variables by their total Sobol index on a policy's return.

    A share includes the variable's interactions, so the shares may sum to more than 1. They sum to
    less where the env's own randomness explains the rest.

    Args:
        policy: An SB3 model, a `StandalonePolicy`, or a function from observation to action.
        task: A name for `make`, an env, or a function that builds one.
        variables: Names or `Variable`s. By default, those of the task.
        space: "A" or "B".
        samples: It runs this many episodes, rounded up to a power of 2, times (variables + 2).
        seed: Seeds the samples and the episodes.
        trained: As in `evaluate_protocols`.
        progress: Whether to show a progress bar.

    Raises:
        ValueError: The task has no variables, or nearly all sampled values are jointly infeasible.

    Examples:
        >>> rank_variables(lambda _: 1, "MountainCar-v0", "force", samples=4, progress=False)
        {'force': 0.0}
    """
    from scipy.stats import qmc, sobol_indices

    exponent, seed = math.ceil(math.log2(Integer(4)("samples", samples))), Integer()("seed", seed)
    copier = TaskCopier(task, variables)
    evaluator = PolicyEvaluator(policy, copier, trained)
    with evaluator.open_env() as (env, curriculum):
        if not (selected := resolve_variables(curriculum, copier.declarations)):
            raise ValueError(f"task has no variables to rank. {DECLARATION_HINT}")
        sizes = [np.size(variable.quantile(space, 0.5)) for variable in selected]
        sampler, rows = qmc.Sobol(2 * sum(sizes), rng=seed), list[list[float]]()

        def measure_return(values: list[Any], episode: int) -> float:
            curriculum.set_stages(Stage(list(map(Variable.held_at, selected, values))))
            return evaluator.run_episode(env, derive_episode_seed(seed, episode)).task_return

        with tqdm(desc="Ranking", total=2**exponent, disable=not progress) as bar:
            for index, point in enumerate(sampler.random_base2(exponent + 3)):
                a, b = (_find_quantiles(selected, space, sizes, x) for x in np.split(point, 2))
                mixtures = [[*a[:i], b[i], *a[i + 1 :]] for i in range(len(a))]
                try:  # the mixtures share the seed of `a`, so that only one variable differs
                    returns = [measure_return(values, 2 * index) for values in (a, *mixtures)]
                    rows.append([measure_return(b, 2 * index + 1), *returns])
                except InfeasibleIntervention:
                    continue
                bar.update()
                if len(rows) == 2**exponent:
                    break
            else:
                raise ValueError("Most sampled values are jointly infeasible. Narrow the ranges.")
    f_b, f_a, *f_ab = np.transpose(rows)[:, None]
    shares = np.zeros(len(selected))
    if np.ptp(rows):
        results = {"f_A": f_a, "f_B": f_b, "f_AB": np.array(f_ab)}
        shares = np.ravel(sobol_indices(func=results, n=len(rows)).total_order)
    order = np.argsort(-shares, kind="stable")
    # With few samples an estimate can exceed 1, which no true index does.
    return VariableRanking({selected[i].name: min(float(shares[i]), 1.0) for i in order})


def _find_quantiles(
    variables: list[Variable], space: str, sizes: list[int], point: Array
) -> list[Any]:
    parts = np.split(point, np.cumsum(sizes)[:-1])
    return [
        variable.quantile(space, part.reshape(np.shape(variable.quantile(space, 0.5))))
        for variable, part in zip(variables, parts, strict=True)
    ]
