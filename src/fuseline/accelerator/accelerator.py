"""The Accelerator. It owns its streams, graphs and host-visible memory; the device itself stays open for all arrays."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet

from numpy.typing import DTypeLike, NDArray

from fuseline.accelerator import checkup, memory, scopes, waits
from fuseline.accelerator.graphs import Graphs
from fuseline.accelerator.lease import Lease
from fuseline.accelerator.reset import Reset
from fuseline.accelerator.streams import Event, Stream
from fuseline.accelerator.waits import Steps, Wait
from fuseline.arrays.array import ndarray
from fuseline.backends import platforms
from fuseline.backends.protocol import DeviceInfo
from fuseline.backends.sensors.readings import Sensors
from fuseline.config import get_config
from fuseline.errors import ArgumentError, ArgumentTypeError, DeviceError, DeviceLostError, DeviceTimeoutError
from fuseline.profiling.health import Health
from fuseline.profiling.profile import Profile
from fuseline.runtime import profiling
from fuseline.runtime.device import Device, device_named, opened
from fuseline.runtime.launch.streams import chosen_stream_set
from fuseline.runtime.log.checks import pending
from fuseline.runtime.log.records import lock
from fuseline.runtime.memory.storage import HostMappedStorage
from fuseline.runtime.reset import ResetResult

if TYPE_CHECKING:
    from fuseline.kernels.raw import RawKernel

_open: dict[Device, Accelerator] = {}


def _device(name: str | int | DeviceInfo) -> Device:
    """Unlike the `device` setting, it takes no other device for an index that is missing."""
    config = get_config()
    if isinstance(name, Integral) and not isinstance(name, bool):
        if name < 0:
            raise ArgumentError(f"the device is {name}, but an index must be 0 or more")
        name = f"{platforms.choose(config, lambda info: info.platform)}:{name}"
    platform, _, index = config.replace(device=name).device.partition(":")
    name = f"{platform}:{int(index)}" if index else platform
    if index and name not in opened:
        found = list(map(str, platforms.platform(platform).discover()))
        if found and name not in found:
            raise DeviceError(f"there is no device {name}; this platform has {', '.join(found)}")
    return device_named(name, config)


class Accelerator:
    """One device, by a name such as "cuda:0", its DeviceInfo, or its index on the platform that the settings choose.

    While it is open, asking again gives this object. `logger` hears when it opens, resets and closes.
    Inside `with`, new arrays are made on it. It closes when a block has ended for each time that it was asked for.
    """

    logger: logging.Logger
    _lease: Lease
    _graphs: Graphs
    _arrays: WeakSet[HostMappedStorage]
    _holders: int
    _blocks: int

    def __new__(cls, name: str | int | DeviceInfo = "auto", *, logger: logging.Logger | None = None) -> Accelerator:
        if not isinstance(logger, logging.Logger | logging.LoggerAdapter | None):
            raise ArgumentTypeError(f"logger is {logger!r}, but must be one such as logging.getLogger gives")
        with lock:
            device = _device(name)
            if not (device.backend.loss() and device.backend.can_reopen()):  # That takes an accelerator's reset.
                with device.backend.active():  # It raises if the device is lost.
                    device.residency.configure(get_config())
            if is_new := device not in _open:
                new = _open[device] = super().__new__(cls)
                new._lease, new._arrays, new._holders, new._blocks = Lease(device), WeakSet(), 0, 0
                new._graphs, new.logger = Graphs(new._lease), logging.getLogger(f"fuseline.accelerator.{device}")
            self = _open[device]
            self._holders, self.logger = self._holders + 1, logger or self.logger
        if is_new:
            self.logger.info("opened %s (%s)", self._lease.name, device.backend.info.name)
        return self

    def __repr__(self) -> str:
        return f"<Accelerator {self._lease.name}{', closed' * self.closed}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Accelerator, (self._lease.name,)

    def __enter__(self) -> Self:
        with lock:
            scopes.enter(self._lease.device())
            self._blocks += 1
        return self

    def _leave(self) -> bool:
        """Whether that was the last user."""
        scopes.leave()
        with lock:
            self._holders, self._blocks = self._holders - 1, self._blocks - 1
            return self._holders <= 0 and not self._blocks

    def __exit__(self, *exception: object) -> None:
        if self._leave():
            self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        if self._leave():
            await self.close_async()

    @property
    def closed(self) -> bool:
        return self._lease.ended

    @property
    def available(self) -> bool:
        """Whether it can take work: it is open, and its device is not known to be lost. It waits for nothing."""
        return not self.closed and self._lease.watched().backend.loss() is None

    @property
    def info(self) -> DeviceInfo:
        """With the memory that is free at this moment."""
        with lock:
            backend = self._lease.device().backend
            with backend.active():
                return replace(backend.info, free_memory=backend.free_memory())

    @property
    def graphs(self) -> Graphs:
        with lock:
            self._lease.device()
        return self._graphs

    def sensors(self) -> Sensors:
        """What the device's sensors say now. It waits for no work, in any thread."""
        return checkup.sensors(self._lease.watched())

    async def sensors_async(self) -> Sensors:
        return await waits.in_thread(self.sensors)

    def health(self, probe: bool = False) -> Health:
        """The sensors with a verdict. With `probe` it synchronizes, and then runs a kernel and checks the result."""
        if probe:
            with contextlib.suppress(DeviceLostError, DeviceTimeoutError):  # The verdict tells of these.
                self.synchronize()
        return checkup.health(self._lease.watched(), probe)

    async def health_async(self, probe: bool = False) -> Health:
        if probe:
            with contextlib.suppress(DeviceLostError, DeviceTimeoutError):
                await self.synchronize_async()
        return await waits.in_thread(partial(checkup.health, self._lease.watched(), probe))

    def allocate(self, shape: Any, dtype: DTypeLike = float, *, kind: str = "device") -> ndarray:
        """An array in device, pinned, mapped or unified memory. As with `numpy.empty`, it holds anything."""
        with lock:
            array: ndarray = memory.allocate(self._lease.device(), shape, dtype, kind)
            if type(array._storage) is HostMappedStorage:
                self._arrays.add(array._storage)
        return array

    @contextlib.contextmanager
    def view(self, array: ndarray) -> Iterator[NDArray[Any]]:
        """Wait for the work on a pinned, mapped or unified array, and lend its memory to NumPy for the block."""
        with memory.returning(waits.run(memory.borrow(self._lease, array))) as view:
            yield view

    @contextlib.asynccontextmanager
    async def view_async(self, array: ndarray) -> AsyncIterator[NDArray[Any]]:
        with memory.returning(await waits.run_async(memory.borrow(self._lease, array))) as view:
            yield view

    def _compiled(self, *arguments: Any, **options: Any) -> Steps[RawKernel]:
        from fuseline.kernels.raw import RawKernel

        kernel = RawKernel(*arguments, **options)
        yield partial(kernel._built, self._lease.device(), get_config())
        return kernel

    def compile(self, source: str | Mapping[str, str], name: str, language: str = "cuda", **options: Any) -> RawKernel:
        """A RawKernel with these arguments, compiled for this device now."""
        return waits.run(self._compiled(source, name, language, **options))

    async def compile_async(
        self, source: str | Mapping[str, str], name: str, language: str = "cuda", **options: Any
    ) -> RawKernel:
        return await waits.run_async(self._compiled(source, name, language, **options))

    def stream(self, priority: str = "normal") -> Stream:
        """A new stream, of normal or high priority."""
        return Stream(self._lease, priority)

    def record(self) -> Event:
        """An event after the work so far of the stream in force, or else of the device's usual one."""
        return Event(self._lease, chosen_stream_set.get())

    def profile(self) -> Profile:
        """Of its latest work. It waits for nothing, so any thread may ask. Times need the setting `profiling`."""
        return profiling.snapshot(self._lease.watched())

    async def profile_async(self) -> Profile:
        return await waits.in_thread(self.profile)

    def metrics(self) -> dict[str, float]:
        """Totals since the device was opened, its memory, and rates over its latest work."""
        return profiling.metrics(device := self._lease.watched(), profiling.snapshot(device))

    async def metrics_async(self) -> dict[str, float]:
        return await waits.in_thread(self.metrics)

    def _drained(self) -> Steps[None]:
        device = self._lease.device()
        yield from waits.started()
        with device.backend.active():
            device.residency.order.clock.configure(get_config())  # and the back end, for its timeouts
            order = device.residency.order
            ticket, ends = order.ticket(), order.ends()
        yield Wait(device.backend, ends)
        order.passed(ticket)
        yield from waits.checked()
        pending.raise_known()

    def synchronize(self) -> None:
        """Run what has been recorded, and wait for this device. Errors that it found are raised here."""
        waits.run(self._drained())

    async def synchronize_async(self) -> None:
        await waits.run_async(self._drained())

    def reset(self, level: str = "soft", *, timeout: float | None = 30.0) -> ResetResult:
        """Finish the device's work. `context` also drops its kernels and graphs, and `hard` its memory and streams.

        Arrays keep their values, and what the program holds keeps working. After `timeout` seconds of waiting it
        raises DeviceTimeoutError, and has released nothing.
        """
        reset = Reset(self._lease, self._arrays, level, timeout)
        try:
            result = waits.run(reset.steps(), reset.deadline)
        except DeviceLostError as loss:
            result = waits.run(reset.recovery(loss), reset.deadline)
        return self._logged(result)

    async def reset_async(self, level: str = "soft", *, timeout: float | None = 30.0) -> ResetResult:
        reset = Reset(self._lease, self._arrays, level, timeout)
        try:
            result = await waits.run_async(reset.steps(), reset.deadline)
        except DeviceLostError as loss:
            result = await waits.run_async(reset.recovery(loss), reset.deadline)
        return self._logged(result)

    def _logged(self, result: ResetResult) -> ResetResult:
        self.logger.info("reset %s: %s", self._lease.name, result)
        return result

    def _release(self) -> None:
        if self._lease.ended:
            return
        device, self._lease.ended = self._lease.device(), True
        del _open[device]
        self._graphs._graphs.clear()
        with contextlib.suppress(DeviceError), device.backend.active():  # A lost device has nothing left to give back.
            for storage in list(self._arrays):
                memory.release_mapped(storage)
            device.residency.release()
        self.logger.info("closed %s", self._lease.name)

    def _released(self) -> Steps[None]:
        yield waits.locked(self._release)

    def close(self) -> None:
        """Wait, and release its streams, graphs and memory. Arrays keep their values. A second call does nothing.

        An error that the wait finds is raised once it has closed. After a timeout or an interruption it is still open.
        """
        try:
            if not self._lease.ended:
                self.synchronize()
        except Exception as error:
            if not isinstance(error, DeviceTimeoutError):
                waits.run(self._released())
            raise
        waits.run(self._released())

    async def close_async(self) -> None:
        try:
            if not self._lease.ended:
                await self.synchronize_async()
        except Exception as error:
            if not isinstance(error, DeviceTimeoutError):
                await waits.run_async(self._released())
            raise
        await waits.run_async(self._released())
