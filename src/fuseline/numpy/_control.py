"""`evaluate` and `explain`, on arrays or on containers of them."""

from collections.abc import Iterable, Mapping
from typing import Any

from fuseline.numpy._array import Lazy
from fuseline.runtime import recorder, reports
from fuseline.runtime.storage import Storage


def _storages(values: Iterable[Any]) -> list[Storage]:
    found = []
    for value in values:
        if isinstance(value, Lazy):
            found.append(value._storage)
        elif isinstance(value, list | tuple | Mapping):
            found += _storages(value.values() if isinstance(value, Mapping) else value)
    return found


def evaluate(*arrays: Any) -> None:
    """Start computing these arrays, and do not wait. Lists, tuples and dicts are searched; the rest is ignored."""
    recorder.evaluate(_storages(arrays))


def explain(*arrays: Any) -> reports.Explanation:
    """The kernels that these arrays still wait for, or with no argument all that are pending. Nothing is run.

    Print the result to see each kernel's lines and why fusion stopped.
    """
    return reports.explain(_storages(arrays) if arrays else None)
