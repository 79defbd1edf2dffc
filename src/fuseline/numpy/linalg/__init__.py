"""NumPy's `linalg`. Its private modules also hold einsum, the other products and the Fourier transforms."""
