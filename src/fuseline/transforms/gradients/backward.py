"""Run the backward pass over a gradient tape.

Each rule records ordinary operations, so a gradient can be fused, replayed and differentiated again.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import as_array, viewed
from fuseline.arrays.loop_variant import read_at, write_at
from fuseline.arrays.tracking import SkipsUnused, alias
from fuseline.arrays.writing import assign, copied, record_map, zeros
from fuseline.errors import GradientError
from fuseline.graph.ir.signature import Arg, Kind
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.table import COPY
from fuseline.kernels.elements import FunctionOp
from fuseline.numpy.core.bounds import bounded
from fuseline.numpy.core.creation import positions
from fuseline.numpy.core.products import product
from fuseline.runtime.log.records import SourceLine
from fuseline.runtime.log.scopes import backward_pass, gradient_of
from fuseline.transforms.gradients.derivatives import REDUCTIONS, rules_of
from fuseline.transforms.gradients.scalar_functions import NoSlope, function_rules
from fuseline.transforms.gradients.sums import Sums, in_units_of, places_of, through
from fuseline.transforms.gradients.tape import Argument, Custom, Node, Operation, Repeated, Tape, is_bits


def _operands(step: Operation) -> Iterator[tuple[Arg, Node | None, Any]]:
    """Each with its node, and its values if they were saved. A scalar stays an operand, which `jit` may replace."""
    first = step.signature.kind is Kind.WRITE
    arrays, scalars = zip(step.sources[first:], step.saved[first:], strict=False), iter(step.scalars)
    for arg in step.signature.args:
        view = arg.view
        if arg.source is Kind.INPUT:
            node, saved = next(arrays)
            yield arg, node, saved and saved.seen(view)
        elif arg.source is Kind.SCALAR:
            yield (
                arg,
                None,
                xp.broadcast_to(record_map(COPY, [next(scalars)], (view.dtype,), (), view.dtype), view.shape),
            )
        else:
            yield arg, None, record_map(COPY, [arg], (view.dtype,), view.shape, view.dtype)


def _refusal(step: Operation, why: str) -> GradientError:
    return GradientError(f"{step.signature.op.name} at {SourceLine.at(step.site)} {why}")


def _map(step: Operation, g: Any, sums: Sums) -> None:
    signature, operands = step.signature, list(_operands(step))
    op, wanted = signature.op, [node is not None for _, node, _ in operands]
    try:
        rules = function_rules(op, wanted) if isinstance(op, FunctionOp) else rules_of(op, signature.loop)
        if rules is None:
            raise NoSlope("has no gradient")
    except NoSlope as why:
        raise _refusal(step, f"{why}; give it one with custom_gradient, or use stop_gradient") from None
    y = step.saved[-1] and step.saved[-1].seen(signature.out)
    pairs = zip(operands, signature.loop, strict=True)
    values = [x if x is None else x.astype(dtype, copy=False) for (_, _, x), dtype in pairs]
    for (arg, node, _), rule, dtype in zip(operands, rules, signature.loop, strict=True):
        if node and rule and dtypes.kind(dtype) in "fc":
            sums.add(node, arg.view, rule(g, y, *values))


def _reduction(step: Operation, g: Any, sums: Sums) -> None:
    signature, ((arg, node, a),) = step.signature, _operands(step)
    if (rule := REDUCTIONS.get(signature.op.name)) is None:
        raise _refusal(step, "has no gradient as a reduction")
    shape, wide = [1 if axis in signature.axes else n for axis, n in enumerate(arg.view.shape)], signature.loop[0]
    y = step.saved[-1] and step.saved[-1].seen(signature.out).reshape(shape).astype(wide, copy=False)
    assert node is not None
    a = a if a is None else a.astype(wide, copy=False)
    sums.add(node, arg.view, rule(g.reshape(shape).astype(wide, copy=False), y, a, signature.axes))


def _join(step: Operation, g: Any, sums: Sums) -> None:
    boxes = step.signature.boxes
    for number, (arg, node, _) in enumerate(_operands(step)):
        if node is None:
            continue
        own = boxes[number]
        part = viewed(g, g._view.cropped(own))
        for earlier in boxes[:number]:  # Those win where they overlap.
            shared = [(max(a, c) - a, min(b, d) - a) for (a, b), (c, d) in zip(own, earlier, strict=True)]
            if all(start < stop for start, stop in shared):
                assign(part := copied(part, recorded=True), 0, part._view.cropped(tuple(shared)))
        sums.add(node, arg.view, part)


def _is_one_shift(region: View, *indices: Arg) -> bool:
    """Whether a gather or a scatter only moves a region, by a number that the device holds."""
    return region.injective() and all(each.source is Kind.INPUT and not any(each.view.strides) for each in indices)


def _first(array: Any) -> Any:
    return viewed(array, View.of(array._view.offset, (), (), array.dtype))


def _gather(step: Operation, g: Any, sums: Sums) -> None:
    (source, node, _), (index, _, offsets) = _operands(step)
    assert node is not None
    if index.source is Kind.SCALAR:
        sums.add(node, source.view.shifted(step.scalars[0]), g)
    elif source.view.size == 1 and source.view.dtype == node.whole.dtype and sums.get(node) is None:
        # One element of zeros. Unlike a fill and a write, this fuses with its readers.
        is_read = places_of(node.whole) == _first(offsets) + source.view.offset
        sums.add_whole(node, xp.where(is_read, _first(g), 0), own=True)
    elif _is_one_shift(source.view, index):
        total, shift = sums.writable(node)._storage, _first(offsets)
        write_at(total, source.view, shift, as_array(read_at(total, source.view, shift) + g))
    else:
        sums.add_at(node, places_of(source.view, offsets), g)


def _matrix_product(a: Any, b: Any, like: View) -> Any:
    """`a @ b`, laid out as a view is, so that a weight's gradient is dense where the weight is."""
    if like.shape[0] > 1 and not like.strides[0]:  # A sum over the batch is a longer inner axis.
        a, b = a.transpose(1, 0, 2).reshape(1, a.shape[1], -1), b.reshape(1, -1, b.shape[2])
    return product(b.mT, a.mT).mT if like.strides[1] == 1 and like.shape[2] > 1 else product(a, b)


