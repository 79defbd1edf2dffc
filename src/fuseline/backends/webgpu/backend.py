"""Drive one WebGPU adapter. It has a single queue, so streams are None, and an event is the number of a submission."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from fuseline.backends.descriptions import dtype_names
from fuseline.backends.protocol import Backend, Compiler, DeviceInfo, Launch, Memory
from fuseline.backends.webgpu import probe
from fuseline.backends.webgpu.adapters import adapters, forks
from fuseline.backends.webgpu.launching import Block, KernelLaunch, Program
from fuseline.backends.webgpu.queue import Queue
from fuseline.backends.webgpu.timing_events import INSIDE_PASSES, TIMESTAMPS, TimestampQueries, TimingEvent
from fuseline.codegen.ir import Kernel
from fuseline.codegen.printers.wgsl import print_wgsl
from fuseline.codegen.printers.wgsl_expressions import Abilities
from fuseline.config import Config
from fuseline.errors import CompileError, DeviceError
from fuseline.graph.ir.target import Target

_SPACING = 2 << 20  # of addresses: the largest alignment that can be asked for
# wgpu does not say how large a GPU is. Too high a guess only splits small work more finely than it need be.
_THREADS = {"discrete": 1 << 17, "integrated": 1 << 15, "software": 1 << 12}
_SOFTWARE_BINDINGS = 16
_METAL_BINDINGS = 29  # Of a kernel's 31 buffers, one holds our arguments and one wgpu's table of array lengths.
_FEATURES = ("shader-int64", "shader-f64", TIMESTAMPS, INSIDE_PASSES)


class WgslCompiler(Compiler):
    """The driver compiles a kernel when it is loaded or first launched, and keeps its own cache."""

    def __init__(self, abilities: Abilities) -> None:
        self.abilities, self._fingerprint = abilities, f"wgsl {abilities}"

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def source(self, kernel: Kernel) -> str:
        return print_wgsl(kernel, self.abilities)

    def compile(self, source: str) -> bytes:
        return source.encode()


def _flat(host: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ndarray(host.nbytes, np.uint8, host)


class WebGpuBackend(Backend):
    has_binaries = False

    def __init__(
        self, info: DeviceInfo, limits: Mapping[str, int] | None = None, without: tuple[str, ...] = ()
    ) -> None:
        """It can be held to lower limits and fewer features than the adapter's."""
        forks.check()
        adapter, self._opened_with = adapters()[info], (info, limits, without)
        features = [name for name in _FEATURES if name in adapter.features and name not in without]
        try:
            device = adapter.request_device_sync(required_features=features, required_limits=dict(limits or {}))
        except (RuntimeError, wgpu.GPUError) as error:
            raise DeviceError(f"wgpu could not open {info} ({info.name}): {error}") from None
        self.info, self._queue, self._next_address, limit = info, Queue(info, device), _SPACING, device.limits
        # The collector would release a buffer that only garbage refers to, even though the pool then takes it back.
        self._allocated: set[Block] = set()
        largest = min(limit["max-storage-buffer-binding-size"], limit["max-buffer-size"], 1 << 31)
        group = min(limit["max-compute-invocations-per-workgroup"], limit["max-compute-workgroup-size-x"], 512)
        group, bindings = 1 << group.bit_length() - 1, limit["max-storage-buffers-per-shader-stage"]
        if info.kind == "software":  # It runs the code for every piece in every thread, so the CPU is far quicker.
            bindings = min(bindings, _SOFTWARE_BINDINGS)
        if info.platform == "metal":
            bindings = min(bindings, _METAL_BINDINGS)
        self.target = Target(
            simt=True,
            lanes=32,
            threads=_THREADS[info.kind],
            long_row=1 << 14,
            many_rows=_THREADS[info.kind] // 1024,
            max_buffers=min(bindings, Target.max_buffers),
            blas=False,
            shuffles=False,
            group=min(group, Target.group),
            largest_group=group,
            group_limit=min(
                limit["max-compute-invocations-per-workgroup"], limit["max-compute-workgroup-size-x"], 1024
            ),
            shared_bytes=limit["max-compute-workgroup-storage-size"],
            queues=False,
            largest_block=1 << largest.bit_length() - 1,
            pieces=bindings,
        )
        offered = Abilities("shader-int64" in features, "shader-f64" in features, frozenset(), self.target.shared_bytes)
        offered = offered._replace(tires=info.kind == "software")
        try:
            with self._queue:
                self._abilities = probe.probe(self._try, offered)
                self._timestamps = TimestampQueries(self._queue) if TIMESTAMPS in features else None
        except CompileError as error:
            raise DeviceError(f"{info} ({info.name}) cannot compile a simple kernel: {error}") from None
        self.compiler = WgslCompiler(self._abilities)
        self.info = replace(info, dtypes=dtype_names(self._abilities.int64, self._abilities.float64))
        self._watching = threading.Lock()

    def _try(self, kernel: Kernel, abilities: Abilities, host: NDArray[Any]) -> NDArray[Any]:
        program = Program(kernel, print_wgsl(kernel, abilities), abilities, self._queue, self.target.largest_block)
        if (memory := self.allocate(host.nbytes)) is None:
            raise DeviceError(f"{self.info} ({self.info.name}) has no free memory")
        self.upload(host, memory, None)
        program.prepare([probe.COUNT // probe.THREADS], ())([memory], (), None)
        self.download(memory, host, None)
        self.free(memory)
        return host

    def active(self) -> Queue:
        return self._queue

    def allocate(self, nbytes: int) -> Memory | None:
        piece = self.target.largest_block
        block = Block(self._next_address, nbytes, [], piece)
        self._next_address += -(-nbytes // _SPACING) * _SPACING
        try:
            for start in range(0, nbytes, piece):
                size = min(nbytes - start, piece)
                block.buffers.append(self._queue.device.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST"))
        except wgpu.GPUOutOfMemoryError:
            self.free(block)
            return None
        self._allocated.add(block)
        return block

    def free(self, memory: Any) -> None:
        self._queue.submit()  # A batch that names a destroyed buffer could not be submitted.
        self._allocated.discard(memory)
        for buffer in memory.buffers:
            buffer.destroy()

    def part(self, memory: Any, start: int, nbytes: int) -> Memory:
        return Block(memory.handle + start, nbytes, memory.buffers, memory.piece, memory.start + start)

    def upload(self, host: NDArray[Any], memory: Any, stream: None) -> None:
        for buffer, start, done, size in memory.spans(host.nbytes):
            self._queue.write(buffer, start, _flat(host)[done : done + size])

    def download(self, memory: Any, host: NDArray[Any], stream: None) -> None:
        for buffer, start, done, size in memory.spans(host.nbytes):
            self._queue.read(buffer, start, _flat(host)[done : done + size])

    def load(self, kernel: Kernel, binary: bytes) -> Program:
        return Program(kernel, binary.decode(), self._abilities, self._queue, self.target.largest_block)

    def compile_for(self, launch: Launch, blocks: Sequence[int], nbytes: Sequence[int]) -> None:
        if isinstance(launch, KernelLaunch):
            launch.variant(blocks, [-(-each // self.target.largest_block) for each in nbytes])

    def stream(self) -> None:
        return None

    def record(self, stream: None) -> int:
        return self._queue.submit()

    def wait(self, stream: None, event: int) -> None:
        return None

    def done(self, event: int) -> bool:
        return event <= self._queue.finished

    def poll(self, event: int) -> bool:
        """wgpu can only wait, so a thread does that."""
        self._queue.start(event)
        if not self.done(event) and self._watching.acquire(blocking=False):
            threading.Thread(target=self._watch, name="fuseline-watch", daemon=True).start()
        return self.done(event)

    def _watch(self) -> None:
        queue = self._queue
        try:
            with queue.lock:
                submitted, promise = queue.submitted, queue.device.queue.on_submitted_work_done_async()
            promise.sync_wait()
            with queue.lock:
                queue.finished = max(queue.finished, submitted)
        except RuntimeError as error:
            queue.translated(error)  # The next use reports the loss.
        finally:
            self._watching.release()

    def finish(self, event: int) -> None:
        self._queue.finish(event)

    def record_timed(self, stream: None) -> int:
        """Unlike `record`, it starts no work. Waiting for it or polling it does."""
        return self.record(stream) if self._timestamps is None else self._timestamps.record_timed()

    def elapsed(self, start: int, stop: int) -> float:
        if self._timestamps is None or not (isinstance(start, TimingEvent) and isinstance(stop, TimingEvent)):
            raise DeviceError(f"{self.info} cannot time events without timestamp queries")
        return self._timestamps.elapsed(start, stop)

    def timing_is_readable(self) -> bool:
        """Their times come back behind all the work in the queue."""
        return self.done(self._queue.submitted)

    def release_streams(self, streams: Sequence[None]) -> None:
        self._queue.release()

    def can_reopen(self) -> bool:
        forks.check()
        return True

    def reopened(self, config: Config) -> Backend:
        return WebGpuBackend(*self._opened_with)

    def abandon(self) -> None:
        self._queue.device.destroy()
