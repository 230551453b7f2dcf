"""The documented import path of the thesis's counterfactual training."""

from effectwrap.thesis.counterfactual import collect_counterfactuals, predict_counterfactuals

__all__ = ["collect_counterfactuals", "predict_counterfactuals"]
