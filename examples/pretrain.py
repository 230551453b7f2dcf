"""Fit CEN on random rollouts, save it, score it against ground truth, and plot its masks."""

import argparse
from pathlib import Path

from effectwrap import ControlledEffectBonus, collect, fit_cen, make, save
from effectwrap.evaluation import draw_blame, ground_truth, mask_f1

PLOTTED_STEPS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="MZR", help="any ALE game, KeyDoor or a grid world")
    parser.add_argument("--steps", type=int, default=60_000)
    parser.add_argument("--updates", type=int, default=10_000)
    parser.add_argument("--held-out", type=int, default=500)
    parser.add_argument("--output", type=Path, default=Path("output"))
    parser.add_argument("--checkpoint", type=Path, help="use this model instead of fitting one")
    options = parser.parse_args()
    file_stem = options.env.replace("/", "-")
    checkpoint = options.checkpoint or options.output / f"{file_stem}.safetensors"

    if not options.checkpoint:
        dataset = collect(make(options.env), options.steps)
        save(fit_cen(dataset, options.updates), checkpoint)
    env = ControlledEffectBonus(make(options.env), checkpoint=checkpoint, frozen=True)

    examples = list(ground_truth(make(options.env), options.held_out, seed=1))
    for truth, score in mask_f1(env, examples).items():
        print(f"{truth}: F1 {score.f1:.2f}; every changed pixel {score.every_changed_pixel:.2f}")

    controlled_examples = [example for example in examples if example.masks["controlled"].any()]
    plotted_examples = controlled_examples[:: max(len(controlled_examples) // PLOTTED_STEPS, 1)]
    transitions = [
        (example.observation, example.action, example.next_observation)
        for example in plotted_examples
    ]
    draw_blame(env, transitions, options.output / f"{file_stem}.png", steps=PLOTTED_STEPS)
    print(f"The model is in {checkpoint}, and the plot in {options.output}.")


if __name__ == "__main__":
    main()
