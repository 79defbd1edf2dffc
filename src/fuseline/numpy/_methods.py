"""Give arrays and lazy scalars their operators and methods. A method with no kernel runs on the host."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fuseline.arrays.access import KeyHoldsArray, direct_indexers
from fuseline.arrays.array import Lazy, NeedsHost, Scalar, ndarray, on_host, to_numpy, viewed
from fuseline.arrays.chains import chained
from fuseline.arrays.direct import attempt
from fuseline.arrays.tracking import is_tracked, untracked
from fuseline.arrays.writing import assign
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ops.table import OPS
from fuseline.interop import exports
from fuseline.numpy import _array_function, _devices, _printing, _standard
from fuseline.numpy.core import creation, products, reductions, shapes, ufuncs
from fuseline.numpy.core.elementwise import binary, unary
from fuseline.numpy.core.ufuncs import has_own_operators, in_place, ufunc_for
from fuseline.numpy.dispatch import registry
from fuseline.numpy.dispatch.fallback import call_numpy, device, host_function
from fuseline.numpy.dispatch.shortcuts import copy_of, light_product
from fuseline.numpy.indexing import flat, selection, subscripts
from fuseline.runtime.memory.sharing import Shared

_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"}
_ARITHMETIC |= {"mod": "remainder", "pow": "power", "lshift": "left_shift", "rshift": "right_shift"}
_ARITHMETIC |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "matmul": "matmul", "divmod": "divmod"}
_COMPARISONS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
}
_UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}


def _operator(special: str, name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    function = ufunc_for(getattr(np, name))
    reference = operator.pow if special == "pow" else None  # NumPy's operator has short cuts that its ufunc lacks.

    square = ufunc_for(np.square) if special == "pow" and not reflected else None

    def general(self: Any, other: Any) -> Any:
        if square and type(other) is int and other == 2 and type(self) is ndarray:
            return square(self)  # NumPy's operator does, which shows in the dtype for bool.
        if type(self) is Scalar and isinstance(other, list | tuple | str | bytes) and special == "mul":
            return other * to_numpy(self)[()]  # An integer repeats a sequence.
        if reference and (result := attempt(reference, (other, self) if reflected else (self, other))) is not None:
            return result
        if has_own_operators(other):
            plain = getattr(operator, f"__{special}__", divmod)
            return call_numpy(plain, (other, self) if reflected else (self, other), {})
        return function._plain(other, self) if reflected else function._plain(self, other)

    def product(self: Any, other: Any) -> Any:
        if type(self) is not ndarray or type(other) is not ndarray:
            return general(self, other)
        if (heavy := products.heavy_product(self, other)) is not None:
            return heavy
        if (light := light_product(np.matmul, (self, other), {})) is not None:
            return light
        try:
            return products.matmul(self, other)
        except NeedsHost:
            return call_numpy(np.matmul, (self, other), {})

    if special == "matmul" and not reflected:
        return product
    return binary(OPS[name], general, reflected, reference) if name in OPS else general


def _array_ufunc(self: Lazy, function: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    if method == "__call__":
        return ufunc_for(function)(*inputs, **options)
    return getattr(ufunc_for(function), method)(*inputs, **options)


def _reading(name: str) -> Callable[..., Any]:
    """A method that gives Python values, so that reading is its purpose and no fallback."""

    def method(self: Lazy, *args: Any, **options: Any) -> Any:
        host = to_numpy(self)
        return getattr(host[()] if type(self) is Scalar else host, name)(*args, **options)

    return method


def _shown(self: Lazy) -> Any:
    return to_numpy(untracked(self))


def _from_a_topic(name: str, real: Any) -> Callable[..., Any]:
    @functools.wraps(real)
    def first_call(self: Lazy, *args: Any, **options: Any) -> Any:
        method = registry.member(f"ndarray.{name}") or host_function(real)
        setattr(Lazy, name, method)
        return method(self, *args, **options)

    return first_call


def _index(self: Lazy) -> int:
    if type(self) is ndarray and sys._getframe(1).f_code in direct_indexers:
        raise KeyHoldsArray  # As an integer it would select a view, where a 0-d array selects a copy.
    if self.ndim or self.dtype.kind not in "iu":
        raise ArgumentTypeError("only integer scalar arrays can be converted to a scalar index")
    return int(to_numpy(self))


def _truth(self: Lazy) -> bool:
    if self.size != 1:
        which = "with more than one element" if self.size else "that is empty"
        raise ArgumentError(f"The truth value of an array {which} is ambiguous. Use a.any() or a.all()")
    return bool(to_numpy(untracked(self)))


def _iterate(self: Lazy) -> Iterator[Any]:
    if not self.ndim:
        raise ArgumentTypeError("iteration over a 0-d array")
    return (self[place] for place in range(len(self))) if self.ndim > 1 else _elements(self)


def _elements(array: Lazy) -> Iterator[Any]:
    """Read once, and again only if the loop writes to the array."""
    data = values = None
    if is_tracked(array):
        yield from (array[place] for place in range(len(array)))
        return
    for place in range(len(array)):
        if (host := on_host(array)) is not None:
            yield host[place]
            continue
        current = array._storage.data
        if type(array._storage) is Shared:  # Another library may write at any time.
            yield to_numpy(array[place, ...])[()]
            continue
        if values is None or current is not data:
            values, data = to_numpy(array), array._storage.data
        yield values[place]


def _spread(function: Callable[..., Any]) -> Callable[..., Any]:
    """For methods that take a tuple or its items."""
    return lambda self, *items, **options: function(self, items[0] if len(items) == 1 else items or None, **options)


def _view(self: Lazy, dtype: Any = None) -> Any:
    if isinstance(dtype, type) and issubclass(dtype, np.ndarray):
        raise NeedsHost
    result = viewed(self, self._view) if dtype is None else shapes.reinterpreted(self, dtype)
    return result[()] if type(self) is Scalar else result


def _copy(self: Lazy, order: Any = "C") -> Any:
    if type(self) is Scalar:
        return self
    copy = copy_of(self) if order == "C" else None
    return creation.array(self, order=order) if copy is None else copy


def _delete(self: Lazy, key: Any) -> None:
    raise ArgumentError("cannot delete array elements")


def _single(value: Any) -> Any:
    if value.ndim if isinstance(value, Lazy) else np.ndim(value):
        raise ArgumentError("setting an array element with a sequence.")
    return value


def _resize(self: Lazy, *shape: Any, refcheck: bool = True) -> None:
    if self._base is not None:
        raise ArgumentError("cannot resize this array: it does not own its data")
    if type(self._storage) is Shared and self._storage.pin.is_held():
        raise ArgumentError("cannot resize an array that another library holds")
    host = to_numpy(self).copy("K")
    host.resize(*shape, refcheck=False)
    resized = creation.array(host)
    self._storage, self._view = resized._storage, resized._view


def _members() -> dict[str, Any]:
    members: dict[str, Any] = {
        "__getitem__": subscripts.getitem,
        "__setitem__": subscripts.setitem,
        "__array_ufunc__": _array_ufunc,
        "__array_namespace__": _standard.namespace,
        "__index__": _index,
        "item": flat.item,
        "__bool__": _truth,
        "__copy__": lambda self: _copy(self, "K"),
        "__deepcopy__": lambda self, memo: _copy(self, "K"),
        "T": property(lambda self: self if type(self) is Scalar else shapes.reversed_axes(self)),
        "mT": property(shapes.FUNCTIONS["matrix_transpose"]),
        "real": property(ufuncs.real, lambda self, value: assign(ufuncs.real(self), value)),
        "imag": property(ufuncs.imag, lambda self, value: assign(ufuncs.imag(self), value)),
        "flat": property(flat.Flat, lambda self, value: flat.Flat(self).__setitem__(slice(None), value)),
        "device": property(_devices.device_of),
        "to_device": _devices.to_device,
        "astype": device(np.ndarray.astype, short=True)(creation.cast),
        "view": device(np.ndarray.view)(_view),
        "copy": chained(_copy),
        "resize": _resize,
        "fill": lambda self, value: assign(self, _single(value)),
        "flatten": lambda self, order="C": shapes.ravel(self, order).copy(),
        "reshape": lambda self, *shape, **options: shapes.reshape(
            self, shape[0] if len(shape) == 1 else shape, **options
        ),
        "transpose": _spread(shapes.FUNCTIONS["transpose"]),
        "conj": lambda self: ufunc_for(np.conjugate)(self) if self.dtype.kind == "c" else self,
        "ravel": shapes.ravel,
        "clip": ufuncs.clip,
        "round": ufuncs.round,
        "dot": products.dot,
        "take": selection.take,
    }
    members["conjugate"] = members["conj"]
    members |= {name: shapes.FUNCTIONS[name] for name in ("swapaxes", "squeeze", "diagonal")}
    members |= {name: getattr(reductions, name) for name in reductions.__all__ if hasattr(np.ndarray, name)}
    for name in ("__int__", "__float__", "__complex__", "tolist", "tobytes", "tofile", "dump", "dumps"):
        members[name] = _reading(name)
    members["__complex__"] = lambda self: complex(to_numpy(self))
    for special, name in _UNARY.items():
        members[f"__{special}__"] = unary(OPS[name], ufunc_for(getattr(np, name))._plain)
    for special, name in (_ARITHMETIC | _COMPARISONS).items():
        members[f"__{special}__"] = _operator(special, name)
        if special in _ARITHMETIC:
            members[f"__r{special}__"] = _operator(special, name, reflected=True)
    for name, member in vars(np.ndarray).items():
        if not name.startswith("_") and callable(member) and name not in members and not hasattr(Lazy, name):
            members[name] = _from_a_topic(name, member)
    return members


def install() -> None:
    for name, member in _members().items():
        setattr(Lazy, name, member)
    of_arrays: dict[str, Any] = {
        "__iter__": _iterate,
        "to_numpy": to_numpy,  # Matplotlib takes an object without it for a list of rows.
        "__delitem__": _delete,
        "__contains__": lambda self, value: bool(reductions.any(self == value)),
        "__reduce__": lambda self: to_numpy(self).__reduce__(),  # It opens as a real array, with or without fuseline.
        "__reduce_ex__": _reading("__reduce_ex__"),
        "__repr__": lambda self: _printing.as_repr(untracked(self)),
        "__str__": lambda self: _printing.as_str(untracked(self)),
        "__format__": lambda self, spec: format(_shown(self), spec) if spec or not self.ndim else str(self),
        "__sizeof__": lambda self: object.__sizeof__(self) + self.nbytes * (self._base is None),
        "__array_function__": _array_function.array_function,
        "__dlpack__": exports.dlpack,
        "__dlpack_device__": exports.dlpack_device,
        "__cuda_array_interface__": property(exports.cuda_array_interface),
    }
    for special, name in _ARITHMETIC.items():
        if special != "divmod":
            of_arrays[f"__i{special}__"] = in_place(ufunc_for(getattr(np, name)), getattr(operator, f"__i{special}__"))
    of_scalars: dict[str, Any] = {
        name: _reading(name) for name in ("__round__", "is_integer", "as_integer_ratio", "hex")
    }
    of_scalars |= {f"__{f.__name__}__": lambda self, f=f: f(self.item()) for f in (math.floor, math.ceil, math.trunc)}
    of_scalars |= {"__reduce_ex__": _reading("__reduce_ex__"), "__iter__": None}
    of_scalars |= {"__repr__": lambda self: repr(_shown(self)[()]), "__str__": lambda self: str(_shown(self)[()])}
    of_scalars["__format__"] = lambda self, spec: format(_shown(self)[()], spec)
    for cls, members in ((ndarray, of_arrays), (Scalar, of_scalars)):
        for name, member in members.items():
            setattr(cls, name, member)
