"""Send each call to the device or to NumPy."""
