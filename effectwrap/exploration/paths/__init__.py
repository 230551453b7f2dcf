"""Paths that a search found, and training along them."""
