"""Online training: the learner, its replay buffer, statistics and compute back ends."""
