"""Variables for any env that runs on MuJoCo."""
