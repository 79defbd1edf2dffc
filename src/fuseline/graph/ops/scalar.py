"""Scalar expressions: the primitives in which every operation is written, and which every printer knows.

An expression is pure and cannot trap, so it may be computed early, once, or on a lane that is masked off.
Floats round after every primitive, and data integers wrap. Index integers never overflow.
"""

from __future__ import annotations

import itertools
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType


class Type(NamedTuple):
    kind: str  # b, i, u or f
    bits: int
    wraps: bool = True

    @property
    def dtype(self) -> DType:
        return _dtype(self.kind, self.bits)


@cache
def _dtype(kind: str, bits: int) -> DType:
    return dtypes.BOOL if kind == "b" else np.dtype(f"{kind}{bits // 8}")


BOOL = Type("b", 1)
U8, U16, U32, U64 = (Type("u", bits) for bits in (8, 16, 32, 64))
I32, I64 = Type("i", 32), Type("i", 64)
F32, F64 = Type("f", 32), Type("f", 64)
INDEX32, INDEX64 = Type("i", 32, wraps=False), Type("i", 64, wraps=False)


def register_type(dtype: DType) -> Type:
    """The type that holds a dtype's values, or each of its two parts, inside a kernel."""
    dtype = dtypes.widened(dtypes.component(dtype))
    return BOOL if dtype.kind == "b" else Type(dtype.kind, dtype.itemsize * 8)


_serials = itertools.count()


class Expr:
    """A value, or a vector of `lanes` values. `depth` is the deepest loop on which it depends."""

    __slots__ = ("args", "depth", "detail", "lanes", "op", "origin", "serial", "type")
    origin: Origin  # Only a result of an operation in a user's function has one.

    def __init__(self, op: str, type: Type, *args: Expr, detail: Any = None, lanes: int = 0, depth: int = 0) -> None:
        self.op, self.type, self.args, self.detail = op, type, args, detail
        self.lanes: int = lanes or (max([arg.lanes for arg in args]) if args else 1)
        self.depth: int = max([arg.depth for arg in args]) if args else depth
        self.serial = next(_serials)  # printers keep the order of creation

    def like(self, value: Operand) -> Expr:
        return value if isinstance(value, Expr) else constant(value, self.type)

    def _with(self, op: str, other: Operand) -> Expr:
        right = self.like(other)
        folded = None if self.type.wraps else _folded(op, self, right)
        return Expr(op, self.type, self, right) if folded is None else folded

    def split_constant(self) -> tuple[Expr, int]:
        """This index as another plus a constant."""
        if self.op == "add" and not self.type.wraps and self.args[1].op == "constant":
            return self.args[0], self.args[1].detail
        return self, 0

    def __add__(self, other: Operand) -> Expr:
        return self._with("add", other)

    def __radd__(self, other: float) -> Expr:
        return self.like(other) + self

    def __sub__(self, other: Operand) -> Expr:
        return self._with("sub", other)

    def __rsub__(self, other: float) -> Expr:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Expr:
        return self._with("mul", other)

    def __rmul__(self, other: float) -> Expr:
        return self.like(other) * self

    def __truediv__(self, other: Operand) -> Expr:
        """On integers this truncates, and the caller keeps the divisor from 0, and from -1 under the lowest value."""
        return self._with("div", other)

    def __rtruediv__(self, other: float) -> Expr:
        return self.like(other) / self

    def __mod__(self, other: Operand) -> Expr:
        """The remainder of integer `/`."""
        return self._with("rem", other)

    def __and__(self, other: Operand) -> Expr:
        return self._with("and", other)

    def __or__(self, other: Operand) -> Expr:
        return self._with("or", other)

    def __xor__(self, other: Operand) -> Expr:
        return self._with("xor", other)

    def __lshift__(self, other: Operand) -> Expr:
        """The caller keeps the count below the width."""
        return self._with("shl", other)

    def __rshift__(self, other: Operand) -> Expr:
        return self._with("shr", other)

    def __neg__(self) -> Expr:
        return Expr("neg", self.type, self) if self.type.kind == "f" else 0 - self

    def __invert__(self) -> Expr:
        return self ^ -1

    def __lt__(self, other: Operand) -> Expr:
        return Expr("lt", BOOL, self, self.like(other))

    def __le__(self, other: Operand) -> Expr:
        return Expr("le", BOOL, self, self.like(other))

    def __gt__(self, other: Operand) -> Expr:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Expr:
        return self.like(other) <= self

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value while the kernel is being built; use select")

    def eq(self, other: Operand) -> Expr:
        return Expr("eq", BOOL, self, self.like(other))

    def ne(self, other: Operand) -> Expr:
        return Expr("ne", BOOL, self, self.like(other))

    def to(self, type: Type) -> Expr:
        """Convert the value. A float that an integer type cannot hold gives an arbitrary result."""
        if type == self.type:
            return self
        return self.ne(0) if type == BOOL else Expr("convert", type, self)

    def bits_as(self, type: Type) -> Expr:
        return Expr("bitcast", type, self)


