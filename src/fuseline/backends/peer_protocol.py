"""Order our streams against those of other libraries on the same GPU. A platform may subclass `Peers` to wait less.

Another library may destroy its streams at any time, so we remember none of them, and synchronise with the whole device.
"""

from typing import Any

from fuseline.backends.protocol import Event, Memory, Stream

HOST, CUDA, ROCM, MANAGED = 1, 2, 10, 13  # DLPack's device types


class Peers:
    """Its methods are called inside `backend.active()`."""

    kind = ROCM
    refused_streams: tuple[int, ...] = (1, 2)

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def follow_all(self, stream: Stream) -> None:
        """The stream's later work comes after all that any library has given the device."""
        self.backend.synchronize()

    def precede_all(self, event: Event) -> None:
        """All that any library gives the device from now on comes after the event."""
        self.backend.finish(event)

    def precede(self, stream: int, event: Event) -> None:
        self.backend.wait(stream, event)

    def number(self, stream: Stream) -> int:
        return int(stream)

    def memory_at(self, address: int, nbytes: int) -> Memory:
        return Memory(address, nbytes)
