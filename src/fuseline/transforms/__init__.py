"""Function transformations, such as `grad` and `jit`."""
