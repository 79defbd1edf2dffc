"""Take Python's objects apart in native code, after a check that each is like its example."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from fuseline.arrays.array import known_storage, ndarray
from fuseline.arrays.host import is_shared, lend, real_scalar
from fuseline.arrays.kinds import SCALARS
from fuseline.codegen.printers import llvm_objects as fields
from fuseline.graph.ops.casts import from_memory, memory_type
from fuseline.graph.ops.scalar import I32, I64, Expr, constant, from_parts, parts, select
from fuseline.loops.forms import driver, scalars, views
from fuseline.loops.model.code import Code, all_hold, any_holds
from fuseline.loops.model.offload import phantom
from fuseline.loops.model.poly import LARGEST, LONGEST, ONE, ZERO, Poly
from fuseline.loops.model.values import (
    ANYWHERE,
    DTYPES,
    MISSING,
    NONE,
    NUMBERS,
    Array,
    Boxed,
    Group,
    Number,
    Object,
    OneOf,
    Static,
    Unsupported,
    Value,
)

LONGEST_GROUP = 16
_SMALL_INT = 1 << 31
_ONES = {kind: kind(1) for kind in NUMBERS}
_LENGTHS: dict[Any, str] = {list: "PyList_Size", tuple: "PyTuple_Size", str: "PyUnicode_GetLength"}
_LENGTHS[np.str_] = _LENGTHS[str]


def as_real(value: Any) -> Any:
    """NumPy's own, for one of our arrays or scalars."""
    return lend(value) if type(value) is ndarray else real_scalar(value) if type(value) in SCALARS else value


def layout_of(value: Any, storages: list[Any] | None = None) -> Any:
    """Like `as_real`, for an example whose elements nothing reads. An array of ours stays where it is.

    Its address is made up from its place among the storages, so that examples overlap where the arrays do.
    """
    if type(value) is not ndarray or (storage := known_storage(value)) is None or is_shared(value):
        return as_real(value)
    storages = [] if storages is None else storages
    storages += [storage] * (storage not in storages)
    start = (1 << 60) + (storages.index(storage) << 48)
    return phantom(SimpleNamespace(), start, value._view, value._writeable).view(value.dtype)


def is_native_array(value: Any) -> bool:
    if type(value) is ndarray:
        return value.dtype in DTYPES and value.ndim > 0
    if type(value) is not np.ndarray or value.dtype not in DTYPES or value.dtype.metadata or not value.ndim:
        return False
    return bool(value.flags.aligned) and not any(stride % value.itemsize for stride in value.strides)


def is_native_number(value: Any) -> bool:
    return type(value) in NUMBERS and (type(value) is not int or abs(value) <= LARGEST)


def stand_in(value: Any) -> Any:
    """An example that is like the value, and keeps nothing of it alive."""
    if type(value) is tuple and len(value) <= LONGEST_GROUP:
        return tuple(map(stand_in, value))
    if is_native_array(value):
        return np.empty_like(layout_of(value))
    return value if value is None or is_native_number(value) else MISSING


@dataclass
class Expectation:
    """How much of an example is taken to hold for the others."""

    fixed_extents: int = 1  # An extent up to this is a constant.
    small_ints: bool = False
    origins: frozenset[Hashable] = frozenset([ANYWHERE])
    shared: dict[Hashable, Poly] | None = field(default=None)  # by value: the extents and strides that are to be equal


def type_of(code: Code, address: Expr) -> Expr:
    return code.load(address, I64, fields.HEADER - 8)


def typed(code: Code, value: Object) -> Object:
    if value.type is None and value.example is not MISSING:
        code.check(type_of(code, value.address.expr).eq(code.object(type(value.example))))
        return Object(value.address, type(value.example), value.example)
    return value


def owned(code: Code, address: Expr) -> Poly:
    """A new reference, which lasts until the statement ends. Native code leaves if there is none."""
    code.do("take", code.temporary(), address)
    succeeded(code, address.ne(0))
    return code.atom(address)


