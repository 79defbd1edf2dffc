"""Rewrite the graph without changing any value: drop needless copies and repeated work, and fuse product epilogues."""

from collections import Counter
from collections.abc import Collection, Sequence

from fuseline.graph.ir.signature import Kind
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.values import COMPUTED, Operand, Value
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.table import ADD_BIAS, COPY, OPS, RELU
from fuseline.graph.passes.products import takes_epilogue


def skip_copies(values: Sequence[Value], kept: Collection[Value]) -> None:
    """Point the readers of a plain copy at the original, if neither is written in place."""
    writes = [value for value in values if value.kind is Kind.WRITE]
    replaced, sources = {write.old for write in writes}, {write.operands[0].value for write in writes}
    same: dict[Value, Value] = {}
    for value in values:
        if same:
            value.operands = [Operand(same.get(operand, operand), view) for operand, view in value.operands]
        if value.kind is Kind.MAP and value.op is COPY and not (value in kept or value in replaced or value in sources):
            original, view = value.operands[0]
            whole = view is value.view and (original.view.size, original.view.dtype) == (view.size, view.dtype)
            if whole and original.kind not in (Kind.SCALAR, Kind.POSITION, Kind.BLANK) and original not in replaced:
                same[value] = original


def share_repeats(values: Sequence[Value]) -> None:
    """Point the readers of a repeated value at the first. The repeat becomes a copy, in case the program holds it.

    Scalars are not known to a plan, so two operations that take one are never the same.
    """
    replaced = {value.old for value in values if value.kind is Kind.WRITE}
    first: dict[object, Value] = {}
    same: dict[Value, Value] = {}
    for value in values:
        value.operands = [Operand(same.get(operand, operand), view) for operand, view in value.operands]
        plain_copy = value.kind is Kind.MAP and value.op is COPY and value.operands[0].view.dtype == value.view.dtype
        if (
            value.kind in COMPUTED - {Kind.WRITE, Kind.CALL}
            and value not in replaced
            and not (plain_copy or value.apart)
        ):
            operands = tuple((None if o.kind is Kind.POSITION else o, view) for o, view in value.operands)
            original = first.setdefault(
                (value.kind, value.view, value.op, value.loop, value.axes, value.boxes, operands), value
            )
            if original is not value:
                same[value] = original
                value.kind, value.op, value.loop = Kind.MAP, COPY, (value.view.dtype,)
                value.operands, value.axes, value.boxes = [Operand(original, value.view)], (), ()


def _bias(value: Value, operand: Operand, product: Value) -> bool:
    """Whether the operand adds the same dense row to each row of the product."""
    view, columns = operand.view, product.view.shape[2]
    one_row = view.shape[-1:] == (columns,) and view.strides[-1] == 1 and not any(view.strides[:-1])
    return one_row and value.op in (OPS["add"], ADD_BIAS) and view.offset == 0 and view.dtype == product.view.dtype


def absorb_epilogues(values: Sequence[Value], kept: Collection[Value], target: Target) -> None:
    """Let a product add its bias and apply a ReLU itself. The product then runs where the last of those stood.

    NumPy rounds a product of 16-bit floats before it adds to it, so for those only a layer's bias is taken.
    """
    readers = Counter(operand.value for value in values for operand in value.operands)
    replaced_at = {value.old: value.entry for value in values if value.kind is Kind.WRITE}
    for value in values:
        is_exact = value.view.dtype in (dtypes.FLOAT32, dtypes.FLOAT64)
        if value.kind is not Kind.MAP or not (is_exact or (value.op is ADD_BIAS and target.simt)):
            continue
        for place, (product, view) in enumerate(value.operands):
            if product.kind is not Kind.PRODUCT or product.op is RELU or readers[product] > 1 or product in kept:
                continue
            whole = view.contiguous and view.size == product.view.size and view.dtype == value.view.dtype
            overwritten = any(replaced_at.get(o.value, value.entry) < value.entry for o in product.operands)
            if not whole or overwritten or product.view.shape[0] != 1 or product.view.dtype != view.dtype:
                continue
            if not takes_epilogue(product.operands[0].view, product.operands[1].view, target):
                continue
            others = value.operands[:place] + value.operands[place + 1 :]
            if value.op is RELU or (len(product.operands) == 2 and others and _bias(value, others[0], product)):
                value.kind, value.operands = Kind.PRODUCT, product.operands + others
                value.absorbed = (*product.absorbed, product.entry)
                value.view, value.op = product.view, RELU if value.op is RELU else COPY
                break