Operand: TypeAlias = Expr | float


def _folded(op: str, a: Expr, b: Expr) -> Expr | None:
    """Move an index's constant part outward, where it becomes part of the instruction that loads or stores."""
    if op not in ("add", "mul"):
        return a if b.op == "constant" and b.detail == {"sub": 0, "div": 1}.get(op) else None
    if a.op == "constant":
        if b.op == "constant":
            return a.like(a.detail + b.detail if op == "add" else a.detail * b.detail)
        return b._with(op, a)
    (rest, shift), (other_rest, other_shift) = a.split_constant(), b.split_constant()
    if b.op != "constant":
        return rest + other_rest + (shift + other_shift) if op == "add" and (shift or other_shift) else None
    if b.detail == (op == "mul"):
        return a
    if op == "mul":
        return b if b.detail == 0 else rest * b + shift * b.detail if shift else None
    return rest + (shift + b.detail) if shift else None


class Complex(NamedTuple):
    re: Expr
    im: Expr


Number: TypeAlias = Expr | Complex


class Origin(NamedTuple):
    """The row of the op table that gave a number. A gradient goes by this, since a form's special cases hide slopes."""

    name: str
    operands: tuple[Number, ...]
    result: Number


def parts(number: Number) -> tuple[Expr, ...]:
    return number if isinstance(number, Complex) else (number,)


def from_parts(values: tuple[Expr, ...]) -> Number:
    return Complex(*values) if len(values) == 2 else values[0]


def constant(value: float, type: Type) -> Expr:
    """The value, rounded or wrapped to the type."""
    if type.kind == "f":
        value = float(type.dtype.type(value))
    else:
        half = 1 << (type.bits - 1) if type.kind == "i" else 0
        value = (int(value) + half) % (1 << type.bits) - half
    return Expr("constant", type, detail=value)


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    model = then if isinstance(then, Expr) else otherwise
    assert isinstance(model, Expr), "one branch must give the type"
    return Expr("select", model.type, condition, model.like(then), model.like(otherwise))


def select_number(condition: Expr, then: Number, otherwise: Number) -> Number:
    return from_parts(tuple(select(condition, a, b) for a, b in zip(parts(then), parts(otherwise), strict=True)))


def call(name: str, first: Expr, *rest: Operand) -> Expr:
    """A function of C's math library, on floats of one type."""
    return Expr("call", first.type, first, *map(first.like, rest), detail=name)


def fma(a: Expr, b: Operand, c: Operand) -> Expr:
    """a * b + c, rounded once where the processor can do that."""
    return call("fma", a, b, c)


def fabs(a: Expr) -> Expr:
    return call("fabs", a)


def isnan(a: Expr) -> Expr:
    return a.ne(a)


def isinf(a: Expr) -> Expr:
    return fabs(a).eq(np.inf)


def isfinite(a: Expr) -> Expr:
    return fabs(a) < np.inf


def smaller(a: Expr, b: Operand) -> Expr:
    """Keeps a NaN in `a`."""
    return select(a > b, b, a)


def larger(a: Expr, b: Operand) -> Expr:
    """Keeps a NaN in `a`."""
    return select(a < b, b, a)
