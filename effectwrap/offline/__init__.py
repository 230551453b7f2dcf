"""Collects transitions, and fits CEN or the representation before any agent is trained."""

from effectwrap.offline.collection import Dataset, Policy, collect, iterate_steps
from effectwrap.offline.fitting import fit_cen
from effectwrap.offline.representation import fit_representation

__all__ = ["Dataset", "Policy", "collect", "fit_cen", "fit_representation", "iterate_steps"]
