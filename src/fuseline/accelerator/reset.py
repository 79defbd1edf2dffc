"""Wait for a device before a reset, or refuse the reset.

All waiting happens before anything is released, so a reset that times out takes nothing away.
"""

import math
import time
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real

from fuseline.accelerator import waits
from fuseline.accelerator.lease import Lease
from fuseline.accelerator.waits import Deadline, Steps, Wait
from fuseline.config import get_config
from fuseline.errors import ArgumentError, ArgumentTypeError, DeviceLostError
from fuseline.runtime.device import Device
from fuseline.runtime.log.records import log
from fuseline.runtime.memory.storage import HostMappedStorage
from fuseline.runtime.reset import ResetResult, release, reopen

LEVELS = ("soft", "context", "hard")


def _all_work(device: Device) -> Wait:
    with device.backend.active():
        return Wait(device.backend, device.residency.order.ends())


class Reset:
    """One call. If `steps` ends with a lost device, `recovery` follows."""

    def __init__(self, lease: Lease, arrays: Iterable[HostMappedStorage], level: str, timeout: float | None) -> None:
        if not isinstance(level, str) or level not in LEVELS:
            raise ArgumentError(f"level is {level!r}, but must be one of {', '.join(LEVELS)}")
        if isinstance(timeout, bool) or not isinstance(timeout, Real | None):
            raise ArgumentTypeError(f"timeout is {timeout!r}, but must be a number of seconds or None")
        seconds = math.inf if timeout is None else float(timeout)
        if not seconds > 0:
            raise ArgumentError(f"timeout is {timeout!r}, but must be more than 0 seconds")
        self._lease, self._arrays, self._level, self._start = lease, arrays, level, time.monotonic()
        self._result = ResetResult(level=level)
        late = f"{lease.name} was still at work after {seconds:g} s, so nothing was reset. The work may still finish"
        self.deadline = Deadline(self._start + seconds, late)

    def _timed(self) -> ResetResult:
        return replace(self._result, seconds=time.monotonic() - self._start)

    def _release(self) -> None:
        with self.deadline.locked():
            device = self._lease.device()
            self.deadline.wait(_all_work(device))  # what other threads have started meanwhile
            self._result = release(device, self._level, get_config())

    def steps(self) -> Steps[ResetResult]:
        yield _all_work(self._lease.device())  # Starting more work could block behind this, with no limit.
        if log.device is self._lease.device():
            yield from waits.started()
        yield _all_work(self._lease.device())
        if self._level == "soft":
            self._result = replace(self._result, kept_bytes=self._lease.device().residency.held()[0])
        else:
            yield from waits.checked()
            yield self._release
        return self._timed()

    def _reopen(self, cause: DeviceLostError) -> None:
        with self.deadline.locked():
            device = self._lease.device()
            if (loss := device.backend.loss()) is None:
                raise cause
            if not device.backend.can_reopen():
                raise DeviceLostError(f"{loss}. No reset can mend that in this process")
            if self._level != "hard":
                raise DeviceLostError(f"{loss}. A {self._level} reset cannot mend that")
            storages = list(self._arrays)
            host_mapped = [s.data for s in storages if s.data is not None and s.data.spilled is s.mapped is not None]
            self._result = reopen(device, host_mapped, get_config())
            for storage in storages:
                storage.mapped = None

    def recovery(self, cause: DeviceLostError) -> Steps[ResetResult]:
        yield lambda: self._reopen(cause)
        return self._timed()
