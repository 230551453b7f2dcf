"""Learning curves of the bonus and its baselines: a sweep of scales, then the final runs."""

from benchmarks.exploration.methods import ABLATIONS, METHODS, measure_learning_curve
from benchmarks.exploration.plan import FINAL_NAME, SWEEP_NAME, build_final_cells, build_sweep_cells
from benchmarks.exploration.tasks import ALL_TASKS
from benchmarks.runner import build_parser, run_cells

STAGES = ("sweep", "cheap", "expensive", "variants")


def main() -> None:
    parser = build_parser(__doc__, seed_count=None)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--tasks", nargs="+", choices=ALL_TASKS, default=ALL_TASKS)
    parser.add_argument("--methods", nargs="+", choices=(*METHODS, *ABLATIONS))
    options = parser.parse_args()
    selection = options.tasks, options.methods, options.seeds
    for stage in options.stages:
        if stage == "sweep":
            run_cells(SWEEP_NAME, measure_learning_curve, options, build_sweep_cells(*selection))
        else:
            run_cells(
                FINAL_NAME,
                measure_learning_curve,
                options,
                build_final_cells(options.results, stage, *selection),
            )


if __name__ == "__main__":
    main()
