"""Ground truth, scores and plots for blame masks."""
