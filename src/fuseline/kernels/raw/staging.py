"""A kernel takes an array as a pointer to the start of a storage. Any other view goes through a dense copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, adopt
from fuseline.arrays.writing import record_map
from fuseline.backends.raw import Parameter
from fuseline.errors import ArgumentError
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.view import View, disjoint
from fuseline.graph.ops.table import COPY
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.pool import size_class
from fuseline.runtime.memory.storage import Storage

EMPTY_BYTES = 256  # of what stands in for an empty array, since no platform binds nothing


def starts_storage(view: View) -> bool:
    return view.contiguous and not view.offset and view.size > 0


def _block_sizes(storages: Sequence[Storage]) -> list[int]:
    with lock:
        return [size_class((s.data.whole if s.data else log.records[s.slot][0][0].out).nbytes) for s in storages]


def bindable(aliases: bool, target: Target, storages: Sequence[Storage]) -> bool:
    """Whether a kernel can take these as they are."""
    return (aliases or len(set(storages)) == len(storages)) and target.takes(_block_sizes(storages))


def _dense(array: Lazy) -> Any:
    if not array.size:
        return adopt(np.zeros(EMPTY_BYTES // array.itemsize, array.dtype))
    return record_map(COPY, [array], (array.dtype,), array.shape, array.dtype, tuple(range(array.ndim)))


def staged(
    arrays: Sequence[Lazy], parameters: Sequence[Parameter], aliases: bool, target: Target
) -> tuple[list[Lazy], list[tuple[Lazy, Lazy]]]:
    """The arrays that the kernel takes, and each of the program's that must then be assigned its copy."""
    direct = [starts_storage(array._view) for array in arrays]
    if not target.takes(sizes := _block_sizes([array._storage for array in arrays])):  # A view may start a vast one.
        direct = [kept and size == size_class(x.nbytes) for x, kept, size in zip(arrays, direct, sizes, strict=True)]
    owners = list(range(len(arrays)))  # for each, the first that it shares a copy with
    for later, (array, parameter) in enumerate(zip(arrays, parameters, strict=True)):
        for first, (other, rival) in enumerate(zip(arrays[:later], parameters, strict=False)):
            if other._storage is not array._storage or not (array.size and other.size):
                continue
            shared = aliases and parameter.kind == rival.kind == "array"
            if shared and (other._view is array._view or (direct[first] and direct[later])):
                owners[later] = owners[first] if other._view is array._view else owners[later]
            elif parameter.written and rival.written and not disjoint(array._view, other._view):
                raise ArgumentError(
                    f"the arguments {rival.name!r} and {parameter.name!r} overlap, and the kernel may write both; "
                    "pass a copy, or declare one as read only"
                )
            elif not aliases and direct[first] and direct[later] and parameter.written != rival.written:
                direct[first if parameter.written else later] = False
    copies = {owner: _dense(arrays[owner]) for owner in dict.fromkeys(owners) if not direct[owner]}
    written = {owner for owner, parameter in zip(owners, parameters, strict=True) if parameter.written}
    back = [(arrays[owner], copy) for owner, copy in copies.items() if owner in written and arrays[owner].size]
    return [copies.get(owner, arrays[owner]) for owner in owners], back
