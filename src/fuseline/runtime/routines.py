"""Record a routine of a back end's library, as a step of its own that reads some arrays and writes others in place."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from fuseline.backends.protocol import Backend
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.config import Config, get_config
from fuseline.errors import DeviceError
from fuseline.graph.ir import signature
from fuseline.graph.ir.calls import Call
from fuseline.graph.ir.routines import Routine
from fuseline.graph.ir.signature import Signature
from fuseline.runtime.device import Device
from fuseline.runtime.launch.executable import Prepared
from fuseline.runtime.launch.kernels import KernelCache
from fuseline.runtime.log import recorder
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.placement import common_device, device_of
from fuseline.runtime.memory.pool import size_class
from fuseline.runtime.memory.storage import Storage


class _Code(NamedTuple):
    routine: Routine
    lack: str  # for one of NumPy's functions, why a GPU leaves it to the CPU

    def prepare(self, sizes: tuple[int, ...], kernels: KernelCache, config: Config) -> Prepared | UnsupportedByDevice:
        if self.lack and not kernels.backend.host_memory:
            return UnsupportedByDevice(self.lack)
        if source := kernels.backend.source_of(self.routine):
            launch, launches = kernels.backend.load_routine(self.routine, kernels.binary(source, config))
            return Prepared(launch, (), launches)
        try:
            launch, workspace, capturable = kernels.backend.prepare_routine(self.routine)
        except UnsupportedByDevice as lack:  # It was there when the routine was recorded.
            raise DeviceError(f"{kernels.backend.info} no longer has {lack}") from None
        return Prepared(launch, (workspace,) * bool(workspace), 1, library=True, capturable=capturable)

    def source(self, kernels: KernelCache, config: Config) -> str:
        if self.lack and not kernels.backend.host_memory:
            raise UnsupportedByDevice(self.lack)
        return kernels.backend.source_of(self.routine) or f"Library: {self.routine}"


@lru_cache(maxsize=4096)
def _signature(routine: Routine, lack: str) -> Signature:
    written = tuple(range(routine.reads, len(routine.views)))
    call = Call(routine.name, written, (), _Code(routine, lack), sized=True, portable=bool(lack))
    return signature.launch(call, routine.views, ())


@lru_cache(maxsize=4096)
def _workspace(routine: Routine, device: Device) -> int:
    if device.backend.source_of(routine):
        return 0
    with device.backend.active():
        return device.backend.prepare_routine(routine).workspace


def backend_of(operands: Sequence[Storage]) -> Backend:
    with lock:
        return device_of(common_device(operands), get_config()).backend


def record_on_device(routine: Routine, operands: Sequence[Storage]) -> None:
    """Raises UnsupportedByDevice, with nothing recorded, if the library cannot do it or it exceeds the budget."""
    config, placed = get_config(), common_device(operands)
    with lock:
        device = device_of(placed, config)
        with device.backend.active():
            device.residency.configure(config)  # The budget may have changed since the last work.
        blocks = [log.whole(storage).nbytes for storage in set(operands)]
        room = device.residency.usable(config) - sum(map(size_class, blocks))
        if room < 0 or size_class(_workspace(routine, device)) > room:
            raise UnsupportedByDevice("room in its memory budget for a library call on arrays this large")
        recorder.record_call(_signature(routine, ""), operands)


def record_on_host(routine: Routine, operands: Sequence[Storage], lack: str) -> None:
    """One of NumPy's functions. A GPU's plan gives it to the CPU, and reports that it lacks `lack`."""
    recorder.record_call(_signature(routine, lack), operands)
