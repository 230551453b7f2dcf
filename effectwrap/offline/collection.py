"""Rolls out a policy, and records the transitions as a dataset."""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from tqdm.auto import tqdm

from effectwrap.config.parsing import Integer
from effectwrap.core.online_learner import build_layout
from effectwrap.core.transitions import Transitions
from effectwrap.core.types import Action, Array, Env, Indices, Info, Observation, Space
from effectwrap.exploration.settings import BonusSettings
from effectwrap.interventions.joint import INTERVENED
from effectwrap.spaces.actions import ActionEncoder
from effectwrap.spaces.layout import Layout
from effectwrap.wrappers.stack.inspection import describe_wrapping

Policy = Callable[[Observation], Action]
"""A function from an observation to an action."""

MAX_DATASET_BYTES = 16 * 2**30


class Step(NamedTuple):
    """One step of `iterate_steps`."""

    observation: Observation
    action: Action
    next_observation: Observation
    is_consecutive: bool
    """Whether `observation` is the previous step's `next_observation`."""
    info: Info


def iterate_steps(
    env: Env,
    policy: Policy | None = None,
    seed: int | None = 0,
    before_step: Callable[[], object] = lambda: None,
) -> Iterator[Step]:
    """Step `env` indefinitely, resetting as needed. The default policy is uniformly random."""
    action_space = deepcopy(env.action_space)
    action_space.seed(seed)
    observation, is_consecutive = deepcopy(env.reset(seed=seed)[0]), False
    while True:
        action = policy(observation) if policy else action_space.sample()
        before_step()
        next_observation, _, terminated, truncated, info = env.step(action)
        next_observation = deepcopy(next_observation)  # some envs reuse one buffer
        yield Step(observation, action, next_observation, is_consecutive, info)
        is_consecutive = not (terminated or truncated)
        observation = next_observation if is_consecutive else deepcopy(env.reset()[0])


@dataclass(frozen=True)
class Dataset:
    """Transitions in collection order, with each frame stored once."""

    layout: Layout
    action_space: Space
    frames: list[Array]
    """For each part of the observation, (rows, *frame shape)."""
    rows: Array
    """The row of each transition's next frame. Its past frames are in the preceding rows."""
    actions: Array

    def __len__(self) -> int:
        return len(self.rows)

    def get_batch(self, indices: Indices) -> Transitions:
        """Return the transitions at `indices`, each assigned to a separate env."""
        next_rows = self.rows[indices, None]
        history_rows = [next_rows + np.arange(-part.history, 0) for part in self.layout.parts]
        return Transitions(
            np.arange(len(next_rows)),
            [frames[rows] for frames, rows in zip(self.frames, history_rows, strict=True)],
            self.actions[indices],
            [frames[rows + 1] for frames, rows in zip(self.frames, history_rows, strict=True)],
        )


def collect(
    env: Env,
    steps: int = 60_000,
    *,
    policy: Policy | None = None,
    seed: int | None = 0,
    progress: bool = True,
    frame_stack: int | None = None,
    channels: str = "auto",
) -> Dataset:
    """Reset an env and record its transitions, except those affected by an intervention.

    Args:
        env: A single Gymnasium env.
        steps: How many steps to take.
        policy: A function from an observation to an action. The default is random.
        seed: Seeds the env and the random actions.
        progress: Whether to show a progress bar.
        frame_stack: As in `BonusSettings`.
        channels: As in `BonusSettings`.

    Raises:
        ValueError: The frames would take more than 16 GiB.

    Examples:
        >>> from effectwrap import make
        >>> len(collect(make("KeyDoor"), 100, progress=False))
        100
    """
    if not isinstance(env, gym.Env):
        raise TypeError(f"env has type {type(env).__name__}, expected a single Gymnasium env.")
    steps = Integer(1)("steps", steps)
    settings = BonusSettings(frame_stack=frame_stack, channels=channels)
    layout = build_layout(env.observation_space, describe_wrapping(env), settings)
    action_encoder = ActionEncoder(env.action_space)
    frame_bytes = sum(math.prod(p.shape) * np.dtype(p.dtype).itemsize for p in layout.parts)
    if steps * frame_bytes > MAX_DATASET_BYTES:
        raise ValueError(
            f"steps={steps:,} needs more than the limit of {MAX_DATASET_BYTES >> 30} GiB. "
            f"Collect at most {MAX_DATASET_BYTES // frame_bytes:,} steps, or reduce the frame size."
        )
    frame_rows: list[list[Array]] = []
    rows, actions, is_previous_stored = [], [], False
    rollout = islice(iterate_steps(env, policy, seed), steps)
    for step in tqdm(rollout, "Collecting", steps, disable=not progress):
        if not (intervened := step.info.get(INTERVENED)):
            if not (is_previous_stored and step.is_consecutive):
                first = layout.read_each([step.observation])
                frame_rows += [[f[0] for f in frames] for frames in layout.split_history(first)]
            frame_rows.append([f[0, -1].copy() for f in layout.read_each([step.next_observation])])
            rows.append(len(frame_rows) - 1)
            actions.append(step.action)
        is_previous_stored = not intervened
    frames = [np.stack(part) for part in zip(*frame_rows, strict=True)]
    return Dataset(layout, env.action_space, frames, np.array(rows), action_encoder.encode(actions))
