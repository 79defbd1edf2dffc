"""Single draws from NumPy's generators, with their bits and in their sequence. Other draws are call-outs."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from fuseline.codegen import ir
from fuseline.codegen.printers.llvm_objects import HEADER
from fuseline.graph.ops.dtypes import FLOAT64
from fuseline.graph.ops.scalar import F64, I64, U32, U64, Expr, Type, call, isfinite, parts
from fuseline.loops.forms import arrays, objects, scalars
from fuseline.loops.model.code import Code, Given
from fuseline.loops.model.poly import LARGEST, LONGEST, Poly
from fuseline.loops.model.values import Elements, Number, Selected, Unsupported, Value, floating, integer

_DRAW_NS = 300
_C_LONG = np.iinfo("long")
_Accept = Callable[[Expr, Expr], tuple[Expr, Expr]]
_ZERO, _ONE = Number.of(0.0), Number.of(1.0)


@lru_cache(maxsize=32)
def _address(bit_generator: Any, field: str) -> int:
    return ctypes.cast(getattr(bit_generator.ctypes, field), ctypes.c_void_p).value or 0


class Bits:
    """A bit generator, through its interface for native code."""

    def __init__(self, code: Code, name: object, find: Callable[[Any], Any]) -> None:
        """`find` gives it, from a session."""
        self.code, self._name, self._find = code, name, find

    def address(self, field: str) -> Expr:
        find = self._find
        return self.code.given((self._name, field), Given(lambda session: _address(find(session), field)))

    def next(self, name: str, type: Type) -> Expr:
        return self.code.call(self.address(name), type, self.address("state"))


def _random(bits: Bits) -> Value:
    bits.code.charge(_DRAW_NS, 8)
    return floating(bits.next("next_double", F64))


def _uniform(bits: Bits, low: Value = _ZERO, high: Value = _ONE) -> Value:
    start, stop = (parts(scalars.as_dtype(bits.code, each, FLOAT64))[0] for each in (low, high))
    bits.code.check(isfinite(stop - start) & (stop >= start))
    bits.code.charge(4 * _DRAW_NS, 8)
    return floating(start + (stop - start) * bits.next("next_double", F64))


def _bounded(bits: Bits, low: Value, high: Value | None, accept: _Accept) -> Poly:
    """`accept` takes a word and the count of values, and says whether that try counts and what it gives."""
    code = bits.code
    start, stop = (
        (Poly.of(0), scalars.index(code, low)) if high is None else (scalars.index(code, x) for x in (low, high))
    )
    if accept is _masked and _C_LONG.bits == 32:  # On Windows the legacy functions refuse wider bounds.
        code.check((start.expr >= _C_LONG.min) & (stop.expr <= _C_LONG.max + 1))
    count, result, done = code.require_within(stop - start, 1, (1 << 32) - 1), ir.Variable(I64), ir.Block()
    code.add(ir.Assign(result, count.expr.like(0)))
    with code.when(count.expr > 1), code.block(done.body):  # One value takes no bits.
        with code.block() as attempt:
            is_good, value = accept(bits.next("next_uint32", U32).to(U64), count.expr.to(U64))
            code.add(ir.Assign(result, value.to(I64)), ir.If(is_good, [ir.Break(done)]))
        code.add(ir.Repeat(attempt))
        code.blocks[-2].append(done)
    code.charge(6 * _DRAW_NS, 15)
    return (start + code.atom(code.read(result), count.example // 2, (0, count.high - 1))).within(-LARGEST, LARGEST)


def _masked(word: Expr, count: Expr) -> tuple[Expr, Expr]:
    mask = count - 1
    for shift in (1, 2, 4, 8, 16):
        mask |= mask >> shift
    return (word & mask) < count, word & mask


def _by_multiplying(word: Expr, count: Expr) -> tuple[Expr, Expr]:
    """Lemire's method."""
    product, narrow = word * count, count.to(U32)
    return product.to(U32) >= -narrow % (narrow | narrow.eq(0).to(U32)), product >> 32


