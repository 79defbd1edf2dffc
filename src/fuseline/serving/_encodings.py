"""Convert a tensor's elements between the protocol's two encodings and an array.

No value is wrapped, truncated or taken for another type. Only a float is rounded, to its datatype. A BYTES
tensor is an array of objects, which are `str` or `bytes` as the model declares.
"""

import itertools
import json
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from fuseline.errors import ArgumentError
from fuseline.serving._datatypes import DATATYPES, FLOATS, RAW, TEXT, is_string
from fuseline.serving._errors import shown

_JSON_TYPES: dict[np.dtype[Any], set[type]] = {dtype: {int, float} if dtype in FLOATS else {int} for dtype in DATATYPES}
_JSON_TYPES |= {np.dtype(bool): {bool}, TEXT: {str}, RAW: {str}}
_LENGTH = struct.Struct("<I")


def _flattened(data: list[Any], shape: Sequence[int]) -> list[Any]:
    if not data or type(data[0]) is not list:
        if len(data) != (count := math.prod(shape)):
            raise ArgumentError(f"has {len(data):,} elements, but its shape {list(shape)} holds {count:,}")
        return data
    level = [data]
    for extent in shape:
        if set(map(type, level)) - {list} or set(map(len, level)) - {extent}:
            raise ArgumentError(f"has data that is neither flat nor nested as its shape {list(shape)}")
        level = list(itertools.chain.from_iterable(level))
    return level


def _misfit(value: object, dtype: np.dtype[Any]) -> ArgumentError:
    return ArgumentError(f"holds {shown(value)}, which does not fit {DATATYPES[dtype]}")


def from_json(data: list[Any], dtype: np.dtype[Any], shape: Sequence[int]) -> NDArray[Any]:
    values, allowed = _flattened(data, shape), _JSON_TYPES[dtype]
    if set(map(type, values)) - allowed:
        raise _misfit(next(value for value in values if type(value) not in allowed), dtype)
    if is_string(dtype):
        return np.array(values if dtype == TEXT else [value.encode() for value in values], object).reshape(shape)
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            array = (exact := np.array(values, np.float64)).astype(dtype)
        if (overflowed := np.isfinite(exact) != np.isfinite(array)).any():
            raise _misfit(values[overflowed.argmax()], dtype)
        return array.reshape(shape)
    try:
        return np.array(values, dtype).reshape(shape)
    except OverflowError:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        raise _misfit(next(value for value in values if not least <= value <= most), dtype) from None


def _split_strings(data: memoryview, count: int) -> list[bytes]:
    strings, end = list[bytes](), 0
    while len(strings) < count and (start := end + _LENGTH.size) <= len(data):
        end = start + _LENGTH.unpack_from(data, end)[0]
        strings.append(bytes(data[start:end]))
    if len(strings) != count or end != len(data):
        raise ArgumentError(f"has binary data that is not {count:,} strings, each after its length in four bytes")
    return strings


def from_binary(data: memoryview, dtype: np.dtype[Any], shape: Sequence[int]) -> NDArray[Any]:
    """For numbers, the caller has checked the size."""
    if is_string(dtype):
        strings = _split_strings(data, math.prod(shape))
        try:
            return np.array([each.decode() for each in strings] if dtype == TEXT else strings, object).reshape(shape)
        except UnicodeDecodeError:
            raise ArgumentError("holds a string that is not UTF-8") from None
    if dtype.kind == "b" and (most := np.frombuffer(data, np.uint8).max(initial=0)) > 1:
        raise _misfit(int(most), dtype)
    return np.frombuffer(data, dtype).reshape(shape)


def to_json(array: NDArray[Any]) -> object:
    """What orjson writes as the flat data."""
    flat = array.ravel()
    if flat.dtype.hasobject:
        try:
            return [each if isinstance(each, str) else each.decode() for each in flat]
        except UnicodeDecodeError:
            raise ArgumentError("is not UTF-8, so JSON cannot hold it; ask for it as binary data") from None
    if flat.dtype in FLOATS:
        flat = flat.astype(np.float32) if flat.itemsize < 4 else flat
        if not np.isfinite(flat).all():  # orjson would write null for all three, where Triton writes their names.
            return orjson.Fragment(json.dumps(flat.tolist(), separators=(",", ":")))
    return flat


def to_binary(array: NDArray[Any]) -> bytes | memoryview:
    if array.dtype.hasobject:
        strings = [each.encode() if isinstance(each, str) else each for each in array.flat]
        return b"".join([_LENGTH.pack(len(each)) + each for each in strings])
    return array.ravel().view(np.uint8).data
