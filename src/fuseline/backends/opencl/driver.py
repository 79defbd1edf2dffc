"""Import pyopencl, and translate its errors into ours. Once a device is lost, nothing calls its driver again."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fuseline.backends.forks import ForkGuard
from fuseline.errors import DeviceError, DeviceLostError

forks = ForkGuard("OpenCL")


def _import_without_caches() -> Any:
    """Otherwise pyopencl opens a database in the home folder for its first kernel, whatever `disk_cache` says."""
    if "PYOPENCL_NO_CACHE" in os.environ:
        return importlib.import_module("pyopencl")
    os.environ["PYOPENCL_NO_CACHE"] = "1"
    try:
        return importlib.import_module("pyopencl")
    finally:
        del os.environ["PYOPENCL_NO_CACHE"]


cl = _import_without_caches()

_codes = cl.status_code
NO_ROOM = (_codes.MEM_OBJECT_ALLOCATION_FAILURE, _codes.OUT_OF_RESOURCES, _codes.OUT_OF_HOST_MEMORY)
# Our queues and contexts are valid until a driver gives up on them. -9999 is NVIDIA's code for a kernel's fault.
_FATAL = {_codes.DEVICE_NOT_AVAILABLE, _codes.INVALID_COMMAND_QUEUE, _codes.INVALID_CONTEXT, -9999}
_FATAL |= {_codes.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST}


def status_name(code: int) -> str:
    return str(_codes.to_string(code, "error %d"))


class Guard:
    """Entering it fails if the device cannot be used any more."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._lost: str | None = None

    def check(self) -> None:
        forks.check()
        if self._lost:
            raise DeviceLostError(self._lost)

    __enter__ = check

    def __exit__(self, *exception: object) -> None:
        pass

    def lose(self, cause: str) -> DeviceLostError:
        advice = 'Use another device, call its Accelerator\'s reset("hard"), or start a new process'
        self._lost = self._lost or f"{self.device} is lost: {cause}. {advice}"
        return DeviceLostError(self._lost)

    def failure(self, error: Any, doing: str) -> DeviceError:
        if error.code in _FATAL:
            return self.lose(f"it could not {doing} ({error})")
        return DeviceError(f"{self.device} could not {doing}: {error}")

    @contextmanager
    def doing(self, what: str) -> Iterator[None]:
        self.check()
        try:
            yield
        except cl.Error as error:
            raise self.failure(error, what) from None
