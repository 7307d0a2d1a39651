"""Checkpoint formats, read and written with NumPy alone."""
