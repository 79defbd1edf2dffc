"""Where values are: pools, the budget, copies between devices, and memory that others can reach."""
