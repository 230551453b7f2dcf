"""Records the commit, machine and default settings of a result, and detects changed defaults."""

import platform
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from effectwrap import AdaptiveSettings, BonusSettings, PathSettings, RepresentationSettings

_BENCHMARK_PREFIXES = {
    "bonus": ("camera", "cen", "delayed", "exploration", "overhead", "throughput"),
    "representation": (
        *("conditioning", "control", "from_scratch", "hidden", "overhead", "pendulum"),
        *("throughput", "tracking", "variable"),
    ),
    "path": ("path",),
    "adaptive": ("curricula", "overhead"),
}
"""For each wrapper, the name prefixes of the benchmarks that use it."""
_BASELINES = {
    *("none", "constant", "RND", "ICM", "E3B", "NGU", "CEN-NGU", "adm", "dense", "uniform"),
    *(
        "blind",
        "oracle",
        "oracle, ReLU",
        "frame stack",
        "RecurrentPPO",
        "no_intervene",
        "randomized",
    ),
}
"""Methods whose recorded runs stay when a default changes."""
_DEFAULTS = {
    "bonus": asdict(BonusSettings()),
    "representation": asdict(RepresentationSettings()),
    "path": asdict(PathSettings()),
    "adaptive": asdict(AdaptiveSettings()),
}


def get_default_settings(benchmark: str) -> dict[str, dict[str, object]]:
    """Return the defaults of the wrappers that `benchmark` uses. A cell's keys override them."""
    return {
        name: defaults
        for name, defaults in _DEFAULTS.items()
        if benchmark.startswith(_BENCHMARK_PREFIXES[name])
    }


def find_changed_settings(benchmark: str, rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the settings whose current default differs from, or is missing in, a row of ours."""
    changed = {
        setting
        for row in rows
        if not _BASELINES & {row.get(key) for key in ("method", "curriculum", "agent")}
        for wrapper, defaults in get_default_settings(benchmark).items()
        for setting, value in defaults.items()
        if row["settings"].get(wrapper, {}).get(setting, ...) != value
    }
    return sorted(changed)


def get_current_commit() -> str | None:
    """Return HEAD's short hash, plus "+" if the code has uncommitted changes; None without git."""
    try:
        commit = _run_git("rev-parse", "--short=7", "HEAD")
        changes = _run_git(
            "status", "--porcelain", "effectwrap", "benchmarks", ":!benchmarks/results"
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return f"{commit}+" if changes else commit


def describe_machine() -> str:
    """Return the processor name and the Python and torch versions."""
    # Older versions of torch have no `get_capabilities`.
    capabilities: dict[str, str] = getattr(torch.cpu, "get_capabilities", dict)()
    processor = capabilities.get("cpu_name") or platform.machine()
    if torch.cuda.is_initialized():
        processor += f" with {torch.cuda.get_device_name()}"
    return f"{processor}, Python {platform.python_version()}, torch {version('torch')}"


def _run_git(*git_arguments: str) -> str:
    command = ["git", "-C", str(Path(__file__).parents[1]), *git_arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
