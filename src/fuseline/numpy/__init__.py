"""NumPy's names, arguments and meaning, on arrays that are computed by fused kernels when they are read."""

from typing import Any as _Any

import numpy as _numpy

from fuseline.arrays.array import ndarray
from fuseline.numpy import _devices, _methods, _namespace, _standard
from fuseline.numpy._devices import from_dlpack  # noqa: F401
from fuseline.numpy._standard import finfo, iinfo  # noqa: F401
from fuseline.numpy.core import creation, shapes
from fuseline.numpy.core.creation import *  # noqa: F403
from fuseline.numpy.core.joining import *  # noqa: F403
from fuseline.numpy.core.products import *  # noqa: F403
from fuseline.numpy.core.reductions import *  # noqa: F403
from fuseline.numpy.core.shapes import *  # noqa: F403
from fuseline.numpy.core.ufuncs import *  # noqa: F403
from fuseline.numpy.indexing.selection import *  # noqa: F403

_methods.install()
_namespace.register_submodules()
globals().update(shapes.FUNCTIONS)
globals().update({name: _devices.creating(getattr(creation, name)) for name in creation.__all__})

__array_api_version__, __array_namespace_info__ = _standard.VERSION, _standard.Info

__all__ = ["ndarray"]
__all__.extend(_numpy.__all__)


def __getattr__(name: str) -> _Any:
    if name.startswith("__") and name not in __all__:
        raise AttributeError(f"module 'fuseline.numpy' has no attribute {name!r}")
    found = globals()[name] = _namespace.translated(_numpy, name)
    return found


def __dir__() -> list[str]:
    return sorted({*__all__, "bfloat16"})
