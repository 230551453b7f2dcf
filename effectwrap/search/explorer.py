"""Expands cells with pairs of rollouts from one state, with the same noise and different actions.

Whatever differs within a pair is the agent's doing. So each rollout explores, and is also the
exact counterfactual of the other.
"""

import zlib
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from effectwrap.core.types import Action, Array
from effectwrap.exploration.paths.distractors import DistractorFilter
from effectwrap.exploration.paths.path import compute_gain
from effectwrap.search.cells import DIED, SURVIVED, UNRECOVERABLE, UNTESTED, Cell, CellTable
from effectwrap.search.simulator import Simulator, State, stack_frames

ROLLOUT_STEPS = 32
_SURVIVAL_STEPS = 8
_MAX_UNCONTROLLED_DEATHS = 2
_DEATH_VISITS = 8  # a state that led to a death starts with this many visits
_SCENE_FRACTION = 0.15  # of an image's values
PATH_COUNT = 3


class Goal(NamedTuple):
    """The actions from the start of the episode to a gain."""

    score: float
    total_reward: float
    actions: Array


@dataclass
class SearchState:
    """All that a search accumulates."""

    table: CellTable
    distractors: DistractorFilter
    step_cost: float
    """The reward, at most 0, above which a reward is a gain."""
    steps: int = 0
    holds_pickles: bool = False
    goals: list[Goal] = field(default_factory=list)
    """The shortest way to each of the highest scores, best first."""

    def compute_gain(self, state: State) -> float:
        """Return a step's reward above the cost of time."""
        return compute_gain(state.reward, state.terminated, self.step_cost)

    def add_goal(self, goal: Goal) -> None:
        """Keep `goal` if it is among the best."""
        by_length = sorted([*self.goals, goal], key=lambda each: -len(each.actions))
        shortest = {each.score: each for each in by_length}
        self.goals = [shortest[score] for score in sorted(shortest, reverse=True)[:PATH_COUNT]]


@dataclass
class _Node:
    state: State
    actions: list[Action]
    """Since the expanded cell."""
    total_reward: float
    score: float
    parent: "_Node | None" = None
    is_dead: bool = False
    is_milestone: bool = False
    """The step had a gain, or changed the scene, and the one before it did not."""
    has_event: bool = False
    features: Array = field(init=False)
    has_control: bool = field(init=False)
    is_storable: bool = field(init=False)
    survived_steps: int = 0
    has_living_descendant: bool = False

    @property
    def is_final(self) -> bool:
        return self.is_dead or self.state.truncated

    @property
    def outcome(self) -> int:
        if self.survived_steps >= _SURVIVAL_STEPS:
            return SURVIVED
        return UNTESTED if self.has_living_descendant else DIED


