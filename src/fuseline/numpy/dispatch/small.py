"""Call NumPy on small arrays where they are, without the copies that a fallback makes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fuseline.arrays.array import Scalar, ndarray
from fuseline.arrays.direct import NUMBERS, from_one, light_limit, opened, own

LONG_WAY = object()
_PLAIN = NUMBERS | {str, type(None), slice, range}


class _LongWay(Exception):
    pass


class _Call:
    def __init__(self) -> None:
        self.limit, self.ours, self.real = light_limit(), list[Any](), list[Any]()

    def given(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN or isinstance(value, np.dtype) or (kind is type and value in NUMBERS):
            return value
        if kind is ndarray or kind is Scalar:
            if value.size >= self.limit or (host := opened(value)) is None:
                raise _LongWay
            if kind is ndarray:
                if value._access is None or not (value._access.epoch.open and value._writeable):
                    raise _LongWay
                self.ours.append(value)
            return host
        if kind is np.ndarray and value.size < self.limit:
            self.real.append(value)
            return value
        if (kind is list or kind is tuple) and len(value) < self.limit:
            return kind([item if type(item) in _PLAIN else self.given(item) for item in value])
        raise _LongWay

    def taken(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if type(value) is list or isinstance(value, tuple):
            return getattr(value, "_make", type(value))(map(self.taken, value))
        if type(value) is not np.ndarray or value.dtype.type not in NUMBERS or not value.dtype.isnative:
            raise _LongWay
        for array in self.ours:
            if value is array._host:
                return array
            if value.base is not None and np.may_share_memory(value, array._host):
                if not (value.flags.writeable and value.dtype is array.dtype and value.base is array._host.base):
                    raise _LongWay
                return from_one(array, value)
        if any(np.may_share_memory(value, real) for real in self.real):
            raise _LongWay
        return own(value if value.base is None and value.flags.writeable else value.copy("K"))


def call_directly(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """For a call that writes to no argument, and whose result is small too. It may give LONG_WAY after the call."""
    call = _Call()
    try:
        return call.taken(function(*map(call.given, args), **{name: call.given(x) for name, x in options.items()}))
    except _LongWay:
        return LONG_WAY
    except ValueError as error:
        if "read-only" not in str(error):
            raise
        return LONG_WAY  # `out` was given by position.
