"""Table 1 of the CEN paper: how well a probe decodes attribute changes from the masked effect."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cen_accuracy import fit_model, get_model_path
from benchmarks.cen_tasks import MZR_X_ADDRESSES, TASKS
from benchmarks.intervals import format_mean
from benchmarks.runner import Result, build_parser, load_results, run_grid
from benchmarks.tables import Tables, format_table
from effectwrap import ControlledEffectBonus, make
from effectwrap.core.types import Array
from effectwrap.evaluation import SparseEffect, probe_f1
from effectwrap.exploration.bonus import Bonus
from effectwrap.offline import iterate_steps

SAMPLE_COUNT = 35_000
DATA_SEED = 2000
ATTRIBUTES = {
    "Spiders": ("agent", "spider"),
    "Clusters-distractor": ("agent", "box"),
    "Lights-distractor": ("agent", "button", "light"),
    "MZR": ("agent", "skull"),
}
PAPER_F1 = {
    "Spiders": (1.0, 0.35),
    "Clusters-distractor": (0.76, 0.78),
    "Lights-distractor": (0.97, 0.93, 0.93),
    "MZR": (0.66, 0.19),
}
_SWITCH_SUFFIXES = {"button": "_pressed", "light": "_lit"}
"""The plane suffix of each attribute that only turns on, and so has two classes."""
_CHUNK_SIZE = 250

Sample = tuple[Array, Any, Array, Array | None]
"""Observation, action, next observation, and the true mask (None on MZR, where it is expensive)."""
LabeledStep = tuple[dict[str, int], Callable[[], Sample]]
"""The sign of each attribute's change, and a function that builds the transition on demand."""


def _generate_grid_steps(task: str) -> Iterator[LabeledStep]:
    """Step the symbolic env and render lazily, because rare classes need about a million steps."""
    renderer: Any = TASKS[task].make_env().unwrapped
    env = make(renderer.spec.id, **{**renderer.spec.kwargs, "observation": "symbolic"})
    _, rows, columns = renderer.planes.shape
    names, weight_rows = ATTRIBUTES[task], []
    for name in names:
        # A box on its target becomes a block at the same position, which is not a move.
        suffixes = {"box": ("_box", "_block")}.get(name, _SWITCH_SUFFIXES.get(name, name))
        plane_mask = np.array([plane.endswith(suffixes) for plane in renderer.plane_names])
        column_weights = np.ones(columns) if name in _SWITCH_SUFFIXES else np.arange(columns)
        weight_rows.append(
            (plane_mask[:, None, None] * np.ones((rows, 1)) * column_weights).ravel()
        )
    readout_matrix = np.array(weight_rows, np.float32)
    for step in iterate_steps(env, seed=DATA_SEED):
        before = readout_matrix @ step.observation.ravel()
        after = readout_matrix @ step.next_observation.ravel()
        signs = np.sign(after - before) * (after > 0)  # a removed entity counts as stationary

        def build_sample(step: Any = step) -> Sample:
            renderer.previous_planes, renderer.planes = step.observation, step.next_observation
            frames = renderer.observe(renderer.previous_planes), renderer.observe(renderer.planes)
            return frames[0], step.action, frames[1], renderer.controlled_mask()

        yield dict(zip(names, signs.astype(int).tolist(), strict=True)), build_sample


def _generate_mzr_steps(task: str) -> Iterator[LabeledStep]:
    env = TASKS[task].make_env()
    game: Any = env.unwrapped
    ram_snapshots: list[Array] = []
    for step in iterate_steps(
        env, seed=DATA_SEED, before_step=lambda: ram_snapshots.append(game.ale.getRAM())
    ):
        change = game.ale.getRAM().astype(int) - ram_snapshots.pop()

        def build_sample(step: Any = step) -> Sample:
            return step.observation, step.action, step.next_observation, None

        signs = {name: int(np.sign(change[address])) for name, address in MZR_X_ADDRESSES.items()}
        yield signs, build_sample


