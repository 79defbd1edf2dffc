"""The language of `einsum`, the order in which to contract, and the result's layout. Nothing here reads an operand."""

import itertools
import string
import sys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ir.view import Shape, View
from fuseline.numpy.core.layouts import miniature

Labels: TypeAlias = tuple[int, ...]  # a letter's place in the alphabet; the axes of an ellipsis count back from -1

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_SEARCHED = 5  # operands; for so few, every order is tried


class Equation(NamedTuple):
    terms: tuple[Labels, ...]
    result: Labels
    extents: dict[int, int]


def spelled(sublists: Sequence[Any], result: Any) -> str:
    """The subscripts that lists of integers stand for."""

    def letter(item: Any) -> str:
        if item is Ellipsis:
            return "..."
        if not hasattr(item, "__index__"):
            raise ArgumentTypeError("each subscript must be either an integer or an ellipsis")
        if not 0 <= item < len(_LETTERS):
            raise ArgumentError(f"subscript is not within the valid range [0, {len(_LETTERS)})")
        return _LETTERS[item]

    terms = ",".join("".join(map(letter, sublist)) for sublist in sublists)
    return terms if result is None else f"{terms}->{''.join(map(letter, result))}"


def _labels(term: str, unnamed: int) -> Labels:
    head, dots, tail = term.partition("...")
    if bad := [character for character in head + tail if character not in _LETTERS]:
        raise ArgumentError(f"invalid subscript {bad[0]!r} in einstein sum subscripts string")
    return (*map(_LETTERS.index, head), *range(-unnamed if dots else 0, 0), *map(_LETTERS.index, tail))


def _extents(terms: Sequence[Labels], shapes: Sequence[Shape]) -> dict[int, int]:
    extents: dict[int, int] = {}
    for number, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        if len(term) != len(shape):
            raise ArgumentError(f"einsum has {len(term)} subscripts for operand {number}, whose shape is {shape}")
        for label, extent in zip(term, shape, strict=True):
            if extent != shape[term.index(label)]:
                raise ArgumentError(f"dimensions in operand {number} for collapsing an index don't match: {shape}")
            if extents.get(label, 1) == 1:
                extents[label] = extent
            elif extent not in (1, extents[label]):
                raise ArgumentError(f"einsum's operands could not be broadcast together with shapes {list(shapes)}")
    return extents


@lru_cache(maxsize=1024)
def parse(subscripts: str, shapes: tuple[Shape, ...]) -> Equation:
    given, arrow, wanted = subscripts.partition("->")
    words = [word.replace(" ", "") for word in given.split(",")]
    if len(words) != len(shapes):
        raise ArgumentError(f"the subscripts {subscripts!r} are for {len(words)} operands, and not {len(shapes)}")
    terms = tuple(_labels(word, len(shape) - len(word) + 3) for word, shape in zip(words, shapes, strict=True))
    extents, every = _extents(terms, shapes), [*itertools.chain(*terms)]
    unnamed = -min([0, *every])
    if not arrow:
        return Equation(terms, tuple(n for n in sorted(extents) if n < 0 or every.count(n) == 1), extents)
    if unnamed and "..." not in wanted:
        raise ArgumentError("output has more dimensions than subscripts given in einstein sum, but no '...' ellipsis")
    result = _labels(wanted.replace(" ", ""), unnamed)
    if len(set(result)) < len(result) or not set(result) <= extents.keys():
        raise ArgumentError(f"each subscript of the output in {subscripts!r} must be there once, and be in an input")
    return Equation(terms, result, extents)


def _path(subscripts: str, shapes: Iterable[Shape], optimize: Any) -> list[Any]:
    return np.einsum_path(subscripts, *(np.broadcast_to(0.0, shape) for shape in shapes), optimize=optimize)[0]


@lru_cache(maxsize=1024)
def order(terms: tuple[Labels, ...], shapes: tuple[Shape, ...], result: Labels) -> list[tuple[int, int]]:
    """Which two terms to take at each step. Their contraction goes last."""
    if len(terms) < 3:
        return [(0, 1)] * (len(terms) - 1)
    number = {label: place for place, label in enumerate(dict.fromkeys(itertools.chain(*terms)))}
    subscripts = spelled([[number[n] for n in term] for term in terms], [number[n] for n in result if n in number])
    strategy = "optimal" if len(terms) <= _SEARCHED else "greedy"
    pairs, left = [], len(terms)
    for step in _path(subscripts, shapes, (strategy, sys.maxsize))[1:]:
        places = sorted(step)
        while len(places) > 1:  # A step may take more than two terms. They are taken from the end.
            second, first = places.pop(), places.pop()
            pairs.append((first, second))
            left -= 1
            places.append(left - 1)
    return pairs


@lru_cache(maxsize=1024)
def layout(subscripts: str, views: tuple[View, ...], optimize: Any, letter: Any) -> Shape:
    """The axes of NumPy's result, from slowest to fastest.

    They depend on the steps that it takes, so it takes them on miniatures, whose extents are in the same order.
    """
    shapes = [view.shape for view in views]
    extents = sorted({1, *itertools.chain(*shapes)})
    by_steps = optimize is not False and len(views) > 2
    small = [[extents.index(n) + 1 if by_steps else min(n, 2) for n in shape] for shape in shapes]
    optimize = list(optimize) if isinstance(optimize, tuple) else optimize
    path = optimize is not False and _path(subscripts, shapes, optimize)
    strides = np.asarray(np.einsum(subscripts, *map(miniature, views, small), optimize=path, order=letter)).strides
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
