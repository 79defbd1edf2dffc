"""Batch the work for an adapter's single queue, because one submission costs as much as dozens of dispatches.

wgpu ends the process if it is given work for a device that it knows to be lost. Finishing a batch reports such a loss
as an ordinary error, so a batch is finished before every submission.
"""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from fuseline.backends.protocol import DeviceInfo
from fuseline.backends.webgpu.adapters import forks
from fuseline.errors import DeviceError, DeviceLostError, FuselineError, OutOfMemoryError

_ARGUMENT_BYTES = 256 << 10  # for one batch
ARGUMENT_ALIGNMENT = 256  # the most that an adapter may ask
_IN_FLIGHT = 128  # submits
_COPY = 16 << 20  # bytes staged at once
_STAGED = 8 * _COPY


class Queue:
    """As a context manager, it turns wgpu's errors into ours."""

    def __init__(self, info: DeviceInfo, device: Any) -> None:
        self.info, self.device, self.lock = info, device, threading.RLock()
        self.arguments = device.create_buffer(size=_ARGUMENT_BYTES, usage="UNIFORM|COPY_DST")
        self.submitted = self.finished = 0
        self._encoder: Any = None
        self._pass: Any = None
        self._pipeline: Any = None
        self._arguments, self._staged = bytearray(), 0
        self._waits: list[Any] = []  # wgpu calls into these, so one that Ctrl-C cut short must stay alive
        self._readback: Any = None
        self._witness: Any = None
        self._lost: str | None = None

    def __enter__(self) -> None:
        forks.check()
        if self._lost is not None:
            raise DeviceLostError(self._lost)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, wgpu.GPUError):
            raise self.translated(error) from None

    def translated(self, error: Exception) -> FuselineError:
        cause = " ".join(str(error).split())
        if "device is lost" in cause.lower() or isinstance(error, RuntimeError):
            advice = 'call its Accelerator\'s reset("hard"), or restart the program'
            self._lost = self._lost or f"{self.info} ({self.info.name}) was lost; {advice}. wgpu: {cause}"
            return DeviceLostError(self._lost)
        kind = OutOfMemoryError if isinstance(error, wgpu.GPUOutOfMemoryError) else DeviceError
        return kind(f"wgpu refused a call on {self.info}: {cause}")

    def commands(self) -> Any:
        """The batch, outside any pass."""
        if self._pass is not None:
            current, self._pass, self._pipeline = self._pass, None, None
            current.end()
        if self._encoder is None:
            self._encoder = self.device.create_command_encoder()
        return self._encoder

    def compute_pass(self) -> Any:
        if self._pass is None:
            self._pass = self.commands().begin_compute_pass()
        return self._pass

    def dispatch(self, arguments: bytes, bound: Sequence[tuple[Any, int]], calls: Sequence[tuple[Any, ...]]) -> None:
        """Each bind group comes with how many of its bindings are arguments, and each pipeline with its grid."""
        with self.lock:
            if len(self._arguments) + len(arguments) + ARGUMENT_ALIGNMENT > _ARGUMENT_BYTES:
                self.submit()
            self.compute_pass()
            for number, (group, uniforms) in enumerate(bound):
                self._pass.set_bind_group(number, group, (len(self._arguments),) * uniforms)
            self._arguments += arguments + bytes(-len(arguments) % ARGUMENT_ALIGNMENT)
            for pipeline, *grid in calls:
                if pipeline is not self._pipeline:
                    self._pass.set_pipeline(pipeline)
                    self._pipeline = pipeline
                self._pass.dispatch_workgroups(*grid)

    def submit(self) -> int:
        """Start the batch, if there is one, and return a number that stands for all work so far."""
        with self.lock:
            if self._encoder is not None:
                encoder, arguments = self.commands(), self._arguments
                self._encoder, self._arguments = None, bytearray()
                if arguments:
                    self.device.queue.write_buffer(self.arguments, 0, arguments)
                self.device.queue.submit([encoder.finish()])
                self.submitted += 1
                if self.submitted - self.finished >= _IN_FLIGHT or self._staged >= _STAGED:
                    self.finish(self.submitted)
            return self.submitted

    def _wait(self, promise: Any) -> None:
        submitted = self.submitted
        self._waits.append(promise)
        try:
            promise.sync_wait()
        except RuntimeError as error:
            raise self.translated(error) from None
        self._waits.clear()
        self.finished, self._staged = submitted, 0

    def start(self, number: int) -> None:
        """Make sure that this submit has been made."""
        if number > self.submitted:
            self.submit()

    def finish(self, number: int) -> None:
        with self.lock:
            self.start(number)
            if number > self.finished:
                self._wait(self.device.queue.on_submitted_work_done_async())

    def write(self, buffer: Any, start: int, host: NDArray[np.uint8]) -> None:
        """Copies move whole words, so this may overwrite up to three bytes after the end."""
        with self.lock:
            for done in range(0, host.size, _COPY):
                self.submit()  # A write takes effect before the next batch.
                piece = host[done : done + _COPY]
                if piece.size % 4 or not piece.flags.writeable:
                    piece = np.concatenate([piece, np.zeros(-piece.size % 4, np.uint8)])
                self.device.queue.write_buffer(buffer, start + done, piece)
                self._staged += piece.size
                self.commands()

    def release(self) -> None:
        with self.lock:
            self._readback = None

    def witness(self) -> Any:
        """A word that a kernel sets if the driver has cut its loops short. Every read looks at it first."""
        self._witness = self._witness or self.device.create_buffer(size=4, usage="STORAGE|COPY_SRC")
        return self._witness

    def read(self, buffer: Any, start: int, host: NDArray[np.uint8]) -> None:
        if self._witness is not None:
            self._read(self._witness, 0, word := np.zeros(4, np.uint8))
            if word.any():
                self._lost = (
                    f"{self.info} ({self.info.name}) stopped a thread's loops after 65,535 turns, so its results "
                    'cannot be trusted. Run the program with device="cpu"'
                )
                raise DeviceLostError(self._lost)
        self._read(buffer, start, host)

    def _read(self, buffer: Any, start: int, host: NDArray[np.uint8]) -> None:
        with self.lock:
            for done in range(0, host.size, _COPY):
                piece, skipped = host[done : done + _COPY], (start + done) % 4
                nbytes = (skipped + piece.size + 3) // 4 * 4
                readback, self._readback = self._readback, None  # Ctrl-C may leave it half mapped.
                if readback is None or readback.size < nbytes:
                    readback = self.device.create_buffer(size=max(nbytes, 1 << 16), usage="MAP_READ|COPY_DST")
                self.commands().copy_buffer_to_buffer(buffer, start + done - skipped, readback, 0, nbytes)
                self.submit()
                self._wait(readback.map_async("READ_NOSYNC", 0, nbytes))
                piece[:] = np.frombuffer(readback.read_mapped(0, nbytes, copy=False), np.uint8, piece.size, skipped)
                readback.unmap()
                self._readback = readback
