"""The single-env adapters, and work on whole stacks."""
