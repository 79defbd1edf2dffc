"""Lower access to arrays: elements, rows, atomics, shared and thread-local arrays, and reductions over a group."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fuseline.codegen.ir import Assign, If, Jump, Repeat, Variable, all_of
from fuseline.frontend.arithmetic import folded, is_weak, operate, ufunc
from fuseline.frontend.context import Context, Geometry, IndexCheck
from fuseline.frontend.values import (
    SMALL,
    WHOLE,
    Array,
    Num,
    UnsupportedPython,
    as_int,
    converted,
    described,
    dtype_of,
    holder,
    is_constant,
    is_number,
    is_uniform,
    lifted,
    python_int,
)
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.casts import from_memory, memory_type, to_memory
from fuseline.graph.ops.scalar import I32, I64, Expr, Type, constant, from_parts, parts, select

ERROR_FLAG_WORDS = 5  # the check's number plus one, and the index and the extent in two halves each
_SHARED_BYTES, _LOCAL_BYTES = 48 << 10, 16 << 10
_RADIX = 8


def _report(context: Context, array: Array, axis: int, index: Num, inside: Expr) -> None:
    """The first thread to go out of bounds sets the error flag."""
    builder, error_flag, frame = context.builder, context.error_flag, context.frame
    assert error_flag is not None
    context.index_checks.append(IndexCheck(frame.function.__code__.co_filename, frame.line, array.name, axis))
    words = []
    for value in (index, lifted(array.shape[axis])):
        narrow = holder(value.bounds) is not I64
        words += [value.expr.to(I32), value.expr.to(I32) >> 31 if narrow else (value.expr.to(I64) >> 32).to(I32)]
    with builder.block() as strayed:
        number, zero = constant(len(context.index_checks), error_flag.type), constant(0, context.index)
        first = builder.atomic("compare_exchange", error_flag, zero, number, number.like(0)).eq(0)
        for place, word in enumerate(words, start=1):
            builder.store(error_flag, zero + place, word.to(error_flag.type), first)
    builder.add(If(~inside, strayed))


def _locate(context: Context, array: Array, key: Any) -> tuple[Expr, Expr | None, bool, int]:
    """The position, whether it may be touched, whether the group's threads agree on it, and how many axes it fixes."""
    items = key if type(key) is tuple else (key,)
    if len(items) > len(array.shape):
        raise UnsupportedPython(f"{len(items)} indices are too many for {described(array)}")
    position, checks = lifted(array.offset).expr.to(context.index), []
    for axis, item in enumerate(items):
        if is_number(item) and dtype_of(item).kind == "b":
            raise UnsupportedPython("a bool cannot be an index; use int()")
        index, extent = lifted(as_int(item, "an integer index")), lifted(array.shape[axis])
        safe = index.bounds[0] >= -extent.bounds[0] and index.bounds[1] < extent.bounds[0]
        if is_constant((item, array.shape[axis])) and not safe:
            raise UnsupportedPython(
                f"index {item} is out of bounds for axis {axis} of {array.name}, with size {array.shape[axis]}"
            )
        if context.error_flag is not None and not safe:
            above, below = operate("greater_equal", index, operate("negative", extent)), operate("less", index, extent)
            checks.append(above.expr & below.expr)
            _report(context, array, axis, index, checks[-1])
        at = index.expr.to(context.index)
        if index.bounds[0] < 0:
            at = select(at < 0, at + extent.expr.to(context.index), at)
        position += at * lifted(array.strides[axis]).expr.to(context.index)
    return position, all_of(checks), is_uniform(array.offset, *items), len(items)


def _element(context: Context, array: Array, key: Any) -> tuple[list[Expr], Expr | None]:
    position, allowed, _, fixed = _locate(context, array, key)
    if fixed < len(array.shape):
        raise UnsupportedPython(
            f"a kernel writes one element at a time, and {described(array)} needs {len(array.shape)} indices"
        )
    context.written.add(array.memory)
    return [position * 2, position * 2 + 1] if array.dtype.kind == "c" else [position], allowed


def item(context: Context, array: Array, key: Any) -> Any:
    """An element, or with fewer indices a view."""
    position, allowed, uniform, fixed = _locate(context, array, key)
    if fixed < len(array.shape):
        position = (
            position if allowed is None else select(allowed, position, lifted(array.offset).expr.to(position.type))
        )
        offset = python_int(position, (0, SMALL if context.index.bits == 32 else WHOLE[1]), uniform)
        return replace(array, offset=offset, shape=array.shape[fixed:], strides=array.strides[fixed:])
    places = [position * 2, position * 2 + 1] if array.dtype.kind == "c" else [position]
    loaded = (from_memory(context.builder.load(array.memory, place, allowed), array.dtype) for place in places)
    return Num(from_parts(tuple(loaded)), array.dtype, uniform=uniform and not array.memory.private)


def set_item(context: Context, array: Array, key: Any, value: Any) -> None:
    new, (places, allowed) = parts(converted(value, array.dtype)), _element(context, array, key)
    for place, part in zip(places, new, strict=True):
        context.builder.store(array.memory, place, to_memory(part, array.dtype), allowed)


