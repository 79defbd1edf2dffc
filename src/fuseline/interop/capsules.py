"""DLPack's structures and capsules.

A consumer may call a deleter on any thread, with no interpreter lock, or after Python has shut down, which a ctypes
callback would not survive. So NumPy makes each capsule, with its deleter in C, and we fill in the tensor.
"""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np

from fuseline.errors import ExchangeError
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType

VERSION = (1, 0)
_READ_ONLY, _COPIED = 1, 2
_CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "c": 5, "b": 6}  # by NumPy's kind; V is bfloat16
_NAMES = {0: "int", 1: "uint", 2: "float", 5: "complex"}
_NOWHERE = np.zeros(1, np.uint8)


class Tensor(NamedTuple):
    address: int  # of the first element
    device: tuple[int, int]
    dtype: DType
    shape: Sequence[int]
    strides: Sequence[int] | None  # in elements; None for C order
    writeable: bool
    copied: bool = False


class _Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("kind", c_int32), ("index", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )


class _Legacy(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", c_void_p), ("deleter", c_void_p))


class _Versioned(ctypes.Structure):
    _fields_ = (
        *(("major", c_uint32), ("minor", c_uint32), ("context", c_void_p), ("deleter", c_void_p)),
        *(("flags", c_uint64), ("tensor", _Tensor)),
    )


# A capsule keeps only a pointer to its name, so these must outlive it.
_KINDS = ((_Legacy, b"dltensor", b"used_dltensor"), (_Versioned, b"dltensor_versioned", b"used_dltensor_versioned"))
_is_valid = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_rename = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))
_Deleter = ctypes.PYFUNCTYPE(None, c_void_p)


class Holder:
    """Alive for as long as one side of an exchange needs the other's memory."""


def packed(tensor: Tensor, holder: object, versioned: bool) -> Any:
    """A capsule. `holder` is dropped when its consumer lets go, or with it if nothing consumes it."""
    assert tensor.strides is not None
    shape, strides = ((c_int64 * max(len(sizes), 1))(*sizes) for sizes in (tensor.shape, tensor.strides))
    carrier = np.asarray(
        SimpleNamespace(__array_interface__=_NOWHERE.__array_interface__, kept=(holder, shape, strides))
    )
    capsule = carrier.__dlpack__(max_version=VERSION if versioned else None)
    layout, name, _ = _KINDS[versioned]
    managed = layout.from_address(_pointer(capsule, name))
    element = _CODES[tensor.dtype.kind], 8 * tensor.dtype.itemsize, 1
    managed.tensor = _Tensor(tensor.address, *tensor.device, len(tensor.shape), *element, shape, strides, 0)
    if versioned:
        managed.flags = _READ_ONLY * (not tensor.writeable) | _COPIED * tensor.copied
    return capsule


def _dtype(raw: _Tensor) -> DType:
    element = raw.code, raw.bits, raw.lanes
    if element == (_CODES["V"], 16, 1):
        import ml_dtypes

        return cast(DType, np.dtype(ml_dtypes.bfloat16))
    name = "bool" if element == (_CODES["b"], 8, 1) else f"{_NAMES.get(raw.code)}{raw.bits}"
    if raw.lanes != 1 or name not in np.sctypeDict or not dtypes.supported(np.dtype(name)):
        raise ExchangeError(f"fuseline has no dtype for DLPack's code {raw.code} with {raw.lanes} x {raw.bits} bits")
    return np.dtype(name)


def _signed(stride: int, bits: int) -> int:
    """CuPy divides a negative stride in bytes as if it were unsigned. In C, the product with the width wraps back."""
    return c_int64(stride * (bits // 8)).value // (bits // 8)


def unpacked(capsule: Any) -> tuple[Tensor, Holder]:
    """Consume a capsule. The producer's deleter is called when the holder goes."""
    found = next((kind for kind in _KINDS if _is_valid(capsule, kind[1])), None)
    if found is None:
        raise ExchangeError(f"__dlpack__ gave {capsule!r}, which is no DLPack capsule, or one that has been used")
    layout, name, used = found
    managed = layout.from_address(pointer := _pointer(capsule, name))
    if layout is _Versioned and managed.major != VERSION[0]:
        raise ExchangeError(f"the capsule is of DLPack {managed.major}, but fuseline asked for {VERSION[0]}")
    raw = managed.tensor
    flags = managed.flags if layout is _Versioned else _READ_ONLY  # JAX's are of this kind, and must not change.
    tensor = Tensor(
        (raw.data or 0) + raw.byte_offset,
        (raw.kind, raw.index),
        _dtype(raw),
        raw.shape[: raw.ndim] if raw.ndim else [],
        [_signed(step, raw.bits) for step in raw.strides[: raw.ndim]] if raw.ndim and raw.strides else None,
        not flags & _READ_ONLY,
        bool(flags & _COPIED),
    )
    holder = Holder()
    _rename(capsule, used)
    if managed.deleter:
        weakref.finalize(holder, _Deleter(managed.deleter), pointer).atexit = False
    return tensor, holder
