"""Start the workers, hold their meetings, and start them all again when one is lost.

No worker ever waits for another except at a meeting, or in a transfer that it watches itself. So each way in which a
run can stall is seen here, and ends with every worker being killed.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

import numpy as np

from fuseline.backends.protocol import DeviceInfo
from fuseline.config import get_config
from fuseline.distributed import _worker
from fuseline.distributed._errors import WorkerMismatchError
from fuseline.distributed._group import group
from fuseline.distributed._messages import Checkpoint, Fault, Meeting, Raised, Returned, Start
from fuseline.errors import ArgumentError, ArgumentTypeError, DeviceError
from fuseline.jobs._arguments import device_name, seconds, whole
from fuseline.jobs._engines.engine import Choice, Engine, Link
from fuseline.jobs._engines.opening import open_engine
from fuseline.jobs._errors import WorkerLostError
from fuseline.jobs._messages import Call, Compiling, Hello, WorkerReply
from fuseline.jobs._packing import error_from, pickled_job, put_together
from fuseline.jobs._pool import STARTS_IN

MAX_RESTARTS, TIMEOUT = 3, 600.0
_WAKES_EVERY = 0.2  # seconds; on Windows, Ctrl-C does not end a wait that has no limit


class _Lost(Exception):
    """It says which worker, and why."""


class _Interrupted(Exception):
    """The program's own thread has stopped waiting."""


@dataclass
class _Listener:
    rank: int
    events: SimpleQueue[tuple[int, WorkerReply | str]]  # a reply, or the cause of a loss

    def reply(self, reply: WorkerReply) -> None:
        self.events.put((self.rank, reply))

    def compiling(self, notice: Compiling) -> None:
        """The timeout is long enough to include that."""

    def lost(self, cause: str) -> None:
        self.events.put((self.rank, cause))


def _doing(message: Meeting | Returned) -> str:
    return "has returned" if isinstance(message, Returned) else f"waits in {message.purpose.name}{message.line}"


def _require_agreement(arrived: dict[int, Meeting | Returned], rank: int) -> None:
    """Between the worker that has just arrived and the first."""
    (a, first), (b, second) = sorted([next(iter(arrived.items())), (rank, arrived[rank])], key=lambda pair: pair[0])
    if isinstance(first, Returned) and isinstance(second, Returned):
        return
    if isinstance(first, Returned) or isinstance(second, Returned) or first.purpose.name != second.purpose.name:
        raise WorkerMismatchError(
            f"worker {a} {_doing(first)}, but worker {b} {_doing(second)}. "
            "Every worker must make the same calls, so give each the same number of batches"
        )
    for one, other in itertools.zip_longest(first.purpose.facts, second.purpose.facts, fillvalue="nothing more"):
        if one != other:
            raise WorkerMismatchError(
                f"the workers disagree in {first.purpose.name}: "
                f"worker {a}{first.line} has {one}, but worker {b}{second.line} has {other}"
            )


