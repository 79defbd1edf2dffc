"""Scan, sort, search, compaction and scatter as Python kernels, on which NumPy's functions of those kinds stand.

Each has a form for a GPU's groups and one for a CPU's few threads. No group waits for another, so a result takes
several launches, and the order in which floats combine depends on the sizes alone. They raise NeedsHost, before
anything of the caller's is written, where a launch could not have all its arrays on the device at once.
"""