def succeeded(code: Code, condition: Expr) -> None:
    """After a call of Python's API that has no effect if it fails. Python then meets the error by itself."""
    with code.when(~condition):
        code.do("PyErr_Clear")
    code.check(condition)


def unboxed(code: Code, value: Object, expected: Expectation | None = None) -> Value:
    """A native value, if the example has one."""
    example, address, expected = value.example, value.address.expr, expected or Expectation(4)
    if example is MISSING or value.type is not None:
        return value
    if example is None:
        code.check(address.eq(code.object(None)))
        return NONE
    if is_native_array(example):
        if code.offload and not code.on_entry:
            address = owned(code, driver.ask(code, "take", address, constant(1, I64))).expr
            code.charge(0, 20_000 + example.nbytes * (type(example) is np.ndarray))
        elif not code.on_entry:
            address = owned(code, code.call("PyObject_CallOneArg", I64, code.object(as_real), address)).expr
            code.charge(0, 100 if type(example) is np.ndarray else 2000)
        return _array(code, address, layout_of(example), expected)
    value = typed(code, value)
    code.charge(0, 3)
    if is_native_number(example):
        return _number(code, address, example, expected)
    if type(example) is tuple and len(example) <= LONGEST_GROUP:
        code.check(code.call("PyTuple_Size", I64, address).eq(len(example)))
        items = (code.atom(code.call("PyTuple_GetItem", I64, address, constant(n, I64))) for n in range(len(example)))
        return Group(
            tuple,
            tuple(unboxed(code, Object(at, None, each), expected) for at, each in zip(items, example, strict=True)),
        )
    return value


def _number(code: Code, address: Expr, example: Any, expected: Expectation) -> Number:
    kind, dtype = type(example), NUMBERS[type(example)]
    if kind is bool:
        return Number(bool, address.eq(code.object(True)))
    if kind is int:
        flag = code.address_of(code.slot("overflow"))
        value = code.atom(code.call("PyLong_AsLongLongAndOverflow", I64, address, flag), example)
        code.check(code.load(flag, I32).eq(0))
        most = _SMALL_INT if expected.small_ints and abs(example) < _SMALL_INT else LARGEST
        return Number(int, code.require_within(value, 0 if most < LARGEST and example >= 0 else -most, most))
    element = memory_type(dtype)
    offsets = range(fields.HEADER, fields.HEADER + dtype.itemsize, element.dtype.itemsize)
    register = from_parts(tuple(from_memory(code.load(address, element, offset), dtype) for offset in offsets))
    if example != example:
        return Boxed(kind, register, address=code.atom(address))
    number = scalars.number(code, kind, register, int(example) if kind is np.int64 else 1)
    _require_no_nan(code, number)
    return number


def one_of_numbers(code: Code, address: Expr, examples: Sequence[Any]) -> Value:
    """A number with the type of one of the examples. For each other type a 1 is read in its place, which is safe."""
    tests = [type_of(code, address).eq(code.object(type(example))) for example in examples]
    code.check(any_holds(tests))
    code.charge(0, 3 * len(examples))
    cases = [
        (test, _number(code, select(test, address, code.object(_ONES[type(example)])), example, Expectation()))
        for test, example in zip(tests, examples, strict=True)
    ]
    return scalars.chosen(code, cases)


def _require_no_nan(code: Code, number: Number) -> None:
    for part in parts(number.register) if number.dtype.kind in "fc" else ():
        if not code.is_known(part) and (part.op != "constant" or part.detail != part.detail):
            code.check(part.eq(part))
            code.know(part)


def named(value: Value) -> Value:
    if isinstance(value, OneOf):
        return OneOf(value.tag, list(map(named, value.choices)))
    return replace(value, is_named=True) if type(value) is Number and value.dtype.kind in "fc" else value


