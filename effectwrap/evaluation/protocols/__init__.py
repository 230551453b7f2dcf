"""Policy evaluation under interventions: protocols, sweeps, and their scores and plots."""
