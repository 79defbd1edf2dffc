"""NumPy's functions beyond the core, with a module for each topic. `dispatch.registry` finds them."""
