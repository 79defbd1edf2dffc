"""`tensors` gives a Python function the signature that an ONNX file has by itself."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.serving._datatypes import is_string
from fuseline.serving._signature import Arrays, Batching, Signature, Tensor, check_shape

P = ParamSpec("P")
R = TypeVar("R")
Tensors: TypeAlias = Mapping[str, tuple[DTypeLike, Sequence[int | str | None]]]


class Declared(Generic[P, R]):
    """It can still be called as the function was."""

    def __init__(self, function: Callable[P, R], signature: Signature) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.signature = function, signature

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)


def _is_axis(axis: object) -> bool:
    return axis is None or type(axis) is str or (type(axis) is int and axis >= -1)


def _specs(role: str, declared: Tensors) -> tuple[Tensor, ...]:
    form = "a dtype and a shape, as in ('float32', ['batch', 3])"
    if not isinstance(declared, Mapping) or not all(isinstance(name, str) for name in declared):
        raise ArgumentTypeError(f"{role}s is {declared!r}, but must be a dict from each name to {form}")
    specs = []
    for name, entry in declared.items():
        match entry:
            case (dtype, [*shape]) if dtype is not None and all(map(_is_axis, shape)):
                specs.append(Tensor(name, np.dtype(dtype), tuple(None if axis == -1 else axis for axis in shape)))
            case _:
                raise ArgumentTypeError(f"the {role} {name!r} is declared as {entry!r}, but needs {form}")
    return tuple(specs)


def _example(specs: Sequence[Tensor], given: Mapping[str, Any]) -> Arrays:
    if not isinstance(given, Mapping) or given.keys() != {spec.name for spec in specs}:
        raise ArgumentError(f"each example must be a dict with the keys {[spec.name for spec in specs]}")
    arrays, axes = [], dict[str, int]()
    for spec in specs:
        arrays.append(np.array(given[spec.name], object if is_string(spec.dtype) else spec.dtype))
        try:
            check_shape(spec, arrays[-1].shape, axes)
        except ArgumentError as error:
            raise ArgumentError(f"in an example, {spec.name!r} {error}") from None
    return arrays


def tensors(
    inputs: Tensors,
    outputs: Tensors,
    *,
    batched: bool = False,
    buckets: Sequence[int] = (),
    pad_axis: str | None = None,
    pad_with: Mapping[str, float] | None = None,
    examples: Sequence[Mapping[str, Any]] = (),
) -> Callable[[Callable[P, R]], Declared[P, R]]:
    """Declare a function's tensors for `fuseline serve`, each by its name, as a dtype and a shape.

    An axis is a size, a name, or None for any size. The function gets its inputs by name, with a list for the dtypes
    `str` and `bytes`. It returns its output, or a tuple or dict of them.

    With `batched` or `buckets`, requests are joined along their first axis. `examples` are the requests with which the
    server checks that, and warms up, in place of ones that it makes up.
    """
    specs = _specs("input", inputs)
    batching = Batching.asked_for(batched, buckets, pad_axis, pad_with or {})
    signature = Signature("python", specs, _specs("output", outputs), batching, [_example(specs, x) for x in examples])

    def declare(function: Callable[P, R]) -> Declared[P, R]:
        try:
            inspect.signature(function).bind(**inputs)
        except TypeError as error:
            raise ArgumentTypeError(f"the function must take the inputs {list(inputs)} by name: {error}") from None
        return Declared(function, signature)

    return declare
