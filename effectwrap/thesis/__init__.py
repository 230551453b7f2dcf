"""The experiments of the CausalCF thesis."""
