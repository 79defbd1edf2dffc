"""Order our streams against all other work in the primary context. From CUDA 12.5 on, this does not block the host."""

from typing import Any

from cuda.bindings import driver as cuda

from fuseline.backends import peer_protocol
from fuseline.backends.cuda.driver import CUDA, driver_version
from fuseline.backends.protocol import Event, Stream

_CONTEXT_EVENTS_FROM = 12050


class CudaPeers(peer_protocol.Peers):
    kind = peer_protocol.CUDA
    refused_streams = (0,)

    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        self._has_events = driver_version() >= _CONTEXT_EVENTS_FROM

    def follow_all(self, stream: Stream) -> None:
        event = self.backend.record(stream)
        if self._has_events and not cuda.cuCtxRecordEvent(self.backend.active().handle, event.handle)[0]:
            self.backend.wait(stream, event)
        else:
            super().follow_all(stream)

    def precede_all(self, event: Event) -> None:
        if not self._has_events or cuda.cuCtxWaitEvent(self.backend.active().handle, event.handle)[0]:
            super().precede_all(event)


def holder_of(address: int) -> int:
    """The index of the device that has this memory."""
    which = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(CUDA.check(cuda.cuPointerGetAttribute(which, address), "find the device of another library's array"))
