"""The dtypes that kernels compute with. Any other dtype stays in real NumPy arrays.

bfloat16 is recognised by name, because importing ml_dtypes can take over a second, and a program that
has such an array has imported it already.
"""

from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)

_INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
_BUILT_IN = frozenset((BOOL, *_INTEGERS, FLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128))


def is_bfloat16(dtype: DType) -> bool:
    return dtype.kind == "V" and dtype.type.__name__ == "bfloat16" and dtype.isnative


def is_half(dtype: DType) -> bool:
    return dtype == FLOAT16 or is_bfloat16(dtype)


def supported(dtype: DType) -> bool:
    return dtype in _BUILT_IN or is_bfloat16(dtype)


def native(dtype: DType) -> DType | None:
    """The supported dtype that holds the same values in this machine's byte order, if there is one."""
    if not dtype.isnative:
        dtype = dtype.newbyteorder()
    return dtype if supported(dtype) else None


def kind(dtype: DType) -> str:
    """NumPy's kind letter, with bfloat16 counted as a float."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def component(dtype: DType) -> DType:
    """The dtype of the real part."""
    return dtype if dtype.kind != "c" else FLOAT32 if dtype == COMPLEX64 else FLOAT64


def widened(dtype: DType) -> DType:
    """The dtype in which arithmetic on this one is done: float32 for the 16-bit floats."""
    return FLOAT32 if is_half(dtype) else dtype
