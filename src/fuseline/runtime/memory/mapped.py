"""Arrays that own a block which the host can address, and how kernels come to work in it.

An anchor only ever holds values of its own storage. To the rest of the runtime it is a parking space, from which
data is uploaded like any other. A plan gets the block itself only where it cannot leave another value there.
"""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.graph.plan import Plan
from fuseline.runtime.log.records import log
from fuseline.runtime.memory.pool import Anchor, Pool
from fuseline.runtime.memory.storage import Anchored, Data, Storage


def in_log(anchor: Anchor) -> bool:
    return any(data.parked is anchor for data in log.inputs.values())


def blocks_in_place(
    plan: Plan, sizes: Mapping[int, int], inputs: Mapping[int, Data], storages: Mapping[int, Storage], pool: Pool
) -> Iterator[tuple[int, Anchor]]:
    """The plan's blocks that can be anchors of this pool. `sizes` has those that are not inputs."""
    written = {write.block for step in plan.steps for write in step.writes}
    results = {
        block: storage.anchor
        for slot, block, _ in plan.outputs
        if type(storage := storages[slot]) is Anchored and storage.anchor is not None
    }
    for block, slot in plan.inputs:
        anchor = inputs[slot].parked
        stays_its_own = block not in written or results.get(block) is anchor
        if type(anchor) is Anchor and anchor.direct and anchor.pool is pool and stays_its_own:
            yield block, anchor
    needed = {slot for _, slot in plan.inputs} | {source.entry for source in plan.remat_inputs}
    taken = {data.parked for slot, data in inputs.items() if slot in needed}
    for block, anchor in results.items():
        fits = anchor.direct and anchor.pool is pool and block in sizes and sizes[block] <= anchor.memory.nbytes
        if fits and anchor not in taken and (inputs is log.inputs or not in_log(anchor)):
            yield block, anchor


def host_bytes(anchor: Anchor) -> NDArray[Any]:
    """The block stays allocated for as long as this array, or any view of it, is alive."""
    assert anchor.memory.host is not None
    return np.asarray(SimpleNamespace(__array_interface__=anchor.memory.host.__array_interface__, anchor=anchor))
