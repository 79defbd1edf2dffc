"""A lease gives access to a device while its accelerator is open. Streams, events and graphs have no other access."""

from fuseline.errors import DeviceError
from fuseline.runtime.device import Device
from fuseline.runtime.log.records import log, reentered


class Lease:
    def __init__(self, device: Device) -> None:
        self._device, self.name, self.ended = device, str(device), False

    def watched(self) -> Device:
        """Only to look at, which needs no lock."""
        if self.ended:
            raise DeviceError(f"the accelerator on {self.name} is closed; open another with Accelerator({self.name!r})")
        return self._device

    def device(self) -> Device:
        """The caller holds the lock."""
        device = self.watched()
        if log.busy:
            raise reentered()
        if log.tracer is not None and log.tracer.is_mine():
            log.tracer.refuse("it uses an accelerator, a stream or an event")
        return device