def _product(step: Operation, g: Any, sums: Sums) -> None:
    (left, first, a), (right, second, b) = _operands(step)
    for node, view, is_left in ((first, left.view, True), (second, right.view, False)):
        if node is not None:
            found = _matrix_product(g, b.conj().mT, view) if is_left else _matrix_product(a.conj().mT, g, view)
            sums.add(node, View.of(view.offset, found.shape, view.strides, view.dtype), found)


def _scattered(region: View, whole: View, offsets: Any, enabled: Any, g: Any) -> tuple[Any, Any]:
    """The gradients of the source and of the old value. Of several writes to one element, only the last counts."""
    places = bounded(xp.where(enabled, places_of(region, offsets), whole.size), 0, whole.size)
    turns = positions(region.shape, View.dense(region.shape, region.dtype).strides)
    writers = xp.full(whole.size + 1, -1, np.int64)
    writers[places] = turns
    flat = xp.concatenate([g.reshape(-1), xp.zeros(1, g.dtype)])
    return xp.where(writers[places] == turns, flat[places], 0), xp.where(writers[:-1].reshape(whole.shape) < 0, g, 0)


def _write(step: Operation, g: Any, sums: Sums) -> None:
    (arg, source, _), *indices = _operands(step)
    region, old, whole = step.signature.out, step.sources[0], step.node.whole
    if region.dtype != whole.dtype:
        g = through(g, whole := in_units_of(region.dtype, whole))
    if indices and _is_one_shift(region, indices[0][0], indices[1][0]):
        enabled, g = _first(indices[1][2]), sums.as_own(step.node, g)
        shift = as_array(xp.where(enabled, _first(indices[0][2]), 0))
        part = xp.where(enabled, read_at(g._storage, region, shift), 0)
        if old is not None:
            write_at(g._storage, region, shift, zeros((), g.dtype), enabled)
            sums.add_whole(old, g, own=True)
    elif indices and indices[0][0].source is Kind.INPUT:
        part, rest = _scattered(region, whole, indices[0][2], indices[1][2], g)
        if old is not None:
            sums.add_whole(old, rest)
    else:
        part = through(g, region := region.shifted(step.scalars[-2] if indices else 0))
        if old is not None and region.size < whole.size:
            if sums.is_own(step.node):  # Then a loop's writes cost their regions and not the whole array.
                part = copied(part, recorded=True)
            g = sums.as_own(step.node, g)
            assign(through(g, region), 0)
            sums.add_whole(old, g, own=True)
    if source is not None:
        sums.add(source, arg.view, part)


