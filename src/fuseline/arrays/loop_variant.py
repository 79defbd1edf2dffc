"""Loop-variant views, whose offset or shape changes from one iteration of a loop to the next.

A plan holds its views, so each iteration would be planned anew. Where only the offset moves, it becomes a scalar
instead: the view is read by a gather and written by a scatter, and every iteration has the same plan.
"""

import sys
from functools import lru_cache
from typing import Any

from fuseline.arrays.array import Lazy, wrap
from fuseline.arrays.memo import remember
from fuseline.graph.ir import signature
from fuseline.graph.ir.signature import Arg
from fuseline.graph.ir.view import LoopVariant, Shape, View
from fuseline.graph.ops import dtypes
from fuseline.profiling.lines import outside
from fuseline.runtime.log import recorder
from fuseline.runtime.log.records import fill, log
from fuseline.runtime.memory.storage import Storage

_STENCIL = 16  # regions that one expression may take from one array before it counts as a loop over it
_FLAG = View.dense((), dtypes.BOOL)
_seen: dict[object, tuple[int, View, Shape]] = {}  # by place and array: a count, the last region, the shape before
_moved, _moved_write = lru_cache(maxsize=1024)(signature.moved), lru_cache(maxsize=1024)(signature.moved_write)


def detect_loop_variant(parent: View, region: View, remembered: dict[Any, Any]) -> View:
    """Call it for a region that is not among those `remembered`, whose keys start with their parent."""
    if parent.loop_variant:
        return region.as_loop_variant(parent.loop_variant)
    frame = outside(sys._getframe(2))
    place, code = frame.f_lasti, frame.f_code.co_code
    while place > 0 and not code[place]:  # Once Python has specialised an instruction, it points into its cache.
        place -= 2
    count, last, earlier = _seen.get(key := (frame.f_code, place, parent), (0, region, region.shape))
    remember(_seen, key, (count + (region is not last), region, last.shape))
    if count < _STENCIL:
        return region
    if count == _STENCIL:  # When the loop comes round again, its first steps are to be like the rest.
        for word in [word for word in list(remembered) if word[0] is parent]:
            remembered.pop(word, None)
    changing = len({region.shape, last.shape, earlier}) == 3  # A last, short batch is no change of that kind.
    return region.as_loop_variant(LoopVariant.CHANGING if changing else LoopVariant.MOVING)


def _at_the_start(array: Lazy, view: View) -> tuple[View, int] | None:
    """The view moved to its storage's start, and how far. None where the offset must stay in the plan."""
    if view.loop_variant is not LoopVariant.MOVING or log.tracer is not None:
        return None
    if not recorder.has_ample_room(array._storage):  # A gather or a scatter cannot be cut into tiles.
        return None
    shift = view.span()[0]
    return view.shifted(-shift), shift


def with_scalar_offset(array: Any) -> Any:
    """The array to read in place of this one."""
    if not array._view.loop_variant or not array._view.size or (found := _at_the_start(array, array._view)) is None:
        return array
    read = _moved(found[0])
    return wrap(recorder.record(read, (array._storage,), found[1:]), read.result)


def write_at_scalar_offset(array: Lazy, region: View, source: Arg, value: Any) -> bool:
    """Record the assignment, unless its offset must stay in the plan."""
    if (found := _at_the_start(array, region)) is None:
        return False
    lazy = isinstance(value, Lazy)
    storages = (array._storage, value._storage) if lazy else (array._storage,)
    recorder.record_write(_moved_write(found[0], source), storages, (*([] if lazy else [value]), found[1], True))
    return True


def read_at(storage: Storage, view: View, offset: Lazy) -> Any:
    """A copy of the view, shifted by a number that the device holds."""
    order = view.memory_order()
    read = signature.gather(view, offset._view.broadcast(view.shape), tuple(order))
    return wrap(recorder.record(read, (storage, offset._storage)), read.result)


def write_at(storage: Storage, region: View, offset: Lazy, value: Lazy, enabled: Lazy | None = None) -> None:
    """Assignment to the region, shifted by a number that the device holds."""
    if enabled is None:
        enabled = wrap(recorder.record(fill(_FLAG), (), (True,)), _FLAG)
    write = signature.scatter(region, Arg.array(value._view), offset._view, enabled._view)
    recorder.record_write(write, (storage, value._storage, offset._storage, enabled._storage))
