"""The README's tables: the means of selected results, beside their baselines."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.exploration import mzr, suite
from benchmarks.exploration.methods import BASELINES, EFFECTWRAP, NO_BLAME, NO_BONUS
from benchmarks.exploration.plan import FINAL_NAME
from benchmarks.exploration.summary import compute_final_return
from benchmarks.runner import Result, load_results
from benchmarks.tables import Tables, format_table

_BONUS_TASKS = {
    "KeyDoor": (FINAL_NAME, "KeyDoor"),
    "MiniGrid DoorKey-8x8": (FINAL_NAME, "DoorKey-8x8"),
    "The same, with a noisy TV": (FINAL_NAME, "DoorKey-8x8+TV"),
    "MountainCarContinuous with distractors, under SAC": (FINAL_NAME, "MountainCar"),
    "MiniGrid ObstructedMaze-1Dlh, held out": (suite.NAME, "ObstructedMaze-1Dlh"),
    "MiniGrid BlockedUnlockPickup, held out": (suite.NAME, "BlockedUnlockPickup"),
    "MinAtar Freeway, held out": (suite.NAME, "MinAtar-Freeway"),
}


def _compute_mean(
    directory: Path, name: str, read_value: Callable[[Result], Any], **criteria: object
) -> float:
    values = [read_value(run) for run in load_results(directory, name, **criteria)]
    return float(np.mean(values)) if values else np.nan


def _format_number(value: float) -> str:
    digits = 2 if -1 < value < 2 else 0
    return "" if np.isnan(value) else f"{round(value, digits) + 0.0:,.{digits}f}"


def _build_bonus_table(directory: Path) -> str:
    rows = []
    for label, (name, task) in _BONUS_TASKS.items():
        get_return = partial(_compute_mean, directory, name, compute_final_return, task=task)
        cells = [_format_number(get_return(method=m)) for m in (EFFECTWRAP, NO_BLAME, NO_BONUS)]
        best = max(BASELINES, key=lambda method: get_return(method=method))
        best_return = _format_number(get_return(method=best))
        rows.append([label, *cells, best_return and f"{best_return} ({best})"])
    title = "[The bonus](docs/results/exploration.md): final return"
    return format_table([title, EFFECTWRAP, "No blame", "No bonus", "Best baseline"], rows)


def _build_other_table(directory: Path) -> str:
    def format_mean(name: str, read_value: Callable[[Result], Any], **criteria: object) -> str:
        return _format_number(_compute_mean(directory, name, read_value, **criteria))

    times = mzr.load_milliseconds(directory)
    costs = [times[name] / times["PPO"] for name in times if name not in ("PPO", EFFECTWRAP)]
    door = partial(format_mean, "search_door", itemgetter("door_step"), distractor="none")
    thruster = partial(format_mean, "conditioning", itemgetter("A"), task="Thruster", agent="PPO")
    reaching = partial(format_mean, "hidden_variables", itemgetter("A"), task="Reaching")
    lander = partial(format_mean, "curricula_hard", itemgetter("mean"), task="Lander")
    protocols = partial(format_mean, "from_scratch", lambda run: [*run["integrated"].values()])
    pushing, picking = (partial(protocols, task=task) for task in ("Pushing", "Picking"))

    def format_payload(key: str) -> str:
        task = "Arm, angles only"
        return format_mean("variable_probes", lambda run: run[key]["mass:load"][-1], task=task)

    def format_f1(key: str) -> str:
        task = "Spiders"
        return format_mean("cen_accuracy", lambda run: run["scores"]["controlled"][key], task=task)

    rows = [
        [
            "[An arm's payload](docs/results/representation.md#what-can-be-read) from its joint "
            "angles alone, R²",
            format_payload("ours"),
            f"{format_payload('untrained')} from an untrained encoder",
        ],
        [
            "[A hidden rotation of the thrust](docs/results/representation.md#with-sb3s-default-"
            "policies), return of the default PPO",
            thruster(method=EFFECTWRAP),
            f"{thruster(method='blind')} blind; {thruster(method='oracle, ReLU')} for an oracle",
        ],
        [
            "[CausalWorld's Reaching](docs/results/representation.md#several-reversed-motors) "
            "with fingers that may be reversed, return",
            reaching(method=EFFECTWRAP),
            f"{reaching(method='blind')} blind; {reaching(method='oracle')} for an oracle",
        ],
        [
            "[CausalWorld's Pushing](docs/results/causalcf.md#from-scratch), mean of 12 protocols",
            pushing(agent="inferred"),
            f"{pushing(agent='randomized')} with the same interventions and no representation; "
            f"{pushing(agent='no_intervene')} with neither",
        ],
        [
            "[CausalWorld's Picking](docs/results/causalcf.md#from-scratch) with Pushing's "
            "representation, mean of 12 protocols",
            picking(agent="transfer"),
            f"{picking(agent='randomized')} with the same interventions and no representation",
        ],
        [
            "[The adaptive curriculum](docs/results/adaptive.md#hard-tasks) on a held-out landing "
            "task, success",
            lander(curriculum="adaptive"),
            f"{lander(curriculum='uniform')} with uniform sampling",
        ],
        [
            "[Blame on Spiders](docs/results/cen.md#pixel-f1), pixel F1",
            format_f1("f1"),
            f"0.88 in the paper; {format_f1('every_changed_pixel')} for every changed pixel",
        ],
        [
            "[The search](docs/results/search.md): steps to the first door of Montezuma's Revenge, "
            "with simulator resets",
            door(cells="controlled"),
            f"{door(cells='downscale')} with Go-Explore's cells",
        ],
        [
            "[Time that the bonus adds to PPO](docs/results/speed.md#beside-other-bonuses) on that "
            "game's first 20K steps, with the agent on a CPU",
            f"{times[EFFECTWRAP] / times['PPO']:.0%}",
            f"{min(costs):.0%} to {max(costs):.0%} for RLeXplore's",
        ],
    ]
    return format_table(["Other results", EFFECTWRAP, "Baseline"], rows)


def build_tables(results_directory: Path) -> Tables:
    return {
        "headline-bonus": _build_bonus_table(results_directory),
        "headline-others": _build_other_table(results_directory),
    }
