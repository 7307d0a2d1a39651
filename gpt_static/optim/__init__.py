"""The optimizer interface, and the built-in optimizers."""
