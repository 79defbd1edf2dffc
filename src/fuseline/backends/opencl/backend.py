"""One OpenCL device, with a context of its own."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from numpy.typing import NDArray

from fuseline.backends.opencl.buffers import Buffers, part
from fuseline.backends.opencl.compiler import OpenCLCompiler
from fuseline.backends.opencl.devices import Device
from fuseline.backends.opencl.driver import Guard, cl, forks
from fuseline.backends.opencl.launching import Program
from fuseline.backends.opencl.queues import Event, Queues, Stream, TimingEvent
from fuseline.backends.opencl.vendors import settings_for, target_for
from fuseline.backends.protocol import Backend, Memory
from fuseline.codegen.ir import Kernel
from fuseline.config import Config
from fuseline.errors import DeviceError


class OpenCLBackend(Backend):
    compiler: OpenCLCompiler

    def __init__(self, device: Device, config: Config) -> None:
        self.device, self.info, self._guard = device, device.info, Guard(str(device.info))
        with self._guard.doing("open"):
            self.context = cl.Context([device.handle])
        self._compiler_with = lru_cache(maxsize=8)(partial(OpenCLCompiler, device, self.context, self._guard))
        settings = settings_for(device, config)
        self.target, self.compiler = target_for(device, settings), self._compiler_with(settings.build_options)
        self.queues = Queues(self.context, self._guard, settings)
        self._buffers, self._config = Buffers(self.context, self._guard, self.queues), config
        self._timing = config.profiling

    def configure(self, config: Config) -> None:
        old, timing = self._config, config.profiling or self.watched
        # Equal tables can differ in which settings were given, and so in which vendor defaults apply.
        if config.opencl is old.opencl and (timing, config.validation) == (self._timing, old.validation):
            return
        settings = settings_for(self.device, config if timing == config.profiling else config.replace(profiling=True))
        target, compiler = target_for(self.device, settings), self._compiler_with(settings.build_options)
        self.queues.configure(settings)
        self.target, self.compiler, self._config, self._timing = target, compiler, config, timing

    def active(self) -> Guard:
        return self._guard

    def allocate(self, nbytes: int) -> Memory | None:
        return self._buffers.allocate(nbytes) if nbytes <= self.device.largest_block else None

    def allocate_pinned(self, nbytes: int) -> Memory | None:
        return None if self.queues.settings.zero_copy else self.allocate_visible(nbytes, "pinned")

    def allocate_visible(self, nbytes: int, kind: str) -> Memory | None:
        if kind != "pinned" and not self.info.unified_memory:
            raise DeviceError(
                f"{self.info} has no {kind} memory: its driver lacks fine-grained shared virtual memory; use pinned"
            )
        allocate = self._buffers.allocate_pinned if kind == "pinned" else self._buffers.allocate_shared
        return allocate(nbytes) if nbytes <= self.device.largest_block else None

    def free(self, memory: Memory) -> None:
        self._buffers.free(memory)

    def part(self, memory: Memory, start: int, nbytes: int) -> Memory:
        return part(memory, start, nbytes)

    def upload(self, host: NDArray[Any], memory: Memory, stream: Stream) -> None:
        self._buffers.copy("upload", memory, host, stream)

    def download(self, memory: Memory, host: NDArray[Any], stream: Stream) -> None:
        self._buffers.copy("download", memory, host, stream)

    def load(self, kernel: Kernel, binary: bytes) -> Program:
        with self._guard.doing("load a kernel"):
            return Program(kernel, self.compiler.load(kernel, binary), self.device, self.context, self.queues)

    def stream(self) -> Stream:
        return self.queues.stream()

    def record(self, stream: Stream) -> Event:
        return self.queues.record(stream)

    def wait(self, stream: Stream, event: Event) -> None:
        self.queues.wait(stream, event)

    def done(self, event: Event) -> bool:
        return self.queues.done(event)

    def finish(self, event: Event) -> None:
        self.queues.finish(event)

    def wait_limit(self) -> float:
        return self.queues.settings.operation_timeout

    def record_timed(self, stream: Stream) -> Event:
        return self.queues.record_timed(stream)

    def elapsed(self, start: Event, stop: Event) -> float:
        if not (isinstance(start, TimingEvent) and isinstance(stop, TimingEvent)):
            raise DeviceError(f"{self.info} times only events that are recorded with the setting `profiling` on")
        with self._guard.doing("time two events"):
            return float(stop.marker.profile.end - start.marker.profile.end) * 1e-9

    def is_timing(self, config: Config) -> bool:
        return bool(self.queues.settings.profiling)

    def release_streams(self, streams: Sequence[Stream]) -> None:
        self.queues.release(streams)

    def can_reopen(self) -> bool:
        forks.check()
        return True

    def reopened(self, config: Config) -> Backend:
        return OpenCLBackend(self.device, config)
