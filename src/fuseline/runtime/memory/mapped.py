"""Arrays that own a block which the host can address, and how kernels come to work in it.

A host-mapped buffer only ever holds values of its own storage. The rest of the runtime treats it as spill space, and
uploads data from it as usual. A plan gets the buffer itself only where it cannot leave another value there.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fuseline.runtime.log.records import log
from fuseline.runtime.memory.pool import HostMappedBuffer, Pool
from fuseline.runtime.memory.storage import Data, HostMappedStorage, Storage

if TYPE_CHECKING:
    from fuseline.graph.plan import Plan


def in_log(mapped: HostMappedBuffer) -> bool:
    return any(data.spilled is mapped for data in log.inputs.values())


def blocks_in_place(
    plan: Plan, sizes: Mapping[int, int], inputs: Mapping[int, Data], storages: Mapping[int, Storage], pool: Pool
) -> Iterator[tuple[int, HostMappedBuffer]]:
    """The plan's blocks that can be host-mapped buffers of this pool. `sizes` has those that are not inputs."""
    written = {write.block for step in plan.steps for write in step.writes}
    results = {
        block: storage.mapped
        for slot, block, _ in plan.outputs
        if type(storage := storages[slot]) is HostMappedStorage and storage.mapped is not None
    }
    for block, slot in plan.inputs:
        mapped = inputs[slot].spilled
        stays_its_own = block not in written or results.get(block) is mapped
        if type(mapped) is HostMappedBuffer and mapped.direct and mapped.pool is pool and stays_its_own:
            yield block, mapped
    needed = {slot for _, slot in plan.inputs} | {source.entry for source in plan.remat_inputs}
    taken = {data.spilled for slot, data in inputs.items() if slot in needed}
    for block, mapped in results.items():
        fits = mapped.direct and mapped.pool is pool and block in sizes and sizes[block] <= mapped.memory.nbytes
        if fits and mapped not in taken and (inputs is log.inputs or not in_log(mapped)):
            yield block, mapped


def host_bytes(mapped: HostMappedBuffer) -> NDArray[Any]:
    """The block stays allocated for as long as this array, or any view of it, is alive."""
    assert mapped.memory.host is not None
    return np.asarray(SimpleNamespace(__array_interface__=mapped.memory.host.__array_interface__, mapped=mapped))
