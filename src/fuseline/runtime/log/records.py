"""The log of operations that have been asked for and not yet run, in program order, for all threads.

The log holds storages weakly, which is how a flush knows what the program can still reach. A record goes
in with one append, so Ctrl-C cannot leave half of one.
"""

from __future__ import annotations

import contextlib
import importlib
import linecache
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias
from weakref import ref

from fuseline.config import Config
from fuseline.errors import ReentryError
from fuseline.graph.ir.entries import LOG_BOUND, Entry, slots_of
from fuseline.graph.ir.signature import Arg, Kind, Signature, elementwise, existing
from fuseline.graph.ir.view import View
from fuseline.graph.ops.table import COPY
from fuseline.packages import OUR_PACKAGES
from fuseline.profiling.lines import NO_SCOPE, number_at, scope
from fuseline.profiling.lines import Site as Site
from fuseline.runtime.launch.streams import StreamSet
from fuseline.runtime.memory.storage import Data, Storage, Zeros, epochs
from fuseline.runtime.stepping import steps

if TYPE_CHECKING:
    from fuseline.runtime.device import Device

Record: TypeAlias = tuple[Entry, Callable[[], Storage | None], tuple[Any, ...], Site | None]

_number_at = lru_cache(maxsize=256)(number_at)

lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not inherit a half-done flush.
    # Thread pools and logging lock in a fork, and are used under our lock. The newest hook runs first.
    with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
        importlib.import_module("concurrent.futures.thread")
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class SourceLine(NamedTuple):
    file: str
    number: int

    @staticmethod
    def at(site: Site) -> SourceLine:
        return SourceLine(site[0].co_filename, _number_at(site[:2]))

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"


def caller() -> Site:
    """For the recorder, which only the NumPy layer calls: the program's frame is at least three up."""
    return log.site_from(sys._getframe(3))


def nobody() -> None:
    """In a record, for an entry that brings no storage."""


@lru_cache(maxsize=256)
def fill(whole: View) -> Signature:
    return elementwise(COPY, [Arg.scalar(whole.dtype)], [whole.dtype], whole.shape, whole.dtype)


def reentered() -> ReentryError:
    return ReentryError(
        "a signal handler or a finaliser used an array while fuseline was in the middle of other work; "
        "set a flag there, and use the array from the main program"
    )


class Check(NamedTuple):
    """A test that can be made only once a value has been computed."""

    error_flag: Storage  # one element, or a few, which the handler gets as a list
    handler: Callable[[Any], Exception | None]
    poisoned: int | None  # the entry whose result is wrong if the test fails
    thread: threading.Thread
    place: int | None = None  # of its element, where several tests share one array of error flags


class Tracer:
    """Watches the log while a function is being traced, for whatever a replay could not do again."""

    def __init__(self, config: Config) -> None:
        self.config, self._thread = config, threading.get_ident()
        self.constants: list[Storage] = []  # host data that the function brought in
        self.stopped: set[int] = set()  # the entries that no gradient tape was told of
        self.frame: FrameType | None = None  # which calls the function, while it runs
        self.refusal: str | None = None
        self.disturbed = False  # by another thread, so a later try may succeed

    def is_mine(self) -> bool:
        return threading.get_ident() == self._thread

    def refuse(self, what: str, site: Site | None = None) -> None:
        if not self.is_mine():
            self.disturbed = True
        elif self.refusal is None and not self.disturbed:
            self.refusal = f"{what} at {SourceLine.at(site or caller())}"

    def flushed(self) -> None:
        self.refuse("it makes its work run, changes a setting, or records too many operations")


class LogObserver(Protocol):
    """Is told of each operation, in every thread, while one thread takes a gradient."""

    def is_mine(self) -> bool: ...
    def note(self, signature: Signature, operands: Sequence[Storage], scalars: Any, made: Storage) -> None: ...
    def note_custom(self, name: str, backward: Any, args: Sequence[Any], results: Any, several: bool) -> None: ...
    def node_of(self, storage: Storage) -> object: ...
    def differentiates(self, storage: Storage) -> bool: ...
    def needs_in_log(self, storage: Storage) -> bool: ...
    def has_saved(self, storage: Storage) -> bool: ...
    def keep(self, storage: Storage) -> None: ...
    def note_read(self, storage: Storage) -> None: ...
    def note_elsewhere(self, made: Storage) -> None: ...


class Transcriber(LogObserver, Protocol):
    """An observer that takes no gradient, but will record a call's work again, so it is told of more."""

    def before_write(self, operands: Sequence[Storage], targets: Sequence[Storage]) -> None: ...
    def note_check(self, check: Check, poisoned: Storage | None) -> None: ...
    def note_draw(self, operands: Sequence[Storage]) -> None: ...
    def scope(self, context: Callable[[], Any]) -> contextlib.AbstractContextManager[None]: ...
    def batches(self, storage: Storage) -> bool: ...
    def as_one_step(self, call: Any, function: Any, rule: Any, /, *args: Any, **options: Any) -> Any: ...


