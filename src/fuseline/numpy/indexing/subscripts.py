"""`array[key]` and `array[key] = value`."""

import contextlib
import math
from typing import Any

import numpy as np

from fuseline.arrays.access import SOLE
from fuseline.arrays.array import Lazy, NeedsHost, ndarray, viewed, wrap
from fuseline.arrays.batchable import is_batched
from fuseline.arrays.costs import is_small, reports_float_errors, small_limit
from fuseline.arrays.direct import UNBROKEN, from_one, hosts_of, may_be_small, opened
from fuseline.arrays.host import is_shared, real_on_the_cpu, real_scalar
from fuseline.arrays.kinds import NUMBERS, SCALARS
from fuseline.arrays.loop_variant import detect_loop_variant
from fuseline.arrays.memo import remember
from fuseline.arrays.symbolic import TracedFloat, TracedInt
from fuseline.arrays.writing import (
    assign,
    copied,
    record_map,
    require_writeable,
)
from fuseline.config import TINY, get_config
from fuseline.graph.ir.view import View
from fuseline.graph.ops.table import COPY
from fuseline.numpy.core.elementwise import as_argument
from fuseline.numpy.dispatch.fallback import call_numpy, stacked_if_tracked
from fuseline.numpy.dispatch.shortcuts import index_hosts
from fuseline.numpy.indexing.keys import BASIC, BOUNDS, indexes, is_array, items_of, region_of
from fuseline.numpy.indexing.selection import gathered, scattered
from fuseline.numpy.indexing.traced import traced_region
from fuseline.runtime.log import reading, recorder
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.stepping import LIMITS, steps

_regions: dict[object, tuple[View, bool]] = {}
_BASIC = frozenset((int, slice, np.int64, np.int32, type(None), type(Ellipsis)))
_real = np.ndarray
_new = object.__new__


def _is_advanced(item: Any) -> bool:
    return is_array(item) or not (item is None or isinstance(item, BASIC) or indexes(item))


def _basic(array: Lazy, view: View, key: Any) -> tuple[View, bool] | None:
    """The region, and whether NumPy would give a scalar. None if the key holds an array."""
    items = key if type(key) is tuple else (key,)
    word: tuple[Any, ...] = (view,)
    for item in items:
        if type(item) is slice:
            start, stop, step = item.start, item.stop, item.step
            if (
                (type(start) is int or start is None or type(start) in BOUNDS)
                and (type(stop) is int or stop is None or type(stop) in BOUNDS)
                and (step is None or type(step) in BOUNDS)
            ):
                word += (slice, start, stop, step)
                continue
        elif type(item) in BOUNDS or item is Ellipsis:
            word += (item,)
            continue
        items = items_of(key)  # NumPy takes a named tuple, or any other subclass, for a tuple.
        return None if any(map(_is_advanced, items)) else traced_region(array, items)
    if (found := _regions.get(word)) is None:
        region, scalar = region_of(view, items)
        found = remember(_regions, word, (detect_loop_variant(view, region, _regions), scalar))
    return found


def _step(array: Lazy, region: View) -> None:
    """Take note of a small region, which may show that the program is in a loop over rows or elements."""
    threshold = get_config().min_gpu_elements
    if threshold and region.size < max(LIMITS[region.loop_variant], threshold):
        steps.add(log.records, threshold, region.loop_variant)
        if array._storage.data is not None or steps.worth_fetching(0):
            opened(array)  # so that the next step is direct


def _with_arrays(array: Lazy, key: Any) -> tuple[Any, ...] | None:
    """A key that holds arrays as NumPy takes it, if that is small work and the array has an open access for it."""
    if type(key) is ndarray and key._access is not None and key._access.epoch.open and array._access is not None:
        host, index = array._host, key._host
        if array._access.epoch.open and is_small(index.size * math.prod(host.shape[1:])):
            return (index,)
    if type(key) is ndarray and key._its_view is not None and key._its_view.size >= small_limit():
        return None
    items = items_of(key)
    if type(array) in SCALARS or _BASIC.issuperset(map(type, items)) or (found := index_hosts(array, items)) is None:
        return None
    if opened(array) is None:
        steps.add(log.records, get_config().min_gpu_elements)
    return found if array._access is not None and array._access.epoch.open else None


def _holds_no_array(key: Any) -> bool:
    """Of ours. NumPy would read one on the host, however large, and take a 0-d one for an integer."""
    if type(key) is ndarray or log.transcripts:
        return False
    for item in key if isinstance(key, tuple) else ():  # noqa: SIM110  # A generator would double a read's cost.
        if type(item) is ndarray:
            return False
    return True


def _with_batched_scalars(array: Lazy, key: Any, writes: bool) -> Any:
    """Under `vmap` a scalar index need not be read where an array acts alike. One that gives a view does not."""
    items = items_of(key)
    if not any(type(item) in SCALARS and is_batched(item) for item in items):
        return key
    if not (writes or any(map(is_array, items)) or (len(items) == array.ndim and all(map(indexes, items)))):
        return key
    return tuple(viewed(item, item._view) if type(item) in SCALARS and indexes(item) else item for item in items)


