"""Support for functions that define their own gradient, or that must read values which a gradient tape is tracking."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, adopt, known_storage, supported, wrap
from fuseline.arrays.containers import mapped, ours_in
from fuseline.arrays.kinds import SCALARS
from fuseline.arrays.writing import copied, record_map
from fuseline.errors import GradientError
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.table import CHAINED
from fuseline.runtime.log.records import LogObserver, lock, log
from fuseline.runtime.memory.storage import Storage

_PART = 4


def _storages(values: Iterable[Any]) -> list[Storage]:
    return [storage for x in values if isinstance(x, Lazy) and (storage := known_storage(x))]


def followers(*values: Any) -> list[LogObserver]:
    """The tapes, of any thread, on whose inputs one of these depends."""
    storages = _storages(values) if log.observers else ()
    return [tape for tape in log.observers if any(map(tape.node_of, storages)) and tape not in log.transcripts]


def is_tracked(*values: Any) -> bool:
    """Whether any of these depends on a gradient's inputs, so that work on it must be recorded."""
    return bool(log.observers and followers(*values))


def differentiators(*values: Any) -> list[LogObserver]:
    """Those followers for which this thread's work on the values is part of the gradient."""
    storages = _storages(values) if log.observers else ()
    return [tape for tape in log.observers if any(map(tape.differentiates, storages))]


def holds_tracked(items: Any) -> bool:
    """Whether a gradient or a transcript follows this, or anything in these nested lists and tuples."""
    if isinstance(items, list | tuple):
        return any(map(holds_tracked, items))
    return bool(log.observers) and any(map(log.followers, _storages([items])))


def alias(array: Lazy) -> Any:
    """A copy that is recorded wherever the values are. A plan leaves it out unless one of the two is written to."""
    copy = copied(array, recorded=True)
    return wrap(copy._storage, copy._view, type(array) in SCALARS)


def _unseen(array: Lazy) -> Any:
    """For a large part of a storage, the same view of a copy of all of it, which a plan can leave out."""
    whole = log.whole(array._storage)
    if array._view.loop_variant or whole.dtype != array.dtype or _PART * array._view.footprint < whole.size:
        return alias(array)
    return wrap(alias(wrap(array._storage, whole))._storage, array._view, type(array) in SCALARS)


def untracked(value: Any, copy: Callable[[Lazy], Any] = alias) -> Any:
    """The same values, as a constant."""
    if not is_tracked(value):
        return value
    with unobserved():
        return copy(value)


@contextmanager
def unobserved(is_wanted: bool = True) -> Iterator[None]:
    """No tape hears of what is recorded meanwhile."""
    with lock:
        before, start = log.unobserved, len(log.records)
        try:
            log.unobserved = before or is_wanted
            yield
        finally:
            log.unobserved = before
            if is_wanted and log.tracer is not None:
                log.tracer.stopped.update(range(start, len(log.records)))


def lazy_scalar(value: Any) -> Any:
    if not isinstance(value, np.inexact) or not supported(host := np.array(value)):
        return value
    return wrap((array := adopt(host))._storage, array._view, True)


def made_outside_log(result: Any, given: Sequence[Lazy], written: Sequence[Any] = ()) -> Any:
    """Tell other threads' tapes what NumPy or a move made from arrays that they follow. Scalars become lazy for it."""
    if not (tapes := followers(*given)):
        return result
    result, inputs = mapped(result, lazy_scalar), _storages(given)
    # A view of an argument has not changed. An argument that NumPy returns is its `out`, or is followed already.
    made = [x for x in ours_in([result]) if x._storage not in inputs or any(x is each for each in given)]
    with lock:
        for array in [*made, *ours_in(written)]:
            for tape in tapes:
                if dtypes.kind(array.dtype) in "fc" and not tape.node_of(array._storage):
                    tape.note_elsewhere(array._storage)
    return result


def chained(g: Any, slope: Any) -> Any:
    """`g * slope`, but 0 where `g` is. So a branch that `where` did not take may have any slope, even NaN."""
    return record_map(CHAINED, [g, slope], (g.dtype,) * 2, g.shape, g.dtype)


class SkipsUnused(partial[Any]):
    """A `backward` that gets None, and not zeros, as the gradient of a result on which nothing depends."""


def with_gradient(name: str, forward: Callable[..., Any], backward: Callable[..., Any], args: Sequence[Any]) -> Any:
    """`forward(*args)`, which gives an array or a tuple of them.

    `backward(gradient, result, *args)` gets the arrays as they are now, and gives a gradient or None for each argument.
    """
    result = forward(*[untracked(arg, _unseen) for arg in args])
    given = result if type(result) is tuple else (result,)
    if not all(isinstance(x, Lazy) for x in given):
        raise GradientError(f"{name} has a gradient of its own, so it must give an array or a tuple of arrays")
    if differentiators(*given):
        raise GradientError(f"{name} has a gradient of its own, but uses a differentiated array that is no argument")
    results = tuple(map(alias, given))
    with lock:
        for tape in log.observers:
            tape.note_custom(name, backward, args, results, type(result) is tuple)
    return results if type(result) is tuple else results[0]
