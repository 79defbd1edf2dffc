"""Launch a kernel that `codegen.bounds` has rewritten. A launch waits for its error flag, so no graph can hold it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fuseline.backends.protocol import Backend, Launch, Memory, Program, Stream
from fuseline.codegen.ir import Kernel
from fuseline.errors import DeviceError, OutOfMemoryError
from fuseline.runtime.memory.pool import size_class


class CheckedProgram:
    def __init__(self, backend: Backend, kernel: Kernel, program: Program) -> None:
        self._backend, self._program, self._name = backend, program, kernel.functions[0].name
        *self._dtypes, self._table_dtype = (memory.type.dtype for memory in kernel.buffers)

    def prepare(self, groups: Sequence[int], sizes: Sequence[int]) -> Launch:
        return partial(self._launch, self._program.prepare(groups, sizes))

    def _launch(self, launch: Launch, buffers: Sequence[Memory], scalars: Sequence[Any], stream: Stream) -> None:
        backend, most = self._backend, np.iinfo(self._table_dtype).max
        lengths = [
            min(memory.nbytes // dtype.itemsize, most) for memory, dtype in zip(buffers, self._dtypes, strict=True)
        ]
        table = np.array([0, *lengths], self._table_dtype)
        if (memory := backend.allocate(size_class(table.nbytes))) is None:
            raise OutOfMemoryError(f"{backend.info} has no room for the bounds checks that `debug` adds")
        try:
            backend.upload(table, memory, stream)
            launch([*buffers, memory], scalars, stream)
            backend.download(memory, table, stream)
        finally:
            backend.finish(backend.record(stream))
            backend.free(memory)
        if place := int(table[0]):
            raise DeviceError(
                f"a {self._name} kernel on {backend.info} went outside its buffer {place - 1}, which holds "
                f"{table[place]:,} elements of {self._dtypes[place - 1]}"
            )
