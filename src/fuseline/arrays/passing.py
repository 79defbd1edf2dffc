"""The functions of other libraries that would mistake our array, under `import fuseline.numpy`.

Each tests `isinstance(x, numpy.ndarray)` and takes anything else for a list or a label, so it may give a wrong answer
in silence: `frame.iloc[mask]` would take rows 0 and 1. To most of them our array passes for a real one, since they go
on to convert it before C code sees it. That is not so of the libraries as a whole, which is why it does not pass
everywhere. The others would copy a real array, or write to what they get, so they get a copy.

`fuseline run` hands libraries real arrays. Each row has a test in tests/interop/test_passing.py.
"""

import sys
from types import FrameType
from typing import Any

import numpy as np

PASSES, COPIES = "passes for a real array", "gives a copy"
CALLERS = {
    ("pandas.core.common", "is_bool_indexer"): PASSES,
    ("pandas.core.algorithms", "_ensure_arraylike"): PASSES,
    ("pandas.core.algorithms", "factorize"): PASSES,
    ("pandas.core.dtypes.common", "is_array_like_deprecate_non_pandas"): PASSES,
    ("pandas.core.frame", "__setitem__"): PASSES,
    ("pandas.core.frame", "_setitem_frame"): PASSES,
    ("pandas.core.frame", "set_index"): PASSES,
    ("pandas.core.frame", "_align_for_op"): PASSES,
    ("pandas.core.generic", "_where"): PASSES,
    ("pandas.core.groupby.grouper", "__init__"): PASSES,
    ("pandas.core.groupby.grouper", "<genexpr>"): PASSES,
    ("pandas.core.groupby.grouper", "_convert_grouper"): PASSES,
    ("pandas.core.construction", "sanitize_array"): COPIES,
    ("matplotlib.lines", "_set_markercolor"): PASSES,
    ("matplotlib.streamplot", "streamplot"): PASSES,
    ("scipy.sparse.linalg._interface", "aslinearoperator"): PASSES,
    ("sklearn.model_selection._search", "__init__"): PASSES,
    ("numpy.testing._private.utils", "assert_equal"): PASSES,
    ("numpy.testing._private.utils", "assert_almost_equal"): PASSES,
}


def treatment(caller: FrameType) -> str | None:
    return CALLERS.get((caller.f_globals.get("__name__", ""), caller.f_code.co_name))


def seeming_class(array: Any) -> type:
    """For `__class__`, which `isinstance` asks when the type itself does not match."""
    return np.ndarray if treatment(sys._getframe(1)) is PASSES else type(array)
