"""The public functions that act on the state and the mode of a whole stack."""
