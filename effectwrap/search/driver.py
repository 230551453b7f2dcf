"""Runs a search in rounds, in this process or in several."""

import math
import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack, closing
from copy import deepcopy
from functools import partial

import numpy as np
from joblib import effective_n_jobs
from tqdm.auto import tqdm

from effectwrap.config.parsing import Integer, OneOf, parse_byte_count
from effectwrap.core.types import PathLike
from effectwrap.evaluation.parallel import run_jobs
from effectwrap.evaluation.task_copies import Task, TaskCopier
from effectwrap.exploration.paths.distractors import DistractorFilter
from effectwrap.search.archive import StateArchive, get_table_class
from effectwrap.search.cells import SURVIVED, Cell
from effectwrap.search.explorer import Explorer, SearchState
from effectwrap.search.simulator import CellFunction, Simulator, validate_restoration
from effectwrap.search.tracing import trace_path
from effectwrap.wrappers.stack.snapshots import describe_env, validate_env

_ROUND_STEPS = 1024
_JOB_STEPS = 4096  # a job builds its own envs, so its round is longer
_SAVE_INTERVAL_SECONDS = 60
_MIN_STEPS = 100


def search_states(
    env: Task,
    steps: int,
    *,
    cells: str | CellFunction = "controlled",
    seed: int = 0,
    jobs: int = 1,
    max_bytes: int | str = "1 GiB",
    resume: StateArchive | None = None,
    save_path: PathLike | None = None,
    channels: str = "auto",
    progress: bool = True,
) -> StateArchive:
    """Search one episode for rewards, by restoring rarely visited states and acting at random.

    Args:
        env: A single env, its name, or a function that builds it. Only copies are stepped.
        steps: The budget of env steps, in addition to those of `resume`. The replay of a path that
            is found in the last steps may exceed it.
        cells: Which states count as the same: "controlled" compares what the agent controls,
            "factored" does so exactly, for a symbolic world of many objects, "downscale" is
            Go-Explore's, and a function maps an observation to a hashable key.
        seed: Seeds the episode and the search. A resumed search keeps its own.
        jobs: The number of processes, or -1 for all cores.
        max_bytes: The cap on the cells' memory in each process, in bytes or as in "1 GiB".
        resume: An archive to continue, which is not changed.
        save_path: Where to save the archive each minute, at the end, and on an interrupt.
        channels: As in `BonusSettings`.
        progress: Whether to show a progress bar.

    Raises:
        ValueError: The env cannot be restored exactly, or does not match `resume`.

    Examples:
        >>> search_states("KeyDoor", 12_000, progress=False).best_returns
        [1.0]
    """
    steps, max_bytes = Integer(_MIN_STEPS)("steps", steps), parse_byte_count("max_bytes", max_bytes)
    cells = (
        cells if callable(cells) else OneOf("controlled", "factored", "downscale")("cells", cells)
    )
    channels = OneOf("auto", "first", "last")("channels", channels)
    jobs = effective_n_jobs(Integer(-1)("jobs", jobs))
    if not isinstance(resume, StateArchive | None):
        raise TypeError(f"resume must be a StateArchive, not {resume!r}. Use StateArchive.load.")
    seed = resume.seed if resume else Integer()("seed", seed)
    allow_pickle = not resume or resume.search.holds_pickles
    create_simulator = partial(Simulator, TaskCopier(env), cells, channels, allow_pickle)
    with ExitStack() as stack:
        simulators = [stack.enter_context(closing(create_simulator())) for _ in range(2)]
        settings = {"cells": "function" if callable(cells) else cells, "channels": channels}
        archive = _prepare_archive(simulators, resume, seed, settings)
        search, start = archive.search, resume.steps if resume else 0
        bar = stack.enter_context(tqdm(desc="Searching", total=steps, disable=not progress))
        if save_path is not None:
            archive.save(save_path)  # reports a bad path before the search
            stack.callback(archive.save, save_path)
        save_time = time.monotonic()
        while (remaining := start + steps - search.steps - _count_replay_steps(search)) > 1:
            rng = np.random.default_rng([seed, search.steps])
            if jobs == 1 or search.steps < _JOB_STEPS or remaining < jobs * _ROUND_STEPS:
                Explorer(simulators, search, rng).explore(
                    min(remaining, _ROUND_STEPS, 64 + remaining // 4)
                )
            else:
                job_steps = min(remaining // jobs, _JOB_STEPS)
                _explore_in_jobs(create_simulator, search, seed, rng.spawn(jobs), job_steps)
            search.table.limit_memory(max_bytes)
            best_return = search.goals[0].total_reward if search.goals else math.nan
            archive.history.append((search.steps, len(archive), best_return))
            bar.set_postfix(cells=len(archive), best_return=best_return, refresh=False)
            bar.update(search.steps - start - bar.n)
            if save_path is not None and time.monotonic() > save_time + _SAVE_INTERVAL_SECONDS:
                archive.save(save_path)
                save_time = time.monotonic()
        archive.best_paths = [
            trace_path(simulators[0], search, goal, seed, has_keys=callable(cells))
            for goal in search.goals
        ]
        search.steps += _count_replay_steps(search)
        bar.update(steps - bar.n)
    return archive


def _count_replay_steps(search: SearchState) -> int:
    return sum(len(goal.actions) for goal in search.goals)


def _prepare_archive(
    simulators: list[Simulator], resume: StateArchive | None, seed: int, settings: dict[str, str]
) -> StateArchive:
    simulator = simulators[0]
    if resume:
        validate_env(simulator.env, resume.description)
        for name, value in settings.items():
            if value != (expected := resume.description[name]):
                raise ValueError(f"resume has {name}={expected!r}, not {value!r}. Pass the same.")
    rewards = validate_restoration(simulator, simulators[1], seed)
    root, starts = simulator.reset(seed), simulator.encoder.group_starts
    (features,) = simulator.encoder.encode(root.frames)
    space = simulator.env.action_space
    actions = np.zeros((0, *(space.shape or ())), space.dtype)
    snapshot = zlib.compress(root.snapshot)
    cell = Cell(root.key, features, snapshot, actions, 0, 0, root.lives, SURVIVED)
    if resume and not np.array_equal(features, resume.search.table.cells[0].features):
        raise ValueError("This env starts in another state than that of resume. Pass the same env.")
    search = SearchState(
        get_table_class(settings["cells"])(starts, np.zeros((2, len(starts) - 1)), [cell]),
        DistractorFilter.create(root.frames),
        _find_step_cost(rewards),
    )
    description = describe_env(simulator.env, settings["channels"]) | settings | {"seed": seed}
    archive = deepcopy(resume) if resume else StateArchive(search, description)
    archive.search.steps += sum(each.step_count for each in simulators)
    return archive


def _find_step_cost(rewards: list[float]) -> float:
    """Return the largest reward if it recurs and is negative, and otherwise 0."""
    return min(largest, 0) if rewards.count(largest := max(rewards)) > 1 else 0


def _explore_in_jobs(
    create_simulator: Callable[[], Simulator],
    search: SearchState,
    seed: int,
    rngs: list[np.random.Generator],
    steps: int,
) -> None:
    """Explore a copy of `search` with each of `rngs`, and merge the results in a fixed order."""
    jobs = [(create_simulator, search, seed, rng, steps) for rng in rngs]
    results = dict(run_jobs(_explore_copy, jobs, len(jobs), None))
    table, start, visits = search.table, search.steps, [cell.visits for cell in search.table.cells]
    table.scales, search.distractors = results[0].table.scales, results[0].distractors
    for _, result in sorted(results.items()):
        search.steps += result.steps - start
        search.holds_pickles |= result.holds_pickles
        for goal in result.goals:
            search.add_goal(goal)
        for index, cell in enumerate(result.table.cells):
            if index < len(visits):
                table.merge(index, cell, visits[index])
            else:
                match, is_close = table.find(cell.key, cell.features, search.steps)
                if match < 0 or is_close:
                    table.store(match, cell)


def _explore_copy(
    create_simulator: Callable[[], Simulator],
    search: SearchState,
    seed: int,
    rng: np.random.Generator,
    steps: int,
) -> SearchState:
    search = deepcopy(search)  # joblib may share it, or map its arrays read-only
    with closing(create_simulator()) as first, closing(create_simulator()) as second:
        first.reset(seed), second.reset(seed)
        Explorer([first, second], search, rng).explore(steps)
    return search
