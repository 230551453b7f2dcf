"""CausalCF on CausalWorld."""