class _Supervisor:
    """It has a thread of its own, so that Ctrl-C cannot land between starting a worker and remembering it."""

    def __init__(self, engine: Engine, timeout: float, keep: Callable[[Any], None] | None) -> None:
        self._engine, self._timeout, self._keep, self._size = engine, timeout, keep, len(engine.slots)
        self._links, self._events = dict[int, Link](), SimpleQueue[tuple[int, WorkerReply | str]]()
        self._restarts, self._has_started, self.interrupted = 0, False, False

    def _named(self, rank: int) -> str:
        return f"worker {rank} on {self._engine.slots[rank].device}"

    def _reply(self, answered: dict[int, Any], due: float, lateness: str) -> tuple[int, Any]:
        """The next one. A worker that has returned is no longer needed, so its death is no loss."""
        while not self.interrupted:
            try:
                rank, event = self._events.get(timeout=_WAKES_EVERY)
            except Empty:
                if monotonic() > due:
                    late = min(set(range(self._size)) - answered.keys())
                    raise _Lost(f"{self._named(late)} was lost: {lateness}") from None
                continue
            if isinstance(event, str):
                del self._links[rank]
                if isinstance(answered.get(rank), Returned):
                    continue
                cause = event
            elif isinstance(event.result, Fault):
                cause = event.result.cause
            elif event.fault is None:
                return rank, event.result
            else:
                cause = event.fault
            raise _Lost(f"{self._named(rank)} was lost: {cause}")
        raise _Interrupted

    def _start(self) -> None:
        while self._links:  # A slot is free once its last worker has been lost.
            rank, event = self._events.get()
            if isinstance(event, str):
                del self._links[rank]
        for rank, slot in enumerate(self._engine.slots):
            self._links[rank] = self._engine.start(slot, _Listener(rank, self._events))
            self._links[rank].send(Hello.to(slot.device, get_config()))
        ready, due = dict[int, Any](), monotonic() + STARTS_IN
        while len(ready) < self._size:
            ready.update([self._reply(ready, due, f"it did not start in {STARTS_IN:g} s")])
        self._has_started = True

    def _arrivals(self) -> list[Any]:
        """Every worker's next meeting, or else every worker's result."""
        arrived, due = dict[int, Meeting | Returned](), math.inf
        while len(arrived) < self._size:
            rank, message = self._reply(arrived, due, f"it kept the others waiting for {self._timeout:g} s")
            if isinstance(message, Raised):
                raise error_from(message.pickled)
            if isinstance(message, Checkpoint):
                assert self._keep is not None
                self._keep(message.value)
                self._restarts = 0
                self._links[rank].send(Call(_worker.resume, None))
                continue
            arrived[rank] = message
            _require_agreement(arrived, rank)
            if isinstance(message, Meeting):
                due = min(due, monotonic() + self._timeout)
        return [arrived[rank] for rank in range(self._size)]

    def _attempt(self, pickled: bytes, seed: int) -> list[Any]:
        try:
            self._start()
            for rank, slot in enumerate(self._engine.slots):
                start = Start(pickled, rank, self._size, self._engine.sharers(slot), seed, self._timeout)
                self._links[rank].send(Call(_worker.begin, start))
            while isinstance((arrivals := self._arrivals())[0], Meeting):
                answer = Call(_worker.resume, arrivals[0].combine([meeting.value for meeting in arrivals]))
                for link in self._links.values():
                    link.send(answer)
            return [put_together(form, map(np.array, arrays)) for form, arrays in arrivals]  # Ray's are read-only.
        finally:
            for link in self._links.values():
                link.kill()

    def run(self, train: Callable[[], Any], pickled: bytes, seed: int, max_restarts: int) -> list[Any]:
        with contextlib.closing(self._engine):
            while True:
                try:
                    return self._attempt(pickled, seed)
                except _Lost as loss:
                    if not self._has_started:
                        raise DeviceError(f"the workers did not start. {loss}") from None
                    if self._restarts == max_restarts:
                        raise WorkerLostError(f"{loss}. No restart is left, of {max_restarts}") from None
                    logging.getLogger("fuseline").warning("%s. All the workers start again", loss)
                self._restarts += 1
                pickled = _pickled(train) if self._keep else pickled


def _pickled(train: Callable[[], Any]) -> bytes:
    try:
        return pickled_job(train)
    except Exception as error:
        raise ArgumentTypeError(f"the function cannot be sent to a worker: {error}") from error


def _in_turn(count: int | None, names: Sequence[str]) -> list[str]:
    """Each step waits for the slowest worker, so only the first platform's devices are used."""
    alike = [name for name in names if name.partition(":")[0] == names[0].partition(":")[0]]
    return list(itertools.islice(itertools.cycle(alike), count or len(alike)))


def _devices(workers: Any) -> Sequence[str] | Choice:
    if not isinstance(workers, list | tuple):
        return functools.partial(_in_turn, None if workers is None else whole("workers", workers, 1))
    if not workers:
        raise ArgumentError("workers is empty, but must have a device's name for each worker")
    return [device_name("a worker's device", str(device)) for device in workers]


def supervised(
    train: Callable[[], Any],
    workers: Any,
    engine: str,
    address: str | None,
    max_restarts: int = MAX_RESTARTS,
    timeout: float = TIMEOUT,
    keep: Callable[[Any], None] | None = None,
) -> list[Any]:
    """`keep` gets each checkpoint, and changes what `train` refers to so that a restart goes on from there."""
    if group.thread is not None:
        raise ArgumentError("a worker cannot start workers of its own; there, call nn.fit with no workers or engine")
    devices, pickled, seed = _devices(workers), _pickled(train), int(np.random.randint(1 << 31))
    with ThreadPoolExecutor(1, "fuseline-supervisor") as thread:
        supervisor = _Supervisor(open_engine(engine, address, devices, get_config()), timeout, keep)
        try:
            future = thread.submit(contextvars.copy_context().run, supervisor.run, train, pickled, seed, max_restarts)
            while not future.done():
                wait([future], _WAKES_EVERY)
            return future.result()
        finally:
            supervisor.interrupted = True


def run(
    train: Callable[[], Any],
    workers: int | Sequence[str | DeviceInfo] | None = None,
    engine: str = "local",
    *,
    address: str | None = None,
    max_restarts: int = MAX_RESTARTS,
    timeout: float = TIMEOUT,
) -> list[Any]:
    """Call `train()` in each worker, and give the results in rank order, with real NumPy arrays.

    `workers` is a count, or a device's name for each; by default each GPU has one. If one is lost, or keeps the others
    waiting for `timeout` seconds, they all start again and call `train` from its beginning.
    """
    if not callable(train):
        raise ArgumentTypeError(f"run takes a function with no arguments, and not a {type(train).__name__}")
    limits = whole("max_restarts", max_restarts, 0), seconds("timeout", timeout)
    return supervised(train, workers, engine, address, *limits)
