"""On the CPU, NumPy is done with arrays of a middling size before a function's several steps would be planned.

So it takes those where they lie. That is no fallback, since nothing moves. `min_gpu_elements=0` turns it off.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from fuseline.arrays.array import Lazy, NeedsHost, Scalar, adopt, on_host, supported
from fuseline.config import get_config
from fuseline.numpy.dispatch.fallback import device
from fuseline.numpy.dispatch.images import mapped, ours_in
from fuseline.runtime.log import recorder
from fuseline.runtime.log.records import log

_Function = TypeVar("_Function", bound=Callable[..., Any])

MIDDLING = 1 << 17  # where kernels drew level with NumPy on two cores, for most of these functions
ANY = 1 << 62
_WAYS_TO_WRITE = frozenset(("out", "copy", "args"))  # among a function's parameters


def at_hand(*arrays: Lazy, below: int = MIDDLING, waits: bool = False) -> list[Any] | None:
    """Their values, to read and not to keep. With `waits` the caller needs them anyway, so pending work is run."""
    if not get_config().min_gpu_elements or log.tracer is not None:
        return None
    if any(x.size >= below or x.dtype.kind == "V" for x in arrays) or recorder.target(()).simt:
        return None
    storages = [array._storage for array in arrays]
    if any(storage.home is not None for storage in storages):
        return None
    if waits:
        recorder.evaluate(storages)
    hosts = [on_host(array) for array in arrays]
    return None if any(host is None for host in hosts) else hosts


def _directly(reference: Any, args: Any, options: Any, ours: list[Lazy], hosts: list[Any]) -> Any:
    """NumPy's result, or None if it would fail, write or give a view. `hosts` has ours, then the real arrays."""
    lent = dict(zip(map(id, ours), hosts, strict=False))

    def given(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return mapped(value, lambda item: lent.get(id(item), item))
        return lent.get(id(value), value)

    def taken(value: Any) -> Any:
        if not supported(value):
            return value
        for owner, host in zip(ours + hosts[len(ours) :], hosts, strict=True):
            if value is host:
                return owner
            if value.base is not None and np.may_share_memory(value, host):
                raise NeedsHost
        return adopt(value)

    try:
        result = reference(*map(given, args), **{name: given(value) for name, value in options.items()})
        return taken(result) if type(result) is np.ndarray else mapped(result, taken)
    except (ValueError, NeedsHost):
        return None


def middling(
    reference: Any, below: int = MIDDLING, waits: bool = False, sized_by: int | None = None
) -> Callable[[_Function], _Function]:
    """`device`, but NumPy takes a call whose arrays are all below that size and at hand.

    With `sized_by`, only the argument in that place counts, since the others are tables that are only looked into.
    """

    def decorate(function: _Function) -> _Function:
        general = device(reference, repeats=not waits)(function)
        # Only these get read-only memory, since others, such as interp and bincount, would copy it.
        may_write = not _WAYS_TO_WRITE.isdisjoint(inspect.signature(function).parameters)

        def lend(array: Lazy, host: Any) -> Any:
            if may_write:
                (host := host.view()).setflags(write=False)
            return host[()] if type(array) is Scalar else host

        @functools.wraps(general, updated=())
        def by_size(*args: Any, **options: Any) -> Any:
            given = [*args, *options.values()]
            if "descending" in options or not (ours := list(ours_in(given))):
                return general(*args, **options)
            real: list[Any] = [value for value in given if isinstance(value, np.ndarray)]
            largest = max([array.size for array in ours + real])
            size = largest if sized_by is None or sized_by >= len(args) else getattr(args[sized_by], "size", 1)
            fits = largest >= get_config().min_gpu_elements and size < below
            hosts = at_hand(*ours, below=ANY, waits=waits) if fits else None
            result = hosts and _directly(reference, args, options, ours, [*map(lend, ours, hosts), *real])
            return general(*args, **options) if result is None else result

        return cast(_Function, by_size)

    return decorate
