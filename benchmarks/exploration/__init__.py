"""Compares the exploration bonus with baseline methods, under the same agent."""