@cache
def _distribution(name: str) -> int:
    """The address of a function of NumPy's C API for distributions, which the module of Generator exports."""
    try:
        library = ctypes.CDLL(sys.modules[np.random.Generator.__module__].__file__)
        return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        raise Unsupported("a draw that this build of NumPy does not export") from None


def _standard(name: str, bits: Bits) -> Expr:
    code, address = bits.code, _distribution(f"random_standard_{name}")
    code.charge(2 * _DRAW_NS, 15)
    return code.call(code.given(name, Given(lambda _: address)), F64, bits.address("bit_generator"))


def _scale(code: Code, value: Value) -> Expr:
    code.check((scale := parts(scalars.as_dtype(code, value, FLOAT64))[0]) > 0)
    return scale


def _normal(bits: Bits, loc: Value = _ZERO, scale: Value = _ONE) -> Value:
    centre, width = parts(scalars.as_dtype(bits.code, loc, FLOAT64))[0], _scale(bits.code, scale)
    return floating(centre + width * _standard("normal", bits))


def _exponential(bits: Bits, scale: Value = _ONE) -> Value:
    return floating(_scale(bits.code, scale) * _standard("exponential", bits))


def _legacy_exponential(bits: Bits, scale: Value = _ONE) -> Value:
    width = _scale(bits.code, scale)
    bits.code.charge(2 * _DRAW_NS, 20)
    return floating(width * -call("log", 1.0 - bits.next("next_double", F64)))


def _legacy_standard_normal(bits: Bits) -> Number:
    """NumPy is called, since it keeps the second number of each pair where nothing else can reach it."""
    code = bits.code
    drawn = objects.owned(code, code.call("PyObject_CallNoArgs", I64, code.object(np.random.standard_normal)))
    code.charge(_DRAW_NS, _DRAW_NS / 2)
    return floating(code.load(drawn.expr, F64, HEADER))


def _legacy_normal(bits: Bits, loc: Value = _ZERO, scale: Value = _ONE) -> Value:
    centre, width = parts(scalars.as_dtype(bits.code, loc, FLOAT64))[0], _scale(bits.code, scale)
    bits.code.charge(2 * _DRAW_NS)
    return floating(centre + width * _legacy_standard_normal(bits).real)


def _choice(accept: _Accept, bits: Bits, among: Value) -> Value:
    if scalars.is_number(among):
        return Number(int, _bounded(bits, among, None, accept))
    if not isinstance(among, Elements | Selected) or (array := arrays.in_memory(bits.code, among)).ndim != 1:
        raise Unsupported("this choice")
    place = _bounded(bits, integer(array.shape[0]), None, accept)
    bits.code.charge(20 * _DRAW_NS)
    return arrays.item(bits.code, array, place.within(0, LONGEST))


_Draw = Callable[..., Value]
_SHARED: dict[str, _Draw] = {"random": _random, "uniform": _uniform}
LEGACY = _SHARED | dict.fromkeys(("rand", "random_sample"), _random)
LEGACY["randint"] = lambda bits, low, high=None: Number(int, _bounded(bits, low, high, _masked))
LEGACY |= {"normal": _legacy_normal, "exponential": _legacy_exponential, "choice": partial(_choice, _masked)}
LEGACY |= dict.fromkeys(("randn", "standard_normal"), _legacy_standard_normal)
MODERN: dict[str, _Draw] = _SHARED | {
    "integers": lambda bits, low, high=None: Number(np.int64, _bounded(bits, low, high, _by_multiplying)),
    "choice": partial(_choice, _by_multiplying),
    "normal": _normal,
    "standard_normal": lambda bits: floating(_standard("normal", bits)),
    "exponential": _exponential,
}


def form_of(name: str, is_legacy: bool) -> _Draw:
    if (form := (LEGACY if is_legacy else MODERN).get(name)) is None:
        raise Unsupported(f"the draw {name}")
    return form
