"""`Service` is the public interface through which a program registers and submits jobs."""

from __future__ import annotations

import atexit
import difflib
import itertools
import os
import threading
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fuseline.backends.protocol import DeviceInfo
from fuseline.config import Config, get_config
from fuseline.errors import ArgumentError, ArgumentTypeError, DeviceError
from fuseline.graph.ops import dtypes
from fuseline.jobs._arguments import device_name, seconds, whole
from fuseline.jobs._batching import STACKED, Batching, Item
from fuseline.jobs._callables import is_kernel
from fuseline.jobs._engines.engine import Engine
from fuseline.jobs._engines.opening import open_engine
from fuseline.jobs._errors import ServiceClosedError, UnknownJobError
from fuseline.jobs._futures import JobFuture, Submission
from fuseline.jobs._hints import Hints
from fuseline.jobs._messages import Definition
from fuseline.jobs._packing import NO_OPTIONS, ONE_ARRAY, pickled_job, taken_apart
from fuseline.jobs._padding import Padding
from fuseline.jobs._placement import READY
from fuseline.jobs._pool import WorkerPool
from fuseline.jobs._residents import Resident, Version
from fuseline.jobs._scheduler import Limits, Scheduler
from fuseline.jobs._stats import ServiceStats
from fuseline.jobs._warm_up import WarmUp

_BATCHES_AHEAD = 3  # for each worker, in `map`: one running, one on its way and one filling
_keys, _numbers = itertools.count(), itertools.count()
services: dict[Service, None] = {}  # that are open


def _with_cpu(names: Sequence[str]) -> list[str]:
    """The CPU always has a worker."""
    return [*names, *["cpu"] * all(name.partition(":")[0] != "cpu" for name in names)]


def _or_default(hints: Hints | None) -> Hints:
    if hints is not None and not isinstance(hints, Hints):
        raise ArgumentTypeError(f"hints is {hints!r}, but must be a Hints")
    return hints or Hints.DEFAULT


def _touch(*arrays: object) -> None:
    """The job that brings a resident array to a worker."""