def shared(code: Code, value: Value) -> Value:
    """The value, for another holder. A NaN that native code made has only one, since each would get its own object."""
    if isinstance(value, Group):
        return replace(value, items=tuple(shared(code, item) for item in value.items))
    if isinstance(value, OneOf):
        choices = []
        for choice in value.choices:
            with code.assuming(code.is_kind(value.tag, choice)):
                choices.append(shared(code, choice))
        return OneOf(value.tag, choices)
    if type(value) is Number and value.is_named:
        _require_no_nan(code, value)
        return replace(value, is_named=False)
    return value


def _atom(code: Code, word: Expr, example: int, bounds: tuple[int, int], name: Hashable, expected: Expectation) -> Poly:
    if expected.shared is None:
        return code.atom(word, example, bounds)
    return expected.shared.setdefault((name, example), code.atom(word, example, bounds))


def _array(code: Code, address: Expr, example: Any, expected: Expectation) -> Array:
    code.check(type_of(code, address).eq(code.object(np.ndarray)))
    dtype, width, flags = np.dtype(example.dtype.type), example.itemsize, fields.WRITEABLE | fields.ALIGNED
    its_flags = code.load(address, I32, fields.FLAGS) & flags
    its_dtype, same_dtype = (
        code.load(address, I64, fields.DTYPE),
        [code.object(each) for each in {id(x): x for x in (dtype, example.dtype)}.values()],
    )
    is_same = its_dtype.eq(same_dtype[0]) | its_dtype.eq(same_dtype[-1])
    code.check(
        code.load(address, I32, fields.RANK).eq(example.ndim) & its_flags.eq(example.flags.num & flags) & is_same
    )
    extents, steps = (code.load(address, I64, field) for field in (fields.SHAPE, fields.STRIDES))
    shape, strides, holds = list[Poly](), [ZERO] * example.ndim, []
    for axis, extent in enumerate(example.shape):
        word = code.load(extents, I64, 8 * axis)
        is_fixed = 0 < extent <= expected.fixed_extents
        shape.append(Poly.of(extent) if is_fixed else _atom(code, word, extent, (0, LONGEST), "extent", expected))
        holds.append(word.eq(shape[-1].expr))
    dense, previous = ONE, constant(0, I64)
    for axis in sorted(range(example.ndim), key=lambda axis: (abs(example.strides[axis]), -axis)):
        word, step = code.load(steps, I64, 8 * axis), example.strides[axis] // width
        if shape[axis] == 1:
            continue
        if step == dense.example or abs(step) <= 1:
            strides[axis] = dense if step == dense.example else Poly.of(step)
        else:
            strides[axis] = _atom(code, word / width, step, (-LONGEST, LONGEST), "stride", expected)
        size = select(word < 0, -word, word)
        # The elements of an array that can be written to must not overlap.
        reach = (
            previous + size * (shape[axis].expr - 1) + previous.eq(0).to(I64)
            if example.flags.writeable and step
            else size
        )
        holds.append(
            (word.eq((strides[axis] * width).expr) & (size >= previous) & (word.ne(0) if step else word.eq(0)))
            | (shape[axis].expr <= 1)
        )
        dense, previous = strides[axis] * shape[axis] if step else dense, select(shape[axis].expr <= 1, previous, reach)
    code.check(all_hold(holds))
    data, owner = code.atom(code.load(address, I64, fields.DATA)), code.atom(address)
    return Array(
        dtype, tuple(shape), tuple(strides), data, owner, expected.origins, ZERO, bool(example.flags.writeable)
    )


def as_text(code: Code, value: Value) -> Object | None:
    if isinstance(value, Static) and type(value.value) is str:
        return Object(code.atom(code.object(value.value)), str, value.value)
    return value if isinstance(value, Object) and value.type in (str, np.str_) else None


