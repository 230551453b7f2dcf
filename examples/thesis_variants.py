"""Train the thesis's four variants, test them on the protocols, and plot the scores.

The defaults are the thesis's budget: about a day for each variant. Run it again to resume.
"""

import argparse
from pathlib import Path

from effectwrap import evaluate_protocols
from effectwrap.evaluation import plot_bars, plot_radar
from effectwrap.recipe import VARIANTS, Recipe, train

EPISODE_COUNT = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="Pushing", help="or Picking, Stacking2, ...")
    parser.add_argument(
        "--variants", nargs="+", default=VARIANTS, help="or ours: randomized, inferred"
    )
    parser.add_argument("--preset", default="thesis", help="or cpu, for about an hour per variant")
    parser.add_argument("--agent", default="SAC", help="or PPO, to fine-tune the shipped actor")
    parser.add_argument("--shrink", type=int, default=1, help="divide every budget by this")
    parser.add_argument("--protocols", nargs="+", help="such as P0 P5; the default is all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="number of evaluation processes")
    parser.add_argument("--output", type=Path, default=Path("output"))
    options = parser.parse_args()

    recipes = [
        Recipe(options.task, variant, options.agent, seed=options.seed, preset=options.preset)
        for variant in options.variants
    ]
    task, results = recipes[0].task, {}
    for recipe in (recipe.shrunk(options.shrink) for recipe in recipes):
        run_directory = options.output / task / recipe.variant
        results[recipe.variant] = scores = evaluate_protocols(
            train(recipe, run_directory),
            recipe.make_task,
            protocols=options.protocols,
            episodes=max(EPISODE_COUNT // options.shrink, 1),
            jobs=options.jobs,
        )
        scores.save(run_directory / "protocols.json")
        print(recipe.variant, scores, sep="\n")
    plot_bars(results, options.output / f"{task}_bars.png")
    plot_radar(results, options.output / f"{task}_radar.png")
    print(f"The agents, scores and plots are in {options.output}.")


if __name__ == "__main__":
    main()
