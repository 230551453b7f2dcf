"""Observation layout, action encoding and serialization of spaces."""
