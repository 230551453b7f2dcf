"""`search_states` on Atari games: cells from blame, Go-Explore's cells, and random play."""

import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.exploration.search_envs import DISTRACTORS, ROOM, StepListener, make_game
from benchmarks.runner import Result, build_parser, load_results, run_grid
from benchmarks.tables import Tables, format_table
from effectwrap import make, search_states

DOOR_NAME, ROOMS_NAME, GAMES_NAME = "search_door", "search_rooms", "search_games"
CELLS = "controlled", "downscale"
GAMES = "ALE/PrivateEye-v5", "ALE/Venture-v5"
_FIRST_ROOM = 1


class _LeftFirstRoomError(Exception):
    """Ends a search early."""


def measure_door(cells: str, distractor: str, steps: int, seed: int) -> Result:
    """Return the env steps until the first one beyond a door, or None if `steps` are too few."""
    step_count = 0

    def on_step(game: Any) -> None:
        nonlocal step_count
        step_count += 1
        if game.ale.getRAM()[ROOM] != _FIRST_ROOM:
            raise _LeftFirstRoomError

    with suppress(_LeftFirstRoomError):
        search_states(
            lambda: StepListener(make_game("MZR", distractor), on_step),
            steps,
            cells=cells,
            seed=seed,
            progress=False,
        )
        return {"door_step": None}
    return {"door_step": step_count}


def measure_rooms(cells: str, steps: int, seed: int) -> Result:
    """Return the rooms that a search of Montezuma's Revenge enters, and its best return."""
    rooms, start = set(), time.process_time()

    def on_step(game: Any) -> None:
        rooms.add(int(game.ale.getRAM()[ROOM]))

    archive = search_states(
        lambda: StepListener(make("MZR"), on_step), steps, cells=cells, seed=seed, progress=False
    )
    return {
        "rooms": len(rooms),
        "cell_count": len(archive),
        "best_return": max(archive.best_returns, default=0),
        "cpu_seconds": round(time.process_time() - start),
    }


def measure_game(game: str, cells: str, steps: int, seed: int) -> Result:
    """Return the highest return that any episode reaches. "random" plays whole episodes."""
    env = make(game)
    if cells != "random":
        archive = search_states(env, steps, cells=cells, seed=seed, progress=False)
        return {"best_return": max(archive.best_returns, default=0)}
    env.reset(seed=seed)
    env.action_space.seed(seed)
    best_return = episode_return = 0.0
    for action in islice(iter(env.action_space.sample, None), steps):
        _, reward, terminated, truncated, _ = env.step(action)
        best_return = max(best_return, episode_return := episode_return + float(reward))
        if terminated or truncated:
            episode_return, _ = 0.0, env.reset()
    return {"best_return": best_return}


def _format_door(run: Result) -> str:
    return (
        f"{run['door_step'] / 1000:.0f}K" if run["door_step"] else f"over {run['steps'] // 1000}K"
    )


def build_tables(results_directory: Path) -> Tables:
    def format_runs(name: str, format_run: Any, **criteria: object) -> str:
        return ", ".join(map(format_run, load_results(results_directory, name, **criteria)))

    door_rows = [
        [name, *(format_runs(DOOR_NAME, _format_door, cells=c, distractor=name) for c in CELLS)]
        for name in DISTRACTORS
    ]
    fields = "{rooms}", "{best_return:,.0f}", "{cell_count:,}", "{cpu_seconds}"
    room_rows = [
        [cells, *(format_runs(ROOMS_NAME, field.format_map, cells=cells) for field in fields)]
        for cells in CELLS
    ]
    methods = *CELLS, "random"
    game_rows = [
        [
            game,
            *(format_runs(GAMES_NAME, fields[1].format_map, game=game, cells=m) for m in methods),
        ]
        for game in GAMES
    ]
    tables = {
        "search-door": format_table(["Distractor", *CELLS], door_rows),
        "search-games": format_table(["Game", *methods], game_rows),
    }
    if load_results(results_directory, ROOMS_NAME):
        header = ["`cells`", "Rooms", "Best return", "Cells", "CPU seconds"]
        tables["search-rooms"] = format_table(header, room_rows)
    return tables


def main() -> None:
    parser = build_parser(__doc__, seed_count=3)
    parts = DOOR_NAME, ROOMS_NAME, GAMES_NAME
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=CELLS)
    parser.add_argument("--distractors", nargs="+", choices=DISTRACTORS, default=DISTRACTORS)
    options = parser.parse_args()
    if DOOR_NAME in options.parts:
        axes = {"cells": options.cells, "distractor": options.distractors, "steps": [120_000]}
        run_grid(DOOR_NAME, measure_door, options, **axes)
    if ROOMS_NAME in options.parts:
        run_grid(ROOMS_NAME, measure_rooms, options, cells=options.cells, steps=[300_000])
    if GAMES_NAME in options.parts:
        axes = {"game": GAMES, "cells": [*options.cells, "random"], "steps": [50_000]}
        run_grid(GAMES_NAME, measure_game, options, **axes)


if __name__ == "__main__":
    main()
