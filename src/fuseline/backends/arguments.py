"""The block of 8-byte slots in which a kernel takes its sizes, addresses and scalars."""

import ctypes
import struct
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from fuseline.backends.protocol import Memory
from fuseline.codegen.ir import Kernel
from fuseline.graph.ops.scalar import F32, Type

_handle = attrgetter("handle")
_CODES = {"b1": "?", "f4": "f", "f8": "d", "i1": "b", "i2": "h", "i4": "i", "i8": "q"}
_CODES |= {"u1": "B", "u2": "H", "u4": "I", "u8": "Q"}


def _slot(type: Type) -> str:
    width = type.dtype.itemsize
    return f"{_CODES[f'{type.kind}{width}']}{8 - width}x"


class ArgumentLayout:
    """The part of a kernel that a loaded program keeps."""

    def __init__(self, kernel: Kernel) -> None:
        self.sizes = struct.Struct("=" + _slot(kernel.index) * kernel.sizes)
        self.changing = struct.Struct("=" + "Q" * len(kernel.buffers) + "".join(map(_slot, kernel.scalars)))
        self.scalars = kernel.scalars


class ArgumentBlock:
    def __init__(self, layout: ArgumentLayout, sizes: Sequence[int]) -> None:
        self._types, self._start, self._pack = layout.scalars, layout.sizes.size, layout.changing.pack_into
        self._bytes = (ctypes.c_uint64 * ((self._start + layout.changing.size) // 8))()
        layout.sizes.pack_into(self._bytes, 0, *sizes)
        self.address = ctypes.addressof(self._bytes)

    def fill(self, buffers: Sequence[Memory], scalars: Sequence[Any]) -> None:
        try:
            self._pack(self._bytes, self._start, *map(_handle, buffers), *scalars)
        except OverflowError:  # struct refuses to round a large float to infinity
            with np.errstate(over="ignore"):
                rounded = [np.float32(x) if type == F32 else x for x, type in zip(scalars, self._types, strict=True)]
            self._pack(self._bytes, self._start, *map(_handle, buffers), *rounded)
