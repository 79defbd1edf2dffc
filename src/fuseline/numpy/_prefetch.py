"""Upload the items of an iterable on a second thread, ahead of the loop that uses them."""

import contextvars
import threading
from collections.abc import Iterable, Iterator
from queue import SimpleQueue
from typing import Any

from fuseline.config import get_config
from fuseline.numpy._array import as_array, supported
from fuseline.numpy._images import mapped
from fuseline.runtime import uploads

_AHEAD = 2


def _uploaded(item: Any) -> Any:
    def upload(value: Any) -> Any:
        array = as_array(value) if supported(value) else value
        if hasattr(array, "_storage"):
            uploads.bring_in(array._storage)
        return array

    return mapped(item, upload)


def prefetch(iterable: Iterable[Any]) -> Iterator[Any]:
    """Yield each item with its arrays on the device. Tuples, lists and dicts are searched for arrays.

    The iterable is run on another thread, up to two items ahead, unless the `prefetch` setting is off.
    """
    items = iter(iterable)
    return _ahead(items) if get_config().prefetch else map(_uploaded, items)


def _ahead(items: Iterator[Any]) -> Iterator[Any]:
    ready: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    room, stopped = threading.Semaphore(_AHEAD), threading.Event()

    def produce() -> None:
        try:
            while room.acquire() and not stopped.is_set():
                ready.put((_uploaded(next(items)), None))
        except BaseException as error:
            ready.put((None, error))

    threading.Thread(
        target=contextvars.copy_context().run, args=(produce,), name="fuseline-prefetch", daemon=True
    ).start()
    try:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            room.release()
            yield item
    finally:
        stopped.set()
        room.release()
