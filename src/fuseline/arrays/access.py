"""An array on which NumPy can work directly, with no lock, log or view.

Such an array holds `_host`, a NumPy view of its present values, which is read-only if a write must go through the
runtime. That holds while its access's epoch is open. What is made this way gets a storage and a view only when
something asks for them.
"""

from types import CodeType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.graph.ir.view import Drift, View
from fuseline.runtime.log import recorder
from fuseline.runtime.memory.storage import Data, Epoch, Storage, epochs


class Access:
    """Shared by an array and the views that were sliced from it directly."""

    __slots__ = ("epoch", "memory", "owner", "storage")

    def __init__(self, epoch: Epoch, memory: Any, storage: Storage | None) -> None:
        self.epoch, self.memory, self.storage = epoch, memory, storage
        base = getattr(memory, "base", None)
        self.owner = base if type(base) is np.ndarray else memory  # what NumPy gives each view as its base


SOLE = Access(epochs.private, None, None)  # of a result that nothing else views
DEFERRED = Access(Epoch(), None, None)  # of a result whose length is not known yet. `_host` holds what will make it.
DEFERRED.epoch.open = False


class KeyHoldsArray(Exception):
    """NumPy met one of our arrays in a key that one of `direct_indexers` gave it unseen.

    Looking through each key first would double the cost of reading an element.
    """


direct_indexers: set[CodeType] = set()


def located(access: Access, host: NDArray[Any]) -> tuple[Storage, View]:
    memory, width = access.memory, host.itemsize
    if access.storage is None:
        if not memory.flags.c_contiguous:  # NumPy's results are dense in some order of their axes.
            memory = access.memory = memory.transpose(np.argsort([-step for step in memory.strides], kind="stable"))
        assert memory.flags.c_contiguous
        access.epoch, access.storage = epochs.current, Storage(Data(View.dense(memory.shape, memory.dtype), memory))
        recorder.bound_held_inputs(memory.nbytes)
    start = 0 if host is memory else host.__array_interface__["data"][0] - memory.__array_interface__["data"][0]
    view = View.of(start // width, host.shape, [step // width for step in host.strides], host.dtype)
    return access.storage, view.drifting(Drift.MOVING) if start else view  # Nothing saw whether it moves.
