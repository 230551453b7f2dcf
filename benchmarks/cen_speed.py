"""F1 against CPU seconds on Spiders, for effectwrap's CEN, the paper's dense network and ADM.

Each baseline is scored twice at every checkpoint: with the paper's threshold, and tuned. The tuned
mask keeps only changed pixels, as effectwrap's does, at the best threshold on a validation set.
"""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks.baselines.adm import Adm
from benchmarks.baselines.dense_cen import DenseCen
from benchmarks.cen_tasks import collect_held_out_examples, collect_training_data
from benchmarks.runner import Result, build_parser, load_results, run_grid
from benchmarks.tables import Tables, format_table
from effectwrap import fit_cen
from effectwrap.core.types import Array
from effectwrap.evaluation import Example, mask_f1
from effectwrap.training.torch_scope import has_bfloat16

TASK = "Spiders"
UPDATE_COUNTS = (100, 300, 1000, 3000)
CHECKPOINT_SECONDS = (15, 30, 60, 120, 300, 600, 1200)
BASELINES: dict[str, tuple[type[DenseCen | Adm], int]] = {
    "dense": (DenseCen, 1200),
    "adm": (Adm, 120),
}
LABELS = {"ours": "effectwrap", "dense": "Paper's network", "adm": "ADM"}
THRESHOLDS = np.geomspace(1e-4, 0.3, 22)
BATCH_SIZE = 32
_COLUMNS = {"f1": "F1", "tuned_f1": "F1, mask tuned", "action_accuracy": "Action accuracy"}
Baseline = DenseCen | Adm


def measure_effectwrap(method: str, seed: int) -> Result:
    """Fit a new model for each update count, because the learning rate decays over a fit."""
    dataset, points = collect_training_data(TASK, seed), []
    for updates in UPDATE_COUNTS:
        start = time.process_time()
        model = fit_cen(dataset, updates, seed=seed, device="cpu", progress=False)
        seconds = time.process_time() - start
        score = mask_f1(model, collect_held_out_examples(TASK))["controlled"]
        points.append({"seconds": round(seconds), "f1": score.f1})
    return {"points": points, "every_changed_pixel": score.every_changed_pixel}


def measure_baseline(method: str, rate: float, seconds: int, seed: int) -> Result:
    """Train once, with effectwrap's data and precision. Scoring is excluded from the time."""
    dataset, rng = collect_training_data(TASK, seed), np.random.default_rng(seed)
    validation_examples = collect_held_out_examples(TASK, 500, seed=100)
    test_examples = collect_held_out_examples(TASK)
    torch.manual_seed(seed)
    model: Baseline = BASELINES[method][0](dataset.actions.shape[1])
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    points, elapsed_seconds = [], 0.0
    for checkpoint_seconds in CHECKPOINT_SECONDS:
        if checkpoint_seconds > seconds:
            break
        model.train()
        while elapsed_seconds < checkpoint_seconds:
            start = time.process_time()
            batch = dataset.get_batch(rng.integers(len(dataset), size=BATCH_SIZE))
            actions = torch.from_numpy(batch.actions.argmax(1))
            with _create_autocast():
                loss = model.compute_loss(
                    _convert_frames(batch.before[0][:, -1]),
                    actions,
                    _convert_frames(batch.after[0][:, -1]),
                )
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            elapsed_seconds += time.process_time() - start
        model.eval()
        scores = _score_baseline(model, validation_examples, test_examples)
        points.append({"seconds": checkpoint_seconds, **scores})
    return {"points": points}


def _score_baseline(
    model: Baseline, validation_examples: list[Example], test_examples: list[Example]
) -> Result:
    def build_scorer(examples: list[Example]) -> Callable[[float, bool], float]:
        saliency = _apply_in_batches(model.compute_saliency, examples)
        truth = np.array([example.masks["controlled"].any(-1) for example in examples])
        changed = np.array([example.changed.any(-1) for example in examples])

        def compute_f1(threshold: float, changed_only: bool) -> float:
            mask = (saliency > threshold) & (changed | (not changed_only))
            return float(2 * (mask & truth).sum() / (mask.sum() + truth.sum()))

        return compute_f1

    score_validation, score_test = build_scorer(validation_examples), build_scorer(test_examples)
    best_threshold = max(THRESHOLDS, key=lambda threshold: score_validation(threshold, True))
    result = {
        "f1": score_test(model.paper_threshold, False),
        "tuned_f1": score_test(best_threshold, True),
    }
    if isinstance(model, Adm):
        predicted_actions = _apply_in_batches(
            lambda before, _, after: model(before, after)[0].argmax(1), test_examples
        )
        result["action_accuracy"] = float(
            np.mean(predicted_actions == [example.action for example in test_examples])
        )
    return result


def _apply_in_batches(
    function: Callable[[Tensor, Tensor, Tensor], Tensor], examples: list[Example]
) -> Array:
    outputs = []
    for start in range(0, len(examples), BATCH_SIZE):
        batch = examples[start : start + BATCH_SIZE]
        before = _convert_frames(np.array([example.observation for example in batch]))
        after = _convert_frames(np.array([example.next_observation for example in batch]))
        with torch.no_grad(), _create_autocast():
            outputs.append(
                function(before, torch.tensor([example.action for example in batch]), after).float()
            )
    return torch.cat(outputs).numpy()


def _convert_frames(pixels: Array) -> Tensor:
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def _create_autocast() -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16(torch.device("cpu")))


def build_tables(results_directory: Path) -> Tables:
    rows = [
        [LABELS[run["method"]], f"{point['seconds']:,}"]
        + [f"{point[key]:.3f}" if key in point else "" for key in _COLUMNS]
        for run in load_results(results_directory, "cen_speed")[::-1]
        for point in (run["points"] if run["method"] == "ours" else run["points"][-1:])
    ]
    return {"cen-speed": format_table(["Method", "CPU s", *_COLUMNS.values()], rows)}


def plot_f1_curves(results_directory: Path, path: Path) -> None:
    figure = Figure((6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for run in load_results(results_directory, "cen_speed")[::-1]:
        color = f"C{list(LABELS).index(run['method'])}"
        for key, style, label_suffix in (("f1", "o-", ""), ("tuned_f1", "o:", ", mask tuned")):
            if key in run["points"][0]:
                curve = np.array([(point["seconds"], point[key]) for point in run["points"]])
                axes.plot(
                    *curve.T, style, color=color, ms=4, label=LABELS[run["method"]] + label_suffix
                )
        if "every_changed_pixel" in run:
            axes.axhline(
                run["every_changed_pixel"], color="grey", lw=1, label="Every changed pixel"
            )
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, fontsize=9)
    axes.set(xscale="log", ylim=(0, 1.02), xlabel="CPU seconds", ylabel="Pixel F1", title=TASK)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = build_parser(__doc__, seed_count=1)
    parser.add_argument("--methods", nargs="+", choices=LABELS, default=list(LABELS))
    parser.add_argument("--rate", type=float, default=1e-3, help="the baselines' learning rate")
    parser.add_argument(
        "--seconds", type=int, choices=CHECKPOINT_SECONDS, help="CPU seconds for each baseline"
    )
    options = parser.parse_args()
    for method in options.methods:
        if method == "ours":
            run_grid("cen_speed", measure_effectwrap, options, method=[method])
        else:
            seconds = options.seconds or BASELINES[method][1]
            axes = {"method": [method], "rate": [options.rate], "seconds": [seconds]}
            run_grid("cen_speed", measure_baseline, options, **axes)


if __name__ == "__main__":
    main()