def _generate_balanced_samples(task: str, samples: int) -> Iterator[tuple[dict[str, int], Sample]]:
    """Yield transitions, each labeled for the attributes whose class is still below its quota."""
    class_counts = {name: 2 if name in _SWITCH_SUFFIXES else 3 for name in ATTRIBUTES[task]}
    quotas = {name: samples // count for name, count in class_counts.items()}
    remaining_count = sum(quotas[name] * count for name, count in class_counts.items())
    sample_counts: Counter[tuple[str, int]] = Counter()
    generate_steps = _generate_mzr_steps if task == "MZR" else _generate_grid_steps
    for labels, build_sample in generate_steps(task):
        if accepted_labels := {
            name: sign for name, sign in labels.items() if sample_counts[name, sign] < quotas[name]
        }:
            sample_counts.update(accepted_labels.items())
            remaining_count -= len(accepted_labels)
            yield accepted_labels, build_sample()
            if not remaining_count:
                return


def _load_or_fit_model(task: str, seed: int) -> Bonus:
    if not get_model_path(task, seed).exists():
        return fit_model(task, seed)[0]
    return ControlledEffectBonus(
        TASKS[task].make_env(), checkpoint=get_model_path(task, seed), device="cpu"
    ).component


def measure_probes(task: str, samples: int, seed: str) -> Result:
    """Probe one model per seed in `seed`, such as "0+1+2". All reuse one slow data collection."""
    seeds = [int(model_seed) for model_seed in seed.split("+")]
    models = [_load_or_fit_model(task, model_seed) for model_seed in seeds]
    stream = _generate_balanced_samples(task, samples)
    labels: dict[str, list[int]] = defaultdict(list)
    effects: dict[str, list[list[SparseEffect]]] = defaultdict(list)
    while chunk := list(islice(stream, _CHUNK_SIZE)):
        before, actions, after, truth = map(
            np.array, zip(*(step for _, step in chunk), strict=True)
        )
        batch = models[0].build_transitions(before, actions, after)
        perceived = batch.after[0][:, -1].astype(np.int16) - batch.before[0][:, -1]
        masks = [*(model.compute_masks(batch)[0] for model in models), perceived != 0]
        masks += [] if task == "MZR" else [truth]
        for row, (sample_labels, _) in enumerate(chunk):
            masked = [SparseEffect.of(perceived[row], mask[row]) for mask in masks]
            for name, sign in sample_labels.items():
                labels[name].append(sign)
                effects[name].append(masked)
    scores = {}
    for name, signs in labels.items():
        by_mask = list(zip(*effects[name], strict=True))
        by_model, (unmasked, *true_mask_effects) = by_mask[: len(models)], by_mask[len(models) :]
        shuffled_signs = np.random.default_rng(DATA_SEED).permutation(signs)
        scores[name] = {
            "ours": [
                probe_f1(model, signs, model_seed)
                for model, model_seed in zip(by_model, seeds, strict=True)
            ],
            "shuffled": probe_f1(by_model[0], shuffled_signs, seeds[0]),
            "every_changed_pixel": probe_f1(unmasked, signs, seeds[0]),
        }
        if true_mask_effects:
            scores[name]["true_mask"] = probe_f1(true_mask_effects[0], signs, seeds[0])
    return {"scores": scores}


def build_tables(results_directory: Path) -> Tables:
    rows = []
    for task, names in ATTRIBUTES.items():
        for run in load_results(results_directory, "cen_probes", task=task, samples=SAMPLE_COUNT):
            for name, paper_f1 in zip(names, PAPER_F1[task], strict=True):
                score = run["scores"][name]
                baselines = _format_scores(score, "true_mask", "every_changed_pixel", "shuffled")
                rows.append([task, name, format_mean(score["ours"]), *baselines, f"{paper_f1:.2f}"])
    mask_columns = ["Our mask", "True mask", "Every changed pixel", "Shuffled labels", "Paper"]
    return {"cen-probes": format_table(["Env", "Attribute", *mask_columns], rows)}


def _format_scores(score: Result, *keys: str) -> list[str]:
    return [f"{score[key]:.2f}" if key in score else "" for key in keys]


def main() -> None:
    parser = build_parser(__doc__, seed_count=3)
    parser.add_argument("--tasks", nargs="+", choices=ATTRIBUTES, default=list(ATTRIBUTES))
    parser.add_argument("--samples", type=int, default=SAMPLE_COUNT)
    options = parser.parse_args()
    options.seeds = ["+".join(map(str, options.seeds))]
    run_grid("cen_probes", measure_probes, options, task=options.tasks, samples=[options.samples])


if __name__ == "__main__":
    main()
