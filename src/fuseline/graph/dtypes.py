"""The dtypes that kernels compute with. Any other dtype stays in real NumPy arrays."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)

HALVES = (FLOAT16, BFLOAT16)
INTEGERS: tuple[DType, ...] = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
ALL = (BOOL, *INTEGERS, *HALVES, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128)
SUPPORTED = frozenset(ALL)

_NATIVE = {dtype.newbyteorder(): dtype for dtype in ALL if dtype != BFLOAT16} | {dtype: dtype for dtype in ALL}


def native(dtype: DType) -> DType | None:
    """The supported dtype that holds the same values in this machine's byte order, if there is one."""
    return _NATIVE.get(dtype)


def kind(dtype: DType) -> str:
    """NumPy's kind letter, with bfloat16 counted as a float."""
    return "f" if dtype == BFLOAT16 else dtype.kind


def component(dtype: DType) -> DType:
    """The dtype of the real part."""
    return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(dtype, dtype)


def widened(dtype: DType) -> DType:
    """The dtype in which arithmetic on this one is done: float32 for the 16-bit floats."""
    return FLOAT32 if dtype in HALVES else dtype
