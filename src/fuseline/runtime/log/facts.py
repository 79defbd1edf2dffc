"""Track what is known about a storage's values, and which deferred readers still need them.

A write invalidates both, so the recorder, a cached trace, a write to host memory and an export call `forget` before
they write. A trace's replay resolves every reader first, and then clears `facts` itself.
"""

from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.storage import Storage, epochs

_MOST_READERS = 16  # Each keeps whole arrays alive.
_MOST_FACTS = 16  # of one storage
_Fact = TypeVar("_Fact")


class Reader(Protocol):
    """Work that has been put off, and so is not in the log yet."""

    def keep(self, storage: Storage) -> None:
        """It is about to be written to, so copy what is needed of it."""

    def resolve(self) -> Any:
        """Record the work, and leave `readers`."""


readers: WeakKeyDictionary[Reader, None] = WeakKeyDictionary()  # oldest first


def watched(storage: Storage) -> dict[Any, Any]:
    """A dict that stays the storage's for as long as its values do."""
    if storage.facts is None:
        storage.facts = {}
        epochs.end()  # Direct writes would not be seen.
    return storage.facts


def facts_of(storage: Storage) -> dict[Any, Any]:
    """Nothing is kept of memory that others can write to, or in a trace, which is replayed on other values."""
    log.unrepeatable += 1
    return watched(storage) if type(storage) is Storage and log.tracer is None else {}


def note(known: dict[Any, Any], key: object, fact: _Fact) -> _Fact:
    if len(known) >= _MOST_FACTS and key not in known:
        del known[next(iter(known))]
    known[key] = fact
    return fact


def forget(storage: Storage) -> None:
    with lock:
        for tape in log.observers:
            tape.keep(storage)
        for reader in list(readers) if readers else ():
            reader.keep(storage)
        storage.facts = None


def add_reader(reader: Reader) -> None:
    with lock:
        readers[reader] = None
        if len(readers) > _MOST_READERS:
            next(iter(readers)).resolve()


def resolve_readers() -> None:
    with lock:
        for reader in list(readers):
            reader.resolve()
