"""Detects which agent acts in an env, and sets the mode of a stack that is left on "auto"."""
