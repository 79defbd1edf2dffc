"""`fl.vectorize`: a scalar Python function as an elementwise one, which broadcasts and fuses."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, NeedsHost, as_array, wrap
from fuseline.arrays.symbolic import TracedFloat, pinned
from fuseline.arrays.writing import broadcast_shape, record_map
from fuseline.config import get_config
from fuseline.errors import ArgumentTypeError
from fuseline.frontend.parameters import kind_of
from fuseline.kernels.elements import lower
from fuseline.kernels.threads import Constant
from fuseline.kernels.variants import Variants, is_constant_argument, python_function, reduced


class Vectorized:
    def __init__(self, function: FunctionType) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._variants = function, Variants(functools.partial(lower, function))
        self._signature = inspect.signature(function, follow_wrapped=False)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return reduced(self, vectorize)

    def _positional(self, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
        try:
            bound = self._signature.bind(*args, **options)
        except TypeError as error:
            raise ArgumentTypeError(f"{self._function.__name__}(): {error}") from None
        if options:
            bound.apply_defaults()
        if options.keys() & bound.kwargs.keys():
            raise ArgumentTypeError(f"{self._function.__name__}(): vectorize cannot pass keyword-only arguments")
        return bound.args

    def __call__(self, *args: Any, **options: Any) -> Any:
        if options or len(args) != self._function.__code__.co_argcount:
            args = self._positional(args, options)
        kinds, arrays, scalars = list[Any](), list[Lazy](), list[Any]()
        for arg in args:
            arg = arg.placeholder() if type(arg) is TracedFloat else pinned(arg)
            if not isinstance(arg, Lazy) and (kind := kind_of(arg)) is not None:
                kinds.append(kind)
                scalars.append(arg)
            elif is_constant_argument(arg):
                kinds.append(Constant(arg))
            else:
                try:
                    arrays.append(as_array(arg))
                except NeedsHost:
                    what = f"{np.asarray(arg).dtype} {type(arg).__name__}"
                    raise ArgumentTypeError(f"{self._function.__name__}() takes numbers, and no {what}") from None
                kinds.append(arrays[-1].dtype)
        # A dtype equals the type of its scalars, so the key has each one's own class too.
        lowered = self._variants.get((tuple(kinds), get_config().debug, tuple(map(type, kinds))))
        shape, results = broadcast_shape([array.shape for array in arrays]), []
        for op, dtype, slots in lowered.results:
            operands = [*arrays, *(slot.convert(scalars[slot.source]) for slot in slots)]
            loop = (*(array.dtype for array in arrays), *(slot.dtype for slot in slots))
            if not operands:
                return self._function(*args)
            result = record_map(op, operands, loop, shape, dtype)
            results.append(result if shape else wrap(result._storage, result._view, scalar=True))
        return tuple(results) if lowered.several else results[0]


def vectorize(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function of scalars, with any branches and loops, an elementwise function of arrays."""
    return Vectorized(python_function(function, "vectorize"))