class Explorer:
    """Adds what paired rollouts find to `search`."""

    def __init__(
        self, simulators: list[Simulator], search: SearchState, rng: np.random.Generator
    ) -> None:
        self._simulators, self._search, self._rng = simulators, search, rng
        self._encoder = simulators[0].encoder

    def explore(self, steps: int) -> None:
        """Expand cells until at most one of `steps` env steps remains."""
        search, end = self._search, self._search.steps + steps
        while (length := min((end - search.steps) // 2, ROLLOUT_STEPS)) > 0:
            self._expand_cell(search.table.sample(self._rng), length)
        search.holds_pickles |= any(each.snapshots.holds_pickles for each in self._simulators)

    def _expand_cell(self, cell: Cell, length: int) -> None:
        start = State(None, {"lives": cell.lives}, cell.key, [], zlib.decompress(cell.snapshot))
        root = _Node(start, [], cell.total_reward, cell.score)
        nodes = self._run_pairs(root, length)
        for node in reversed(nodes):
            assert node.parent is not None
            if not node.is_dead:
                node.has_living_descendant |= not node.survived_steps
                node.parent.has_living_descendant |= node.has_living_descendant
            node.parent.survived_steps = max(node.parent.survived_steps, node.survived_steps + 1)
        self._update_outcome(cell, root, nodes)
        entered = [self._store_node(cell, node) for node in nodes if node.is_storable]
        visited = {id(each): each for each in (cell, *entered)}
        for each in visited.values():
            each.visits += 1
        goals = (node for node in nodes if self._search.compute_gain(node.state) > 0)
        if best := max(goals, key=lambda node: (node.score, -len(node.actions)), default=None):
            self._search.add_goal(Goal(best.score, best.total_reward, _join_actions(cell, best)))

    def _run_pairs(self, start: _Node, length: int) -> list[_Node]:
        """When a pair diverges, the rollout that is worth following gets a new partner."""
        nodes: list[_Node] = []
        sample_actions = partial(self._simulators[0].iter_random_actions, self._rng)
        actions = sample_actions()
        while not start.is_final and len(start.actions) < length:
            first_action = next(actions)
            streams = [chain([first_action], actions), sample_actions(first_action)]
            for simulator in self._simulators:
                simulator.snapshots.restore(start.state.snapshot)
            pairs, branch = [(start, start)], None
            while branch is None and len(pairs[-1][0].actions) < length:
                first, second = map(self._step, self._simulators, pairs[-1], map(next, streams))
                pairs.append((first, second))
                branch = _select_branch(first, second)
                first.is_storable = second.is_storable = branch is None
            nodes += self._encode_pairs(pairs[1:])
            start, actions = pairs[-1][branch or 0], streams[branch or 0]
        return nodes

    def _step(self, simulator: Simulator, parent: _Node, action: Action) -> _Node:
        self._search.steps += 1
        state = simulator.step(action)
        total_reward = parent.total_reward + state.reward
        score = parent.score + self._search.compute_gain(state)
        is_dead = state.terminated or state.lives < parent.state.lives
        node = _Node(state, [*parent.actions, action], total_reward, score, parent, is_dead)
        node.has_event = score > parent.score or _changes_scene(parent.state, state)
        node.is_milestone = node.has_event and not parent.has_event
        return node

    def _encode_pairs(self, pairs: list[tuple[_Node, _Node]]) -> list[_Node]:
        search = self._search
        rollouts = [stack_frames(pair[side].state for pair in pairs) for side in range(2)]
        search.distractors.update(*rollouts)
        first, second = (self._encoder.encode(search.distractors.erase(x)) for x in rollouts)
        search.table.update_scales(self._encoder.compute_group_distances(first - second))
        for pair, *features in zip(pairs, first, second, strict=True):
            for node, values in zip(pair, features, strict=True):
                node.features, node.has_control = values.copy(), not np.array_equal(*features)
        return [node for pair in pairs for node in pair]

    def _update_outcome(self, cell: Cell, root: _Node, nodes: list[_Node]) -> None:
        if root.outcome == SURVIVED:
            cell.outcome = SURVIVED
        elif root.outcome == DIED and cell.outcome != SURVIVED:
            cell.uncontrolled_deaths += not any(node.has_control for node in nodes)
            cell.outcome = (
                UNRECOVERABLE if cell.uncontrolled_deaths >= _MAX_UNCONTROLLED_DEATHS else DIED
            )

    def _store_node(self, origin: Cell, node: _Node) -> Cell:
        """Return the cell that `node` is in."""
        table, state = self._search.table, node.state
        key, features = table.identify_state(state.key, node.features)
        index, is_close = table.find(key, features, self._search.steps)
        actions = _join_actions(origin, node)
        values = node.total_reward, node.score, state.lives, node.outcome
        cell = Cell(key, features, b"", actions, *values)
        cell.visits = _DEATH_VISITS * (node.outcome == DIED)
        if index < 0 or is_close:
            table.store(index, cell)
        if table.cells[index] is cell:
            cell.snapshot = zlib.compress(state.snapshot, 1)
        return table.cells[index]


def _changes_scene(before: State, after: State) -> bool:
    parts = zip(before.frames, after.frames, strict=False)
    return any(
        a.ndim == 5 and np.count_nonzero(a != b) > _SCENE_FRACTION * a.size for a, b in parts
    )


def _select_branch(first: _Node, second: _Node) -> int | None:
    """If the pair has diverged, return the index of the one to follow.

    A death, a reward or a change of scene may pause or replace whatever else moves in one of them.
    """
    if first.is_final or second.is_final:
        return int(first.is_final)
    if first.is_milestone != second.is_milestone:
        return int(second.is_milestone)
    return None


def _join_actions(cell: Cell, node: _Node) -> Array:
    return np.concatenate([cell.actions, np.array(node.actions, cell.actions.dtype)])
