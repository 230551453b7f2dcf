"""Linear probes of a causal representation, and checks of its forecasts."""
