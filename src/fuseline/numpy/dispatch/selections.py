"""Defer `a[mask]` until something needs its length.

Until then the selection is held as the whole of `a` and the mask. Elementwise work on it runs on every element, a sum
skips the elements that are masked off, and assigning it through the same mask is a `where`. These operations therefore
fuse, and never wait for the device.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from fuseline.arrays.access import DEFERRED
from fuseline.arrays.array import Lazy, ndarray, on_host, wrap
from fuseline.arrays.costs import small_limit
from fuseline.arrays.direct import opened
from fuseline.arrays.host import is_shared
from fuseline.arrays.kinds import NUMBERS, SCALARS
from fuseline.arrays.tracking import is_tracked
from fuseline.arrays.writing import copied
from fuseline.config import get_config
from fuseline.graph.ir.view import Shape, View
from fuseline.runtime.log import facts
from fuseline.runtime.log.records import lock
from fuseline.runtime.memory.storage import Data, Storage

# Beyond these, work on the elements that are masked off may cost more than the wait.
_MOST_USES, _MOST_COST = 8, 64
# One expression seldom has so many selections by a mask at once. A program that has will go on with the selected
# elements, and each value that it keeps would be computed whole, stored and only then picked from.
_MANY = 6
_REDUCTIONS = frozenset(("sum", "mean", "var", "std", "any", "all"))
_new: Callable[[type], Any] = object.__new__


def _own(array: Lazy) -> Any:
    """The program may give its array another shape."""
    return wrap(array._storage, array._view)


def _has_failed(array: Lazy) -> bool:
    return (data := array._storage.data) is not None and data.error is not None


def _apart(array: Lazy) -> Any:
    """The same, where nothing else can write."""
    if (data := array._storage.data) is not None and data.error is not None:
        return wrap(Storage(Data.failed(data.whole, data.error)), array._view)
    return copied(array)


class Picker(NamedTuple):
    """What indexing does for a selection that can be put off no longer."""

    count: Callable[[Lazy], int]  # of a mask's true elements
    pick: Callable[[Lazy, Lazy], Any]  # the elements of an array where a mask is true
    waits: bool  # whether the count takes a wait for a GPU


class Selection:
    """The mask covers the first axes of `values`. `version` is equal for selections by one unchanged mask."""

    def __init__(self, values: Lazy, mask: Lazy, version: tuple[object, View], cost: int, picker: Picker) -> None:
        self.values, self.mask, self.version = _own(values), _own(mask), version
        self.cost, self.uses, self.picker = cost, 0, picker
        self.owner: Callable[[], Any]
        facts.watched(values._storage)
        facts.watched(mask._storage)

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def trailing(self) -> Shape:
        shape: Shape = self.values.shape[self.mask.ndim :]
        return shape

    @property
    def ndim(self) -> int:
        return 1 + len(self.trailing)

    @property
    def shape(self) -> Shape:
        return self.picker.count(self.mask), *self.trailing

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def spread_mask(self) -> Any:
        return self.mask[(..., *[None] * len(self.trailing))] if self.trailing else self.mask

    def is_by(self, version: tuple[object, View]) -> bool:
        return self.version[0] is version[0] and self.version[1] is version[1]

    def keep(self, storage: Storage) -> None:
        self.values, self.mask = (_apart(x) if x._storage is storage else x for x in (self.values, self.mask))

    def resolve(self) -> None:
        with lock:
            if selection_of(array := self.owner()) is self:
                try:
                    result = self.picker.pick(self.values, self.mask)
                except Exception:
                    if _has_failed(self.values) or _has_failed(self.mask):  # Only its own uses are to raise that.
                        self.values, self.mask = _apart(self.values), _apart(self.mask)
                        facts.readers.pop(self, None)
                    raise
                array._its_storage, array._its_view, array._access = result._storage, result._view, None
                array._host = result._view  # Another thread may be about to ask it for the shape.
            facts.readers.pop(self, None)

    def reduced(self, name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """None if it is a function or a form of it that needs the selection made."""
        given = [*args, *options.values()]
        if name not in _REDUCTIONS or options.keys() - {"axis"} or len(given) > 1 or self.uses >= _MOST_USES:
            return None
        axis, covered = given[0] if given else None, self.mask.ndim
        if axis is not None and (type(axis) is not int or not -self.ndim <= axis < self.ndim):
            return None
        if self.values.size < small_limit() and (opened(self.values) is not None or on_host(self.values) is not None):
            return None  # NumPy would be given the work: as a fallback if the mask is pending, and with its warnings.
        self.uses += 1
        if axis is not None and axis % self.ndim:
            return self.derived(getattr(self.values, name)(axis % self.ndim + covered - 1), self.cost + 1)
        return getattr(self.values, name)(axis if axis is None else tuple(range(covered)), where=self.spread_mask)

    def derived(self, values: Lazy, cost: int) -> Any:
        return _standing_for(Selection(values, self.mask, self.version, cost, self.picker))


def _standing_for(selection: Selection, array: Any = None) -> Any:
    if array is None:
        array = _new(ndarray)
        array._its_storage, array._its_view, array._base, array._writeable = None, None, None, True
    array._host, array._access, selection.owner = selection, DEFERRED, ref(array)
    facts.add_reader(selection)
    return array


def _version(mask: Lazy) -> tuple[object, View]:
    return facts.watched(mask._storage), mask._view


def deferred(array: Lazy, mask: Lazy, picker: Picker) -> Any:
    """`array[mask]`, or None if it cannot wait. The mask has the shape of the array's first axes."""
    config = get_config()
    if not config.fusion or config.debug or config.execution_mode in ("eager", "scoped"):
        return None
    for operand in (array, mask):
        if is_shared(operand) or type(operand._storage) is not Storage or operand._view.loop_variant:
            return None
        if (data := operand._storage.data) is not None:
            data.check()
    return _standing_for(Selection(array, mask, _version(mask), 0, picker))


