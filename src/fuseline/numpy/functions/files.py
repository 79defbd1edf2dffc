"""Files and text, through NumPy's own readers and writers. The host is where these belong, so none is a fallback."""

import functools
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from fuseline.arrays import host
from fuseline.arrays.array import ndarray, on_host, to_numpy
from fuseline.arrays.containers import mapped, ours_in
from fuseline.arrays.symbolic import pinned
from fuseline.runtime.log import recorder
from fuseline.runtime.log.records import log
from fuseline.runtime.memory import placement


def _settled(value: Any) -> Any:
    if type(value) is ndarray and value._access is None:
        placement.settle(value._storage, value.size)
    elif type(value) is NpzFile:
        value.__class__ = _Archive
    return value


class _Archive(NpzFile):
    def __getitem__(self, key: str) -> Any:
        return _settled(host.received([super().__getitem__(key)]))


def _snapshot(value: Any) -> Any:
    return to_numpy(value) if type(value) is ndarray and on_host(value) is None else value


def _through_numpy(reference: Any) -> Any:
    @functools.wraps(reference)
    def function(*args: Any, **options: Any) -> Any:
        if log.tracer is not None and log.tracer.is_mine():
            log.tracer.refuse(f"it calls {reference.__name__}")
            args, options = mapped(args, pinned), mapped(options, pinned)
        recorder.evaluate(array._storage for array in ours_in([*args, *options.values()]))
        options.pop("like", None)
        if reference.__name__.startswith(("save", "array")):  # These only read, so a device keeps its copy.
            args, options = mapped((args, options), _snapshot)
        return mapped(host.call(reference, args, options), _settled)

    function.__module__, function.runs_on = "fuseline.numpy", "input and output"  # type: ignore[attr-defined]
    return function


_NAMES = (
    "load loadtxt genfromtxt fromfile fromregex save savez savez_compressed savetxt array2string array_repr array_str"
)
__all__ = _NAMES.split()
globals().update({name: _through_numpy(getattr(np, name)) for name in __all__})
