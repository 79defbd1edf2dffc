"""The table of operators, and how one is called.

A function takes a node's inputs by position and its attributes by name, so an attribute that a later opset made an
input is the same parameter. It gives one value or a tuple, and never writes to an input. It may raise NeedsHost, and
an attribute that it lacks means the same: ONNX's reference implementation then runs the node.

A function that uses methods, NumPy's ufuncs and `either` serves both our arrays and real ones. So shape arithmetic
stays on the host with no code of its own.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import as_array
from fuseline.arrays.containers import ours_in
from fuseline.graph.ops import dtypes

MOST_ON_HOST = 32  # elements of a value that is made on the host; a shape or a list of margins has fewer

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Operator(NamedTuple):
    function: Callable[..., Any]
    since: int  # the first opset that it serves
    static: tuple[int, ...]  # the inputs that it gets as Python's numbers and lists
    as_given: bool  # whether its other inputs may be of both kinds
    signature: inspect.Signature

    def takes(self, inputs: int, attributes: Collection[str]) -> bool:
        try:
            self.signature.bind_partial(*range(inputs), **dict.fromkeys(attributes))
        except TypeError:
            return False
        return True

    def options(self, attributes: Mapping[str, Any], opset: int, outputs: Sequence[str]) -> dict[str, Any]:
        """A function may ask for the `opset`, and for how many `outputs` the node has."""
        facts = {"opset": opset, "outputs": len(outputs)}
        return {**attributes, **{name: x for name, x in facts.items() if name in self.signature.parameters}}


_table: dict[str, list[Operator]] = defaultdict(list)


def operator(*kinds: str, since: int = 1, static: str = "", as_given: bool = False) -> Callable[[_Function], _Function]:
    """`static` has the names of parameters, with spaces between them."""

    def enter(function: _Function) -> _Function:
        signature = inspect.signature(function)
        places = tuple(map(list(signature.parameters).index, static.split()))
        for kind in kinds:
            _table[kind].append(Operator(function, since, places, as_given, signature))
        return function

    return enter


def find(kind: str, opset: int) -> Operator | None:
    return max(
        (each for each in _table.get(kind, ()) if each.since <= opset), key=lambda each: each.since, default=None
    )


class _Either:
    """NumPy's functions: ours for a call that has one of our arrays, and otherwise the real ones."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def function(*args: Any, **options: Any) -> Any:
            return getattr(xp if [*ours_in([*args, *options.values()])] else np, name)(*args, **options)

        return vars(self).setdefault(name, function)  # type: ignore[no-any-return]


either = _Either()


def beside_device(value: Any) -> Any:
    """A value of the host as an operand of our arrays. One number is a kernel's argument, and needs no upload."""
    if type(value) is not np.ndarray or not dtypes.supported(value.dtype):
        return value
    if value.size == 1:
        return xp.full(value.shape, value.flat[0]) if value.ndim else value[()]
    return as_array(value)


def maker_of(shape: Sequence[int]) -> Any:
    """The real NumPy or ours, whichever should make an array of this shape out of nothing."""
    return np if math.prod(shape) <= MOST_ON_HOST else xp
