"""The adaptive curriculum, which widens the sampling ranges as the agent succeeds."""
