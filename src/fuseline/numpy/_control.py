"""Functions that control when recorded work runs, and that show what will run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from fuseline.arrays.access import SOLE
from fuseline.arrays.array import Lazy
from fuseline.config import get_config, settings
from fuseline.runtime.log import recorder
from fuseline.runtime.log.flush import flush
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.storage import Storage

if TYPE_CHECKING:
    from fuseline.runtime import reports

_inside = ContextVar("fuseline.deferred", default=False)


def _storages(values: Iterable[Any]) -> list[Storage]:
    found = []
    for value in values:
        if isinstance(value, Lazy):
            if (storage := value._its_storage) is not None or value._access is not SOLE:  # NumPy's result is ready.
                found.append(storage or value._storage)
        elif isinstance(value, (list, tuple)):
            found += _storages(value)
        elif isinstance(value, Mapping):
            found += _storages(value.values())
    return found


def evaluate(*arrays: Any) -> None:
    """Start computing these arrays, and do not wait. Lists, tuples and dicts are searched; the rest is ignored."""
    if (log.tracer is None or not log.tracer.is_mine()) and (storages := _storages(arrays)):
        recorder.evaluate(storages)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Record the block's operations, and start them as one graph when it ends. The eager mode overrides it."""
    if get_config().execution_mode == "eager" or (log.tracer is not None and log.tracer.is_mine()) or _inside.get():
        yield
        return
    token = _inside.set(True)
    try:
        with settings(execution_mode="deferred"):
            yield
    finally:
        _inside.reset(token)
    with lock:
        flush()


def explain(*arrays: Any) -> reports.Explanation:
    """The kernels that these arrays still wait for, or with no argument all that are pending. Nothing is run.

    Print the result to see each kernel's lines and why fusion stopped. With no argument it also says which of the
    program's loops are compiled, and what is left to Python in each.
    """
    from fuseline.runtime import reports

    return reports.explain(_storages(arrays) if arrays else None)