def atomic(op: str, context: Context, array: Any, index: Any, value: Any, expected: Any = None) -> Num:
    if not isinstance(array, Array) or array.memory.private:
        raise UnsupportedPython(f"an atomic takes an argument or a shared array first, and this is {described(array)}")
    kinds = "iu" if op in ("and", "or", "xor") else "iuf"
    if array.dtype.kind not in kinds or array.dtype.itemsize < 4:
        what = "integers" if kinds == "iu" else "integers and floats"
        raise UnsupportedPython(f"atomic_{op} takes {what} of 32 or 64 bits, and {array.name} holds {array.dtype}")
    if array.dtype.kind != "f" and dtype_of(value).kind not in "biu":
        raise UnsupportedPython(f"atomic_{op} cannot put {described(value)} into {array.dtype}")
    builder, type, ((place,), allowed) = context.builder, array.memory.type, _element(context, array, index)
    operands = [parts(converted(x, array.dtype))[0] for x in (value, expected) if x is not None]
    operands = [x if expected is None else x.bits_as(Type("u", type.bits)) for x in operands]
    if allowed is None:
        old = builder.atomic(op, array.memory, place, *operands)
    else:
        kept = Variable(operands[0].type)
        with builder.block() as inside:
            builder.add(Assign(kept, builder.atomic(op, array.memory, place, *operands)))
        builder.add(If(allowed, inside))
        old = builder.read(kept)
    return Num(old if old.type == type else old.bits_as(type), array.dtype, uniform=False)


def geometry(context: Context, what: str) -> Geometry:
    if context.geometry is None:
        raise UnsupportedPython(f"{what} is for fl.kernel; under vectorize each element is computed alone")
    return context.geometry


def barrier(context: Context, what: str = "barrier") -> None:
    geometry(context, what)
    if not context.together:
        raise UnsupportedPython(
            f"every thread of a group must reach {what}(), but some may not: it lies in a branch or a loop, or after "
            "a return, that depends on the thread"
        )
    context.cooperates = True
    context.builder.barrier()


def new_array(context: Context, shape: Any, dtype: Any, private: bool) -> Array:
    name, builder = "a local array" if private else "a shared array", context.builder
    extents = tuple(as_int(extent) for extent in (shape if type(shape) is tuple else (shape,)))
    if not is_constant((extents, dtype)) or min(extents, default=1) < 1:
        raise UnsupportedPython(f"{name} needs a dtype, and a shape of positive constants")
    if not dtypes.supported(dtype := folded(np.dtype, dtype)):
        raise UnsupportedPython(f"kernels have no {dtype}")
    length = math.prod(extents) * (2 if dtype.kind == "c" else 1)
    memory = builder.shared_array(memory_type(dtype), length, private)
    nbytes = sum(x.shared_length * x.type.dtype.itemsize for x in builder.shared if x.private == private)
    if nbytes > (most := _LOCAL_BYTES if private else _SHARED_BYTES):
        raise UnsupportedPython(f"with {name} here they take {nbytes:,} bytes in all, and the limit is {most:,}")
    if private:
        counter = Variable(context.index)
        builder.add(Assign(counter, constant(0, context.index)))
        with builder.block() as body:
            builder.add(If((at := builder.read(counter)) >= length, [Jump("break")]), Assign(counter, at + 1))
            builder.store(memory, at, constant(0, memory.type), None)
        builder.add(Repeat(body))
    else:
        geometry(context, "shared_array")
        context.cooperates = True
    return Array(name, memory, dtype, 0, extents, tuple(math.prod(extents[n + 1 :]) for n in range(len(extents))))


def over_group(name: str, function: str, context: Context, value: Any) -> Num:
    """In rounds, in each of which the first threads combine what more have left."""
    dtype = dtype_of(value)
    dtype = np.zeros(1, dtype).sum().dtype if function == "add" and dtype.kind in "biu" else dtype
    shape, wide = geometry(context, name), dtypes.widened(dtype)
    thread, width = shape.thread, math.prod(shape.group_size)
    barrier(context, name)  # In a loop, the last iteration's result may still be being read.
    cells, checking, context.error_flag = new_array(context, width, wide, False), context.error_flag, None
    set_item(context, cells, thread, value)
    while width > 1:
        context.builder.barrier()
        fewer = -(-width // _RADIX)
        with context.builder.block() as working:
            total = item(context, cells, thread)
            for step in range(fewer, width, fewer):
                place = operate("add", thread, step)

                def combined(total: Num = total, place: Num = place) -> Any:
                    return ufunc(function, total, item(context, cells, place))

                present = step + fewer <= width or operate("less", place, width)
                total = context.either(present, combined, lambda total=total: total)  # type: ignore[misc]
            set_item(context, cells, thread, total)
        context.builder.add(If(operate("less", thread, fewer).expr, working))
        width = fewer
    context.builder.barrier()
    result, context.error_flag = item(context, cells, 0), checking
    return Num(converted(result, dtype), dtype, is_weak(value))
