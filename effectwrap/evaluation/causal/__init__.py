"""Experiments on a task: probes, its causal graph, and the variables that matter to a policy."""
