"""Launch a user's raw kernel on CUDA or HIP. A parameter in local memory is passed as its offset in shared memory."""

import ctypes
import re
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from fuseline.backends.cuda_family.backend import DriverBackend
from fuseline.backends.cuda_family.launching import Dispatch, KernelLaunch
from fuseline.backends.protocol import Launch, Memory
from fuseline.backends.raw import LOCAL_ALIGNMENT, Limits, Packing, Request
from fuseline.errors import CompileError
from fuseline.graph.ops.dtypes import UINT64

MOST_THREADS, STATIC_SHARED_BYTES = 0, 1  # attributes of a function, in both drivers


def _unqualified(symbol: str) -> str:
    """The function's own name in a symbol that C++ may have mangled."""
    name, rest = symbol, symbol[3:] if symbol.startswith("_ZN") else symbol[2:] if symbol.startswith("_Z") else ""
    while found := re.match(r"L?(\d+)", rest):
        end = found.end() + int(found[1])
        name, rest = rest[found.end() : end], rest[end:] * symbol.startswith("_ZN")
    return name


def symbol_of(name: str, symbols: Iterable[bytes]) -> bytes:
    found = {symbol for symbol in symbols if name in (symbol.decode(), _unqualified(symbol.decode()))}
    if len(found) != 1:
        raise CompileError(f"the compiled code has {len(found)} kernels named {name!r}, and a launch needs one")
    return found.pop()


class _Arguments:
    """The addresses, then the values, and last the offsets, which never change."""

    def __init__(self, request: Request) -> None:
        fields = [(8 * place, UINT64) for place in range(len(request.views))]
        starts, end = {}, 8 * len(fields)
        by_kind = {kind: [n for n, p in enumerate(request.parameters) if p.kind == kind] for kind in ("array", "local")}
        for number, parameter in enumerate(request.parameters):
            if parameter.kind == "value":
                starts[number] = start = -(-end // 16) * 16
                fields += [(start + offset, dtype) for offset, dtype in parameter.fields]
                end = start + parameter.nbytes
        end, count = -(-end // 4) * 4, len(by_kind["local"])
        starts |= {number: 8 * place for place, number in enumerate(by_kind["array"])}
        starts |= {number: end + 4 * place for place, number in enumerate(by_kind["local"])}
        self._bytes, self._pack = ctypes.create_string_buffer(end + 4 * count), Packing(fields, end).pack
        self.addresses = [ctypes.addressof(self._bytes) + starts[number] for number in range(len(starts))]
        step = -(-request.shared_bytes // LOCAL_ALIGNMENT) * LOCAL_ALIGNMENT
        struct.pack_into(f"={count}I", self._bytes, end, *[step * place for place in range(count)])
        self.shared_bytes = step * count or request.shared_bytes

    def fill(self, buffers: Sequence[Memory], scalars: Sequence[Any]) -> None:
        self._bytes.raw = self._pack([*[memory.handle for memory in buffers], *scalars])


class Function:
    limits: Limits

    def __init__(self, backend: DriverBackend, module: Any, binary: bytes, symbol: bytes) -> None:
        self.context = context = backend.active()
        backend.destroy_after(self, context.driver.unload_module, module, binary)
        self.handle = context.check(context.driver.find_function(module, symbol), "find a kernel")

    def allow_shared(self, nbytes: int) -> None:
        """Where a driver must be told first, let launches have this much dynamic shared memory."""

    def prepare(self, request: Request) -> Launch:
        block = _Arguments(request)
        self.allow_shared(block.shared_bytes)
        call = Dispatch(self.handle, request.grid, request.group, block.shared_bytes)
        return KernelLaunch(self, self.context, [call], block, block.addresses)
