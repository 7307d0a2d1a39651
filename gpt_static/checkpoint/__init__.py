"""Our checkpoint format, read and written with NumPy alone."""
