"""A call that waits is written once, as a generator of steps, and can then either block or run on an event loop.

The generator runs under the runtime's lock, and the steps that it yields run outside it. Cancelling drops the generator
at any step, so it must leave nothing half done at a `yield`.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from fuseline.backends.protocol import Backend, Event
from fuseline.config import get_config
from fuseline.errors import DeviceTimeoutError
from fuseline.runtime.device import opened
from fuseline.runtime.log.checks import pending
from fuseline.runtime.log.flush import flush
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.pool import Buffer
from fuseline.runtime.memory.residency import owner_of

_T = TypeVar("_T")
_SPIN, _LONGEST_SLEEP = 1e-3, 5e-3  # seconds; an event loop's timer is no finer than the first


class Wait(NamedTuple):
    backend: Backend
    events: Sequence[Event]

    def done(self) -> bool:
        with self.backend.active():
            return all(map(self.backend.poll, self.events))

    def block(self) -> None:
        with self.backend.active():
            opened[str(self.backend.info)].residency.order.clock.wait(self.events)


Steps: TypeAlias = Generator[Wait | Callable[[], object], None, _T]
"""A step is a wait for a device, or slow work on the host, which gets a thread if there is an event loop."""


class Deadline(NamedTuple):
    """A limit on all the waits of a call, those for the lock too. Drivers' own waits have none, so these poll."""

    end: float  # by time.monotonic
    message: str

    def check(self) -> None:
        if time.monotonic() > self.end:
            raise DeviceTimeoutError(self.message)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        while not lock.acquire(timeout=_LONGEST_SLEEP):
            self.check()
        try:
            yield
        finally:
            lock.release()

    def wait(self, wait: Wait) -> None:
        start = time.monotonic()
        while not wait.done():
            self.check()
            time.sleep(min((time.monotonic() - start) / 16, _LONGEST_SLEEP))


def run(steps: Steps[_T], deadline: Deadline | None = None) -> _T:
    while True:
        with deadline.locked() if deadline else lock:
            try:
                step = next(steps)
            except StopIteration as end:
                result: _T = end.value
                return result
        if not isinstance(step, Wait):
            step()
        elif deadline:
            deadline.wait(step)
        else:
            step.block()


async def _until(ready: Callable[[], bool], deadline: Deadline | None, patience: float | None = None) -> bool:
    import asyncio

    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if deadline:
            deadline.check()
        elif patience is not None and waited > patience:
            return False
        await asyncio.sleep(0 if waited < _SPIN else min(waited / 16, _LONGEST_SLEEP))
    return True


async def run_async(steps: Steps[_T], deadline: Deadline | None = None) -> _T:
    while True:
        await _until(lambda: lock.acquire(blocking=False), deadline)
        try:
            step = next(steps)
        except StopIteration as end:
            result: _T = end.value
            return result
        finally:
            lock.release()
        if not isinstance(step, Wait):
            await in_thread(step)
        elif not await _until(step.done, deadline, patience := step.backend.wait_limit()):
            raise DeviceTimeoutError(f"{step.backend.info} waited {patience:g} s for its work, which may still finish")


async def in_thread(work: Callable[[], _T]) -> _T:
    import asyncio

    return await asyncio.to_thread(work)


def locked(work: Callable[[], object]) -> Callable[[], None]:
    """A step that takes the lock. The errors that it defers are for the thread that asked, wherever it runs."""
    caller = threading.current_thread()

    def step() -> None:
        with lock:
            work()
            if (error := pending.errors.pop(threading.current_thread(), None)) is not None:
                pending.errors.setdefault(caller, error)

    return step


def finished(*buffers: Buffer | None) -> Steps[None]:
    """Wait for the work that these have been given so far."""
    for buffer in buffers:
        if buffer is not None and (fence := buffer.memory.fence) is not None:
            yield Wait(owner_of(buffer).backend, [fence.event])


def checked() -> Steps[None]:
    """Make the tests on the device's results that are due. Otherwise the runtime would wait for them, locked."""
    batch, config = pending.batch, get_config()

    def settle() -> None:
        if pending.batch is batch:
            pending.settle(config)

    if batch is not None:
        flags = [data.buffer or data.spilled for check in batch.checks if (data := check.error_flag.data)]
        yield from finished(*(buffer for buffer in flags if buffer and not owner_of(buffer).backend.loss()))
        yield locked(settle)


def started(start: Callable[[], None] = flush) -> Steps[None]:
    """Start what has been recorded, which may take compiling."""
    if log.records:
        yield from checked()
        yield locked(start)
