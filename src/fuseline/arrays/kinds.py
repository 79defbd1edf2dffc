"""The types of arrays and numbers, for code that must tell them apart before the runtime has been imported.

The sets are filled as our classes are made. Until then there is no array of ours, and they are right as they are.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

NUMBER_CODES = "?bBhHiIlLqQefdFD"
NUMBERS = frozenset((int, float, complex, bool, *(np.dtype(code).type for code in NUMBER_CODES)))
PLAIN = frozenset((float, int, str, bool, type(None)))
INERT = PLAIN | NUMBERS | {np.ndarray}  # that a library takes as they are
SCALARS: set[type] = set()  # our lazy ones
OURS: set[type] = set()  # those, and our array
ARRAYS: set[type] = {np.ndarray}
SEQUENCES: set[type] = {range, list, tuple, np.ndarray}

# Submodules whose functions take and give arrays. The others, such as `ma` and `testing`, stay as they are.
SUBMODULES = ("linalg", "fft", "random", "lib", "lib.stride_tricks")
namesakes: dict[int, Any] = {}  # NumPy's own, by the id of our function, class or module


class Running:
    script = False  # whether this is `fuseline run`, where a script takes our arrays for NumPy's
    passes_for_real: Callable[[str], bool] | None = None  # in the module of this name, if the script has the real NumPy


running = Running()


def declare_array(cls: type) -> None:
    for kinds in OURS, ARRAYS, SEQUENCES:
        kinds.add(cls)
    namesakes[id(cls)] = np.ndarray


def known_size(value: Any) -> int:
    """Of an array of either kind. A selection whose length has yet to be worked out counts as empty."""
    if type(value) not in ARRAYS:
        return 0
    is_known = type(value) is np.ndarray or value._its_view or type(value._host) is np.ndarray
    return int(value.size) if is_known else 0
