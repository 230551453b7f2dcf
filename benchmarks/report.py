"""Write the tables and plots of the docs and the README from the stored results. Runs no cell."""

import argparse
from pathlib import Path

from benchmarks import cen_accuracy, cen_probes, cen_speed, headlines, overhead, throughput
from benchmarks.causalcf import from_scratch, published, simulator
from benchmarks.exploration import (
    ablations,
    cameras,
    continuous,
    default_agents,
    delayed_blame,
    paths,
    plots,
    search,
    suite,
    summary,
)
from benchmarks.robustness import (
    agents,
    causal,
    conditioning,
    control_loop,
    curricula,
    forecasts,
    probes,
    tracking,
)
from benchmarks.runner import RESULTS_DIRECTORY
from benchmarks.tables import Tables, insert_tables

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
_TABLE_MODULES = (
    *(cen_accuracy, cen_probes, cen_speed, headlines, overhead, throughput),
    *(from_scratch, published, simulator),
    *(ablations, cameras, continuous, default_agents, delayed_blame, paths, search, suite, summary),
    *(agents, causal, conditioning, control_loop, curricula, forecasts, probes, tracking),
)


def build_all_tables(results_directory: Path) -> Tables:
    """Build the tables of every benchmark."""
    return {
        name: text
        for module in _TABLE_MODULES
        for name, text in module.build_tables(results_directory).items()
    }


def find_pages(docs_directory: Path) -> list[Path]:
    """Return the pages in `docs_directory`, and the README beside it."""
    return [*docs_directory.parent.glob("README.md"), *docs_directory.rglob("*.md")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS_DIRECTORY)
    parser.add_argument("--docs", type=Path, default=DOCS_DIRECTORY)
    options = parser.parse_args()
    tables = build_all_tables(options.results)
    for page in find_pages(options.docs):
        page.write_text(insert_tables(page.read_text("utf-8"), tables), "utf-8")
    images = options.docs / "images"
    cen_speed.plot_f1_curves(options.results, images / "cen_speed.png")
    plots.plot_learning_curves(options.results, images / "exploration.png")
    from_scratch.plot_learning_curves(options.results, images / "from_scratch.png")


if __name__ == "__main__":
    main()