class Service:
    """Worker processes that run registered jobs. It waits until they have started.

    They take the settings in force now. `devices` has a name for each worker; by default each GPU has one. There is
    always one for the CPU.
    """

    def __init__(
        self,
        engine: str = "local",
        *,
        address: str | None = None,
        devices: Sequence[str | DeviceInfo] | None = None,
        max_queued: int = 16_384,
        when_full: str = "block",
        max_retries: int = 3,
        batch_wait: float = 0.002,
        name: str | None = None,
    ) -> None:
        if when_full not in ("block", "refuse"):
            raise ArgumentError(f"when_full is {when_full!r}, but must be 'block' or 'refuse'")
        if isinstance(devices, str | DeviceInfo):
            raise ArgumentTypeError(f"devices is {devices!r}, but must be a list, with a name for each worker")
        counts = whole("max_queued", max_queued, 1), whole("max_retries", max_retries, 0)
        self._limits = Limits(counts[0], when_full == "block", counts[1], seconds("batch_wait", batch_wait, zero=True))
        names = None if devices is None else [device_name("a device", str(device)) for device in devices]
        self.name, config = f"service-{next(_numbers)}" if name is None else str(name), get_config()
        self._jobs: dict[str, tuple[Definition, Version]] = {}
        self._process, self._writing, self._closing = os.getpid(), threading.RLock(), threading.RLock()
        self._pool = WorkerPool(self._engine(engine, address, names, config), config)
        self._scheduler = Scheduler(self._pool, self._limits)
        self._touch = self._define("put", _touch, None)
        services[self] = None
        try:
            self._require_workers()
        except BaseException:
            self.close(cancel=True)
            raise

    @staticmethod
    def _engine(engine: str, address: str | None, names: Sequence[str] | None, config: Config) -> Engine:
        opened = open_engine(engine, address, _with_cpu if names is None else _with_cpu(names), config)
        # The last handler to be registered runs first, and services must end before Ray does.
        atexit.unregister(_close_all)
        atexit.register(_close_all)
        return opened

    def _require_workers(self) -> None:
        failed = self._pool.begin(self._scheduler)
        told = "; ".join(f"{member.slot.name}: {member.cause}" for member in failed)
        if any(not member.slot.gpu for member in failed):
            raise DeviceError(f"the service's workers did not start. {told}")
        if failed:
            warnings.warn(f"some of the service's workers did not start, and will be tried again. {told}", stacklevel=3)

    def __repr__(self) -> str:
        state = "closed" if self._scheduler.closed else ", ".join(member.slot.name for member in self._pool.members)
        return f"<Service {self.name}: {state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        self.close(cancel=kind is not None)

    def _require_open(self) -> None:
        if self._scheduler.closed or self._process != os.getpid():
            cause = "has been closed" if self._scheduler.closed else "belongs to the process that this was forked from"
            raise ServiceClosedError(f"the service {cause}")

    def _define(self, name: str, job: Any, batching: Batching | None) -> tuple[Definition, Version]:
        try:
            definition = Definition(next(_keys), name, pickled_job(job), batching)
        except Exception as error:
            raise ArgumentTypeError(f"the job {name!r} cannot be sent to a worker: {error}") from error
        return definition, Version(definition.key, None, self._pool.dropped)

    def register(
        self,
        name: str,
        job: Any,
        *,
        batched: bool = False,
        rows: bool = False,
        padding: Padding | None = None,
        gather: Iterable[int | str] = (),
        batch_sizes: Sequence[int] | None = None,
        warm_up: Sequence[tuple[Any, ...] | Mapping[str, Any]] = (),
    ) -> None:
        """A function of arrays, a model or a kernel, as it is now. Jobs that are under way keep an earlier one.

        With `batched`, items are stacked on a new first axis, or with `rows` joined along the one that they have. The
        job must treat each row alone. It returns an array or a list with a row for each, or a tuple or dict of those.
        The arguments that `gather` names by position or keyword are strings, and reach the job as lists.

        Every worker runs the calls of `warm_up`, for each bucket and batch size, before this returns.
        """
        self._require_open()
        if not isinstance(name, str) or not (callable(job) or is_kernel(job)):
            raise ArgumentTypeError("register takes a name, and then a function, a model or a kernel")
        if not isinstance(warm_up, list | tuple) or not all(isinstance(call, tuple | Mapping) for call in warm_up):
            raise ArgumentTypeError("warm_up must be a list of calls, each a tuple of arguments or a dict of keywords")
        if warm_up and self._pool.is_own_thread():
            raise ArgumentError("a future's callback cannot wait for a worker, as a warm-up does")
        definition, held = self._define(name, job, Batching.declared(batched, rows, padding, gather, batch_sizes))
        calls = [(call, {}) if isinstance(call, tuple) else ((), dict(call)) for call in warm_up]
        buckets = padding.buckets if padding else [None]
        items = [self._item(definition, *call, bucket) for call in calls for bucket in buckets]
        with self._pool.lock:
            if items:
                self._pool.warm_ups.run(WarmUp(definition, held, items, self._limits.max_retries))
            if name in self._jobs:
                self._pool.warm_ups.drop(self._jobs[name][0])
            self._jobs[name] = definition, held

    def _job(self, name: str, hints: Hints | None) -> tuple[tuple[Definition, Version], Hints]:
        self._require_open()
        hints = _or_default(hints)
        if not isinstance(name, str) or name not in self._jobs:
            near = "".join(f"; did you mean {each!r}?" for each in difflib.get_close_matches(str(name), self._jobs, 1))
            raise UnknownJobError(f"no job is registered as {name!r}{near}")
        return self._jobs[name], hints

    def _item(self, job: Definition, args: tuple[Any, ...], options: Any, bucket: int | None = None) -> Item:
        batching, is_one_array = job.batching, len(args) == 1 and type(args[0]) is np.ndarray and not options
        if is_one_array and (batching is None or batching == STACKED) and not args[0].dtype.hasobject:
            return Item(ONE_ARRAY, ((args[0][None] if batching else args[0]).copy(),))
        try:
            if batching:
                item = batching.item(args, options, bucket)
            else:
                arrays, residents = list[Any](), list[Version]()
                form = tuple([taken_apart(given, arrays, residents, False) for given in (args, options)])
                item = Item(form, arrays, residents)
        except (ArgumentError, ArgumentTypeError, IndexError, MemoryError):
            raise
        except Exception as error:
            raise ArgumentTypeError(f"an argument of {job.name!r} cannot be sent: {error}") from error
        if any(version.dropped is not self._pool.dropped for version in item.residents):
            raise ArgumentError("that resident array belongs to another service")
        return item

    def _submit(
        self, job: tuple[Definition, Version], hints: Hints, args: tuple[Any, ...], options: Any, awaitable: bool
    ) -> JobFuture:
        submission = Submission(*job, hints, self._item(job[0], args, options), perf_counter())
        self._scheduler.submit(submission, awaitable)
        return submission.future

    def submit(self, name: str, /, *args: Any, hints: Hints | None = None, **options: Any) -> JobFuture:
        """Run the job on copies of these arguments. The future's result has real NumPy arrays."""
        return self._submit(*self._job(name, hints), args, options, awaitable=True)

    def map(self, name: str, /, *iterables: Iterable[Any], hints: Hints | None = None, **options: Any) -> Iterator[Any]:
        """The results in order, for an item of each iterable at a time. It reads them only a few batches ahead."""
        job, hints = self._job(name, hints)
        if not iterables:
            raise ArgumentTypeError("map needs an iterable")
        ahead = _BATCHES_AHEAD * len(self._pool.members) * (hints.preferred_batch_size if job[0].batching else 1)
        return self._results(job, hints, zip(*iterables, strict=False), options, min(ahead, self._limits.max_queued))

    def _results(
        self, job: tuple[Definition, Version], hints: Hints, items: Iterator[tuple[Any, ...]], options: Any, ahead: int
    ) -> Iterator[Any]:
        futures: deque[JobFuture] = deque()
        try:
            while True:
                try:
                    futures.append(self._submit(job, hints, next(items), options, awaitable=False))
                except Exception as error:  # The items before it come first.
                    while futures:
                        yield futures.popleft().result()
                    if isinstance(error, StopIteration):
                        return
                    raise
                while futures and (len(futures) >= ahead or futures[0].done()):
                    yield futures.popleft().result()
        finally:
            for future in futures:
                future.cancel()

    def put(self, array: ArrayLike, *, hints: Hints | None = None) -> Resident:
        """Copy an array to a worker's device, which the hints choose, to stay there. It waits for that."""
        hints = _or_default(hints)
        if not dtypes.supported((values := np.array(array)).dtype):
            raise ArgumentTypeError(f"a resident array must hold numbers or bools, and not {values.dtype}")
        return Resident(self, values, hints)

    def _place(self, values: NDArray[Any], hints: Hints) -> Version:
        self._require_open()
        if self._pool.is_own_thread():
            raise ArgumentError("a future's callback cannot wait for a worker, as put and write do")
        version = Version(next(_keys), self._pool.engine.keep(values), self._pool.dropped)
        item = Item((("tuple", (("resident", version.key),)), NO_OPTIONS), (), (version,))
        self._scheduler.submit(submission := Submission(*self._touch, hints, item, perf_counter()))
        submission.future.result()
        return version

    def _fetch(self, version: Version) -> NDArray[Any]:
        self._require_open()
        return self._pool.engine.fetch(version.kept)

    @property
    def ready(self) -> bool:
        """Whether it is open, and has a worker that has started on a healthy device. It waits for no lock."""
        now, members = perf_counter(), self._pool.members
        return not self._scheduler.closed and any(member.state == READY and member.is_sound(now) for member in members)

    def stats(self) -> ServiceStats:
        with self._pool.lock:
            return self._scheduler.tally.stats(self.name, self._scheduler.queued, self._pool.stats())

    def close(self, *, cancel: bool = False) -> None:
        """Wait for every job to end, and stop the workers. With `cancel`, or once interrupted, it waits for none.

        In a future's callback it only begins that, and returns.
        """
        if self._process != os.getpid() or self not in services:
            return
        # Each would wait for itself. The second is a signal's handler or a finaliser, in the midst of `submit`.
        if self._pool.is_own_thread() or self._pool.lock._is_owned():  # type: ignore[attr-defined]
            if cancel or not self._scheduler.closed:
                self._scheduler.closed = True
                threading.Thread(target=self.close, kwargs={"cancel": cancel}, name="fuseline-close").start()
            return
        try:
            self._scheduler.close(cancel)
        finally:
            try:
                self._scheduler.close(cancel=True)
            finally:
                with self._closing:
                    if self in services:
                        self._pool.end()
                        services.pop(self, None)


def _close_all() -> None:
    for service in list(services):
        service.close(cancel=True)
