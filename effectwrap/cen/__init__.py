"""The Controlled Effect Network: from transitions to effects and masks."""
