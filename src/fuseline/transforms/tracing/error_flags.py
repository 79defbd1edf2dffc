"""Pack the error flags of a trace's checks into one array, since each array costs a replay a block and a download."""

from fuseline.arrays.array import wrap
from fuseline.arrays.joins import MAX_PIECES
from fuseline.graph.ir.view import View
from fuseline.graph.ops.dtypes import DType
from fuseline.numpy.core.joining import concatenate
from fuseline.runtime.log.records import log
from fuseline.runtime.memory.storage import Storage

_WORTH_PACKING = 3  # arrays; it may take a launch


def pack_error_flags() -> None:
    alike: dict[DType, dict[Storage, None]] = {}
    for check in log.checks:
        if (whole := log.whole(check.error_flag)).size == 1:
            alike.setdefault(whole.dtype, {})[check.error_flag] = None
    places: dict[Storage, tuple[Storage, int]] = {}
    for dtype, storages in alike.items():
        if len(storages) >= _WORTH_PACKING:
            parts = [wrap(storage, View.dense((1,), dtype)) for storage in storages]
            while len(parts) > 1:
                parts = [concatenate(parts[first : first + MAX_PIECES]) for first in range(0, len(parts), MAX_PIECES)]
            places |= {storage: (parts[0]._storage, place) for place, storage in enumerate(storages)}
    log.checks[:] = [
        check._replace(error_flag=found[0], place=found[1]) if (found := places.get(check.error_flag)) else check
        for check in log.checks
    ]
