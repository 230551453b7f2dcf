"""The interfaces that all wrappers share."""
