"""Describe a CUDA or HIP driver as a table of calls, and hold one device's context in that driver.

After a permanent error nothing on the device can be trusted, so every later use reports that first error.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from fuseline.backends.forks import ForkGuard
from fuseline.errors import DeviceError, DeviceLostError

Call: TypeAlias = Callable[..., tuple[Any, ...]]
"""Takes the arguments of CUDA's function, and returns the status and then the outputs."""

# Both drivers use these numbers.
OUT_OF_MEMORY, NO_DEVICE, NOT_READY, PEER_ALREADY_ENABLED = 2, 100, 600, 704
NON_BLOCKING, NO_TIMING = 1, 2  # flags of a stream and of an event
MAPPED, ATTACH_GLOBAL = 2, 1  # flags of pinned and of managed memory
HIGHEST_PRIORITY = -100  # A driver clamps it to its range.


@dataclass(frozen=True, kw_only=True, slots=True)
class Driver:
    name: str
    forks: ForkGuard
    error_name: Callable[[Any], str]
    permanent: frozenset[int]  # statuses from which a device does not recover

    device: Call
    retain_context: Call
    push_context: Call
    pop_context: Call
    synchronize: Call

    allocate: Call
    allocate_pinned: Call
    allocate_managed: Call
    mapped_address: Call
    memory_info: Call
    free: Call
    free_pinned: Call
    upload: Call
    download: Call
    can_access_peer: Call
    enable_peer: Call
    copy_from_peer: Call

    load_module: Call
    unload_module: Call
    find_function: Call
    launch: Call

    create_stream: Call
    create_stream_with_priority: Call
    destroy_stream: Call
    create_event: Call
    destroy_event: Call
    record: Call
    wait: Call
    query: Call
    finish: Call
    elapsed: Call

    def check(self, returned: tuple[Any, ...], doing: str) -> Any:
        """The value of a call that needs no context."""
        if returned[0]:
            raise DeviceError(f"{self.name} could not {doing}: {self.error_name(returned[0])}")
        return returned[1] if len(returned) > 1 else None


class Context:
    """Current only inside the block, so that another library's choice of device is left as it was."""

    def __init__(self, driver: Driver, index: int) -> None:
        driver.forks.check()
        self.driver, self._name = driver, f"{driver.name.lower()}:{index}"
        self.device = driver.check(driver.device(index), f"find device {index}")
        self.handle = driver.check(driver.retain_context(self.device), f"open device {index}")
        # While a graph is being made, this takes each launch with its buffers, scalars and stream.
        self.capture: Callable[[Any, Sequence[Any], Sequence[Any], Any], None] | None = None
        self._lost = ""

    def __enter__(self) -> None:
        self.driver.forks.check()
        if self._lost:
            raise DeviceLostError(self._lost)
        if (returned := self.driver.push_context(self.handle))[0]:
            self.check(returned, "enter its context")

    def __exit__(self, *exception: object) -> None:
        self.driver.pop_context()

    def failed(self, status: Any, doing: str) -> bool:
        """For a call that may fail. It still raises if the device is lost."""
        if status and not self._lost and int(status) in self.driver.permanent:
            self._lost = (
                f"{self._name} is lost: {self.driver.name} could not {doing}: {self.driver.error_name(status)}. "
                "Arrays that only it held are gone; start a new process to use it again"
            )
        if status and self._lost:
            raise DeviceLostError(self._lost)
        return bool(status)

    def check(self, returned: tuple[Any, ...], doing: str) -> Any:
        """The value of a call."""
        if returned[0] and self.failed(returned[0], doing):
            self.driver.check(returned, doing)
        return returned[1] if len(returned) > 1 else None