def getitem(self: Lazy, key: Any) -> Any:
    """The first part is written out flat, for loops over elements and rows."""
    access = self._access
    if (
        access is not None
        and access.epoch.open
        and (
            type(key) is int
            or (type(key) is tuple and len(key) == 2 and type(key[0]) is type(key[1]) is int)
            or _holds_no_array(key)
        )
    ):
        host = self._host[key]
        if type(host) is not _real:
            return host
        if host.base is access.owner and host.size < steps.unwatched and access is not SOLE:
            other: Any = _new(ndarray)
            other._host, other._access, other._writeable = host, access, self._writeable
            other._base, other._its_storage, other._its_view = self if self._base is None else self._base, None, None
            return other
        if host.size < steps.unwatched or not np.may_share_memory(host, self._host):
            return from_one(self, host)
    if log.transcripts:
        key = _with_batched_scalars(self, key, writes=False)
    if access is not None and (direct := _with_arrays(self, key)) is not None:
        return from_one(self, self._host[direct])
    found = None if type(key) is ndarray else _basic(self, self._its_view or self._view, key)
    if found is None:
        if access is None and (direct := _with_arrays(self, key)) is not None:
            return from_one(self, self._host[direct])
        try:
            return real_on_the_cpu(gathered(self, key))
        except NeedsHost:
            return call_numpy(np.ndarray.__getitem__, (viewed(self, self._view), key), {})
    region, scalar = found
    if region.size < TINY or region.loop_variant:
        _step(self, region)
    if scalar:
        if (memory := reading.host_memory(self._storage)) is not None:
            return region.on(memory)[()]
        if steps.worth_fetching(0) and reading.is_computed(self._storage):  # A kernel for each would cost more.
            return reading.read(self._storage, region)[()]
        element = record_map(COPY, [viewed(self, region)], (self.dtype,), (), self.dtype)
        return real_on_the_cpu(wrap(element._storage, element._view, scalar=True))
    if type(self) in SCALARS:
        return viewed(self, region).copy()
    other = _new(ndarray)
    other._its_storage, other._its_view, other._writeable = self._its_storage, region, self._writeable
    other._base, other._access = self if self._base is None else self._base, None
    return other


def checked_for(array: Lazy, value: Any) -> Any:
    """A single number that is to be stored. Among integers, NumPy refuses a NaN and a number that is out of range."""
    if type(value) not in SCALARS or array.dtype.kind not in "iu" or np.can_cast(value.dtype, array.dtype):
        return value
    if any(tape not in log.transcripts for tape in log.tapes):
        return value
    if not (recorder.may_raise_later([value._storage]) or is_batched(value)):
        return real_scalar(value)
    kind, wanted, flag, kept = value.dtype.type, array.dtype, copied(value), copied(value)

    def handler(number: Any, line: object) -> Exception | None:
        try:
            np.empty(1, wanted)[0] = kind(number)
        except (OverflowError, ValueError, TypeError) as error:
            return type(error)(f"{error}, at {line}")
        return None

    recorder.watch(flag._storage, handler, kept._storage)
    return kept


def setitem(self: Lazy, key: Any, value: Any) -> None:
    access = self._access
    if (
        access is not None
        and access.epoch.open
        and self._writeable
        and (
            type(key) is int
            or (type(key) is tuple and len(key) == 2 and type(key[0]) is type(key[1]) is int)
            or _holds_no_array(key)
        )
    ):
        try:
            if type(value) in NUMBERS:
                self._host[key] = value
                if access.epoch.open:  # Else another thread may have moved the values meanwhile, so write again.
                    return
            elif type(value) is ndarray and (theirs := value._access) is not None and theirs.epoch.open:
                if value._host.size <= UNBROKEN and access.epoch.open:
                    self._host[key] = value._host
                    return
                with lock:
                    if access.epoch.open and theirs.epoch.open:
                        self._host[key] = value._host
                        return
        except ValueError:
            pass  # It may be read-only for now. Any other fault comes again below.
    if log.transcripts:
        key = _with_batched_scalars(self, key, writes=True)
    if type(value) is TracedFloat:
        value = value.placeholder()
    elif type(value) is TracedInt:
        value = as_argument(value, self.dtype)
    elif log.observers and isinstance(value, list | tuple):
        value = stacked_if_tracked(value)
    elif type(value) in SCALARS:
        value = checked_for(self, value)
    view = self._its_view or self._view
    found = (view, False) if key is Ellipsis else None if type(key) is ndarray else _basic(self, view, key)
    if found is not None:
        if found[1] and (value.ndim if isinstance(value, Lazy) else type(value) is not float and np.ndim(value)):
            # NumPy decides whether a sequence may stand for an element.
            np.empty(1, self.dtype)[0] = np.zeros(value.shape) if isinstance(value, Lazy) else value
        if found[0].loop_variant:
            _step(self, found[0])
        return assign(self, value, found[0])
    require_writeable(self)
    direct = _with_arrays(self, key)
    source = direct and may_be_small([value]) and hosts_of([value])
    if source:
        with lock:
            if (target := opened(self, writing=True)) is not None:
                target[direct] = source[0]
                return
    by_numpy = log.tracer is None and is_shared(self)  # It writes only those elements, and others may write the rest.
    with contextlib.suppress(NeedsHost):
        if not by_numpy and not (getattr(value, "dtype", None) != self.dtype and reports_float_errors()):
            return scattered(self, key, value)
        by_numpy = True
    call_numpy(np.ndarray.__setitem__, (self, key, value), {}, fallback=not by_numpy)
