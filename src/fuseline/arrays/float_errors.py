"""Find out whether the program wants to hear of floating-point errors, without importing the runtime."""

import warnings

import numpy as np

from fuseline.arrays.kinds import running


def listens_for_float_errors() -> bool:
    modes = np.geterr()
    if modes["under"] == "warn" or not {"ignore", "warn"}.issuperset(modes.values()):
        return True
    for action, message, category, module, line in warnings.filters:
        if issubclass(RuntimeWarning, category):
            if action == "error" or (action in ("always", "all") and (category is RuntimeWarning or running.script)):
                return True
            if not (message or module or line):
                break
    return False
