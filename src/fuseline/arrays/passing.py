"""List the functions of other libraries to which our array claims to be a `numpy.ndarray`.

This matters under `import fuseline.numpy`. Each function tests `isinstance(x, numpy.ndarray)` and takes anything else
for a list or a label, so it may silently give a wrong answer: `frame.iloc[mask]` would take rows 0 and 1. The claim is
safe for these functions, because they convert the array before C code sees it. Other functions of the same libraries do
not, so the claim is not made everywhere.

Each row has a test in tests/interop/test_passing.py. `fuseline run` hands libraries real arrays, and makes the claim
to the script instead.
"""

import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import numpy as np

from fuseline.arrays.kinds import running

CALLERS = {
    ("pandas.core.common", "is_bool_indexer"),
    ("pandas.core.algorithms", "_ensure_arraylike"),
    ("pandas.core.algorithms", "factorize"),
    ("pandas.core.dtypes.common", "is_array_like_deprecate_non_pandas"),
    ("pandas.core.frame", "__setitem__"),
    ("pandas.core.frame", "_setitem_frame"),
    ("pandas.core.frame", "set_index"),
    ("pandas.core.frame", "_align_for_op"),
    ("pandas.core.generic", "_where"),
    ("pandas.core.groupby.grouper", "__init__"),
    ("pandas.core.groupby.grouper", "<genexpr>"),
    ("pandas.core.groupby.grouper", "_convert_grouper"),
    ("matplotlib.lines", "_set_markercolor"),
    ("matplotlib.streamplot", "streamplot"),
    ("scipy.sparse.linalg._interface", "aslinearoperator"),
    ("sklearn.model_selection._search", "__init__"),
    ("numpy.testing._private.utils", "assert_equal"),
    ("numpy.testing._private.utils", "assert_almost_equal"),
}


def seeming_class(array: Any) -> type:
    """For `__class__`, which `isinstance` asks when the type itself does not match."""
    module = (caller := sys._getframe(1)).f_globals.get("__name__", "")
    if (module, caller.f_code.co_name) in CALLERS or (running.passes_for_real and running.passes_for_real(module)):
        return np.ndarray
    return type(array)


def _is_pandas(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("pandas.")


@lru_cache(maxsize=1024)
def _names_copy(code: CodeType, offset: int) -> bool:
    """Whether the call at this offset has the keyword `copy`."""
    steps = [step for step in dis.get_instructions(code) if step.offset <= offset][-3:]
    constants = [code.co_consts[step.arg] for step in steps if step.opcode in dis.hasconst and step.arg is not None]
    return any(type(names) is tuple and "copy" in names for names in constants)


def wants_a_copy(caller: FrameType) -> bool:
    """pandas copies a real array unless it is told `copy=False`, but keeps whatever any other object converts to."""
    if not _is_pandas(caller):
        return False
    while (outer := caller.f_back) is not None and _is_pandas(outer):
        caller = outer
    return not (outer and _names_copy(outer.f_code, outer.f_lasti) and caller.f_locals.get("copy") is False)