def selection_of(value: Any) -> Any:
    return value._host if type(value) is ndarray and value._access is DEFERRED else None


def selection_by(mask: Lazy, value: Any) -> Any:
    """The value's selection, if it is by this mask as it is now."""
    selection = selection_of(value)
    return selection if selection is not None and selection.is_by((mask._storage.facts, mask._view)) else None


def _resolved_if_many(version: tuple[object, View]) -> bool:
    with lock:
        alike = [reader for reader in facts.readers if isinstance(reader, Selection) and reader.is_by(version)]
        for selection in alike if len(alike) >= _MANY else ():
            selection.resolve()
    return len(alike) >= _MANY


def combined(operate: Callable[..., Any], cost: int, *operands: Any) -> Any:
    """An elementwise operation with a selection among its operands, or None if that must be made first."""
    selections = [selection for selection in map(selection_of, operands) if selection is not None]
    if not selections or is_tracked(*operands):  # Its gradient would have what is masked off in it.
        return None
    first, cost, wholes = selections[0], cost + sum(selection.cost for selection in selections), []
    for operand in operands:
        if (selection := selection_of(operand)) is not None:
            if not selection.is_by(first.version) or selection.trailing != first.trailing:
                return None
            operand = selection.values
        elif type(operand) is ndarray:
            if operand.ndim >= first.ndim or operand.shape != first.trailing[len(first.trailing) - operand.ndim :]:
                return None
        elif type(operand) not in NUMBERS and type(operand) not in SCALARS:
            return None
        wholes.append(operand)
    if cost > _MOST_COST or any(selection.uses >= _MOST_USES for selection in selections):
        return None
    if not first.picker.waits and _resolved_if_many(first.version):
        return None
    for selection in selections:
        selection.uses += 1
    with np.errstate(all="ignore"):  # NumPy may be given the work, and most of it is not asked for.
        return first.derived(operate(*wholes), cost)


def replace(array: Lazy, result: Any) -> bool:
    """`array[...] = result`, where both are put off. Nothing views such an array."""
    old, new = selection_of(array), selection_of(result)
    if (
        old is None
        or new is None
        or not old.is_by(new.version)
        or (old.dtype, old.trailing) != (new.dtype, new.trailing)
    ):
        return False
    _standing_for(Selection(new.values, new.mask, new.version, new.cost, new.picker), array)
    return True
