"""A storage is what arrays view. Its data is the value that it had when the log last ran.

One storage at most holds a given Data, and the log holds it too while an entry reads it. So once the
storage has gone or has been written to, a plan may write over that Data.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.graph.view import View
from fuseline.observe.counters import counters
from fuseline.runtime.memory import Buffer


class Data:
    """Values on the host, on a device, or the same on both. With neither, `error` says why."""

    __slots__ = ("__weakref__", "buffer", "error", "host", "whole")

    def __init__(self, whole: View, host: NDArray[Any] | None, buffer: Buffer | None = None) -> None:
        self.whole, self.host, self.buffer = whole, host, buffer
        self.error: Exception | None = None

    @staticmethod
    def computed(whole: View, buffer: Buffer) -> "Data":
        shared = buffer.memory.host
        return Data(whole, None if shared is None else whole.on(shared), buffer)

    @staticmethod
    def failed(whole: View, error: Exception) -> "Data":
        data = Data(whole, None)
        data.error = error
        return data

    def fail(self, error: Exception) -> None:
        self.host, self.buffer, self.error = None, None, error

    def check(self) -> None:
        if self.error is not None:
            raise type(self.error)(*self.error.args)

    def download(self, start: int, host: NDArray[Any]) -> NDArray[Any]:
        """Fill a contiguous array from the byte `start` on."""
        assert self.buffer is not None
        backend = self.buffer.pool.backend
        with backend.active():
            backend.download(self.buffer.memory, start, host)
        counters.bytes_to_host += host.nbytes
        return host

    def to_host(self) -> NDArray[Any]:
        if self.host is None:
            self.host = self.download(0, np.empty(self.whole.shape, self.whole.dtype))
        return self.host


class Storage:
    """`data` is None while the log has a write to it. `slot` is its number in the log, or -1."""

    __slots__ = ("__weakref__", "data", "slot")

    def __init__(self, data: Data | None, slot: int = -1) -> None:
        self.data, self.slot = data, slot
