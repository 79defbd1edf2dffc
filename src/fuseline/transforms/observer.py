"""What a gradient's tape and a transcript share: they watch the log, and save values that they will need later.

A saved value is the storage itself until something is about to write to that, and only then a copy.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, cast
from weakref import WeakValueDictionary

from fuseline.arrays.array import wrap
from fuseline.arrays.tracking import alias
from fuseline.graph.ir.view import View
from fuseline.runtime.log import facts
from fuseline.runtime.log.records import LogObserver, lock, log
from fuseline.runtime.memory.storage import Data, Storage, Tracked


class Saved:
    __slots__ = ("__weakref__", "remake", "storage")

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.remake: Callable[[], Storage] | None = None  # once `checkpoint` has dropped the values

    def current(self) -> Storage:
        return self.storage if self.remake is None else self.remake()

    def seen(self, view: View, scalar: bool = False) -> Any:
        array = wrap(self.current(), view, scalar)
        array._writeable = False
        return array


def whole_of(storage: Storage) -> Any:
    return wrap(storage, log.whole(storage))


class Observer(ABC):
    """Apart from `observing`, its callers hold the lock."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._saved: WeakValueDictionary[Storage, Saved] = WeakValueDictionary()

    @abstractmethod
    def stop(self) -> None: ...

    @contextmanager
    def observing(self) -> Iterator[Self]:
        observer = cast(LogObserver, self)
        with lock:
            log.observers = [*log.observers, observer]
        try:
            yield self
        finally:
            with lock:
                self.stop()
                log.observers = [other for other in log.observers if other is not observer]

    def is_mine(self) -> bool:
        return threading.get_ident() == self._thread

    def has_saved(self, storage: Storage) -> bool:
        return storage in self._saved

    def save(self, storage: Storage) -> Saved:
        if type(storage) not in (Storage, Tracked):  # Others may write to it unseen.
            storage = alias(whole_of(storage))._storage
        facts.watched(storage)
        return self._saved.setdefault(storage, Saved(storage))

    def watch(self, storage: Storage) -> Callable[[], bool]:
        """A function that tells whether it has been written to since."""
        saved = self.save(storage) if type(storage) in (Storage, Tracked) else Saved(storage)
        return lambda: saved.storage is not storage

    def keep(self, storage: Storage) -> None:
        if (saved := self._saved.pop(storage, None)) is None:
            return
        if (data := storage.data) is not None and data.error is not None:
            saved.storage = Storage(Data.failed(data.whole, data.error))
        else:
            saved.storage = alias(whole_of(storage))._storage
        self._saved[saved.storage] = saved

    def saved(self) -> list[Saved]:
        return list(self._saved.values())

    def drop(self, saved: Saved, remake: Callable[[], Storage]) -> None:
        del self._saved[saved.storage]
        saved.storage, saved.remake = Storage(None), remake
