"""Run a NumPy function on the host: for small work, and for whatever has no kernel.

NumPy gets read-only copies. If it refuses them because it wants to write, it gets writeable ones, and what
it changed is written back. A result that views an argument becomes a view of that array.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from fuseline.config import get_config
from fuseline.errors import HostFallbackError, HostFallbackWarning
from fuseline.graph.view import View
from fuseline.numpy._array import Lazy, NeedsHost, Scalar, adopt, ndarray, supported, to_numpy, viewed
from fuseline.numpy._writing import assign
from fuseline.observe.counters import counters
from fuseline.runtime import recorder
from fuseline.runtime.log import OUR_PACKAGES, lock

_Function = TypeVar("_Function", bound=Callable[..., Any])

_warned: set[str] = set()


def _name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    return f"{owner.__name__}.{function.__name__}" if isinstance(owner, np.ufunc) else _plain_name(function)


def _plain_name(function: Any) -> str:
    return str(getattr(function, "__qualname__", None) or function.__name__)


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple):
        for item in value:
            if type(item) not in (float, int):
                yield from _leaves(item)
    else:
        yield value


def _mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([item if type(item) in (float, int) else _mapped(item, convert) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*[_mapped(item, convert) for item in value])
    return convert(value)


def _report(function: Any) -> None:
    name, policy = _name(function), get_config().host_fallback
    message = f"fuseline has no kernel for this call of {name}, so NumPy runs it on the host"
    if policy == "raise":
        raise HostFallbackError(f"{message}, but host_fallback is 'raise'")
    if policy == "warn" and name not in _warned:
        _warned.add(name)
        frame, level = sys._getframe(), 1
        while frame.f_globals.get("__package__") in OUR_PACKAGES and frame.f_back:
            frame, level = frame.f_back, level + 1
        warnings.warn(message, HostFallbackWarning, stacklevel=level)


def _count() -> None:
    with lock:
        counters.host_fallbacks += 1


def small_and_on_host(array: Lazy, threshold: int) -> bool:
    return array._view.size < threshold and recorder.host_memory(array._storage) is not None


class _Images:
    """Host copies of our arrays, with their layouts kept, so that a view of a copy can be traced back."""

    def __init__(self, writeable: bool) -> None:
        self.writeable = writeable
        self.copies: dict[int, tuple[Lazy, NDArray[Any], NDArray[Any]]] = {}  # array, its span, its image
        self.foreign: list[NDArray[Any]] = []

    def image(self, value: Any) -> Any:
        if type(value) is Scalar:
            return to_numpy(value)[()]
        if type(value) is not ndarray:
            if isinstance(value, np.ndarray):
                self.foreign.append(value)
            return np.ndarray if value is ndarray else value
        if id(value) not in self.copies:
            view = value._view
            start, stop = view.span() if view.size else (0, 0)
            # Memory between the view's elements is copied only when there is little of it.
            if stop - start <= 2 * view.footprint + 4096:
                span = recorder.read(value._storage, View.of(start, (stop - start,), (1,), view.dtype))
                image = view.on(span, start).view()
            else:
                span, image = np.empty(0), to_numpy(value)
            image.flags.writeable = value._writeable and self.writeable
            self.copies[id(value)] = value, span, image
        return self.copies[id(value)][2]

    def result(self, value: Any) -> Any:
        if not supported(value):
            return value
        for array, span, image in self.copies.values():
            if value is image:
                return array
            if np.may_share_memory(value, span) or np.may_share_memory(value, image):
                return _traced(value, array, span)
        owner = value
        while isinstance(owner, np.ndarray) and owner.base is not None:
            owner = owner.base
        if not isinstance(owner, np.ndarray) or any(np.may_share_memory(value, other) for other in self.foreign):
            return value  # It views memory that is not ours, and must go on doing so.
        # Several results may be parts of one block, and a storage must have its memory to itself.
        return adopt(value if value.nbytes == owner.nbytes and value.flags.writeable else value.copy("K"))

    def call(self, function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        args, options = _mapped(tuple(args), self.image), {k: _mapped(v, self.image) for k, v in options.items()}
        before = [(array, image, image.tobytes()) for array, _, image in self.copies.values() if image.flags.writeable]
        result = function(*args, **options)
        for array, image, old in before:
            if image.tobytes() != old:
                assign(array, adopt(image.copy()))
        return result


def _traced(result: NDArray[Any], array: Lazy, span: NDArray[Any]) -> Any:
    width = result.itemsize
    offset = result.ctypes.data - span.ctypes.data + array._view.span()[0] * array.itemsize
    if span.size and not any(step % width for step in (offset, *result.strides)):
        view = View.of(offset // width, result.shape, [stride // width for stride in result.strides], result.dtype)
        return viewed(array, view, writeable=view.injective())
    copy = adopt(result.copy())
    copy._writeable = False  # A write could not reach the array that it came from.
    return copy


def call_numpy(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Call a real NumPy function with our arrays among the arguments."""
    threshold = get_config().min_gpu_elements
    ours = [leaf for leaf in _leaves([*args, *options.values()]) if isinstance(leaf, Lazy)]
    moves = not all(type(array) is Scalar or small_and_on_host(array, threshold) for array in ours)
    if moves:
        _report(function)
        _count()
    recorder.evaluate(array._storage for array in ours)
    # `ufunc.at` does not look at the flag.
    images = _Images(writeable=function.__name__ in ("at", "__setitem__") or options.get("out") is not None)
    try:
        result = images.call(function, args, options)
    except ValueError as error:
        if (
            images.writeable
            or not ours
            or not any(word in str(error) for word in ("read-only", "writeable", "writable"))
        ):
            raise
        images = _Images(writeable=True)
        result = images.call(function, args, options)
    if not moves and isinstance(result, np.ndarray) and result.size >= max(threshold, 1):
        _count()
    return _mapped(result, images.result)


def host_function(function: _Function) -> _Function:
    @functools.wraps(function)
    def on_the_host(*args: Any, **options: Any) -> Any:
        return call_numpy(function, args, options)

    return cast(_Function, on_the_host)


def device(reference: Any) -> Callable[[_Function], _Function]:
    """Make a function NumPy's namesake. It may raise NeedsHost, and options that it lacks mean the same."""

    def decorate(function: _Function) -> _Function:
        code = function.__code__
        names = frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        open_ended, most = code.co_flags & 0x08, sys.maxsize if code.co_flags & 0x04 else code.co_argcount

        @functools.wraps(reference, assigned=("__name__", "__qualname__", "__doc__"), updated=())
        def on_the_device(*args: Any, **options: Any) -> Any:
            if len(args) <= most and (not options or open_ended or names.issuperset(options)):
                try:
                    return function(*args, **options)
                except NeedsHost:
                    pass
            return call_numpy(reference, args, options)

        on_the_device.__module__ = "fuseline.numpy"
        return cast(_Function, on_the_device)

    return decorate


def leave_small_work(*arrays: Lazy, result_size: int = 0) -> None:
    """Raise NeedsHost if NumPy would be quicker than a kernel."""
    threshold = get_config().min_gpu_elements
    if result_size < threshold and all(small_and_on_host(array, threshold) for array in arrays):
        raise NeedsHost
