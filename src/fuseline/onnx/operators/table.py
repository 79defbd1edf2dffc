"""The table of operators, and how one is called.

A function takes a node's inputs by position and its attributes by name, so an attribute that a later opset made an
input is the same parameter. It gives one value or a tuple, and never writes to an input. It may raise NeedsHost, and
an attribute that it lacks means the same: the node then runs as the function that ONNX defines it by, or else in ONNX's
reference implementation.

A function that uses methods, NumPy's ufuncs and `either` serves both our arrays and real ones. So shape arithmetic
stays on the host with no code of its own.
"""

import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx

from fuseline import numpy as xp
from fuseline.arrays.array import NeedsHost, as_array
from fuseline.arrays.containers import ours_in
from fuseline.graph.ops import dtypes
from fuseline.onnx._files import ModelError

MOST_ON_HOST = 32  # elements of a value that is made on the host; a shape or a list of margins has fewer
_CHECKED = {"": 29, "ai.onnx.ml": 5}  # for each domain, the last opset whose changes the operators here follow

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Operator(NamedTuple):
    function: Callable[..., Any]
    since: int  # the first opset that it serves
    static: tuple[int, ...]  # the inputs that it gets as Python's numbers and lists
    as_given: bool  # whether its other inputs may be of both kinds, and of dtypes that only the host has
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


def _of_our_dtypes(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*args: Any, **options: Any) -> Any:
        if any(isinstance(arg, np.ndarray | np.generic) and not dtypes.supported(arg.dtype) for arg in args):
            raise NeedsHost
        return function(*args, **options)

    return checked


def operator(*kinds: str, since: int = 1, static: str = "", as_given: bool = False) -> Callable[[_Function], _Function]:
    """`static` has the names of parameters, with spaces between them."""

    def enter(function: _Function) -> _Function:
        signature = inspect.signature(function)
        places = tuple(map(list(signature.parameters).index, static.split()))
        entered = function if as_given else _of_our_dtypes(function)
        for kind in kinds:
            _table[kind].append(Operator(entered, since, places, as_given, signature))
        return function

    return enter


def _has_changed(kind: str, opset: int) -> bool:
    """Whether the operator's meaning in this opset is newer than the code here."""
    domain, _, name = kind.rpartition(".")
    if opset <= _CHECKED.get(domain, opset):
        return False
    if opset > (known := onnx.defs.onnx_ml_opset_version() if domain else onnx.defs.onnx_opset_version()):
        raise ModelError(
            f"{kind} is of opset {opset}, but onnx {onnx.__version__} knows only up to {known}. Upgrade it"
        )
    return onnx.defs.has(name, domain) and onnx.defs.get_schema(name, opset, domain).since_version > _CHECKED[domain]


def find(kind: str, opset: int) -> Operator | None:
    if _has_changed(kind, opset):
        return None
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
