"""New arrays, elementwise work and assignment.

Elementwise work is put off as a `Map` until its statement needs it in memory, so that one loop nest does all of it.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from fuseline.codegen import ir
from fuseline.codegen.printers import llvm_objects as fields
from fuseline.codegen.regions import memory_at
from fuseline.graph.ir.orders import copy_order, inverse, iteration_order
from fuseline.graph.ir.view import View
from fuseline.graph.ops.casts import cast
from fuseline.graph.ops.dtypes import BOOL, INT64, DType
from fuseline.graph.ops.scalar import F64, I64, Expr, constant, parts, select
from fuseline.graph.ops.scalar import Number as Register
from fuseline.graph.ops.table import OPS, WHERE, Op
from fuseline.loops.forms import nests, scalars, views
from fuseline.loops.forms.launches import Reducer
from fuseline.loops.model import poly
from fuseline.loops.model.code import FALSE, Code, Given
from fuseline.loops.model.poly import LONGEST, ONE, ZERO, Poly
from fuseline.loops.model.values import (
    DTYPES,
    Array,
    Elements,
    Group,
    Map,
    Number,
    Selected,
    Unsupported,
    Value,
    dense_strides,
)
from fuseline.loops.model.variables import choices_of

CALL_NS = 550  # for NumPy to start on an operation
_WRAPPER_NS = 350  # more, behind one of our arrays
RECORDING_NS = 4000  # for an operation on our arrays to go into the log, and through a flush
_WORTH_KEEPING = 4  # the cost from which a map is not computed again for each element that it is broadcast to
_ARRAY_POWERS = {0.5: OPS["sqrt"], -1: OPS["reciprocal"]}  # which NumPy takes short cuts for


def charge_numpy(code: Code, size: Poly, cost: int = 1) -> None:
    code.charge(CALL_NS + size.example * (0.4 + 0.15 * cost))
    code.charge_ours(_WRAPPER_NS)
    code.charge_recording(RECORDING_NS)


@lru_cache(maxsize=64)
def _maker(order: tuple[int, ...]) -> Callable[..., Any]:
    if list(order) == sorted(order):
        return np.empty
    model = np.empty((2,) * len(order)).transpose(inverse(order))
    return lambda shape, dtype: np.empty_like(model, dtype, shape=shape)


def room_for(code: Code, size: Poly) -> Poly:
    """Elements. A size that changes a little takes the same room."""
    if not size.born:
        return size
    room = size.expr | 1023
    for shift in (1, 2, 4, 8, 16, 32):
        room |= room >> shift
    return code.atom(room, size.example, (0, LONGEST))


def allocate(code: Code, dtype: DType, shape: Sequence[Poly], order: Sequence[int] | None = None) -> Array:
    """A new real array. Those of one kind share a cache, so a loop soon stops allocating."""
    if dtype not in DTYPES or not shape:
        raise Unsupported(f"an array of {dtype}" if shape else "an array with no axes")
    order, dtype = tuple(range(len(shape)) if order is None else order), np.dtype(dtype.type)
    shape = [code.require_within(extent, 0, LONGEST) for extent in shape]
    if code.offload:  # No product of these may wrap.
        code.check(reduce(operator.mul, [extent.expr.to(F64) for extent in shape]) < 2.0**31)
    if code.task and code.task.allocate:
        return code.task.allocate(dtype, shape, order)
    code.charge_step(300 if any(extent.born for extent in shape) else 15, 50)
    root, cache = code.temporary(), code.root(("cache", dtype, order, *shape), fields.CACHED_ARRAYS)

    def on_host() -> ir.State:
        code.needs_python()
        return (Expr("variable", I64),) * 2 if code.dry else _from_cache(code, root, cache, dtype, shape, order)

    owner, data = code.twofold(on_host, lambda team: team.allocate(root, cache, array)) if code.offload else on_host()
    origins = frozenset([("made", code.site)])
    array = Array(dtype, tuple(shape), dense_strides(shape, order), code.atom(data), code.atom(owner), origins, ZERO)
    if code.offload:
        code.offload.beginnings.add(array.address)
    return array


def _from_cache(code: Code, root: Expr, cache: int, dtype: DType, shape: Sequence[Poly], order: Any) -> ir.State:
    """The array, and the address of its elements."""
    first = code.slot(("shape", len(shape)), len(shape))
    asked = [room_for(code, poly.product(shape)), *[ONE] * (len(shape) - 1)] if code.offload else shape
    for axis, extent in enumerate(asked):
        code.put(first + axis, extent.expr)
    on_device = Given(lambda session: id(session.maker(order)))
    maker = code.given(("maker", order), on_device) if code.offload else code.object(_maker(order))
    how = maker, code.object(dtype), code.address_of(first), constant(len(shape), I64)
    code.check((array := code.call("allocate", I64, root, code.address_of(cache), *how)).ne(0))
    if code.offload:  # Its phantom is only room, and has the array's extents in place of strides.
        extents = memory_at(code.load(array, I64, fields.STRIDES), I64)
        code.add(*(ir.Store(extents, constant(axis, I64), extent.expr, None) for axis, extent in enumerate(shape)))
    return array, code.load(array, I64, fields.DATA)


def scratch(code: Code, dtype: DType, shape: Sequence[Poly], order: Sequence[int] | None = None) -> Array:
    """For an array that no variable will hold."""
    if code.offload or not (size := poly.product(shape)).born:
        return allocate(code, dtype, shape, order)
    whole = allocate(code, dtype, [room_for(code, size)])
    code.charge(0, -285)
    return whole.rearranged(shape, lambda _: dense_strides(shape, order))


def positions(shape: Sequence[Poly], strides: Sequence[Poly], first: Poly = ZERO) -> Map:
    leaf = Array(INT64, tuple(shape), tuple(strides), first, None)
    return Map(INT64, leaf.shape, dense_strides(shape), (leaf,), _first, "itself")


def _first(lanes: Any, values: Sequence[Register]) -> Register:
    return values[0]


def as_map(value: Elements) -> Map:
    if isinstance(value, Map):
        return value
    assert isinstance(value, Array)
    return Map(value.dtype, value.shape, value.strides, (value,), _first, "itself")


def filled(value: Register, dtype: DType, shape: Sequence[Poly] = ()) -> Map:
    name = tuple(repr(part.detail) if part.op == "constant" else part for part in parts(value))
    return Map(dtype, tuple(shape), (ZERO,) * len(shape), (), lambda *_: value, (dtype, name))


def order_of(value: Elements) -> tuple[int, ...]:
    return copy_order(value.example)


def copied(
    code: Code, value: Elements, order: Sequence[int] | None = None, make: Callable[..., Array] = allocate
) -> Array:
    array = make(code, value.dtype, value.shape, order_of(value) if order is None else order)
    nests.write(code, array, as_map(value))
    return array


def count(code: Code, mask: Map) -> Poly:
    def reducer(_: bool) -> Reducer:
        return Reducer(constant(0, I64), lambda total, each: total + each.to(I64), operator.add, INT64)

    total = parts(nests.reduce(code, reducer, [mask], range(mask.ndim), None)[0])[0]
    code.costs.irregular = True
    return code.atom(total, max(mask.size.example // 2, 2), (0, LONGEST))


def compacted(code: Code, value: Selected, make: Callable[..., Array] = allocate) -> Array:
    array = make(code, value.values.dtype, [count(code, value.mask)])
    nests.compress(code, array, value.values, value.mask)
    return array


def _nested(value: Value) -> tuple[tuple[int, ...], list[Value]]:
    """The shape of nested tuples and lists, and what is inside them."""
    if not isinstance(value, Group) or value.cls not in (tuple, list):
        return (), [value]
    shapes, items = zip(*map(_nested, value.items), strict=True) if value.items else ((), ())
    if len(set(shapes)) != 1:
        raise Unsupported("an empty or ragged list")
    return (len(shapes), *shapes[0]), [item for each in items for item in each]


def common_dtype(values: Sequence[Value], weak: bool) -> DType:
    """With `weak`, Python's numbers take the others' dtype."""
    kinds = [[_kind(choice) for choice in choices_of(value)] for value in values]
    combinations = itertools.islice(itertools.product(*kinds), 256)
    found = {
        np.result_type(*(k() if weak and k in (int, float, complex) else k for k in each)) for each in combinations
    }
    if len(found) != 1 or not found <= DTYPES:
        raise Unsupported("an array whose dtype depends on values")
    return found.pop()


def _kind(value: Value) -> Any:
    if isinstance(value, Selected):
        value = value.values
    if not isinstance(value, Number | Elements):
        raise Unsupported("something that is neither an array nor a number")
    return value.type if isinstance(value, Number) else value.dtype.type


def from_sequence(code: Code, value: Value, dtype: DType | None = None) -> Array:
    """What `np.array` makes of nested tuples and lists."""
    outer, items = _nested(value)
    items = [elements(code, item) if isinstance(item, Selected) else item for item in items]
    dtype, shapes = (
        common_dtype(items, False) if dtype is None else dtype,
        [getattr(item, "shape", ()) for item in items],
    )
    if len(set(map(len, shapes))) > 1:
        raise Unsupported("a ragged list")
    array = allocate(code, dtype, [*map(Poly.of, outer), *shapes[0]])
    for place, item in enumerate(items):
        part = array.shifted(poly.product(shapes[0]) * place).rearranged(shapes[0], lambda old: old[len(outer) :])
        for extent, first in zip(shapes[place], shapes[0], strict=True):
            code.require_equal(extent, first)
        if isinstance(item, Elements):
            nests.write(code, part, converted(as_map(item), dtype).rearranged(shapes[0], lambda old: old))
        else:
            nests.put(code, part, scalars.as_dtype(code, item, dtype, is_stored=True))
    code.charge(CALL_NS + 60 * len(items))
    return array


def elements(code: Code, value: Value) -> Elements:
    """An operand that is not a number."""
    if isinstance(value, Selected):
        return compacted(code, value)
    if isinstance(value, Group) and value.cls in (tuple, list):
        return from_sequence(code, value)
    if not isinstance(value, Elements):
        raise Unsupported("something that is not an array")
    return value


def in_memory(code: Code, value: Value) -> Array:
    found = elements(code, value)
    return found if isinstance(found, Array) else copied(code, found)


def computed(code: Code, value: Value) -> Value:
    """With all that has been put off done."""
    if isinstance(value, Group):
        return replace(value, items=tuple(computed(code, item) for item in value.items))
    return in_memory(code, value) if isinstance(value, Map | Selected) else value


def combined(
    form: Callable[..., Register], name: Hashable, cost: int, dtype: DType, maps: Sequence[Map], shape: Sequence[Poly]
) -> Map:
    """A function of an element of each of the maps, whose shapes have been checked."""
    maps = [views.broadcast(each, shape) for each in maps]
    ends = list(itertools.accumulate(len(each.leaves) for each in maps))

    def element(lanes: Any, values: Sequence[Register]) -> Register:
        return form(
            *(each.form(lanes, values[end - len(each.leaves) : end]) for each, end in zip(maps, ends, strict=True))
        )

    examples: list[View] = [each.example for each in maps if each.leaves] if len(shape) > 1 else []
    strides = dense_strides(shape, iteration_order(examples, examples[0].shape) if examples else None)
    leaves, gathered = (tuple(x for each in maps for x in getattr(each, field)) for field in ("leaves", "gathered"))
    total = cost + sum(each.cost for each in maps)
    return Map(dtype, tuple(shape), strides, leaves, element, (name, *(each.name for each in maps)), total, gathered)


def converted(source: Map, dtype: DType) -> Map:
    if source.dtype == dtype:
        return source
    if source.dtype.kind == "c" and dtype.kind not in "cb":
        raise Unsupported("dropping an imaginary part")
    inner, was = source.form, source.dtype
    return replace(source, dtype=dtype, name=(source.name, dtype), form=lambda *args: cast(inner(*args), was, dtype))


def is_same_mask(a: Map, b: Map) -> bool:
    return a.key == b.key and a.shape == b.shape


def mapped(
    code: Code,
    form: Callable[..., Register],
    name: Hashable,
    cost: int,
    operands: Sequence[Value],
    loop: Sequence[DType],
    dtype: DType,
) -> Value:
    """At least one operand is not a number."""
    arrays = [operand for operand in operands if not scalars.is_number(operand)]
    first = arrays[0]
    if isinstance(first, Selected) and all(
        isinstance(x, Selected) and is_same_mask(x.mask, first.mask) for x in arrays
    ):
        whole = mapped(
            code, form, name, cost, [x.values if isinstance(x, Selected) else x for x in operands], loop, dtype
        )
        assert isinstance(whole, Map)
        code.charge_recording(4 * RECORDING_NS)
        return Selected(first.mask, whole)
    found = [None if scalars.is_number(operand) else elements(code, operand) for operand in operands]
    shape, maps = views.common_shape(code, [each.shape for each in found if each is not None]), []
    for operand, each, to in zip(operands, found, loop, strict=True):
        if isinstance(each, Map) and each.cost >= _WORTH_KEEPING and _moving(each.shape) < _moving(shape):
            each = copied(code, each, make=scratch)
        maps.append(filled(scalars.as_dtype(code, operand, to), to) if each is None else converted(as_map(each), to))
    charge_numpy(code, poly.product(shape), cost)
    return combined(form, name, cost, dtype, maps, shape)


def _moving(shape: Sequence[Poly]) -> int:
    return sum(extent != 1 for extent in shape)


def apply(code: Code, op: Op, *operands: Value) -> Value:
    """A ufunc."""
    if all(map(scalars.is_number, operands)):
        return scalars.lifted(code, partial(scalars.ufunc, code, op), *operands)
    operands = tuple(from_sequence(code, x) if isinstance(x, Group) else x for x in operands)
    kinds = itertools.product(*([_kind(choice) for choice in choices_of(operand)] for operand in operands))
    if len(loops := {scalars.loop_of(op, each) for each in kinds}) > 1:
        raise Unsupported("an array whose dtype depends on values")
    loop, dtype = loops.pop()
    if op.name == "power":
        exponent = operands[1]
        is_short = dtype.kind in "fc" and getattr(exponent, "is_weak", False)
        special = _ARRAY_POWERS.get(getattr(exponent, "constant", 0)) if is_short else None
        if (special := special or scalars.small_power(exponent, dtype)) is not None:
            op, operands, loop = special, operands[:1], loop[:1]
        elif dtype.kind == "i":
            code.require_at_least(scalars.index(code, exponent))
    return mapped(code, scalars.form_of(op, loop), op.name, op.cost, operands, loop, dtype)


def where(code: Code, condition: Value, then: Value, otherwise: Value) -> Value:
    operands = [from_sequence(code, x) if isinstance(x, Group) else x for x in (condition, then, otherwise)]
    if all(map(scalars.is_number, operands)):
        raise Unsupported("an array with no axes")
    dtype = common_dtype(operands[1:], weak=True)
    return mapped(code, scalars.form_of(WHERE, (dtype,)), "where", 1, operands, (BOOL, dtype, dtype), dtype)


def _span(array: Array) -> tuple[Expr, Expr]:
    """The first byte, and one past the last."""
    low = high = array.address
    for extent, stride in zip(array.shape, array.strides, strict=True):
        reach = (extent - 1).within(0, LONGEST) * stride * array.dtype.itemsize
        low, high = low + poly.smaller(reach, ZERO), high + poly.larger(reach, ZERO)
    return low.expr, (high + array.dtype.itemsize).expr


def hazards(target: Array, sources: Sequence[Map], at_any_place: bool = False) -> list[Array]:
    """What the sources read that a write to the target might have changed before they do."""
    same = None if at_any_place else target.key
    leaves = [leaf for source in sources for leaf in source.leaves if leaf.key != same]
    found = [*leaves, *(array for source in sources for array in source.gathered)]
    return list({(each.key, each.shape): each for each in found if each.may_share(target)}.values())


def overlaps(target: Array, others: Sequence[Array]) -> Expr:
    (low, high), found = _span(target), FALSE
    for first, last in map(_span, others):
        found = found | ((first < high) & (low < last))
    return found


def require_writeable(code: Code, target: Array) -> None:
    if not target.writeable or any(
        step == 0 and extent != 1 for extent, step in zip(target.shape, target.strides, strict=True)
    ):
        raise Unsupported("a write to a read-only array")
    code.written |= target.origins


def source_for(code: Code, value: Value, dtype: DType, shape: Sequence[Poly]) -> Map:
    """The right side of an assignment."""
    if scalars.is_number(value):
        return filled(scalars.as_dtype(code, value, dtype, is_stored=True), dtype, shape)
    found = from_sequence(code, value, dtype) if isinstance(value, Group) else elements(code, value)
    if isinstance(value, Group) and found.ndim > len(shape):
        raise Unsupported("shapes that do not fit")
    return converted(views.fitted(code, as_map(found), shape), dtype)


def assign(code: Code, target: Array, value: Value, only: Map | None = None) -> None:
    """`target[...] = value`, which reads all of the value first."""
    require_writeable(code, target)
    source = source_for(code, value, target.dtype, target.shape)
    charge_numpy(code, target.size, 0)
    if only is not None and hazards(target, [only]):
        only = as_map(copied(code, only, make=scratch))
    if not (others := hazards(target, [source])):
        return nests.write(code, target, source, only)
    if target.ndim == 1 and isinstance(value, Array) and value.ndim == 1 and value.strides != target.strides:
        # NumPy copies these element by element if they step the same way.
        code.check(~overlaps(target, others) | ((value.strides[0] * target.strides[0]).expr <= 0))
    if only is not None or any(
        each.owner == target.owner for each in others if not (each.address - target.address).born
    ):
        return nests.write(code, target, as_map(copied(code, source, order_of(target), scratch)), only)
    # One nest serves both cases, by writing either to the target or to a copy.
    clashes, order, address = overlaps(target, others), order_of(target), ir.Variable(I64)
    code.add(ir.Assign(address, target.address.expr))
    with code.when(clashes):
        code.add(ir.Assign(address, scratch(code, target.dtype, target.shape, order).address.expr))
    at, dense = code.atom(code.read(address)), dense_strides(target.shape, order)
    pairs = zip(dense, target.strides, strict=True)
    strides = [a if a == b else code.atom(select(clashes, a.expr, b.expr), b.example) for a, b in pairs]
    either = replace(target, address=at, origins=target.origins | {("made", code.site)})
    nests.write(code, replace(either, strides=tuple(strides)), source)
    with code.when(clashes):
        weight, code.weight = code.weight, 0
        nests.write(code, target, as_map(replace(either, strides=dense)))
        code.weight = weight
    return None


def deliver(code: Code, target: Array, result: Value, only: Map | None = None) -> None:
    """As `out=` and an in-place operator do."""
    result = elements(code, result)
    if not np.can_cast(result.dtype, target.dtype, "same_kind") or result.ndim > target.ndim:
        raise Unsupported("a result that does not fit its output")
    code.charge(-CALL_NS)
    assign(code, target, as_map(result), only)


def as_output(code: Code, old: Elements | Selected, result: Value) -> Value:
    """What an operator in place leaves in a copy that a subscript made."""
    was = old.values if isinstance(old, Selected) else old
    if isinstance(old, Selected) and not isinstance(result, Selected):
        raise Unsupported("a selection that changes its shape")
    found = result.values if isinstance(result, Selected) else as_map(elements(code, result))
    if not np.can_cast(found.dtype, was.dtype, "same_kind") or found.ndim > was.ndim:
        raise Unsupported("a result that does not fit its output")
    new = converted(views.fitted(code, found, was.shape), was.dtype)
    return Selected(result.mask, new) if isinstance(result, Selected) else new


def element(code: Code, array: Array) -> Number:
    """Of an array with no axes."""
    return scalars.number(code, array.dtype.type, nests.get(code, array), 4)


def item(code: Code, array: Array, place: Poly) -> Value:
    """Along the first axis. The place is in range."""
    found = views.transposed(views.cropped(array, 0, place, ONE), range(1, array.ndim))
    code.charge(100, 1)
    code.charge_recording(RECORDING_NS)
    return found if found.ndim else element(code, found)
