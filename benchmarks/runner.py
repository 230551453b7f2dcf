"""Runs a grid of cells, each on one thread, and stores one JSON line per cell so runs resume."""

import argparse
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.provenance import describe_machine, get_current_commit, get_default_settings
from effectwrap.evaluation.parallel import run_jobs

Result = dict[str, Any]
RESULTS_DIRECTORY = Path(__file__).parent / "results"
EVALUATION_SEED_OFFSET = 10_000
"""The first seed of the evaluation envs."""


def build_parser(description: str | None, seed_count: int | None) -> argparse.ArgumentParser:
    """Build a parser with the options common to all benchmarks.

    `--seeds` defaults to `range(seed_count)`. Seeds from 100 up are reserved for tuning.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=seed_count and list(range(seed_count))
    )
    parser.add_argument("--jobs", type=int, default=1, help="number of cells to run in parallel")
    parser.add_argument("--address", help="address of a Ray cluster on which to run the cells")
    parser.add_argument(
        "--results",
        type=Path,
        default=RESULTS_DIRECTORY,
        help="results directory; stored cells are skipped",
    )
    return parser


def run_grid(
    name: str, measure: Callable[..., Result], options: argparse.Namespace, **axes: Sequence[Any]
) -> list[Result]:
    """Call `run_cells` on the Cartesian product of `axes` and `options.seeds`."""
    axes["seed"] = options.seeds
    cells = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    return run_cells(name, measure, options, cells)


def run_cells(
    name: str, measure: Callable[..., Result], options: argparse.Namespace, cells: list[Result]
) -> list[Result]:
    """Run `measure(**cell)` for each cell with no stored row, and return the row of every cell.

    A cell's keys are stored in its row, so `measure`'s parameter names are part of the file format.
    """
    completed_cells = [_get_cell(row) for row in load_results(options.results, name)]
    pending_jobs = [(measure, cell) for cell in cells if cell not in completed_cells]
    provenance = {"commit": get_current_commit(), "settings": get_default_settings(name)}
    for _, row in run_jobs(_run_cell, pending_jobs, options.jobs, options.address):
        append_result(options.results, name, row | provenance)
        print(f"Finished {name}: {_get_cell(row)}", flush=True)
    rows = load_results(options.results, name)
    return [next(row for row in rows if _get_cell(row) == cell) for cell in cells]


def append_result(results_directory: Path, name: str, row: Result) -> None:
    """Append `row` in a single write, so that concurrent runs can use the same file."""
    results_directory.mkdir(parents=True, exist_ok=True)
    with (results_directory / f"{name}.jsonl").open("ab", buffering=0) as file:
        file.write(f"{json.dumps(row)}\n".encode())


def load_results(results_directory: Path, name: str, **criteria: object) -> list[Result]:
    """Load the rows that match `criteria`, sorted by cell rather than by order of completion."""
    path = results_directory / f"{name}.jsonl"
    lines = path.read_bytes().splitlines() if path.exists() else ()
    rows = filter_results(map(json.loads, lines), **criteria)
    return sorted(rows, key=lambda row: "_".join(map(str, _get_cell(row).values())) + ".")


def filter_results(results: Iterable[Result], **criteria: object) -> list[Result]:
    """Return the results whose fields equal `criteria`."""
    return [result for result in results if all(result[key] == criteria[key] for key in criteria)]


def _get_cell(row: Result) -> Result:
    return {key: row[key] for key in row.get("cell", ())}


def _run_cell(measure: Callable[..., Result], cell: Result) -> Result:
    torch.set_num_threads(1)
    return {**cell, **measure(**cell), "cell": list(cell), "machine": describe_machine()}
