"""CausalWorld's nine tasks as Gymnasium envs, on the unmodified `causal-world` package."""
