"""The CEN paper's grid worlds, on our NumPy engine or on Griddly."""
