"""The array type, and the code that records the simplest work on it. Users' kernels and the NumPy layer build on it."""
