"""The protocol's datatypes, by their dtypes. BYTES has two, for text and for other bytes."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_NUMBERS: dict[str, Any] = {"BOOL": bool, "BF16": ml_dtypes.bfloat16}
_NUMBERS |= {f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}
_NUMBERS |= {f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)}
TEXT, RAW = np.dtype(str), np.dtype(bytes)
DATATYPES: dict[np.dtype[Any], str] = {np.dtype(kind): name for name, kind in _NUMBERS.items()}
DATATYPES |= dict.fromkeys((TEXT, RAW), "BYTES")
FLOATS = frozenset(dtype for dtype, name in DATATYPES.items() if name.startswith(("FP", "BF")))
_STRING_BYTES = 64  # about what Python takes for a short one


def is_string(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "US"


def element_bytes(dtype: np.dtype[Any]) -> int:
    return _STRING_BYTES if is_string(dtype) else dtype.itemsize


def array_bytes(array: NDArray[Any]) -> int:
    return array.size * element_bytes(TEXT if array.dtype.hasobject else array.dtype)
