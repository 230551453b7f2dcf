"""The CEN paper's network and its ADM baseline, for 64x64 RGB frames scaled to [0, 1]."""