class Log:
    def __init__(self) -> None:
        self.config: Config | None = None  # in force for every record
        self.device: Device | None = None  # on which every record will run
        self.default: Device | None = None  # the one that `config` names
        self.uncommitted_device: Device | None = None  # the same, unless it is the CPU
        self.stream_set: StreamSet | None = None  # in which every record will run
        self.busy = self.eager = False
        self.tracer: Tracer | None = None
        self.disturbed_traces = 0  # so far
        self.observers: list[LogObserver] = []  # the tapes of all threads; replaced whole, so reading needs no lock
        self.transcripts: list[Transcriber] = []  # those of them that `vmap` and `checkpoint` keep
        self.unobserved = False  # while the lock's holder makes a constant
        self.unrepeatable = 0  # counts what no entry stands for: reads of values or facts, checks and warnings
        self.program: CodeType | None = None  # the code of the last site, which saves the next a look
        self.records: list[Record] = []
        self.clear()

    @property
    def tapes(self) -> list[LogObserver]:
        """Of the gradients that this thread is taking, and the batches that it is mapping over."""
        return (tapes := self.observers) and [tape for tape in tapes if tape.is_mine()]

    def followers(self, storage: Storage) -> list[LogObserver]:
        """The tapes, of any thread, on whose inputs the storage depends."""
        return (tapes := self.observers) and [tape for tape in tapes if tape.node_of(storage)]

    def observes(self, storages: Iterable[Storage]) -> bool:
        """Whether a tape of any thread must be told of work on one of these, which a replay would not do."""
        return any(tape.node_of(each) or tape.has_saved(each) for each in storages for tape in self.observers)

    def site_from(self, frame: FrameType) -> Site:
        """In the first frame, from this one up, that is not ours."""
        while OUR_PACKAGES[frame.f_globals.get("__package__")] and (outer := frame.f_back):  # `outside`, inlined
            frame = outer
        if (within := scope.get()) is not NO_SCOPE:
            return within.site_in(frame)
        self.program = code = frame.f_code
        return code, frame.f_lasti

    def trace(self, tracer: Tracer | None) -> None:
        """A tracer must see every use of an array, so none is direct meanwhile."""
        self.disturbed_traces += self.tracer is not None and self.tracer.disturbed
        self.tracer, epochs.private.open = tracer, tracer is None
        epochs.end()

    def clear(self) -> None:
        steps.restart(self.records)
        self.records = []
        self.inputs: dict[int, Data] = {}
        self.checks: list[Check] = []
        self.carried = 0  # the first records are rematerialised values from the last log
        self.remat_reads: dict[int, int] = {}  # by slot: in how many logs it has been read
        self.limit, self.limit_is_final = LOG_BOUND, False

    def discard(self) -> None:
        """Its work will never run."""
        for storage in self.reachable().values():
            storage.slot = -1
        self.clear()

    def extend(self, records: Sequence[Record], targets: Sequence[Storage]) -> None:
        """Add records that write to these storages, which part from their data. Ctrl-C leaves all of it or none."""
        before, length = [target.data for target in targets] if targets else (), len(self.records)
        try:
            for target in targets:
                target.data = None
                epochs.end()
            self.records += records
        except BaseException:
            for target, data in zip(targets, before, strict=True) if len(self.records) == length else ():
                target.data = data
            raise

    def enter(self, storage: Storage, only_read: bool = False) -> int:
        """The slot for a storage that has data. With `only_read`, that may be the slot of a copy."""
        slot = len(self.records)
        if type(storage) is not Storage and (copy := storage.snapshot_for_log(only_read and self.tracer is None)):
            self.inputs[slot] = copy
            self.records.append(((existing(copy.whole),), nobody, (), None))
            return slot
        data = storage.data
        assert data is not None
        epochs.end()
        if data.error is not None or type(data) is not Data:
            data.check()
            if type(data) is Zeros and self.tracer is None:
                self.extend([((fill(data.whole),), ref(storage), (data.whole.dtype.type(0).item(),), None)], ())
                storage.slot, storage.data = slot, None
                return slot
        self.inputs[slot] = data
        self.records.append(((existing(data.whole),), ref(storage), (), None))
        storage.slot = slot
        return slot

    def last_write(self, storage: Storage) -> int:
        """The entry that gave a storage in the log its present value."""
        for place in range(len(self.records) - 1, storage.slot, -1):
            entry = self.records[place][0]
            if entry[0].kind in (Kind.WRITE, Kind.CALL) and storage.slot in slots_of([entry], 0):
                return place
        return storage.slot

    def whole(self, storage: Storage) -> View:
        if (data := storage.data) is not None:
            return data.whole
        with lock:  # Another thread may be flushing.
            return storage.data.whole if storage.data is not None else self.records[storage.slot][0][0].out

    def reachable(self) -> dict[int, Storage]:
        found = {}
        for slot, record in enumerate(self.records):
            if (storage := record[1]()) is not None and storage.slot == slot:
                found[slot] = storage
        return found

    def line(self, entry: int) -> SourceLine | None:
        site = self.records[entry][3]
        return None if site is None else SourceLine.at(site)


log = Log()
