"""What the representation encodes, and how it and the curricula affect an agent's return."""
