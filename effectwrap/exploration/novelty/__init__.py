"""The built-in measures of novelty."""
