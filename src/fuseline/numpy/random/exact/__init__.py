"""NumPy's own streams, drawn by kernels: a bit generator's words, the tries that make numbers of them, and batches."""
