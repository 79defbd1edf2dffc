"""Define the entries of a log, and the pure graph of values that is built from them."""
