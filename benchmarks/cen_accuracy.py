"""Pixel F1 of the default CEN, fitted offline, on the paper's envs and a few more."""

import time
from dataclasses import asdict
from pathlib import Path

import numpy as np

from benchmarks.cen_tasks import TASKS, collect_held_out_examples, collect_training_data
from benchmarks.intervals import format_mean
from benchmarks.runner import Result, build_parser, load_results, run_grid
from benchmarks.tables import Tables, format_table
from effectwrap import fit_cen, save
from effectwrap.evaluation import mask_f1
from effectwrap.exploration.bonus import Bonus

PAPER_F1 = {"Spiders": "0.88", "Clusters": "0.93", "Lights": "0.97", "MZR": "0.43"}


def get_model_path(task: str, seed: int) -> Path:
    """Return where a fitted model is cached for the probes. Clear the cache after code changes."""
    return Path(f"output/models/{task}_{seed}.safetensors")


def fit_model(task: str, seed: int) -> tuple[Bonus, float]:
    """Fit and cache a model. Return it with the fit's CPU seconds, excluding data collection."""
    dataset, start = collect_training_data(task, seed), time.process_time()
    model = fit_cen(dataset, seed=seed, device="cpu", progress=False)
    seconds = time.process_time() - start
    save(model, get_model_path(task, seed))
    return model, seconds


def measure_accuracy(task: str, seed: int) -> Result:
    model, seconds = fit_model(task, seed)
    scores = {
        name: asdict(score)
        for name, score in mask_f1(model, collect_held_out_examples(task)).items()
    }
    return {"scores": scores, "cpu_seconds": round(seconds)}


def _format_scores(runs: list[Result], truth: str) -> list[str]:
    """Format CEN's F1, and the F1 of the baseline that blames every changed pixel."""
    scores = [run["scores"][truth] for run in runs]
    return [
        format_mean((score["f1"] for score in scores), 3),
        f"{scores[0]['every_changed_pixel']:.3f}",
    ]


def build_tables(results_directory: Path) -> Tables:
    rows = []
    for name, task in TASKS.items():
        if not (runs := load_results(results_directory, "cen_accuracy", task=name)):
            continue
        seconds = round(np.mean([run["cpu_seconds"] for run in runs]))
        paper_f1 = PAPER_F1.get(name.removesuffix("-distractor"), "")
        rows.append([f"{name} [{len(runs)}]", *_format_scores(runs, task.truth), paper_f1, seconds])
    header = ["Env [seeds]", "F1", "Every changed pixel", "Paper", "CPU s"]
    return {"cen-accuracy": format_table(header, rows)}


def main() -> None:
    parser = build_parser(__doc__, seed_count=3)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()
    run_grid("cen_accuracy", measure_accuracy, options, task=options.tasks)


if __name__ == "__main__":
    main()
