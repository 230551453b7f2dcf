"""Figures and animations of CEN's effects and blame masks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from effectwrap.config.parsing import Integer
from effectwrap.core.transitions import StepOutcome
from effectwrap.core.types import Action, Env, PathLike
from effectwrap.evaluation.figures import (
    ANIMATION_SUFFIXES,
    finalize_figure,
    require_plotting,
    save_animation,
)
from effectwrap.evaluation.masks.panels import PanelRow, StepFields, render_rows
from effectwrap.evaluation.masks.scores import get_bonus
from effectwrap.exploration.bonus import Bonus
from effectwrap.offline import Policy, iterate_steps
from effectwrap.state.mode import evaluating
from effectwrap.wrappers.stack.traversal import AnyEnv, get_component_names

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PANEL_TITLES = ("Frame", "Perceived effect", "Normal effect", "Controlled effect", "Mask")
MAX_FIGURE_STEPS, MAX_ANIMATION_STEPS = 50, 1000
_PANEL_INCHES, _STRIP_INCHES, _TITLE_INCHES, _CHARACTER_INCHES = 2.0, 0.2, 0.6, 0.075
_LABEL_FONT: dict[str, Any] = {"fontsize": 8, "family": "monospace"}


def draw_blame(
    model: AnyEnv,
    source: Env | Iterable[Any],
    path: PathLike | None = None,
    *,
    steps: int | None = None,
    policy: Policy | None = None,
    seed: int | None = 0,
) -> "Figure":
    """Draw frame, perceived effect, normal effect, controlled effect and mask of each step.

    Each image of the observation is a row, and vectors and categories are labeled strips. Effects
    are red where a value rises, and blue where it falls. The mask is green where this step's action
    is blamed, and blue where an earlier one is. A step's title has its action, and the bonus and
    novelty from a frozen copy of `model`. No wrapper in `model` or `source` learns from the steps.

    Args:
        model: The result of `fit_cen`, or an env with `ControlledEffectBonus`. Delayed blame
            requires a bonus that was trained online.
        source: An env to reset and roll out, or (observation, action, next observation) tuples.
        path: The output file, or None to skip saving. ".gif" and ".mp4" select an animation.
        steps: The number of steps in a figure (default 4) or an animation (default 60).
        policy: A function from an observation to an action. The default is random.
        seed: Seeds the env and the random actions.

    Returns:
        The figure, or an animation's last frame.

    Raises:
        ValueError: `source` is empty.
        gymnasium.error.DependencyNotInstalled: The extra "plot" is not installed.

    Examples:
        >>> from effectwrap import ControlledEffectBonus, make
        >>> env = ControlledEffectBonus(make("KeyDoor"))
        >>> len(draw_blame(env, make("KeyDoor"), steps=1).axes)
        5
    """
    suffix = Path(path or "").suffix.lower()
    require_plotting(video=suffix == ".mp4")
    is_animated = suffix in ANIMATION_SUFFIXES
    default_steps, max_steps = (60, MAX_ANIMATION_STEPS) if is_animated else (4, MAX_FIGURE_STEPS)
    step_count = Integer(1, max_steps)("steps", default_steps if steps is None else steps)
    bonus = _create_frozen_bonus(get_bonus(model))
    with ExitStack() as stack:
        if isinstance(source, gym.Env):
            if get_component_names(source):
                stack.enter_context(evaluating(source))
            source = iterate_steps(source, policy, seed)
        explanations = list(_explain_steps(bonus, islice(source, step_count)))
    if not explanations:
        raise ValueError("source is empty. Pass an env, or at least one transition.")
    titles, fields = zip(*explanations, strict=True)
    rows = render_rows(bonus.layout, fields)
    figure = _create_panel_grid(rows[0], 1 if is_animated else len(rows))
    updates = _fill_panel_grid(figure, titles, rows)
    if path is not None and is_animated:
        save_animation(updates, path)
        return figure
    return finalize_figure(list(updates)[-1], path, dpi=None)


def _create_frozen_bonus(bonus: Bonus) -> Bonus:
    """Copy `bonus`, so that scoring transitions leaves its episode state unchanged."""
    settings, layout = replace(deepcopy(bonus.settings), record=True, frozen=True), bonus.layout
    frozen_bonus = Bonus(layout.space, bonus.action_encoder.space, layout.wrapping, 1, settings)
    frozen_bonus.load_state_dict(bonus.state_dict())
    return frozen_bonus


def _explain_steps(bonus: Bonus, transitions: Iterable[Any]) -> Iterator[tuple[str, StepFields]]:
    """Yield each transition's title and fields. A gap between observations starts an episode."""
    previous, never = None, np.zeros(1, bool)
    for number, (observation, action, next_observation, *_) in enumerate(transitions, 1):
        step = bonus.build_transition(observation, action, next_observation)
        if previous is None or not all(map(np.array_equal, previous, step.before)):
            bonus.on_episode_start(step.envs, step.before)
        bonus.on_transition(step.envs, [action], previous := step.after, never)
        bonus.transform_rewards(StepOutcome(np.zeros(1), never, never, never, []))
        info = bonus.get_info(0)
        title = (
            f"Step {number}: action {_format_action(action)}, "
            f"bonus {info['intrinsic_reward']:.3g}, novelty {info['novelty']:.3g}"
        )
        frame = [part[0, -1].astype(float) for part in step.after]
        perceived = [new - old[0, -1] for new, old in zip(frame, step.before, strict=True)]
        controlled, normal, mask = ([part[0] for part in f] for f in bonus.explain_parts(step))
        delayed_mask = [part.copy() for part in bonus.get_blame_masks(0)[1]]  # the buffer is reused
        yield title, (frame, perceived, normal, controlled, delayed_mask, mask)


