"""A worker process owns one device, keeps the jobs and resident arrays that it is sent, and runs their batches."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from fuseline.accelerator import Accelerator
from fuseline.arrays.array import as_array, copy_in, supported
from fuseline.config import configure, get_config, settings
from fuseline.errors import ArgumentError, DeviceTimeoutError, FuselineError
from fuseline.jobs._batching import Batching, Misfit, filled, joined
from fuseline.jobs._callables import Callables
from fuseline.jobs._messages import (
    Batch,
    Call,
    Compiling,
    Condition,
    Definition,
    Hello,
    Message,
    Part,
    WorkerReply,
    WorkerRequest,
)
from fuseline.jobs._packing import arguments_from, pickled_error, taken_apart
from fuseline.numpy._devices import to_device
from fuseline.profiling import compiling
from fuseline.profiling.health import examine
from fuseline.runtime.device import opened
from fuseline.runtime.log import recorder

# Of each shape in a warm-up. The first records, the second plans the replay, and the fourth captures a GPU's graph.
_CPU_RUNS, _GPU_RUNS = 2, 4
_EXAMINED_EVERY = 1.0  # seconds
_TOLD_EVERY = 0.2  # seconds; well within the grace that the pool gives a job
_ROOM_KNOWN_FOR = 60.0  # seconds; what else holds memory may have gone by then
Apart: TypeAlias = tuple[Hashable, Sequence[Any]]  # a result's form and its arrays


class _Fault(Exception):
    """The device will not work again in this process."""


class Worker:
    def __init__(self, hello: Hello) -> None:
        configure(hello.config)
        self._accelerator = Accelerator(hello.config.device)
        self._name = self._accelerator._lease.name
        self._device = opened[self._name]
        self._gpu = self._device.backend.info.platform != "cpu"
        self._jobs: dict[int, Definition] = {}
        self._callables, self._residents = Callables(), dict[int, Any]()
        self._room: dict[int, tuple[Hashable, int, float]] = {}  # by job: for which items, how many fit, and until when
        self._config, self._examined = get_config(), 0.0

    @cached_property
    def _urgent(self) -> Any:
        """Not before it is needed, since a pool works harder once there are two lanes."""
        return self._accelerator.stream("high")

    def condition(self) -> Condition:
        health, pool = examine(self._device.backend.info), self._device.residency.pool
        self._examined = time.perf_counter()
        return Condition(self._name, health.status, health.score, pool.budget - pool.used, os.getpid())

    def handle(self, request: WorkerRequest, arrived: float) -> WorkerReply:
        """`arrived` is by `time.perf_counter`, since `monotonic` ticks every 16 ms on Windows before Python 3.13."""
        for job in request.jobs:
            self._jobs[job.key] = job
        for key in request.dropped:
            for table in (self._jobs, self._callables, self._residents, self._room):
                table.pop(key, None)
        self._residents.update(request.residents)
        parts = [] if request.batch is None else self._batch(request.batch, arrived)
        due = request.batch is None or time.perf_counter() - self._examined > _EXAMINED_EVERY
        return WorkerReply(parts, self.condition() if due else None)

    def _resident(self, key: int) -> Any:
        """It goes to the device at its first use, so a lack of memory is that job's, and the next tries again."""
        if isinstance(found := self._residents[key], Exception):  # The engine has lost its values.
            raise found.with_traceback(None)
        if isinstance(found, np.ndarray):
            found = to_device(as_array(found), self._name)
            found.flags.writeable = False
            self._residents[key] = found
        return found

    def _recover(self, error: BaseException) -> None:
        """Finish what a job left, so that its errors do not reach the next."""
        with contextlib.suppress(Exception):
            recorder.synchronize()
        if (loss := self._device.backend.loss()) or isinstance(error, DeviceTimeoutError):
            raise _Fault(loss or error)

    def _batch(self, batch: Batch, arrived: float) -> list[Part]:
        """What a job does to the settings, or to NumPy's handling of errors, ends with its batch."""
        try:
            return contextvars.copy_context().run(self._all_parts, batch, arrived)
        finally:
            if get_config() is not self._config:
                configure(self._config)

    def _all_parts(self, batch: Batch, arrived: float) -> list[Part]:
        items = list(range(len(batch.time_left)))
        if batch.warms_up:
            count = _GPU_RUNS if self._gpu else _CPU_RUNS
            runs = (part for _ in range(count) for part in self._parts(batch, items, arrived))
            return list(itertools.islice((part for part in runs if part.error is not None), 1))
        if batch.persistent:
            return list(self._parts(batch, items, arrived))
        with contextlib.ExitStack() as scope:
            scope.callback(recorder.release_memory)
            scope.callback(self._callables.pop, batch.job, None)
            scope.enter_context(settings(cache_graphs=False, kernel_cache=False))
            return list(self._parts(batch, items, arrived))

    def _parts(self, batch: Batch, items: Sequence[int], arrived: float) -> Iterator[Part]:
        """A batch that fails is halved until the items at fault are alone."""
        start, job = time.perf_counter(), self._jobs[batch.job]
        if min(batch.time_left) <= (waited := start - arrived):
            yield Part([item for item in items if batch.time_left[item] <= waited], 0, expired=True)
            items = [item for item in items if batch.time_left[item] > waited]
        if not items:
            return
        kind, room, until = self._room.get(job.key, (None, 0, 0.0))
        most = room if start < until and kind == _kind(batch.form, batch.arrays) else batch.most
        if len(items) > most:
            for first in range(0, len(items), most):
                yield from self._parts(batch, items[first : first + most], arrived)
            return
        try:
            if job.batching:
                form, arrays = self._run_rows(job, job.batching, batch, items, most)
                cuts = job.batching.cuts(form, arrays, batch.bucket)
            else:
                (form, arrays), cuts = self._run(job, batch, batch.arrays, _unbatched), []
        except BaseException as error:
            self._recover(error)
            short, rows = isinstance(error, MemoryError), sum(batch.rows[item] if batch.rows else 1 for item in items)
            if isinstance(error, Misfit) or (len(items) == 1 and not (short and min(rows, most) > 1)):
                if short:  # So it was this row that took the room, and not the size of its batch.
                    self._room.pop(job.key, None)
                yield self._failure(job, items, start, error)
                return
        else:
            yield Part(items, time.perf_counter() - start, form, arrays, cuts)
            return
        if short:
            self._room[job.key] = _kind(batch.form, batch.arrays), _half(min(rows, most)), start + _ROOM_KNOWN_FOR
        yield from self._parts(batch, items[: _half(len(items))], arrived)
        yield from self._parts(batch, items[_half(len(items)) :], arrived)

    def _failure(self, job: Definition, items: Sequence[int], start: float, error: BaseException) -> Part:
        if isinstance(error, Misfit):
            error = ArgumentError(f"the result of the batched job {job.name!r} cannot be dealt out: {error}")
        told = pickled_error(error, f"the job {job.name!r} on {self._name}")
        return Part(items, time.perf_counter() - start, error=told, retry=isinstance(error, MemoryError))

    def _run_rows(
        self, job: Definition, batching: Batching, batch: Batch, items: Sequence[int], most: int
    ) -> tuple[Hashable, Sequence[Any]]:
        given = batch.arrays
        if len(items) < len(batch.time_left):
            starts = [0, *itertools.accumulate(batch.rows or [1] * len(batch.time_left))]
            own = [row for item in items for row in range(starts[item], starts[item + 1])]
            given = [array[own] for array in given]
        rows, done, results = len(given[0]), 0, list[Apart]()
        for size in batching.launches(rows, most, self._gpu):
            apart = partial(batching.result, size=size, alone=len(items) == 1)
            shape = (size, batch.bucket) if batching.limit else None
            if size == rows:
                return self._run(job, batch, given, apart, shape)
            form, arrays = self._run(job, batch, [filled(array[done:], size) for array in given], apart, shape)
            results.append((form, [array[: rows - done] for array in arrays]))
            done += size
        if len({_kind(*result) for result in results}) > 1:
            raise ArgumentError("the job gave results of different shapes or dtypes for the rows of one item")
        return form, joined([arrays for _, arrays in results])

    def _run(
        self, job: Definition, batch: Batch, given: Sequence[Any], apart: Callable[[Any], Apart], shape: Hashable = None
    ) -> Apart:
        """A job that gathers strings is not replayed, since other strings would need another recording."""
        with self._urgent if batch.high_priority else contextlib.nullcontext():
            ours = [copy_in(array) if supported(array) else array.copy() for array in given]
            args, options = arguments_from(batch.form, ours, self._resident)
            layout = batch.form, *[(array.shape, array.dtype) for array in given]
            replays = batch.persistent and not (job.batching and job.batching.gather)
            function = self._callables.chosen(job, layout if replays else None, shape, batch.warms_up)
            form, arrays = apart(function(*args, **options))
            (recorder.raise_deferred_errors if arrays else recorder.synchronize)()
        return form, arrays


