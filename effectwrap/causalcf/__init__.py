"""CausalCF: a representation of an episode's hidden causes, learned by predicting futures."""
