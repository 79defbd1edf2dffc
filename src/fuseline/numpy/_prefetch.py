"""Upload the items of an iterable on a second thread, ahead of the loop that uses them."""

import contextvars
import copy
import threading
from collections.abc import Iterable, Iterator
from queue import SimpleQueue
from typing import Any

import numpy as np

from fuseline.arrays.array import as_array, ndarray, supported
from fuseline.config import get_config
from fuseline.profiling.lines import Site, running_site, started_at
from fuseline.runtime.log.records import log
from fuseline.runtime.memory import uploads

_AHEAD = 2


def _uploaded(item: Any) -> Any:
    """Arrays and containers are copied, since the iterable may fill the same ones again for its next item."""
    if isinstance(item, dict):
        twin = copy.copy(item)
        twin.update({name: _uploaded(value) for name, value in item.items()})
        return twin
    if type(item) in (list, tuple) or hasattr(item, "_make"):
        return getattr(item, "_make", type(item))(map(_uploaded, item))
    if type(item) is ndarray:
        uploads.bring_in(item._storage)
        return item.copy("K")
    if supported(item):
        item = as_array(item)
        uploads.bring_in(item._storage)
    return item.copy() if isinstance(item, np.ndarray) else item


def prefetch(iterable: Iterable[Any]) -> Iterator[Any]:
    """Yield each item with its arrays on the device. Tuples, lists and dicts are searched for arrays.

    The iterable is run on another thread, up to two items ahead, unless the `prefetch` setting is off.
    """
    items = iter(iterable)
    return _ahead(items, running_site()) if get_config().prefetch else map(_uploaded, items)


def _ahead(items: Iterator[Any], site: Site | None) -> Iterator[Any]:
    """The thread's work disturbs a recording that `jit` makes meanwhile, so it is held back until one is left whole."""
    ready: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    room, stopped = threading.Semaphore(_AHEAD), threading.Event()

    def produce() -> None:
        started_at.set(site)
        try:
            while room.acquire() and not stopped.is_set():
                ready.put((_uploaded(next(items)), None))
        except BaseException as error:
            ready.put((None, error))

    threading.Thread(
        target=contextvars.copy_context().run, args=(produce,), name="fuseline-prefetch", daemon=True
    ).start()
    asked, disturbed = _AHEAD, log.disturbed_traces  # The first counts the items that are allowed and not yet taken.
    try:
        while True:
            if not asked:
                room.release(asked := 1)
            (item, error), asked = ready.get(), asked - 1
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            if disturbed == log.disturbed_traces:
                room.release(_AHEAD - asked)
                asked = _AHEAD
            disturbed = log.disturbed_traces
            yield item
    finally:
        stopped.set()
        room.release()