def _half(count: int) -> int:
    """The greatest power of two below it, or 1."""
    return 1 << max((count - 1).bit_length() - 1, 0)


def _unbatched(result: Any) -> Apart:
    return taken_apart(result, arrays := list[Any](), [], False), arrays


def _kind(form: Hashable, arrays: Sequence[Any]) -> Hashable:
    return form, *[(array.shape[1:], array.dtype) for array in arrays]


def _tell_of_compiling(tell: Callable[[Compiling], object]) -> None:
    told = 0.0
    while True:
        time.sleep(_TOLD_EVERY)
        if (seconds := compiling.seconds()) > told:
            with contextlib.suppress(Exception):  # The engine finds a lost link by itself.
                tell(Compiling(seconds))
                told = seconds


class Desk:
    """What an engine runs: it answers each message, and raises nothing. A thread of its own calls `tell`."""

    def __init__(self, tell: Callable[[Compiling], object]) -> None:
        threading.Thread(target=_tell_of_compiling, args=(tell,), name="fuseline-notices", daemon=True).start()
        self._worker: Worker | None = None
        self._fault, self._began = "its process was started again, and has lost what it held", 0.0

    def answer(self, message: Message) -> WorkerReply:
        before, self._began = self._began, time.perf_counter()
        try:
            if isinstance(message, Hello):
                self._worker = Worker(message)
                return WorkerReply(condition=self._worker.condition())
            if self._worker is not None:
                if isinstance(message, Call):
                    return WorkerReply(result=message.function(message.argument))
                return self._worker.handle(message, before if message.behind else self._began)
        except BaseException as error:
            self._worker, self._fault = None, str(error) if isinstance(error, _Fault | FuselineError) else repr(error)
        return WorkerReply(fault=self._fault)
