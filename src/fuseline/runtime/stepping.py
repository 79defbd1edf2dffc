"""Detect a loop of small operations, which NumPy runs faster than the runtime can plan or launch them.

Small operations are counted until the log gets large work. Once they have cost about as much as a download would, the
array is copied to the host, and later iterations need neither the log nor the device. A loop over loop-variant views
also opens a host-execution window, during which NumPy takes work above `min_gpu_elements`.

On the CPU, a run of flushes with too little work to pay for them opens one as well, and so does a run of a script's
logs that each need a new plan. A script starts in such a window too, its warm-up, since planning and compiling its
first few operations would not pay.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from operator import itemgetter
from threading import get_ident
from typing import Any

from fuseline.config import TINY
from fuseline.graph.ir.signature import Kind, Signature
from fuseline.graph.ir.view import LoopVariant
from fuseline.profiling.counters import counters

# Elements on which NumPy takes as long as we do to record and launch an operation (30 µs), or to plan it (400 µs).
LIMITS = {LoopVariant.NONE: 0, LoopVariant.MOVING: 1 << 15, LoopVariant.CHANGING: 1 << 20}
PRODUCT_DISCOUNT = 8  # multiply-adds that BLAS does in the time of one such element
_COSTS = {LoopVariant.NONE: 1, LoopVariant.MOVING: 2, LoopVariant.CHANGING: 8}  # in steps
_PATIENCE = 64  # steps before anything is fetched
_BYTES_A_STEP = 1 << 17  # that can go to the host and back in the time of one
_HOST_WINDOW = 256  # operations over `min_gpu_elements` that NumPy does before we look whether the loop goes on
_SHORT_LIMIT, _SHORT_FLUSH = 1 << 16, 1 << 19  # elements of one operation, and of all those that do not pay for a flush
_RECORDING_NS, _FLUSH_NS, _PLANNING_NS = 5000, 40_000, 400_000
_SHORT_RUN = 3  # such flushes in a row
# Planning takes about 80 µs for each operation of a long log, and NumPy takes as long for these elements.
_UNPLANNED_LIMIT = 1 << 17
_LONG_LOG, _NEW_LOGS, _NEW_OPERATIONS = (
    32,
    6,
    1024,
)  # operations of one; and what a steady loop stays below as it starts
_WARM_UP_LIMIT, _WARM_UP_ELEMENTS = 1 << 22, 300_000_000  # The second take as long as a few kernels take to compile.
_first = itemgetter(0)


@lru_cache(maxsize=4096)
def work_of(signature: Signature) -> int:
    if signature.kind in (Kind.INPUT, Kind.BLANK):
        return 0
    if signature.kind is Kind.PRODUCT:
        return signature.out.size * signature.args[0].view.shape[-1] // PRODUCT_DISCOUNT
    if signature.call and not signature.call.sized:
        return 1 << 62
    return max([signature.out.size, *(arg.view.size for arg in signature.args)])


@lru_cache(maxsize=4096)
def _cost(signature: Signature) -> int:
    """In elements of a plain sum."""
    return work_of(signature) * (1 + signature.op.cost // 4) if work_of(signature) < _SHORT_LIMIT else _SHORT_FLUSH


class Steps:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.count = 0  # since the last large work
        self.limit = 0  # during a host-execution window, NumPy takes work up to this size
        self.unwatched = TINY  # a smaller slice of an array on the host is not looked at
        self._small = self._left = self._seen = 0
        self._smaller = 0  # steps since the last that was as large as `_small`
        self.recorded = self.elements = 0  # so far: operations that went through the log, and NumPy's work in windows
        self._short = 0  # flushes in a row
        self._new: list[int] = []  # the lengths of the long logs that have each needed a new plan, in a row
        self._planned, self._is_a_script = counters.plans, False
        self._credit = 0  # elements that are left of the warm-up
        self.is_held: list[int] = []  # the thread of each block of `held` that is running
        self._quiet: list[int | None] = []  # the same, or None for a block that is not quiet

    def look_at(self, records: Sequence[Any]) -> None:
        for record in reversed(records[self._seen :]) if self.count else ():
            if work_of(record[0][0]) >= self._small:
                self.count = self._small = 0
                break
        self._seen = len(records)

    def restart(self, records: Sequence[Any]) -> None:
        """The log is about to be cleared."""
        self.recorded += len(records)
        if self.count:
            self.look_at(records)
        self._seen = 0

    def add(self, records: Sequence[Any], threshold: int, loop_variant: LoopVariant = LoopVariant.NONE) -> None:
        if not self.count:
            self._seen = len(records)
        elif self.count >= _PATIENCE // 4:  # Few steps are not worth the look.
            self.look_at(records)
        small, self._smaller = LIMITS[loop_variant] or threshold, self._smaller + 1
        # What was small for a loop that has ended must not have a stencil's array fetched at every step.
        if small >= self._small or self._smaller > _PATIENCE:
            self._small, self._smaller = max(small, threshold, self.limit), 0
        self.count += _COSTS[loop_variant]
        if loop_variant and self.count >= _PATIENCE and small >= self.limit:
            self.limit = self.unwatched = small
            self._left = 2 * _HOST_WINDOW

    def note_flush(self, entries: Sequence[Any]) -> None:
        if self._is_a_script:
            self._note_planning(len(entries))
        is_short = len(entries) < 64 and sum(map(_cost, map(_first, entries))) < _SHORT_FLUSH
        self._short = self._short + 1 if is_short else 0
        if self._short >= _SHORT_RUN and self.limit <= _SHORT_LIMIT and not self.is_held:
            self.limit, self._left = _SHORT_LIMIT, 2 * _HOST_WINDOW

    def _note_planning(self, length: int) -> None:
        """If a script's logs do not repeat, each operation pays for the planner too."""
        is_new, self._planned = counters.plans != self._planned, counters.plans
        if length < _LONG_LOG or self.is_held:
            return
        self._new = [*self._new, length] if is_new else []
        if len(self._new) >= _NEW_LOGS and sum(self._new) >= _NEW_OPERATIONS:
            if self.limit <= _UNPLANNED_LIMIT:
                self.limit, self._left = _UNPLANNED_LIMIT, 2 * sum(self._new)
            self._new = []

    def worth_fetching(self, nbytes: int) -> bool:
        return not self.is_held and self.count >= _PATIENCE + nbytes // _BYTES_A_STEP

    @contextmanager
    def held(self, is_quiet: bool = True) -> Iterator[None]:
        """For work that is one graph, however small its steps are. Quiet work reports no floating-point errors."""
        self.is_held.append(thread := get_ident())
        self._quiet.append(mark := thread if is_quiet else None)
        try:
            yield
        finally:
            self.count = 0
            self.is_held.remove(thread)
            self._quiet.remove(mark)

    def is_held_here(self) -> bool:
        return get_ident() in self.is_held

    def is_quiet_here(self) -> bool:
        return get_ident() in self._quiet

    def nanoseconds(self) -> int:
        """An estimate of the host's time on our arrays so far, by which a loop can be seen to be hot."""
        planning = _PLANNING_NS * counters.plans
        return self.elements + _RECORDING_NS * self.recorded + _FLUSH_NS * counters.graph_replays + planning

    def note_large_work(self) -> None:
        """That did not go through the log. Whatever NumPy was given for a while goes to the device again."""
        self.count = self.limit = self._small = self._short = self._credit = 0
        self.unwatched = TINY

    def warm_up(self, done: int = 0) -> None:
        """NumPy has already worked on so many elements, which are fewer than a warm-up's."""
        self.limit = self.unwatched = _WARM_UP_LIMIT
        self._credit, self._is_a_script = _WARM_UP_ELEMENTS - done, True

    @property
    def is_warming_up(self) -> bool:
        return self.limit == _WARM_UP_LIMIT

    def end_warm_up(self) -> None:
        if self.is_warming_up:
            self.limit, self.unwatched, self._small, self._credit = 0, TINY, 0, 0

    def spend(self, size: int) -> bool:
        """Count an operation of a host-execution window. Slices are watched in its second half, and may renew it."""
        self.elements += size
        if self._credit:
            self._credit = max(self._credit - size, 0)
            if not self._credit:
                self.end_warm_up()
            return True
        self._left -= 1
        if self._left <= _HOST_WINDOW:
            self.unwatched = TINY
        if self._left <= 0:
            self.limit = self._small = 0
        return True


steps = Steps()
