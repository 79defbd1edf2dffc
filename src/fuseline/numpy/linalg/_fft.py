"""`numpy.fft`. A device's library takes up to three axes at once, and NumPy takes one at a time."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fuseline import numpy as xp
from fuseline.arrays.array import NeedsHost, as_array
from fuseline.arrays.batchable import batchable
from fuseline.arrays.direct import own
from fuseline.arrays.kinds import NUMBERS
from fuseline.arrays.tracking import is_tracked, with_gradient
from fuseline.arrays.writing import assign, blank, copied, deliver, warn
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.errors import ArgumentError
from fuseline.graph.ir.orders import copy_order, iteration_order
from fuseline.graph.ir.view import Shape
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.numpy.core.composing import along, declare, sizeable
from fuseline.numpy.core.creation import positions
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.core.outputs import require_plain
from fuseline.numpy.dispatch.fallback import device, leave_small_work
from fuseline.numpy.dispatch.sizing import library_call, library_sizing, numpy_is_quicker
from fuseline.numpy.linalg import _routines
from fuseline.numpy.primitives.launching import seen_as

SUBMODULE = "fft"

_SWAPPED = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}
_INVERSES = {"fft": "ifft", "ifft": "fft", "rfft": "irfft", "irfft": "rfft"}
_MOST_AXES = 3


class _Pass(NamedTuple):
    name: str  # fft, ifft, rfft or irfft
    axis: int
    n: int

    def shape(self, shape: Shape) -> Shape:
        return _with(shape, self.axis, self.n // 2 + 1 if self.name == "rfft" else self.n)

    def dtype(self, dtype: DType) -> DType:
        complex = dtypes.COMPLEX64 if dtype.char in "fF" else dtypes.COMPLEX128
        return dtypes.component(complex) if self.name == "irfft" else complex


def _with(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _along(axis: int, part: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, part)


def _resized(array: Any, axis: int, extent: int) -> Any:
    if extent <= array.shape[axis]:
        return array[_along(axis, slice(extent))]
    return xp.pad(array, [(0, (extent - have) * (other == axis)) for other, have in enumerate(array.shape)])


def _library_call(array: Any, group: Sequence[_Pass], temporary: bool) -> Any:
    """Passes on different axes, unscaled. One from real numbers comes first.

    One to real numbers is alone, and clobbers its source, which is therefore a copy unless the array is `temporary`.
    """
    first, dtype = group[0], group[0].dtype(array.dtype)
    taken = dtypes.component(dtype) if first.name == "rfft" else np.result_type(dtype, 1j)
    for each in group:
        array = _resized(array, each.axis, each.n // 2 + 1 if each.name == "irfft" else each.n)
    if first.n == 1:
        return copied(array.real if first.name == "irfft" else array, dtype)
    halved, order = first.name in ("rfft", "irfft"), array._view.memory_order()
    axes = sorted((each.axis for each in group), key=lambda axis: (halved and axis == first.axis, order.index(axis)))
    others, shape = [axis for axis in order if axis not in axes], _with(array.shape, first.axis, first.n)
    interleaved = not halved and array._view.transposed((*axes, *others)).contiguous
    order, batch = (*axes, *others) if interleaved else (*others, *axes), math.prod(shape[axis] for axis in others)
    direct = array._view.transposed(order).contiguous and array._view.offset * array.itemsize % 16 == 0
    direct = direct and array.dtype == taken and (temporary or first.name != "irfft")
    source = array if direct else copied(array, taken, order)
    if first.name == "irfft":  # NumPy ignores the imaginary parts of these bins, and a library need not.
        real_bins = _along(first.axis, slice(1) if first.n % 2 else slice(None, None, first.n // 2))
        assign(source[real_bins].imag, 0)
    result = blank([source], first.shape(shape), dtype, order)
    outer, inner = (1, batch) if interleaved else (batch, 1)
    operands = [seen_as(side, (outer, *(side.shape[axis] for axis in axes), inner)) for side in (source, result)]
    reads = int(first.name != "irfft")
    _routines.on_device("fourier", operands[:reads], operands[reads:], inverse=first.name.startswith("i"))
    return result


def _joins(group: Sequence[_Pass], new: _Pass) -> bool:
    apart = all(each.axis != new.axis and each.n > 1 for each in group)
    return apart and len(group) < _MOST_AXES and new.name != "irfft" and new.n > 1


def _by_library(array: Any, passes: Sequence[_Pass], norm: Any) -> Any:
    groups, order = [[passes[0]]], copy_order(array._view)
    for each in passes[1:]:
        if _joins(groups[-1], each):
            groups[-1].append(each)
        else:
            groups.append([each])
    for group in groups:
        array = _library_call(array, group, group is not groups[0])
    points, norm = math.prod(each.n for each in passes), _SWAPPED[norm] if passes[0].name.startswith("i") else norm
    if norm in ("forward", "ortho"):
        array = array * (1 / (points if norm == "forward" else math.sqrt(points)))
    return laid_out(array, order)


def _bins_in_each(spectrum: Any, halved: _Pass) -> Any:
    """For how many bins of the whole spectrum each one of the half stands."""
    bins = positions((spectrum.shape[halved.axis],), (1,))
    counts = 2 - ((bins == 0) | (bins * 2 == halved.n)).astype(dtypes.component(spectrum.dtype))
    return along(counts, halved.axis, spectrum.ndim)


def _adjoint(g: Any, result: Any, array: Any, passes: Sequence[_Pass], norm: Any) -> tuple[Any, ...]:
    """Of passes on different axes: their inverses, with the scale of the passes themselves."""
    if passes[0].name == "rfft":
        g = g / _bins_in_each(g, passes[0])
    g = _transformed(as_array(g), [each._replace(name=_INVERSES[each.name]) for each in passes[::-1]], _SWAPPED[norm])
    if passes[-1].name == "irfft":
        g = g * _bins_in_each(g, passes[-1])
    for each in passes:
        g = _resized(g, each.axis, array.shape[each.axis])
    return g, None, None


def _of_a_batch(transformed: Any, array: Any, passes: Sequence[_Pass], norm: Any) -> Any:
    return transformed(array, [each._replace(axis=each.axis + 1) for each in passes], norm)


@batchable(_of_a_batch)
def _transformed(array: Any, passes: Sequence[_Pass], norm: Any) -> Any:
    if is_tracked(array):
        is_apart = len({each.axis for each in passes}) == len(passes)
        for group in [passes] if is_apart else [[each] for each in passes]:
            array = with_gradient("an FFT", _transformed, _adjoint, (array, group, norm))
        return array
    lack = _routines.NO_LIBRARY
    if _routines.has_library([array]):
        try:
            return _by_library(array, passes, norm)
        except UnsupportedByDevice as why:
            lack = str(why)
    for each in passes:
        result = blank([array], each.shape(array.shape), each.dtype(array.dtype), copy_order(array._view))
        _routines.on_host(f"fft.{each.name}", [array], [result], lack, n=each.n, axis=each.axis, norm=norm)
        array = result
    return array


def _check(array: Any, passes: Sequence[_Pass], norm: Any) -> None:
    shape = array.shape
    for each in passes:
        shape = each.shape(shape)
    leave_small_work(array, result_size=math.prod(shape))
    if array.size == 0 or dtypes.is_half(array.dtype):
        raise NeedsHost
    if norm not in tuple(_SWAPPED):
        raise ArgumentError(f'Invalid norm value {norm}; should be "backward", "ortho" or "forward".')


def _pass(name: str, array: Any, axis: Any, n: Any) -> _Pass:
    if n is None:
        n = 2 * (array.shape[axis] - 1) if name == "irfft" else array.shape[axis]
    if (name == "rfft" and array.dtype.kind == "c") or type(n) is bool:
        raise NeedsHost
    if n < 1:
        raise ArgumentError(f"Invalid number of FFT data points ({n}) specified.")
    return _Pass(name, normalize_axis_index(axis, array.ndim), operator.index(n))


def _size_of_one(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> int:
    return int(a.size if n is None else a.size // a.shape[axis] * n)


def _size_of_several(a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> int:
    return int(a.size if s is None else a.size * math.prod(s) // math.prod(a.shape[-len(s) :]))


def _one_axis(reference: Any, name: str) -> Any:
    hermitian = reference.__name__ != name

    @library_call(reference, work=_size_of_one)
    def function(a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Any:
        require_plain(out)
        array = as_array(a)
        _check(array, passes := [_pass(name, array, axis, n)], norm)
        if hermitian:
            order = iteration_order([array._view], array.shape) if name == "irfft" else copy_order(array._view)
            return deliver(laid_out(_transformed(array.conj(), passes, _SWAPPED[norm]).conj(), order), out, name)
        return deliver(_transformed(array, passes, norm), out, name)

    return function


def _several_axes(reference: Any, name: str, usual_axes: Shape | None) -> Any:
    @library_call(reference, work=_size_of_several)
    def function(a: Any, s: Any = None, axes: Any = usual_axes, norm: Any = None, out: Any = None) -> Any:
        lengths = [] if s is None else list(s)
        require_plain(out)
        if None in lengths or (lengths and out is not None):  # NumPy writes every pass to `out`, whatever its shape.
            raise NeedsHost
        array = as_array(a)
        deprecated = axes is None and s is not None
        axes = list(range(-(array.ndim if s is None else len(lengths)), 0) if axes is None else axes)
        if not axes:
            raise NeedsHost
        if s is not None and len(lengths) != len(axes):
            raise ArgumentError("Shape and axes have different lengths.")
        pairs = zip(axes, lengths or [None] * len(axes), strict=True)
        *firsts, last = [(axis, array.shape[axis] if n == -1 else n) for axis, n in pairs]
        passes = [*(_pass(name.replace("r", ""), array, *pair) for pair in firsts), _pass(name, array, *last)]
        _check(array, passes := passes if name == "irfft" else passes[::-1], norm)
        if deprecated:
            warn("`axes` should not be `None` if `s` is not `None`", DeprecationWarning)
        return deliver(_transformed(array, passes, norm), out, name)

    return function


_NAMES = ("fft", "ifft", "rfft", "irfft")
fft, ifft, rfft, irfft = (_one_axis(getattr(np.fft, name), name) for name in _NAMES)
hfft, ihfft = _one_axis(np.fft.hfft, "irfft"), _one_axis(np.fft.ihfft, "rfft")
fft2, ifft2, rfft2, irfft2 = (_several_axes(getattr(np.fft, f"{name}2"), name, (-2, -1)) for name in _NAMES)
fftn, ifftn, rfftn, irfftn = (_several_axes(getattr(np.fft, f"{name}n"), name, None) for name in _NAMES)


def _frequencies(reference: Any) -> Any:
    @device(reference)
    def function(n: Any, d: Any = 1.0, device: Any = None, *, dtype: Any = None) -> Any:
        if dtype is not None:  # The array API standard has it, and NumPy does not.
            return function(n, d, device).astype(dtype, copy=False)
        if not isinstance(n, int | np.integer):
            raise ArgumentError("n should be an integer")
        if n < 1:
            raise NeedsHost
        count = int(n) if reference is np.fft.fftfreq else int(n) // 2 + 1
        if device is None and type(d) in NUMBERS and numpy_is_quicker((), count, library_sizing()):
            return own(reference(n, d))
        bins = xp.arange(count, device=device)  # type: ignore[call-arg]
        if reference is np.fft.fftfreq:
            bins = xp.where(bins < (count + 1) // 2, bins, bins - count)
        return bins * (1.0 / (n * d))

    declare(function, dtype=None)
    return function


def _shifting(reference: Any, sign: int) -> Any:
    @library_call(reference)
    def function(x: Any, axes: Any = None) -> Any:
        (array,) = sizeable(x)
        axes = range(array.ndim) if axes is None else [axes] if isinstance(axes, int | np.integer) else axes
        return xp.roll(array, [sign * (array.shape[axis] // 2) for axis in axes], tuple(axes))

    return function


fftfreq, rfftfreq = _frequencies(np.fft.fftfreq), _frequencies(np.fft.rfftfreq)
fftshift, ifftshift = _shifting(np.fft.fftshift, 1), _shifting(np.fft.ifftshift, -1)

__all__ = ["fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft"]
__all__ += ["irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn"]
