"""An atomic operation that a device lacks, as a loop around its compare-and-exchange."""

from collections.abc import Callable, Sequence

from fuseline.codegen.ir import Assign, Atomic, Builder, If, Jump, Repeat, Statement, Variable
from fuseline.graph.ops.scalar import Expr, Type, parts
from fuseline.graph.ops.table import OPS

_UFUNCS = {"add": "add", "min": "minimum", "max": "maximum", "and": "bitwise_and", "or": "bitwise_or"}
_UFUNCS |= {"xor": "bitwise_xor"}


def combining(op: str, type: Type) -> Callable[[Expr, Expr], Expr]:
    """From the old value and the operand to the new value."""
    if op == "exchange":
        return lambda old, value: value
    return lambda old, value: parts(OPS[_UFUNCS[op]].forms[type.kind](old, value))[0]


def as_loop(atomic: Atomic) -> Sequence[Statement]:
    builder, type = Builder(), atomic.memory.type
    bits = Type("u", type.bits)
    guess = Variable(bits)
    builder.add(Assign(guess, builder.load(atomic.memory, atomic.index, None).bits_as(bits)))
    with builder.block() as body:
        old = builder.read(guess)
        new = combining(atomic.op, type)(old.bits_as(type), atomic.value).bits_as(bits)
        found = builder.atomic("compare_exchange", atomic.memory, atomic.index, new, old)
        builder.add(If(found.eq(old), [Jump("break")]), Assign(guess, found))
    builder.add(Repeat(body))
    if atomic.result is not None:
        result = Variable(type)
        builder.add(Assign(result, builder.read(guess).bits_as(type)))
        builder.read(result, into=atomic.result)
    return builder.blocks[0]
