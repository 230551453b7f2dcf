"""Transitions with their true masks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from effectwrap.config.parsing import Integer
from effectwrap.core.types import Action, Array, Env
from effectwrap.evaluation.masks.atari import AtariProbe
from effectwrap.evaluation.masks.effects import controllable, controlled_by_mean, controlled_by_mode
from effectwrap.offline import Policy, iterate_steps


@dataclass(frozen=True)
class Example:
    """One transition with its true masks, each with the shape of one frame."""

    observation: Array
    action: Action
    next_observation: Array
    changed: Array
    masks: dict[str, Array]
    """Always "controlled": the changes that the action caused. For an ALE game, also
    "controllable" (Eq. 2), "mean" and "mode" (Eq. 5)."""
    entities: dict[str, Array] = field(default_factory=dict)
    """For a grid world, the part of "controlled" that belongs to each entity."""


def ground_truth(
    env: Env, steps: int = 5000, *, policy: Policy | None = None, seed: int | None = 0
) -> Iterator[Example]:
    """Roll out `env`, and label each step with what its action controlled.

    Args:
        env: An ALE game, or any env with a method `controlled_mask()` for its last step.
        steps: The number of transitions to label.
        policy: A function from an observation to an action. The default is random.
        seed: Seeds the env and the random actions.

    Raises:
        ValueError: The env has no ground truth.

    Examples:
        >>> from effectwrap import make
        >>> next(ground_truth(make("KeyDoor"))).masks["controlled"].shape
        (6, 12, 15)
    """
    steps = Integer(1)("steps", steps)
    if hasattr(env.unwrapped, "controlled_mask"):
        return islice(_label_from_env(env, policy, seed), steps)
    if hasattr(env.unwrapped, "ale"):
        return islice(_label_from_emulator(env, policy, seed), steps)
    raise ValueError(
        f"env has no ground truth. Add a method controlled_mask() to {type(env.unwrapped).__name__}"
        " that returns a mask of what the agent changed in the last step."
    )


def _label_from_env(env: Env, policy: Policy | None, seed: int | None) -> Iterator[Example]:
    base_env: Any = env.unwrapped
    for before, action, after, *_ in iterate_steps(env, policy, seed):
        mask, shape = base_env.controlled_mask(), np.shape(before)
        if mask.shape not in (shape, shape[1:]):
            raise ValueError(
                f"controlled_mask() has shape {mask.shape}, but observations have shape {shape}. "
                "Pass env without wrappers that reshape observations."
            )
        changed = after != before
        changed = changed[-1] if changed.ndim > mask.ndim else changed
        entities: dict[str, Array] = getattr(base_env, "entity_masks", dict)()
        yield Example(before, action, after, changed, {"controlled": mask}, entities)


def _label_from_emulator(env: Env, policy: Policy | None, seed: int | None) -> Iterator[Example]:
    probe = AtariProbe(env)
    branches: list[Array] = []
    for step in iterate_steps(
        env, policy, seed, before_step=lambda: branches.append(probe.next_frames())
    ):
        frames, action = branches.pop(), int(step.action)
        effects = frames.astype(np.result_type(frames, np.int16))
        effects -= step.observation[-1] if probe.stacked else step.observation
        changed, is_controllable = effects[action] != 0, controllable(effects)
        masks = {
            "controlled": changed & is_controllable,
            "controllable": is_controllable,
            "mean": is_controllable & (controlled_by_mean(effects, action) != 0),
            "mode": controlled_by_mode(effects, action) != 0,
        }
        # Use the probe's frame, since a sticky action may have replaced `action` in `env`.
        after = frames[action].copy()
        if probe.stacked:
            after = np.concatenate([step.observation[1:], after[None]])
        yield Example(step.observation, action, after, changed, masks)
