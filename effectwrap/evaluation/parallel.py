"""Job execution in local processes through joblib, or on a Ray cluster."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import gymnasium as gym
from joblib import Parallel, delayed

from effectwrap.config.parsing import Integer, Nullable

T = TypeVar("T")
_MAX_RETRIES = 3


def run_jobs(
    function: Callable[..., T], job_args: Sequence[Sequence[Any]], jobs: int, address: str | None
) -> Iterator[tuple[int, T]]:
    """Yield `(index, function(*job_args[index]))` for each index, in order of completion.

    If `address` is that of a Ray cluster, each call takes one of its CPUs and `jobs` is ignored.
    If it is None or "local", joblib runs the calls in `jobs` local processes.
    """
    if (jobs := Integer(-1)("jobs", jobs)) == 0:
        raise ValueError("jobs must be at least 1, or -1 for all cores, not 0.")
    if address := Nullable(_parse_address)("address", address):
        return _run_on_ray(function, job_args, address)
    pool = Parallel(jobs, batch_size=1, return_as="generator_unordered")
    calls = (delayed(_call_with_index)(function, *job) for job in enumerate(job_args))
    return cast(Iterator[tuple[int, T]], pool(calls))


def _parse_address(name: str, value: object) -> str | None:
    """Parse the address of a Ray cluster. Return None for "local"."""
    if not isinstance(value, str) or not (address := value.strip()):
        raise ValueError(f"{name} must be a Ray cluster's 'host:port' or 'auto', not {value!r}.")
    if address.lower() == "auto":
        # Ray resolves "auto" through RAY_ADDRESS, where "local" would start a new cluster.
        return None if os.environ.get("RAY_ADDRESS") == "local" else "auto"
    return None if address.lower() == "local" else address


def _call_with_index(function: Callable[..., T], index: int, args: Sequence[Any]) -> tuple[int, T]:
    return index, function(*args)


def _run_on_ray(
    function: Callable[..., T], job_args: Sequence[Sequence[Any]], address: str
) -> Iterator[tuple[int, T]]:
    """Submit tasks, which Ray retries if a worker dies, unlike its joblib back end's actors."""
    try:
        import ray
    except ImportError as error:
        raise gym.error.DependencyNotInstalled(
            f"address={address!r} requires the extra 'ray'. Run pip install ray."
        ) from error
    if owns_connection := not ray.is_initialized():
        ray.init(address, configure_logging=False)
    elif address not in ("auto", current_address := ray.get_runtime_context().gcs_address):
        raise ValueError(
            f"This process is connected to Ray at {current_address}, not {address}. Pass "
            "address='auto' to use that cluster, or call ray.shutdown() first."
        )
    pending: list[Any] = []
    try:
        task: Any = ray.remote(_call_with_index)
        task, function_ref = task.options(max_retries=_MAX_RETRIES), ray.put(function)
        pending = [task.remote(function_ref, *job) for job in enumerate(job_args)]
        while pending:
            (finished,), pending = ray.wait(pending)
            yield ray.get(finished)
    finally:
        for unfinished in pending:
            ray.cancel(unfinished)
        if owns_connection:
            ray.shutdown()
