"""The checkpoint format: its encoding, its files, and migrations from earlier versions."""
