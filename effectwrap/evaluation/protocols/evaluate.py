"""Policy evaluation under protocols of interventions."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from effectwrap.config.fields import build_dataclass
from effectwrap.config.parsing import Integer, split_names
from effectwrap.core.types import PathLike
from effectwrap.deployment.policy import AnyPolicy
from effectwrap.envs.causalworld.env import CausalWorld
from effectwrap.evaluation.protocols.evaluator import PolicyEvaluator
from effectwrap.evaluation.protocols.scores import ProtocolResults
from effectwrap.evaluation.task_copies import Task, TaskCopier
from effectwrap.interventions.curriculum import Curriculum
from effectwrap.interventions.protocols import Protocol, build_default_protocols, thesis_protocols
from effectwrap.wrappers.stack.traversal import AnyEnv

ProtocolSpec = Protocol | Mapping[str, Any] | str | int


def evaluate_protocols(
    policy: AnyPolicy,
    task: Task,
    *,
    protocols: Sequence[ProtocolSpec] | ProtocolSpec | None = None,
    episodes: int = 200,
    seed: int = 0,
    trained: AnyEnv | PathLike | None = None,
    jobs: int = 1,
    address: str | None = None,
    progress: bool = True,
) -> ProtocolResults:
    """Run `episodes` episodes under each protocol, on copies of the task.

    Args:
        policy: An SB3 model, a `StandalonePolicy`, or a function from observation to action.
        task: A name for `make`, an env, or a function that builds one. A protocol replaces the
            task's interventions at reset, and keeps its mid-episode interventions.
        protocols: By default P0 to P11 on CausalWorld; elsewhere each variable alone and all
            together, in A and in B.
        episodes: The number of episodes per protocol.
        seed: With the same seed, every policy gets the same interventions and initial states.
        trained: An env or a checkpoint with the representation, for a policy that has none.
        jobs: joblib's number of processes, or -1 for all cores. It does not change the result.
        address: The address of a Ray cluster to run on instead.
        progress: Whether to show a progress bar.

    Raises:
        ValueError: A protocol or the policy does not match `task`, or `task` cannot be copied.

    Examples:
        >>> options = {"protocols": ["none", "length B"], "episodes": 2, "progress": False}
        >>> list(evaluate_protocols(lambda _: 0, "CartPole-v1", **options))
        ['none', 'length B']
    """
    seed, copier = Integer()("seed", seed), TaskCopier(task, protocols)
    evaluator = PolicyEvaluator(policy, copier, trained)
    with evaluator.open_env() as (_, curriculum):
        selected = _select_protocols(copier.declarations, curriculum)
    seeded = [(protocol, (seed, zlib.crc32(protocol.name.encode()))) for protocol in selected]
    scores = evaluator.score_protocols(seeded, episodes, jobs, address, progress)
    return ProtocolResults(zip((protocol.name for protocol in selected), scores, strict=True))


def _select_protocols(specs: object, curriculum: Curriculum) -> list[Protocol]:
    if isinstance(env := curriculum.registry.env, CausalWorld):
        defaults = thesis_protocols([variable.name for variable in env.causal_variables])
    else:
        defaults = build_default_protocols(curriculum.get_reset_variables())
    items = defaults if specs is None else split_names(specs)
    selected = [_resolve_protocol(item, defaults, curriculum) for item in items]
    protocol_names = [protocol.name for protocol in selected]
    if not selected or len(set(protocol_names)) < len(selected):
        raise ValueError(f"protocols must be non-empty with unique names, not {protocol_names}.")
    return selected


def _resolve_protocol(spec: Any, defaults: list[Protocol], curriculum: Curriculum) -> Protocol:
    if not isinstance(spec, str | Integral):
        return build_dataclass(Protocol, spec)
    name = spec.strip() if isinstance(spec, str) else f"P{spec}"
    for protocol in defaults:
        if protocol.name.lower() == name.lower():
            return protocol
    variable, _, space = name.rpartition(" ")
    if variable.lower() == "all":  # `defaults` omits "all" for a space with a single variable
        for protocol in defaults:
            if protocol.name.endswith(f" {space.upper()}"):
                return replace(protocol, name=f"all {protocol.space}")
    elif variable and space.upper() in ("A", "B"):  # a variable that is not sampled by default
        variable = curriculum.registry.resolve_variable(variable).name
        return Protocol(f"{variable} {space.upper()}", [variable], space)
    valid_names = ", ".join(protocol.name for protocol in defaults)
    raise ValueError(f"task has no protocol {name!r}. Choose from: {valid_names}.")
