"""Per-task configuration: rewards, pretrained actors, and position ranges."""

from dataclasses import dataclass, field
from math import pi
from typing import Any

import numpy as np

from effectwrap.envs.causalworld import rewards
from effectwrap.interventions.distributions import Range

Spaces = tuple[Range, Range]
"""The ranges of spaces A and B."""

# A position is (radius, angle) for an object on the floor, or else (radius, angle, height).
_FLOOR: Spaces = (((0, -pi), (0.11, pi)), ((0.11, -pi), (0.15, pi)))
_ABOVE_CENTER: Spaces = (((0, 0, 0.08), (0, 0, 0.2)), ((0, 0, 0.2), (0, 0, 0.25)))


def build_cylinder_spaces(height: float) -> Spaces:
    """Return Table 2.3's position ranges for an object of `height` meters."""
    return ((0, -pi, height / 2), (0.11, pi, 0.15)), ((0.11, -pi, height / 2), (0.15, pi, 0.3))


def _build_sector_spaces(min_angle: float, max_angle: float) -> Spaces:
    return ((0.07, min_angle), (0.12, max_angle)), ((0.12, min_angle), (0.15, max_angle))


@dataclass(frozen=True)
class Task:
    """An upstream task, configured as in the thesis."""

    identifier: str
    options: dict[str, Any] = field(default_factory=dict)
    reward: rewards.RewardFunction | None = None
    """A faster implementation of the upstream dense reward under `options`."""
    actor: str | None = None
    block_spaces: Spaces | None = None
    """None selects `build_cylinder_spaces` for the blocks' height."""
    goal_spaces: Spaces = _FLOOR
    has_separate_goals: bool = False
    """Whether each goal has its own position. Otherwise the goals form one rigid structure."""

    @property
    def has_floor_goal(self) -> bool:
        """Whether a goal's position is (radius, angle), with no height."""
        return np.shape(self.goal_spaces[0][0]) == (2,)


TASKS = {
    "Pushing": Task(
        "pushing",
        {"dense_reward_weights": (750, 250, 0)},
        rewards.compute_pushing_reward,
        "pushing_ppo_curr1",
        block_spaces=_FLOOR,
    ),
    "Picking": Task(
        "picking",
        {},
        rewards.compute_picking_reward,
        "picking_ppo_curr1",
        goal_spaces=_ABOVE_CENTER,
    ),
    "Stacking2": Task("stacking2", {}, rewards.compute_stacking_reward, "stacking2_ppo_curr1"),
    "Reaching": Task(
        "reaching",
        actor="reaching_ppo_curr1",
        goal_spaces=build_cylinder_spaces(0.03),
        has_separate_goals=True,
    ),
    "PickAndPlace": Task(
        "pick_and_place",
        actor="pick_and_place_ppo_curr0",
        block_spaces=_build_sector_spaces(-5 * pi / 6, -pi / 6),
        goal_spaces=_build_sector_spaces(pi / 6, 5 * pi / 6),
    ),
    "Towers": Task("towers"),
    "StackedBlocks": Task("stacked_blocks"),
    "CreativeStackedBlocks": Task("creative_stacked_blocks"),
    "General": Task("general", has_separate_goals=True),
}