def character(code: Code, text: Object, key: Value) -> Object:
    place = views.position(code, key, length(code, text))
    code.charge(10, 15)
    return Object(owned(code, code.call("PySequence_GetItem", I64, text.address.expr, place.expr)), str, "a")


def texts_agree(code: Code, first: Object, second: Object) -> Expr:
    code.charge(30, 10)
    return code.call("PyUnicode_Compare", I32, first.address.expr, second.address.expr).eq(0)


def length(code: Code, sequence: Object) -> Poly:
    """Of a list, a tuple or a string."""
    size = code.call(_LENGTHS[sequence.type], I64, sequence.address.expr)
    return code.atom(size, len(sequence.example) if sequence.example is not MISSING else 8, (0, LONGEST))


def item(code: Code, sequence: Object, place: Poly) -> Object:
    """The place is in range."""
    address = code.call(
        "PyList_GetItem" if sequence.type is list else "PyTuple_GetItem", I64, sequence.address.expr, place.expr
    )
    code.charge(20, 6)
    example = typical(sequence.example, place.constant)
    if not is_native_number(example) or example != example:
        code.hold(address)
    return Object(code.atom(address), None, example)


def has_whole_key(holder: Value, key: Value) -> bool:
    """Whether it is a dict with an int. A string might name one of the region's variables there."""
    return isinstance(holder, Object) and holder.type is dict and type(key) is Number and key.type is int


def looked_up(code: Code, table: Value, key: Value) -> Expr:
    """The address of a dict's item, or 0."""
    name = boxed(code, key)
    assert isinstance(table, Object) and name is not None
    code.charge(10, 15)
    return code.call("PyDict_GetItem", I64, table.address.expr, name)


def dict_item(code: Code, table: Object, key: Value) -> Value:
    code.check((address := looked_up(code, table, key)).ne(0))
    code.hold(address)
    items = MISSING if table.example is MISSING else list(itertools.islice(reversed(table.example.values()), 8))
    return unboxed(code, Object(code.atom(address), None, typical(items)))


def typical(items: Any, place: int | None = None) -> Any:
    """An example of the items, if they seem to be of one type."""
    if items is MISSING or not items:
        return MISSING
    if place is not None and place < len(items):
        return items[place]
    some = [items[len(items) * part // 4] for part in range(4)] + [items[-1]]
    return some[-1] if len(set(map(type, some[1:]))) == 1 else MISSING


def boxed(code: Code, value: Value) -> Expr | None:
    """A reference that lasts until the statement ends, if native code can make one by itself."""
    if isinstance(value, Object | Boxed):
        return value.address.expr
    if not isinstance(value, Number) or value.type not in (int, float):
        return None
    made = code.call("PyLong_FromLongLong" if value.type is int else "PyFloat_FromDouble", I64, value.real)
    code.charge(0, 15)
    return owned(code, made).expr


def picked(code: Code, items: Sequence[Value], place: Poly) -> Value:
    """One of some numbers, or of some groups of numbers. The place is in range."""
    first = items[0]
    if all(map(scalars.is_number, items)):
        return scalars.chosen(code, [(place.expr.eq(number), each) for number, each in enumerate(items)])
    if not isinstance(first, Group) or any(not isinstance(each, Group) or each.kind != first.kind for each in items):
        raise Unsupported("a choice among objects")
    columns = zip(*(each.items for each in items if isinstance(each, Group)), strict=True)
    return Group(first.cls, tuple(picked(code, column, place) for column in columns))


def group_item(code: Code, group: Group, key: Value) -> Value:
    if views.is_slice(key) and isinstance(key, Group):
        bounds = [None if views.is_none(part) else code.fixed(scalars.index(code, part)) for part in key.items]
        if bounds[2] == 0:
            raise Unsupported("a step of 0")
        return Group(group.cls, group.items[slice(*bounds)])
    place = views.position(code, key, Poly.of(len(group.items)))
    return picked(code, group.items, place) if place.constant is None else group.items[place.constant]
