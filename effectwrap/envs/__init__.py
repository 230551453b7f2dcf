"""Built-in envs. Griddly and CausalWorld are imported only when an env needs them."""
