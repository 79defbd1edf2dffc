"""Give arrays and lazy scalars the methods that `arrays/array.py` declares. One with no kernel runs on the host."""

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, NeedsHost, Scalar, ndarray, to_numpy, viewed
from fuseline.arrays.host import is_held_on_a_gpu, is_shared
from fuseline.arrays.kinds import SCALARS
from fuseline.arrays.writing import assign, in_c_order
from fuseline.errors import ArgumentError
from fuseline.numpy import _array_function, _devices, _protocols, _standard
from fuseline.numpy._operators import operators
from fuseline.numpy.core import creation, products, reductions, shapes, ufuncs
from fuseline.numpy.dispatch import registry
from fuseline.numpy.dispatch.fallback import device, host_function
from fuseline.numpy.dispatch.shortcuts import copy_of
from fuseline.numpy.indexing import flat, selection, subscripts


def _from_a_topic(name: str, real: Any) -> Callable[..., Any]:
    @functools.cache
    def found() -> Any:
        return registry.member(f"ndarray.{name}") or host_function(real)

    @functools.wraps(real)
    def from_a_topic(self: Lazy, *args: Any, **options: Any) -> Any:
        return found()(self, *args, **options)

    return from_a_topic


def _spread(function: Callable[..., Any]) -> Callable[..., Any]:
    """For methods that take a tuple or its items."""
    return lambda self, *items, **options: function(self, items[0] if len(items) == 1 else items or None, **options)


def _view(self: Lazy, dtype: Any = ...) -> Any:
    if dtype is ndarray or dtype is np.ndarray:
        dtype = ...
    if isinstance(dtype, type) and issubclass(dtype, np.ndarray):
        raise NeedsHost
    result = viewed(self, self._view) if dtype is ... else shapes.reinterpreted(self, dtype)
    return result[()] if type(self) in SCALARS else result


def _copy(self: Lazy, order: Any = "C") -> Any:
    if type(self) in SCALARS:
        return self
    if order != "C":
        return creation.array(self, order="C" if order is None else order)
    return in_c_order(self) if (copy := copy_of(self)) is None else copy


def _clip(self: Lazy, min: Any = None, max: Any = None, out: Any = None, **options: Any) -> Any:
    return ufuncs.clip(self, min, max, **options) if out is None else ufuncs.clip(self, min, max, out, **options)


def _flatten(self: Lazy, order: Any = "C") -> Any:
    small = copy_of(self, np.ndarray.flatten) if order == "C" else None
    return shapes.ravel(self, order).copy() if small is None else small


def _conjugate(self: Lazy, out: Any = None, /) -> Any:
    if self.dtype.kind == "c":
        return ufuncs.ufunc_for(np.conjugate)(self, out=out)
    if out is None:
        return self
    out[...] = self
    return out


def _delete(self: Lazy, key: Any) -> None:
    raise ArgumentError("cannot delete array elements")


def _single(value: Any) -> Any:
    if value.ndim if isinstance(value, Lazy) else np.ndim(value):
        raise ArgumentError("setting an array element with a sequence.")
    return value


def _set_flags(self: Lazy, write: bool | None = None, align: bool | None = None, uic: bool | None = None) -> None:
    if uic:
        raise ArgumentError("cannot set WRITEBACKIFCOPY flag to True")
    if write is not None:
        self.flags.writeable = write


def _resize(self: Lazy, *shape: Any, refcheck: bool = True) -> None:
    host = to_numpy(self).copy("A")
    host.resize(*shape, refcheck=False)
    if host.size == self.size and self.flags.forc:
        self._view = shapes.reshape(self, host.shape, "A")._view
        return
    if self._base is not None:
        raise ArgumentError("cannot resize this array: it does not own its data")
    if is_shared(self) or is_held_on_a_gpu(self):
        raise ArgumentError("cannot resize an array that another library holds")
    # The search is slow, so it is made only if more than the caller's name and this call refer to the array.
    others = gc.get_referrers(self) if refcheck and sys.getrefcount(self) > _CALLERS_OWN else ()
    if any(type(other) is ndarray and other._base is self for other in others):
        raise ArgumentError("cannot resize an array that is referenced by another array; use the np.resize function")
    resized = creation.array(host)
    self._storage, self._view = resized._storage, resized._view


def _references(self: object) -> int:
    return sys.getrefcount(self)


def _of_a_name() -> int:
    named = object()
    return _references(named)


_CALLERS_OWN = _of_a_name()


def _members() -> dict[str, Any]:
    members: dict[str, Any] = {
        "__getitem__": subscripts.getitem,
        "__setitem__": subscripts.setitem,
        "__delitem__": _delete,
        "__contains__": lambda self, value: bool(reductions.any(self == value)),
        "__array_namespace__": _standard.namespace,
        "__array_function__": _array_function.array_function,
        "__copy__": lambda self: _copy(self, "K"),
        "__deepcopy__": lambda self, memo: _copy(self, "K"),
        "T": property(lambda self: self if type(self) in SCALARS else shapes.reversed_axes(self)),
        "mT": property(shapes.FUNCTIONS["matrix_transpose"]),
        "real": property(ufuncs.real, lambda self, value: assign(ufuncs.real(self), value)),
        "imag": property(ufuncs.imag, lambda self, value: assign(ufuncs.imag(self), value)),
        "flat": property(flat.Flat, lambda self, value: flat.Flat(self).__setitem__(slice(None), value)),
        "device": property(_devices.device_of),
        "to_device": _devices.to_device,
        "item": flat.item,
        "astype": device(np.ndarray.astype, repeats=True, computes=False)(creation.cast),
        "view": device(np.ndarray.view, computes=False)(_view),
        "copy": _copy,
        "resize": _resize,
        "setflags": _set_flags,
        "fill": lambda self, value: assign(self, subscripts.checked_for(self, _single(value))),
        "flatten": _flatten,
        "reshape": lambda self, *shape, **options: shapes.reshape(
            self, shape[0] if len(shape) == 1 else shape, **options
        ),
        "transpose": _spread(shapes.FUNCTIONS["transpose"]),
        "conj": _conjugate,
        "conjugate": _conjugate,
        "ravel": shapes.ravel,
        "clip": _clip,
        "round": ufuncs.round,
        "dot": products.dot,
        "take": selection.take,
    }
    members |= {name: shapes.FUNCTIONS[name] for name in ("swapaxes", "squeeze", "diagonal")}
    members |= {name: getattr(reductions, name) for name in reductions.__all__ if hasattr(np.ndarray, name)}
    members |= operators() | _protocols.OF_BOTH
    for name, member in vars(np.ndarray).items():
        if not name.startswith("_") and callable(member) and name not in members and not hasattr(Lazy, name):
            members[name] = _from_a_topic(name, member)
    return members


def install() -> None:
    members = _members()
    Scalar.members.update(members | _protocols.OF_SCALARS)
    for name, member in (members | _protocols.OF_ARRAYS).items():
        if name != "__buffer__" or hasattr(np.ndarray, name):
            setattr(ndarray, name, member)
