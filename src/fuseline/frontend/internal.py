"""fuseline's own kernels can call these functions as well as `fl.lang`. Nothing here checks how it is used.

The warp functions need a target that has `shuffles` and 32 `lanes`, and all of the warp's threads must call them.
"""

from collections.abc import Callable
from functools import reduce
from operator import and_
from typing import Any

import numpy as np

from fuseline.arrays.tracking import chained
from fuseline.codegen.ir import WarpBarrier
from fuseline.codegen.math.approximations import patched
from fuseline.frontend.arithmetic import computed
from fuseline.frontend.context import Context
from fuseline.frontend.lang import _outside
from fuseline.frontend.values import SMALL, WHOLE, Num, as_int, is_uniform, lifted, python_int
from fuseline.graph.ops.forms import high_product
from fuseline.graph.ops.scalar import BOOL, INDEX32, U32, Expr, constant, register_type, smaller

_UINT32 = np.dtype(np.uint32)


def unrolled(*bounds: int) -> range:
    """A `range` of constants, whose loop is written out. The body cannot break or continue."""
    _outside()


def index(value: Any, scale: Any = 1) -> int:
    """The product as an int that is known to lie between 0 and an array's size, and so takes no wider arithmetic."""
    _outside()


def smaller_index(a: int, b: int) -> int:
    """`index(min(a, b))`, with no branch."""
    _outside()


def bit_field(word: Any, shift: int, bits: int) -> int:
    """`word >> shift`, cut to its low bits. The shift is less than the unsigned word's width."""
    _outside()


def reinterpreted(value: Any, dtype: Any) -> Any:
    """The bits of a number of 32 or 64 bits, as another dtype of that width."""
    _outside()


def high_word(a: Any, b: Any) -> Any:
    """The upper half of the whole product of two unsigned numbers of one dtype."""
    _outside()


def by_libm(name: str, value: Any) -> Any:
    """On a CPU: the C library's own function, where its very bits are wanted."""
    _outside()


def warp_peers(value: Any, bits: int) -> Any:
    """A uint32 with a bit for each thread of the warp whose value has the same low bits."""
    _outside()


def warp_count(threads: Any) -> int:
    """How many bits of such a uint32 are set."""
    _outside()


def warp_barrier() -> None:
    _outside()


def _index(context: Context, value: Any, scale: Any = 1) -> Num:
    a, b = (lifted(x if isinstance(x, Num) else as_int(x)).expr.to(context.index) for x in (value, scale))
    return python_int(a * b, (0, SMALL if context.index is INDEX32 else WHOLE[1] >> 2), is_uniform(value, scale))


def _smaller_index(context: Context, a: Any, b: Any) -> Num:
    first, second = _index(context, a), _index(context, b)
    return python_int(smaller(first.expr, second.expr), first.bounds, is_uniform(a, b))


def _bit_field(context: Context, word: Num, shift: Any, bits: int) -> Num:
    value = lifted(word).expr
    field = (value >> lifted(shift).expr.to(value.type)).to(U32) & (1 << bits) - 1
    return python_int(field, (0, (1 << bits) - 1), is_uniform(word, shift))


def _peers(context: Context, value: Num, bits: int) -> Num:
    word = value.expr.to(U32)
    return Num(reduce(and_, [context.builder.vote(word, bit) for bit in range(bits)]), _UINT32, uniform=False)


LOWERINGS: dict[Any, Callable[..., Any]] = {
    chained: lambda context, g, slope: Num(computed("chained", (g, slope), (g.dtype,) * 2, g.dtype), g.dtype),
    index: _index,
    smaller_index: _smaller_index,
    bit_field: _bit_field,
    reinterpreted: lambda context, x, dtype: Num(x.expr.bits_as(register_type(dtype)), dtype, uniform=x.uniform),
    high_word: lambda context, a, b: Num(high_product(lifted(a).expr, lifted(b).expr), a.dtype, uniform=False),
    by_libm: lambda context, name, x: Num(patched(constant(True, BOOL), x.expr, name, x.expr), x.dtype, uniform=False),
    warp_peers: _peers,
    warp_count: lambda context, threads: python_int(Expr("count_bits", U32, threads.expr), (0, 32), uniform=False),
    warp_barrier: lambda context: context.builder.add(WarpBarrier()),
}
