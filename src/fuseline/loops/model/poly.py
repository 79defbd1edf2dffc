"""Integers that are known only at run time, as polynomials in atoms, so that equal ones can be seen to be equal.

Extents, strides, addresses and Python's ints are all of this kind. Each has bounds, which spare checks, and an example,
which is its value at the call that was compiled or a guess at a typical one. Only speed may depend on a guess.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

from fuseline.graph.ops.scalar import I64, INDEX32, Expr, constant, select

LARGEST = (1 << 62) - 1  # of a Python int in native code, so that a sum of two cannot wrap
LONGEST = 1 << 47  # of an extent
ANY = (-(1 << 63), (1 << 63) - 1)
_Terms: TypeAlias = dict[tuple["Atom", ...], int]

serials = itertools.count(1)


class Atom:
    """`born` orders it among the others. It is 0 for one that is known on entry."""

    __slots__ = ("born", "derived", "example", "expr", "high", "low", "serial")

    def __init__(self, expr: Expr, low: int, high: int, example: int, born: int | None) -> None:
        self.expr, self.low, self.high, self.example, self.serial = expr, low, high, example, next(serials)
        self.born = self.serial if born is None else born
        self.derived: dict[object, Any] = {}  # what has been made from it, to be made only once


def _serial(atom: Atom) -> int:
    return atom.serial


def _product(a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
    corners = a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1]
    return min(corners), max(corners)


class Poly:
    __slots__ = ("_key", "high", "low", "terms")

    def __init__(self, terms: _Terms, low: int, high: int) -> None:
        self.terms, self.low, self.high = terms, low, high
        self._key: frozenset[Any] | None = None

    @staticmethod
    def of(value: Poly | int) -> Poly:
        return value if isinstance(value, Poly) else Poly({(): value} if value else {}, value, value)

    @staticmethod
    def atom(expr: Expr, bounds: tuple[int, int], example: int, born: int | None = None) -> Poly:
        return Poly({(Atom(expr, *bounds, example, born),): 1}, *bounds)

    @property
    def key(self) -> frozenset[Any]:
        if self._key is None:
            self._key = frozenset(self.terms.items())
        return self._key

    def __eq__(self, other: object) -> bool:
        """Whether it is certain."""
        return self.terms == other.terms if isinstance(other, Poly) else self.constant == other

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def constant(self) -> int | None:
        terms = self.terms
        return 0 if not terms else terms.get(()) if len(terms) == 1 else None

    @property
    def example(self) -> int:
        return sum(factor * math.prod([atom.example for atom in atoms]) for atoms, factor in self.terms.items())

    @property
    def born(self) -> int:
        return max([atom.born for atoms in self.terms for atom in atoms], default=0)

    def within(self, low: int, high: int) -> Poly:
        """The same, where a check has shown these bounds."""
        return Poly(self.terms, max(low, self.low), min(high, self.high))

    def factor_of(self, atom: Poly) -> int:
        return self.terms.get(next(iter(atom.terms)), 0)

    def split(self) -> tuple[frozenset[Any], int]:
        """A key for all but the constant term, and that term."""
        return frozenset(item for item in self.terms.items() if item[0]), self.terms.get((), 0)

    def __add__(self, other: Poly | int) -> Poly:
        other, terms, cancels = Poly.of(other), self.terms.copy(), False
        for atoms, factor in other.terms.items():
            if total := terms.get(atoms, 0) + factor:
                terms[atoms] = total
            else:
                del terms[atoms]
                cancels = True
        total_ = Poly(terms, self.low + other.low, self.high + other.high)
        return total_.within(*total_._bounds_of_terms()) if cancels else total_

    def _bounds_of_terms(self) -> tuple[int, int]:
        low = high = 0
        for atoms, factor in self.terms.items():
            bounds = factor, factor
            for atom in atoms:
                bounds = _product(bounds, (atom.low, atom.high))
            low, high = low + bounds[0], high + bounds[1]
        return low, high

    def __mul__(self, other: Poly | int) -> Poly:
        other, terms = Poly.of(other), dict[tuple[Atom, ...], int]()
        for atoms, factor in self.terms.items():
            for more, times in other.terms.items():
                both = tuple(sorted(atoms + more, key=_serial)) if atoms and more else atoms or more
                terms[both] = terms.get(both, 0) + factor * times
        kept = {atoms: factor for atoms, factor in terms.items() if factor}
        return Poly(kept, *_product((self.low, self.high), (other.low, other.high)))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Poly:
        return Poly({atoms: -factor for atoms, factor in self.terms.items()}, -self.high, -self.low)

    def __pos__(self) -> Poly:
        return self

    def __sub__(self, other: Poly | int) -> Poly:
        return self + -other

    def __rsub__(self, other: int) -> Poly:
        return -self + other

    def _memo(self) -> dict[object, Any]:
        return max((atom for atoms in self.terms for atom in atoms), key=_serial).derived

    @property
    def expr(self) -> Expr:
        """The oldest terms are added first, since the innermost loop changes the newest."""
        if (value := self.constant) is not None:
            return constant(value, I64)
        if (found := self._memo().get(self.key)) is None:
            last = () if () in self.terms else max(self.terms, key=lambda atoms: [x.serial for x in atoms[::-1]])
            factor = self.terms[last]
            if len(self.terms) > 1:
                term = Poly({last: abs(factor)}, *ANY).expr
                rest = Poly({atoms: each for atoms, each in self.terms.items() if atoms != last}, *ANY).expr
                found = rest + term if factor > 0 else rest - term
            else:
                others = Poly({last[:-1]: factor}, *ANY)
                found = last[-1].expr if others == 1 else last[-1].expr * others.expr
            self._memo()[self.key] = found
        return found

    @property
    def index(self) -> Expr:
        """In 32 bits, for a GPU. It is not a constant."""
        return self._memo().setdefault((self.key, INDEX32), self.expr.to(INDEX32))  # type: ignore[no-any-return]


def derived(name: str, operands: Iterable[Poly], expr: Expr, bounds: tuple[int, int], example: int) -> Poly:
    """The atom for an operation that no polynomial gives. The same operands always give the same atom."""
    operands = tuple(operands)
    if not (varying := [operand for operand in operands if operand.constant is None]):
        return Poly.of(example)
    memo, key = varying[0]._memo(), (name, *operands)
    if key not in memo:
        memo[key] = Poly.atom(expr, ANY, example, max(operand.born for operand in operands))
    return Poly(memo[key].terms, *bounds)  # The operands' bounds may hold only here.


def smaller(a: Poly, b: Poly) -> Poly:
    if (gap := b - a).low >= 0 or gap.high <= 0:
        return a if gap.low >= 0 else b
    expr, bounds = select(a.expr < b.expr, a.expr, b.expr), (min(a.low, b.low), min(a.high, b.high))
    return derived("min", (a, b), expr, bounds, min(a.example, b.example))


def larger(a: Poly, b: Poly) -> Poly:
    if (gap := a - b).low >= 0 or gap.high <= 0:
        return a if gap.low >= 0 else b
    expr, bounds = select(a.expr > b.expr, a.expr, b.expr), (max(a.low, b.low), max(a.high, b.high))
    return derived("max", (a, b), expr, bounds, max(a.example, b.example))


def quotient(a: Poly, b: Poly) -> Poly:
    """Of a number that is not negative by a positive one."""
    if b == 1:
        return a
    safe = b.expr if b.constant else select(b.expr < 1, 1, b.expr)
    return derived("div", (a, b), a.expr / safe, (0, max(a.high, 0)), a.example // max(b.example, 1))


def product(factors: Iterable[Poly]) -> Poly:
    total = ONE
    for factor in factors:
        total = total * factor
    return total


ZERO, ONE = Poly.of(0), Poly.of(1)
