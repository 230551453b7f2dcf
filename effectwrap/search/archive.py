"""The result of a search, and its file."""

import zlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from effectwrap.checkpoint.files import read_checkpoint, write_checkpoint
from effectwrap.checkpoint.snapshots import deserialize, serialize
from effectwrap.config.fields import as_dict
from effectwrap.config.parsing import parse_boolean
from effectwrap.core.component import CheckpointError, StateDict
from effectwrap.core.types import PathLike
from effectwrap.evaluation.figures import (
    create_figure,
    finalize_figure,
    require_plotting,
    save_video,
)
from effectwrap.exploration.paths.distractors import DistractorFilter
from effectwrap.exploration.paths.path import SearchPath
from effectwrap.search.cells import Cell, CellTable
from effectwrap.search.explorer import Goal, SearchState
from effectwrap.search.factored import FactoredTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ENTRY = "state_archive"
_SEARCH_FIELDS = "step_cost", "steps"
_FRAMES_PER_SECOND = 15
_MIN_VIDEO_HEIGHT = 320


def get_table_class(cells: str) -> type[CellTable]:
    """Return the table for a value of `search_states`' argument `cells`."""
    return FactoredTable if cells == "factored" else CellTable


@dataclass(repr=False, eq=False)
class StateArchive:
    """The states that `search_states` reached, and its best paths."""

    search: SearchState
    description: dict[str, Any]
    """The env's spaces and wrappers, and the settings that a resumed search must keep."""
    best_paths: list[SearchPath] = field(default_factory=list)
    """The shortest known path to each of the three highest returns, best first."""
    history: list[tuple[int, int, float]] = field(default_factory=list)
    """Rows of env steps, cells, and the best return so far, which is NaN before any gain."""

    def __len__(self) -> int:
        return len(self.search.table.cells)

    def __repr__(self) -> str:
        returns = ", ".join(f"{value:g}" for value in self.best_returns) or "none"
        return f"<StateArchive: {len(self):,} cells, {self.steps:,} steps, best returns {returns}>"

    @property
    def steps(self) -> int:
        """The env steps that the search has taken, including those of its checks and replays."""
        return self.search.steps

    @property
    def seed(self) -> int:
        """The seed of the episode that was searched."""
        return int(self.description["seed"])

    @property
    def best_returns(self) -> list[float]:
        """The return of each of `best_paths`."""
        return [path.total_reward for path in self.best_paths]

    def save(self, path: PathLike) -> None:
        """Write the archive to one safetensors file, whose header has the flag `holds_pickles`."""
        search, table = self.search, self.search.table
        contents, holds_pickles = serialize(
            {
                "table": {name: getattr(table, name) for name in ("group_starts", "scales")},
                "search": {name: getattr(search, name) for name in _SEARCH_FIELDS},
                "distractors": as_dict(search.distractors),
                "cells": [as_dict(cell) for cell in table.cells],
                "goals": [tuple(goal) for goal in search.goals],
                "paths": [as_dict(each) | {"distractors": None} for each in self.best_paths],
                "history": self.history,
            }
        )
        description = self.description | {"holds_pickles": holds_pickles or search.holds_pickles}
        entry = StateDict(description, {"contents": np.frombuffer(contents, np.uint8)})
        write_checkpoint(path, {_ENTRY: [entry]})

    @classmethod
    def load(cls, path: PathLike, *, allow_pickle: bool = False) -> "StateArchive":
        """Read a file from `save`.

        Args:
            path: The file.
            allow_pickle: Open a file whose snapshots hold Python objects, which can run any code.

        Raises:
            CheckpointError: The file is damaged, or holds pickles that were not allowed.
        """
        allow_pickle = parse_boolean("allow_pickle", allow_pickle)
        if _ENTRY not in (entries := read_checkpoint(path)):
            raise CheckpointError(f"{path} is not a StateArchive. Open it with effectwrap.load.")
        description = dict(entries[_ENTRY][0].description)
        if (holds_pickles := description.pop("holds_pickles")) and not allow_pickle:
            raise CheckpointError(
                f"{path} holds pickles, which can run any code. If you trust it, pass "
                "allow_pickle=True."
            )
        contents = entries[_ENTRY][0].arrays["contents"].tobytes()
        data = deserialize(contents, allow_pickle=holds_pickles)
        cells = [Cell(**fields) for fields in data["cells"]]
        table = get_table_class(description["cells"])(**data["table"], cells=cells)
        goals = [Goal(*goal) for goal in data["goals"]]
        distractors = DistractorFilter(**data["distractors"])
        search = SearchState(
            table, distractors, **data["search"], holds_pickles=holds_pickles, goals=goals
        )
        paths = [SearchPath(**fields | {"distractors": distractors}) for fields in data["paths"]]
        return cls(search, description, paths, data["history"])

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Plot the cells and the best return against env steps, and save to any `path`."""
        steps, *columns = np.transpose(self.history)
        figure = create_figure(8, 3)
        labels = "Cells", "Best return"
        for axes, values, label in zip(
            figure.subplots(1, 2, sharex=True), columns, labels, strict=True
        ):
            axes.step(steps, values, where="post", marker=".", markevery=[-1])
            axes.set(xlabel="Env steps", ylabel=label)
        return finalize_figure(figure, path)

    def save_video(self, path: PathLike) -> None:
        """Write the best path as a GIF or an MP4, according to the suffix of `path`.

        Raises:
            ValueError: There is no path, or the env gave no images.
        """
        if not self.best_paths:
            raise ValueError("The search found no reward, so there is no path. Search for longer.")
        if not (frames := self.best_paths[0].frames):
            raise ValueError(
                "The observation is not a gray or RGB image. Search an env that was made with "
                "render_mode='rgb_array'."
            )
        require_plotting()
        factor = max(_MIN_VIDEO_HEIGHT // frames[0][0][0], 1)
        images = (np.frombuffer(zlib.decompress(x), np.uint8).reshape(shape) for shape, x in frames)
        enlarged = (
            image.repeat(factor, 0).repeat(factor, 1).repeat(3 // image.shape[-1], 2)
            for image in images
        )
        save_video(enlarged, path, _FRAMES_PER_SECOND)
