"""The steps from a pure graph to kernels and their memory. `graph.plan` runs them in order."""
