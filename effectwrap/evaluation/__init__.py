"""Metrics and plots for blame masks, representations, and policies under interventions."""

from effectwrap.evaluation.masks.atari import AtariProbe
from effectwrap.evaluation.masks.delayed import DelayedExample, delayed_truth
from effectwrap.evaluation.masks.effects import controllable, controlled_by_mean, controlled_by_mode
from effectwrap.evaluation.masks.ground_truth import Example, ground_truth
from effectwrap.evaluation.masks.plots import draw_blame
from effectwrap.evaluation.masks.probes import SparseEffect, probe_f1
from effectwrap.evaluation.masks.scores import MaskScore, mask_f1
from effectwrap.evaluation.protocols.evaluate import evaluate_protocols
from effectwrap.evaluation.protocols.plots import plot_bars, plot_radar
from effectwrap.evaluation.protocols.scores import ProtocolResults, ProtocolScore
from effectwrap.evaluation.protocols.sweep_results import Sweep, plot_sweep
from effectwrap.evaluation.protocols.sweeps import sweep
from effectwrap.evaluation.representation.futures import Futures, what_if
from effectwrap.evaluation.representation.probes import probe_variables
from effectwrap.evaluation.representation.report import ProbeReport
from effectwrap.evaluation.variable_checks import check_variables

__all__ = [
    "AtariProbe",
    "DelayedExample",
    "Example",
    "Futures",
    "MaskScore",
    "ProbeReport",
    "ProtocolResults",
    "ProtocolScore",
    "SparseEffect",
    "Sweep",
    "check_variables",
    "controllable",
    "controlled_by_mean",
    "controlled_by_mode",
    "delayed_truth",
    "draw_blame",
    "evaluate_protocols",
    "ground_truth",
    "mask_f1",
    "plot_bars",
    "plot_radar",
    "plot_sweep",
    "probe_f1",
    "probe_variables",
    "sweep",
    "what_if",
]
