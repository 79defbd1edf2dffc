"""`array[key]` and `array[key] = value`, with masks and arrays of indices too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fuseline.graph.ops.dtypes import INT64
from fuseline.graph.ops.scalar import BOOL, Expr, constant, parts, select
from fuseline.graph.ops.scalar import Number as Register
from fuseline.loops.forms import arrays, nests, scalars, views
from fuseline.loops.forms.launches import Reducer
from fuseline.loops.model.code import Code
from fuseline.loops.model.poly import ONE, ZERO, Poly
from fuseline.loops.model.values import Array, Elements, Group, Map, Number, Selected, Unsupported, Value, dense_strides
from fuseline.loops.model.variables import choices_of

_MASKED_NS = 35_000  # to record a subscript with a mask or with indices


def _items(code: Code, key: Value) -> list[Value]:
    items = key.items if isinstance(key, Group) and key.cls is tuple else (key,)
    if any(isinstance(choice, Number) and choice.dtype.kind == "b" for item in items for choice in choices_of(item)):
        raise Unsupported("a bool as an index")
    is_sequence = [isinstance(x, Selected) or (isinstance(x, Group) and x.cls in (tuple, list)) for x in items]
    return [
        arrays.elements(code, item) if sequence else item for item, sequence in zip(items, is_sequence, strict=True)
    ]


def _axes_taken(item: Value) -> int:
    if isinstance(item, Elements) and item.dtype.kind == "b":
        return item.ndim
    return int(not views.is_none(item) and not views.is_ellipsis(item))


def _whole_mask(code: Code, array: Elements, items: Sequence[Value]) -> Map | None:
    mask = items[0] if len(items) == 1 else None
    if not isinstance(mask, Elements) or mask.dtype.kind != "b" or mask.ndim != array.ndim:
        return None
    for own, its in zip(array.shape, mask.shape, strict=True):
        code.require_equal(own, its)
    return views.broadcast(arrays.as_map(mask), array.shape)


class _Gather:
    """The offsets in an array of the elements that a key with arrays picks, which have all been checked."""

    def __init__(self, code: Code, array: Array, items: Sequence[Value]) -> None:
        advanced = [place for place, item in enumerate(items) if not views.is_slice(item) and not views.is_none(item)]
        if advanced[-1] - advanced[0] >= len(advanced):
            raise Unsupported("arrays of indices with a slice between them")
        whole = views.spelled_out([], 0, 1)
        basic = [x for item in items for x in (whole * _axes_taken(item) if isinstance(item, Elements) else [item])]
        self.array, first = views.subscripted(code, array, basic), advanced[0]
        axis, offsets = first, []
        for item in (item for item in items if isinstance(item, Elements)):
            last = axis + _axes_taken(item)
            offsets.append(self._offsets(code, item, self.array.shape[axis:last], self.array.strides[axis:last]))
            axis = last
        picked = views.common_shape(code, [each.shape for each in offsets])
        if any(each.ndim > 1 and arrays.order_of(each) != tuple(range(each.ndim)) for each in offsets):
            raise Unsupported("indices that are not in C order")
        before, after = self.array.shape[:first], self.array.shape[axis:]
        self.shape = shape = (*before, *picked, *after)
        rest = arrays.positions(shape, [*self.array.strides[:first], *[ZERO] * len(picked), *self.array.strides[axis:]])
        spread = [
            views.transposed(views.broadcast(x, picked), [*range(len(picked)), *[None] * len(after)]) for x in offsets
        ]
        self.places = arrays.combined(lambda *words: sum(words[1:], words[0]), "sum", 1, INT64, [rest, *spread], shape)
        # In NumPy's result the picked axes are the slowest, and the others keep their order.
        self.picked = own = range(first, first + len(picked))
        others = [n for n in arrays.order_of(self.array) if not first <= n < axis]
        self.order = [*own, *(n if n < first else n - axis + own.stop for n in others)]
        code.charge(2 * arrays.CALL_NS + 2 * self.places.size.example)
        code.charge_recording(_MASKED_NS)
        code.costs.irregular = True

    @staticmethod
    def _offsets(code: Code, item: Elements, shape: Sequence[Poly], strides: Sequence[Poly]) -> Map:
        if item.dtype.kind == "b":
            for own, its in zip(shape, item.shape, strict=True):
                code.require_equal(own, its)
            picked = Selected(views.broadcast(arrays.as_map(item), shape), arrays.positions(shape, strides))
            return arrays.as_map(arrays.compacted(code, picked, make=arrays.scratch))
        if item.dtype.kind not in "iu" or item.dtype == np.uint64:
            raise Unsupported(f"indices of {item.dtype}")
        indices, extent = arrays.converted(arrays.as_map(item), INT64), shape[0].expr

        def take(bad: Expr, index: Expr) -> Expr:
            return bad | (index < -extent) | (index >= extent)

        reducer = Reducer(constant(0, BOOL), take, lambda a, b: a | b, np.dtype(bool))  # type: ignore[operator]
        code.check(~parts(nests.reduce(code, lambda _: reducer, [indices], range(item.ndim), None)[0])[0])

        def offset(index: Expr) -> Expr:
            return select(index < 0, index + extent, index) * strides[0].expr

        return arrays.combined(offset, ("offset", shape[0], strides[0]), 2, INT64, [indices], item.shape)

    def values(self) -> Map:
        array, places = self.array, self.places

        def form(lanes: Any, values: Sequence[Register]) -> Register:
            return lanes.gather(array, parts(places.form(lanes, values))[0])  # type: ignore[no-any-return]

        strides, gathered = dense_strides(self.shape, self.order), (*places.gathered, array)
        name = "gather", array.key, places.name
        return replace(
            places, dtype=array.dtype, strides=strides, form=form, name=name, cost=places.cost + 4, gathered=gathered
        )


def _spelled_out(array: Elements, items: Sequence[Value]) -> list[Value]:
    return views.spelled_out(items, sum(map(_axes_taken, items)), array.ndim)


def read(code: Code, value: Value, key: Value) -> Value:
    array, items = arrays.elements(code, value), _items(code, key)
    if (mask := _whole_mask(code, array, items)) is not None:
        arrays.charge_numpy(code, array.size, 8)
        code.charge_recording(_MASKED_NS)
        return Selected(mask, arrays.as_map(array))
    array, full = arrays.in_memory(code, array), _spelled_out(array, items)
    if any(isinstance(item, Elements) for item in items):
        return _Gather(code, array, full).values()
    found = views.subscripted(code, array, full)
    if not found.ndim and any(map(views.is_ellipsis, items)):
        raise Unsupported("an array with no axes")
    code.charge(60 + 50 * len(items), 1)
    code.charge_recording(arrays.RECORDING_NS / 2)
    return found if found.ndim else arrays.element(code, found)


def write(code: Code, array: Array, key: Value, value: Value) -> None:
    items = _items(code, key)
    arrays.require_writeable(code, array)
    if (mask := _whole_mask(code, array, items)) is not None:
        code.charge_recording(_MASKED_NS)
        if isinstance(value, Selected) and arrays.is_same_mask(value.mask, mask):
            return arrays.assign(code, array, value.values, mask)
        if scalars.is_number(value):
            return arrays.assign(code, array, value, mask)
    full = _spelled_out(array, items)
    if any(isinstance(item, Elements) for item in items):
        return _scatter(code, _Gather(code, array, full), value, is_mask=mask is not None)
    if (found := views.subscripted(code, array, full)).ndim:
        return arrays.assign(code, found, value)
    code.charge(60 + 50 * len(items), 1)
    code.charge_recording(2 * arrays.RECORDING_NS)
    return nests.put(code, found, scalars.as_dtype(code, value, array.dtype, is_stored=True))


def _scatter(code: Code, gather: _Gather, value: Value, is_mask: bool) -> None:
    if isinstance(value, Array) and value.may_share(gather.array):
        raise Unsupported("a scatter from a view of the same array")
    if is_mask and getattr(value, "ndim", 1) > 1:
        raise Unsupported("shapes that do not fit")
    maps = [gather.places, arrays.source_for(code, value, gather.array.dtype, gather.shape)]
    for place, each in enumerate(maps):
        if arrays.hazards(gather.array, [each], at_any_place=True):
            maps[place] = arrays.as_map(arrays.copied(code, each, make=arrays.scratch))
    nests.scatter(code, gather.array, maps[0], maps[1], gather.picked)


def nonzero(code: Code, value: Value) -> Group:
    array = arrays.elements(code, value)
    mask = arrays.converted(arrays.as_map(array), np.dtype(bool))
    if array.ndim > 1:
        raise Unsupported("nonzero on several axes")  # NumPy's results are views of one array.
    arrays.charge_numpy(code, array.size, 4)
    return Group(tuple, (arrays.compacted(code, Selected(mask, arrays.positions(array.shape, [ONE]))),))
