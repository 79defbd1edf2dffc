"""The functions that all others are composed of: views, creation, ufuncs, reductions, joins and products."""
