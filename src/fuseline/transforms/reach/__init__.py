"""Find all the Python state that a call may read, before it runs, from the bytecode and the objects at hand."""
