"""Let NumPy do small work, and the steps of a loop over rows or elements, on the arrays' own host memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.arrays.access import SOLE, HostAccess
from fuseline.arrays.array import Lazy, ndarray, storage_of
from fuseline.arrays.costs import Below, is_small, small_limit
from fuseline.arrays.kinds import NUMBERS, OURS, SCALARS
from fuseline.config import get_config
from fuseline.runtime.log import reading
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.sharing import Shared, host_pin
from fuseline.runtime.memory.storage import epochs
from fuseline.runtime.stepping import steps

UNBROKEN = 500  # NumPy keeps the GIL over so few elements, so writing them needs no lock against another's flush.
_new: Callable[[type], Any] = object.__new__


def own(result: Any) -> Any:
    """What NumPy has just made from directly accessed arrays and plain numbers, as one of ours."""
    if type(result) is not np.ndarray:
        return result
    array = _new(ndarray)
    array._host, array._access, array._base, array._writeable = result, SOLE, None, True
    array._its_storage = array._its_view = None
    return array


def from_one(array: Any, result: Any) -> Any:
    """The same, for a result that may view that array, whose access is open."""
    if type(result) is not np.ndarray:
        return result
    access = array._access
    if access is SOLE:
        access = array._access = HostAccess(epochs.private, array._host, None)
    other = _new(ndarray)
    other._host, other._its_storage, other._its_view = result, None, None
    if result.base is access.owner:
        other._access, other._writeable = access, array._writeable
        other._base = array if array._base is None else array._base
    else:
        other._access, other._base, other._writeable = SOLE, None, True
    return other


def opened(array: Lazy, writing: bool = False) -> NDArray[Any] | None:
    """The values, if they are on the host or a loop has made it worth fetching them. Not to be kept."""
    access = array._access
    if access is not None and access.epoch.open and (not writing or array._host.flags.writeable):
        return array._host
    storage, view = array._its_storage or array._storage, array._its_view or array._view
    if ((data := storage.data) is None or data.host is None) and not steps.worth_fetching(0):
        return None
    if view.dtype.kind == "V" or not (threshold := get_config().min_gpu_elements):
        return None  # NumPy's sums of bfloat16 stall.
    if reading.host_memory(storage) is None and not reading.fetch(storage):
        return None
    with lock:
        memory = reading.memory_to_write(storage, max(threshold, steps.limit)) if writing else None
        if memory is None and (writing or (memory := reading.host_memory(storage)) is None):
            return None
        host = view.on(memory)
        if type(array) in SCALARS or log.tracer is not None or not reading.is_plain(storage):
            return host[()] if type(array) in SCALARS else host
        access = HostAccess(epochs.opened(), memory, storage)
        array._host = host = host.view()
        host.flags.writeable = host.flags.writeable and reading.is_alone(storage)
        array._access = access if host.base is access.owner else None
    return host


def is_open(array: Lazy) -> bool:
    """Open it if it can be, and say whether it has an access, as `from_one` needs."""
    return opened(array) is not None and array._access is not None and array._access.epoch.open


def hosts_of(values: Sequence[Any]) -> list[Any] | None:
    """What NumPy takes for each of these arrays and numbers, or None if one is something else or out of reach."""
    found = []
    for value in values:
        kind = type(value)
        if kind in OURS:
            access = value._access
            value = value._host if access is not None and access.epoch.open else opened(value)
            if value is None:
                return None
        elif kind not in NUMBERS and not (kind is np.ndarray and value.dtype.type in NUMBERS and value.dtype.isnative):
            return None
        found.append(value)
    return found


def may_be_small(values: Sequence[Any], limit: int = 0) -> bool:
    """Whether none of the arrays among these is too large. Asking this first fetches nothing in vain."""
    limit = limit or small_limit()
    return all(value.size < limit for value in values if type(value) in (ndarray, np.ndarray))


def attempt(function: Callable[..., Any], operands: Sequence[Any], size: int | None = None) -> Any:
    """The result of a ufunc, or None if it is not small work on the host."""
    threshold = get_config().min_gpu_elements
    if not threshold:
        return None
    limit, first = steps.limit if steps.limit > threshold else threshold, operands[0]
    pending = type(first) in OURS and (storage := storage_of(first)) is not None and storage.data is None
    for operand in () if pending else operands:
        if type(operand) is ndarray and type(operand._its_storage) is Shared and host_pin(operand._its_storage):
            limit = max(limit, Below.SEVERAL_STEPS)
    if not (may_be_small(operands, limit) if size is None else size < limit):
        return None
    if (pending and not steps.worth_fetching(0)) or (hosts := hosts_of(operands)) is None:
        steps.add(log.records, threshold)
        return None
    try:
        size = np.broadcast(*hosts).size if size is None else size
    except (ValueError, RuntimeError):  # The second is for more than 32 dimensions.
        return None
    return own(function(*hosts)) if is_small(size) or size < limit else None
