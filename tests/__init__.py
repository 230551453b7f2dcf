"""A package, so that the one named tests that causal-world installs cannot shadow it."""
