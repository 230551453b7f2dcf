"""Learn a representation on Pushing; train Picking with it and without it; plot the scores.

The defaults are the thesis's budget: about a day for each of three agents. Run it again to resume.
"""

import argparse
from pathlib import Path

from effectwrap import evaluate_protocols
from effectwrap.evaluation import plot_bars
from effectwrap.recipe import Recipe, representation_of, train

EPISODE_COUNT = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="Picking", help="or one with more objects: Stacking2")
    parser.add_argument("--shrink", type=int, default=1, help="divide every budget by this")
    parser.add_argument("--protocols", nargs="+", help="such as P0 P5; the default is all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="number of evaluation processes")
    parser.add_argument("--output", type=Path, default=Path("output"))
    options = parser.parse_args()

    baseline = Recipe(options.task, "intervene", seed=options.seed)
    source_directory = options.output / "Pushing" / "iterated"  # shared with thesis_variants.py
    train(Recipe("Pushing", "iterated", seed=options.seed).shrunk(options.shrink), source_directory)
    transfer = Recipe(
        baseline.task,
        "counterfactual",
        transfer_from=str(representation_of(source_directory)),
        seed=baseline.seed,
    )
    results = {}
    for name, recipe in (("intervene", baseline), ("transfer", transfer)):
        run_directory = options.output / baseline.task / name
        results[name] = scores = evaluate_protocols(
            train(recipe.shrunk(options.shrink), run_directory),
            baseline.task,
            protocols=options.protocols,
            episodes=max(EPISODE_COUNT // options.shrink, 1),
            jobs=options.jobs,
        )
        scores.save(run_directory / "protocols.json")
        print(name, scores, sep="\n")
    plot_bars(results, options.output / f"{baseline.task}_transfer.png")
    print(f"The agents, scores and plot are in {options.output}.")


if __name__ == "__main__":
    main()
