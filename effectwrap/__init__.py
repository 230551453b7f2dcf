"""Gymnasium wrappers for causal exploration and conditioning, under any SB3 agent."""

from effectwrap import sb3, vector
from effectwrap.causalcf.settings import RepresentationSettings
from effectwrap.cen.explanation import Explanation
from effectwrap.core.component import CheckpointError
from effectwrap.deployment.policy import StandalonePolicy
from effectwrap.envs.causalworld.actors import load_actor
from effectwrap.envs.registry import make, register_envs
from effectwrap.evaluation.causal.curiosity import Probe, find_probe
from effectwrap.evaluation.causal.graph import CausalGraph, discover_graph
from effectwrap.evaluation.causal.ranking import VariableRanking, rank_variables
from effectwrap.evaluation.protocols.evaluate import evaluate_protocols
from effectwrap.evaluation.protocols.sweeps import sweep
from effectwrap.evaluation.representation.estimation import fit_estimator
from effectwrap.evaluation.variable_checks import check_variables
from effectwrap.exploration.paths.follower import PathSettings
from effectwrap.exploration.paths.path import SearchPath
from effectwrap.exploration.protocols import BlamedStep
from effectwrap.exploration.settings import BonusSettings
from effectwrap.interventions.adaptive.settings import AdaptiveSettings
from effectwrap.interventions.joint import InfeasibleIntervention
from effectwrap.interventions.protocols import Protocol
from effectwrap.interventions.stages import Stage
from effectwrap.interventions.variables import Variable
from effectwrap.offline import collect, fit_cen, fit_representation
from effectwrap.sb3.fine_tuning import warm_start
from effectwrap.search import StateArchive, search_states
from effectwrap.state.mode import evaluating, freeze, get_mode, set_mode, unfreeze
from effectwrap.state.persistence import load, metrics, save
from effectwrap.thesis.counterfactual import train_counterfactual
from effectwrap.wrappers.adaptive import AdaptiveCurriculum
from effectwrap.wrappers.curriculum import InterventionCurriculum
from effectwrap.wrappers.path_curriculum import PathCurriculum
from effectwrap.wrappers.probe import ProbeWrapper
from effectwrap.wrappers.single import CausalRepWrapper, ControlledEffectBonus

__version__ = "0.3.0"
__all__ = [
    "AdaptiveCurriculum",
    "AdaptiveSettings",
    "BlamedStep",
    "BonusSettings",
    "CausalGraph",
    "CausalRepWrapper",
    "CheckpointError",
    "ControlledEffectBonus",
    "Explanation",
    "InfeasibleIntervention",
    "InterventionCurriculum",
    "PathCurriculum",
    "PathSettings",
    "Probe",
    "ProbeWrapper",
    "Protocol",
    "RepresentationSettings",
    "SearchPath",
    "Stage",
    "StandalonePolicy",
    "StateArchive",
    "Variable",
    "VariableRanking",
    "check_variables",
    "collect",
    "discover_graph",
    "evaluate_protocols",
    "evaluating",
    "find_probe",
    "fit_cen",
    "fit_estimator",
    "fit_representation",
    "freeze",
    "get_mode",
    "load",
    "load_actor",
    "make",
    "metrics",
    "rank_variables",
    "save",
    "sb3",
    "search_states",
    "set_mode",
    "sweep",
    "train_counterfactual",
    "unfreeze",
    "vector",
    "warm_start",
]

register_envs()
