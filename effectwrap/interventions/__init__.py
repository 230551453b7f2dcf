"""Variables of an env, and schedules that intervene on them."""
