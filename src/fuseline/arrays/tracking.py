"""Support for functions that define their own gradient, or that must read values which a gradient tape is tracking."""

from collections.abc import Callable, Sequence
from typing import Any

from fuseline.arrays.array import SCALARS, Lazy, wrap
from fuseline.arrays.writing import copied
from fuseline.errors import GradientError
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.storage import Tracked

_PART = 4


def is_tracked(*values: Any) -> bool:
    """Whether a gradient is being taken through any of these."""
    # A view that was sliced directly has no storage of its own yet, though another view may have written to it.
    return any(
        isinstance(x, Lazy) and type(x._its_storage or (x._access and x._access.storage)) is Tracked for x in values
    )


def holds_tracked(items: Any) -> bool:
    """The same, of nested lists and tuples."""
    return any(map(holds_tracked, items)) if isinstance(items, list | tuple) else is_tracked(items)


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
    with lock:
        tapes, log.tapes = log.tapes, []
        try:
            return copy(value)
        finally:
            log.tapes = tapes


def with_gradient(name: str, forward: Callable[..., Any], backward: Callable[..., Any], args: Sequence[Any]) -> Any:
    """`forward(*args)`, which gives an array or a tuple of them.

    `backward(gradient, result, *args)` gets the arrays as they are now, and gives a gradient or None for each argument.
    """
    result = forward(*[untracked(arg, _unseen) for arg in args])
    given = result if type(result) is tuple else (result,)
    if not all(isinstance(x, Lazy) for x in given):
        raise GradientError(f"{name} has a gradient of its own, so it must give an array or a tuple of arrays")
    if is_tracked(*given):
        raise GradientError(f"{name} has a gradient of its own, but uses a differentiated array that is no argument")
    results = tuple(map(alias, given))
    with lock:
        for tape in log.tapes:
            tape.note_custom(name, backward, args, results, type(result) is tuple)
    return results if type(result) is tuple else results[0]
