"""How Python and other libraries read an array: as memory, as a number, as text or item by item."""

import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.arrays.array import Lazy, on_host, to_numpy
from fuseline.arrays.host import cannot_be_lent, is_held_on_a_gpu, lend, real_scalar
from fuseline.arrays.kinds import SCALARS
from fuseline.arrays.passing import wants_a_copy
from fuseline.arrays.tracking import holds_tracked, untracked
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ops import dtypes
from fuseline.interop import exports
from fuseline.numpy import _printing
from fuseline.runtime.log.facts import facts_of
from fuseline.runtime.log.records import lock

_failed_buffer = threading.local()
_refused_index: tuple[int, int] | None = None  # the frame and instruction that last took an array for an integer


def reading(name: str) -> Callable[..., Any]:
    """A method that gives Python values, so that reading is its purpose and no fallback."""

    def method(self: Lazy, *args: Any, **options: Any) -> Any:
        return getattr(real_scalar(self) if type(self) in SCALARS else to_numpy(self), name)(*args, **options)

    return method


def _for(caller: FrameType, array: Lazy) -> NDArray[Any]:
    return to_numpy(array) if wants_a_copy(caller) else lend(array)


def _as_real(self: Lazy, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
    if copy or type(self) in SCALARS:
        if copy is False:
            raise ArgumentError("Unable to avoid copy while creating an array as requested.")
        return np.asarray(to_numpy(self), dtype)
    return np.asarray(_for(sys._getframe(1), self), dtype, copy=copy)


def _described(array: Lazy) -> Lazy:
    if dtypes.is_bfloat16(array.dtype):
        raise AttributeError("the array interface cannot describe bfloat16")
    return array


def _struct(self: Lazy) -> Any:
    """NumPy asks for this before the interface below, and keeps it, so the loan ends when NumPy's array has gone."""
    place, error = vars(_failed_buffer).pop("last", (None, None))
    if place == (id(self), _place(caller := sys._getframe(1))):
        raise error
    return _for(caller, _described(self)).__array_struct__


def _buffer(self: Lazy, flags: int) -> memoryview:
    """NumPy drops an error from here and asks for the struct next, so that raises the error again."""
    _failed_buffer.last = None, None
    try:
        real = _for(sys._getframe(1), self)
    except Exception as error:
        _failed_buffer.last = (id(self), _place(sys._getframe(1))), error
        raise
    return real.data


def _interface(self: Lazy) -> dict[str, Any]:
    if is_held_on_a_gpu(self):
        copy = np.ascontiguousarray(lend(_described(self)))
        return {"version": 3, "shape": self.shape, "typestr": copy.dtype.str, "strides": copy.strides, "data": copy}
    real = lend(_described(self), for_good=True)
    # With no strides, Pillow would ask for a buffer, which a Python class can give only from 3.12.
    return real.__array_interface__ | ({"strides": real.strides} if sys.version_info < (3, 12) else {})


def _ctypes(self: Lazy) -> Any:
    if is_held_on_a_gpu(self):
        raise ArgumentError("another library holds this array's memory on a GPU; use .to_numpy().ctypes for a copy")
    return lend(self, for_good=True).ctypes


def _place(frame: FrameType) -> tuple[int, int]:
    return id(frame), frame.f_lasti


def _index(self: Lazy) -> int:
    global _refused_index
    if self.ndim or self.dtype.kind not in "iu":
        _refused_index = _place(sys._getframe(1))
        raise ArgumentTypeError("only integer scalar arrays can be converted to a scalar index")
    return int(to_numpy(self))


def _truth(self: Lazy) -> bool:
    if self.size != 1:
        which = "an array with more than one element" if self.size else "an empty array"
        raise ArgumentError(f"The truth value of {which} is ambiguous. Use a.any() or a.all()")
    return bool(to_numpy(untracked(self)))


def _iterate(self: Lazy) -> Iterator[Any]:
    if not self.ndim:
        raise ArgumentTypeError("iteration over a 0-d array")
    # `bytearray` tries an integer, then a buffer, and then takes each element for one byte.
    if _refused_index == _place(caller := sys._getframe(1)) and "bytearray" in caller.f_code.co_names:
        raise ArgumentTypeError("an array is a buffer only from Python 3.12; use bytearray(a.data)")
    return (self[place] for place in range(len(self))) if self.ndim > 1 else _elements(self)


def _elements(array: Lazy) -> Iterator[Any]:
    """Read once, and again only if the loop writes to the array."""
    facts = values = None
    if holds_tracked(array):
        yield from (array[place] for place in range(len(array)))
        return
    for place in range(len(array)):
        if (host := on_host(array)) is not None:
            yield host[place]
        elif is_held_on_a_gpu(array):  # Another library may write at any time.
            yield to_numpy(array[place, ...])[()]
        else:
            if values is None or array._storage.facts is not facts:
                values, facts = to_numpy(array), facts_of(array._storage)
            yield values[place]


def _reduced(self: Lazy, protocol: int) -> Any:
    """From protocol 5, a pickle may refer to the memory itself."""
    with lock:
        real = lend(self) if protocol >= 5 and not cannot_be_lent(self) else to_numpy(self)
    return real.__reduce_ex__(protocol)


def _shown(self: Lazy) -> Any:
    return to_numpy(untracked(self))


def _wrapped(self: Lazy, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
    return array[()] if return_scalar and not array.ndim else array


OF_BOTH: dict[str, Any] = {
    **{name: reading(name) for name in ("__int__", "__float__", "tolist", "tobytes", "tofile")},
    **{name: reading(name) for name in ("dump", "dumps")},
    "__complex__": lambda self: complex(to_numpy(self)),
    "__index__": _index,
    "__bool__": _truth,
    "__array__": _as_real,
    "__array_wrap__": _wrapped,
}
OF_ARRAYS: dict[str, Any] = {
    "__array_struct__": property(_struct),
    "__array_interface__": property(_interface),
    "__buffer__": _buffer,
    "__bytes__": lambda self: to_numpy(self).tobytes(),
    "data": property(lambda self: lend(self).data),
    "ctypes": property(_ctypes),
    "to_numpy": to_numpy,  # Matplotlib takes an object without it for a list of rows.
    "__dlpack__": exports.dlpack,
    "__dlpack_device__": exports.dlpack_device,
    "__cuda_array_interface__": property(exports.cuda_array_interface),
    "__iter__": _iterate,
    "__reduce_ex__": _reduced,
    "__reduce__": reading("__reduce__"),  # It opens as a real array, with or without fuseline.
    "__repr__": lambda self: _printing.as_repr(untracked(self)),
    "__str__": lambda self: _printing.as_str(untracked(self)),
    "__format__": lambda self, spec: format(_shown(self), spec) if spec or not self.ndim else str(self),
    "__sizeof__": lambda self: object.__sizeof__(self) + self.nbytes * (self._base is None),
}
OF_SCALARS: dict[str, Any] = {
    **{
        name: reading(name) for name in ("__reduce_ex__", "__round__", "__floor__", "__ceil__", "__trunc__", "__hash__")
    },
    "__repr__": lambda self: repr(_shown(self)[()]),
    "__str__": lambda self: str(_shown(self)[()]),
    "__format__": lambda self, spec: format(_shown(self)[()], spec),
}
