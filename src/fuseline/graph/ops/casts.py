"""Conversions between dtypes, and between a value in a register and its bits in memory.

A 16-bit float lives in a float32 register and is rounded to its own precision after every operation.

C does not define the cast of a float that the integer type cannot hold, so NumPy's result depends on the processor.
Kernels on every device follow the host's, since NumPy runs the program's small arrays there.
"""

import numpy as np

from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import FLOAT16, DType
from fuseline.graph.ops.scalar import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    Complex,
    Expr,
    Number,
    Type,
    constant,
    fabs,
    register_type,
    select,
)

with np.errstate(invalid="ignore"):
    HOST_SATURATES = bool(np.array(np.inf).astype(np.int64) > 0)


def memory_type(dtype: DType) -> Type:
    """The type of an element in memory, or of each of its two parts."""
    if dtypes.is_half(dtype):
        return U16
    return U8 if dtype == dtypes.BOOL else register_type(dtype)


def from_memory(bits: Expr, dtype: DType) -> Expr:
    if dtype == FLOAT16:
        return Expr("from_half", F32, bits)
    if dtypes.is_bfloat16(dtype):
        return (bits.to(U32) << 16).bits_as(F32)
    return bits.to(register_type(dtype))


def _nearest_bfloat(value: Expr) -> Expr:
    return value if value.op == "nearest_bfloat" else Expr("nearest_bfloat", F32, value)


def to_memory(value: Expr, dtype: DType) -> Expr:
    if dtype == FLOAT16:
        return Expr("to_half", U16, value)
    if dtypes.is_bfloat16(dtype):
        return (_nearest_bfloat(value).bits_as(U32) >> 16).to(U16)
    return value.to(memory_type(dtype))


def rounded(value: Number, dtype: DType) -> Number:
    """Round the result of an operation to its dtype."""
    if dtypes.is_half(dtype) and isinstance(value, Expr):
        return from_memory(to_memory(value, dtype), dtype) if dtype == FLOAT16 else _nearest_bfloat(value)
    return value


def truth(value: Number) -> Expr:
    return value.re.ne(0) | value.im.ne(0) if isinstance(value, Complex) else value.to(BOOL)


def _round_to_odd(value: Expr) -> Expr:
    """float64 to float32, such that a second rounding to 16 bits gives what one rounding would."""
    near = value.to(F32)
    toward_zero = near.bits_as(U32) - (fabs(near.to(F64)) > fabs(value)).to(U32)
    return (toward_zero | near.to(F64).ne(value).to(U32)).bits_as(F32)


def _truncate(value: Expr, type: Type) -> Expr:
    """Float to integer as NumPy does it on x86-64: NaN and values out of range give the lowest integer."""
    if type == U64:
        return select(value >= 2.0**63, _truncate(value - 2.0**63, I64) ^ (1 << 63), _truncate(value, I64)).to(U64)
    wide = I64 if type in (I64, U32) else I32
    limit = 1 << (wide.bits - 1)
    return select(fabs(value) < float(limit), value.to(wide), -limit).to(type)


def _saturate(value: Expr, source: DType, type: Type) -> Expr:
    """Float to integer as NumPy does it on Arm: NaN gives 0, and other values saturate in a register, then wrap.

    NumPy's own loops disagree on that register. This follows the vector loop, which takes all but the last few elements
    of an array: it converts at the float's width, and as signed if it then narrows. float16 has only a scalar loop.
    """
    bits = max(value.type.bits, type.bits)
    wide = Type("i" if bits > type.bits and source != FLOAT16 else type.kind, bits)
    low, high = np.iinfo(wide.dtype).min, np.iinfo(wide.dtype).max
    beyond = select(value > 0, high, select(value < 0, low, constant(0, wide)))
    return select((value > float(low)) & (value < float(high + 1)), value.to(wide), beyond).to(type)


def cast(value: Number, source: DType, target: DType) -> Number:
    """What `astype` does to one element."""
    if source == target:
        return value
    type = register_type(target)
    if type == BOOL:
        return truth(value)
    real = value.re if isinstance(value, Complex) else value
    if target.kind == "c":
        return Complex(real.to(type), value.im.to(type) if isinstance(value, Complex) else real.to(type).like(0))
    if real.type.kind == "f" and type.kind != "f":
        return _saturate(real, source, type) if HOST_SATURATES else _truncate(real, type)
    if dtypes.is_half(target):
        return rounded(_round_to_odd(real) if real.type == F64 else real.to(F32), target)
    return real.to(type)
