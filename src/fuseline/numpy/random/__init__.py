"""NumPy's `random`."""
