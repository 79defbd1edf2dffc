"""`__array_function__`: the real NumPy, called on our arrays.

The program gets our function, so its work stays on the device. An installed library goes on to treat the result as
a real array, in C too, so it gets one.
"""

import sys
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy
from fuseline.arrays.containers import mapped
from fuseline.arrays.host import Lender
from fuseline.arrays.symbolic import TRACED, TracedNumber, pinned
from fuseline.numpy.core.shapes import FUNCTIONS
from fuseline.numpy.dispatch.fallback import host_function
from fuseline.packages import is_installed

# These read no values, or must compare the arrays themselves.
_NAMES = "shape ndim size result_type can_cast iscomplexobj isrealobj common_type shares_memory may_share_memory"
_ASKING = {getattr(np, name): FUNCTIONS[name] for name in _NAMES.split()}


@lru_cache(1024)
def _namesake(function: Any) -> Any:
    """Of a function outside the modules that we stand in for, the counted fallback."""
    module, name = getattr(function, "__module__", None) or "", function.__name__
    ours = sys.modules.get(f"fuseline.{module}")
    known = ours is not None and getattr(sys.modules.get(module), name, None) is function
    return getattr(ours, name) if known else host_function(function)


def array_function(
    self: Lazy, function: Any, types: Collection[type], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    if not isinstance(self, Lazy):  # A subclass of NumPy's defers to its base.
        return np.ndarray.__array_function__(self, function, types, args, options)
    if not all(issubclass(kind, Lazy | np.ndarray | TracedNumber) for kind in types):
        return NotImplemented
    if function is not np.clip and not TRACED.isdisjoint(types):  # Our `clip` takes floats as arguments.
        args, options = mapped((tuple(args), dict(options)), pinned)
    caller = sys._getframe(1)
    package = (caller.f_globals.get("__name__") or "").partition(".")[0]
    if package == "fuseline":  # As in a fallback whose arguments hide an array, which must not come round again.
        return getattr(function, "_implementation", function)(*args, **options)
    if package == "__main__" or not is_installed(caller.f_code.co_filename):
        return _namesake(function)(*args, **options)
    if function in _ASKING:
        return _ASKING[function](*args, **options)
    args, options = mapped((tuple(args), dict(options)), Lender())
    return function(*args, **options)
