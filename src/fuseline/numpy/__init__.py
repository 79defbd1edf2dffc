"""NumPy's names, arguments and meaning, on arrays that are computed by fused kernels when they are read."""

import sys as _sys
import typing as _typing
from typing import Any as _Any

import numpy as _numpy

from fuseline.arrays.kinds import SUBMODULES as _SUBMODULES
from fuseline.arrays.kinds import namesakes as _namesakes
from fuseline.interop.tiers import tier as _tier
from fuseline.numpy import _devices, _methods, _namespace, _standard
from fuseline.numpy._devices import from_dlpack  # noqa: F401
from fuseline.numpy._standard import finfo, iinfo  # noqa: F401
from fuseline.numpy.core import creation as _creation
from fuseline.numpy.core import shapes as _shapes
from fuseline.numpy.core.creation import *  # noqa: F403
from fuseline.numpy.core.joining import *  # noqa: F403
from fuseline.numpy.core.products import *  # noqa: F403
from fuseline.numpy.core.reductions import *  # noqa: F403
from fuseline.numpy.core.shapes import *  # noqa: F403
from fuseline.numpy.core.ufuncs import *  # noqa: F403
from fuseline.numpy.indexing.selection import *  # noqa: F403

if _typing.TYPE_CHECKING:
    from fuseline.arrays.array import ndarray

_methods.install()
_namespace.register_submodules()
globals().update(_shapes.FUNCTIONS)
globals().update({name: _devices.creating(getattr(_creation, name)) for name in _creation.__all__})
for _name in globals().keys() & {*_numpy.__all__} - {*_SUBMODULES}:
    globals()[_name] = _namespace.standing_for(getattr(_numpy, _name), globals()[_name])
_namesakes[id(_sys.modules[__name__])] = _numpy

__array_api_version__, __array_namespace_info__ = _standard.VERSION, _standard.Info

__all__ = ["ndarray"]
__all__.extend(_numpy.__all__)


def __getattr__(name: str) -> _Any:
    if name == "ndarray":
        return _namespace.array_class(_sys._getframe(1))
    if name.startswith("__") and name not in __all__ and name != "__config__":
        raise AttributeError(f"module 'fuseline.numpy' has no attribute {name!r}")
    found = globals()[name] = _namespace.translated(_numpy, name)
    return found


def __dir__() -> list[str]:
    return sorted({*__all__, "bfloat16"})


_tier.note_loaded()
