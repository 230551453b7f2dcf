"""Our reward: from masks to counts, and from counts to a bonus."""
