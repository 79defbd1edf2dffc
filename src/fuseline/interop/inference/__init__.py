"""Find, from a module's text alone, the expressions that cannot take one of our arrays to a library."""