_RULES: dict[Kind, Callable[[Operation, Any, Sums], None]] = {Kind.MAP: _map, Kind.REDUCE: _reduction, Kind.JOIN: _join}
_RULES |= {Kind.GATHER: _gather, Kind.PRODUCT: _product, Kind.WRITE: _write}


def _restored(value: Any) -> Any:
    return value.saved.seen(value.view, value.scalar) if type(value) is Argument else value


def _custom(step: Custom, sums: Sums) -> None:
    found = [sums.pop(result.node) for result in step.results]
    if all(g is None for g in found):
        return
    results = tuple(map(_restored, step.results))
    unused = (lambda _: None) if isinstance(step.backward, SkipsUnused) else xp.zeros_like
    gradients = [
        unused(y) if g is None else copied(through(g, y._view), recorded=True)
        for g, y in zip(found, results, strict=True)
    ]
    given = (tuple(gradients), results) if step.several else (gradients[0], results[0])
    returned = step.backward(*given, *map(_restored, step.args))
    returned, name = returned if type(returned) is tuple else (returned,), f"{step.name} at {SourceLine.at(step.site)}"
    if len(returned) != len(step.args):
        raise GradientError(f"{name} has {len(step.args)} arguments, but its gradient function gave {len(returned)}")
    for number, (arg, gradient) in enumerate(zip(step.args, returned, strict=True)):
        if type(arg) is Argument and arg.node is not None and gradient is not None:
            if (shape := xp.shape(gradient)) != arg.view.shape:
                raise GradientError(f"argument {number} of {name} has shape {arg.view.shape}, but its gradient {shape}")
            _passable(arg.node)
            if is_bits(arg.view, arg.node.whole):
                raise GradientError(f"{name} works on reinterpreted bits, which have no gradient")
            sums.add(arg.node, arg.view, alias(as_array(gradient)))


def _passable(node: Node) -> None:
    if node.refusal:
        raise GradientError(f"{node.refusal}. {node.advice}")


def run_backward(tape: Tape, seeds: Sequence[tuple[Node, View, Any]]) -> Sums:
    """Start from the gradients of these views."""
    sums = Sums()
    for seed in seeds:
        sums.add(*seed)
    return propagate(tape, sums, *(node for node, _, _ in seeds))


@backward_pass
def propagate(tape: Tape, sums: Sums, *results: Node) -> Sums:
    """The tape is used up on the way, so that what it saved can be freed."""
    refusing = list(results)
    while tape.steps:
        step = tape.steps.pop()
        gradient_of(step.site)
        if type(step) is Custom:
            _custom(step, sums)
        elif type(step) is Repeated:
            step.backward(sums)
        elif type(step) is Operation and (g := sums.pop(step.node)) is not None:
            _RULES[step.signature.kind](step, as_array(g), sums)
            refusing += [source for source in step.sources if source and source.refusal]
    for source in refusing:
        if source.refusal and sums.pop(source) is not None:
            _passable(source)
    return sums