def _format_action(action: Action) -> str:
    values = np.ravel(action).tolist()
    text = ", ".join(f"{value:.3g}" if isinstance(value, float) else str(value) for value in values)
    return f"[{shorten(text, 60, placeholder=' …')}]" if len(values) > 1 else text


def _create_panel_grid(rows: Sequence[PanelRow], step_count: int) -> "Figure":
    """Return a figure with `step_count` subfigures, each with labeled empty axes for `rows`."""
    from matplotlib.figure import Figure

    heights = [
        _PANEL_INCHES * np.clip(np.divide(*row.panels[0].shape[:2]), 0.25, 1.5)
        if row.values is None
        else _STRIP_INCHES * len(row.labels)
        for row in rows
    ]
    margin = _CHARACTER_INCHES * (2 + max(len(label) for row in rows for label in row.labels))
    width, height = margin + len(PANEL_TITLES) * _PANEL_INCHES, sum(heights) + _TITLE_INCHES
    figure = Figure((width, step_count * height))
    top, bottom = 1 - _TITLE_INCHES / height, 0.03 / height
    figure.subplots_adjust(margin / width, bottom, 0.995, top, 0.03, 0.03)
    for subfigure in figure.subfigures(step_count, squeeze=False).flat:
        grid = subfigure.subplots(
            len(rows), len(PANEL_TITLES), squeeze=False, height_ratios=heights
        )
        for row, row_axes in zip(rows, grid, strict=True):
            for axes, panel in zip(row_axes, row.panels, strict=True):
                aspect = "equal" if row.values is None else "auto"
                axes.imshow(panel, interpolation="nearest", aspect=aspect)
                axes.set(xticks=[], yticks=[])
            ticks = np.linspace(-0.5, len(row.panels[0]) - 0.5, 2 * len(row.labels) + 1)[1::2]
            row_axes[0].set_yticks(ticks, row.labels, parse_math=False, **_LABEL_FONT)
            row_axes[0].tick_params(length=0)
        for axes, title in zip(grid[0], PANEL_TITLES, strict=True):
            axes.set_title(title, fontsize=10, y=1)
    return figure


def _fill_panel_grid(
    figure: "Figure", titles: Sequence[str], steps: Sequence[Sequence[PanelRow]]
) -> Iterator["Figure"]:
    """Draw each step in the next subfigure, cyclically, and yield `figure` after each."""
    for subfigure, title, rows in zip(cycle(figure.subfigs), titles, steps, strict=False):
        offset = 0.08 * figure.dpi / subfigure.bbox.height
        subfigure.suptitle(title, y=1 - offset, fontsize=11, weight="bold")
        panels = (panel for row in rows for panel in row.panels)
        for axes, panel in zip(subfigure.axes, panels, strict=True):
            axes.images[0].set_data(panel)
        if (values := rows[-1].values) is not None:
            for axes, column in zip(subfigure.axes[-len(PANEL_TITLES) :], values, strict=False):
                for text in axes.texts:
                    text.remove()
                for index, value in enumerate(column):
                    axes.text(0, index, f"{value:.4g}", ha="center", va="center", **_LABEL_FONT)
        yield figure
