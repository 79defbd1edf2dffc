"""Elementwise functions that are no ufuncs: choices by condition, polynomials, and windows for signals."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, NeedsHost, as_array, checked_dtype, ndarray, on_host, viewed
from fuseline.arrays.writing import assign, fitted
from fuseline.numpy.core import creation
from fuseline.numpy.core.composing import sizeable
from fuseline.numpy.core.elementwise import WEAK
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.dispatch.fallback import device, leave_small_work
from fuseline.numpy.dispatch.sizing import composed


def _masks(conditions: Any) -> list[Any]:
    masks = [as_array(condition) for condition in conditions]
    if not masks or any(mask.dtype != bool for mask in masks):
        raise NeedsHost
    return masks


@composed(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    masks, choices = _masks(condlist), [x if type(x) in WEAK else as_array(x) for x in (*choicelist, default)]
    leave_small_work(*masks, *[x for x in choices if isinstance(x, Lazy)])
    if len(choices) != len(masks) + 1:
        raise NeedsHost
    dtype = checked_dtype(np.result_type(*[getattr(x, "dtype", x) for x in choices]))
    # NumPy casts a Python number as it would an array of it, and only the default may lose its sign.
    if any(type(x) in WEAK and not np.can_cast(np.asarray(x).dtype, dtype, "same_kind") for x in choices[:-1]):
        raise NeedsHost
    *choices, result = (x.astype(dtype) if isinstance(x, Lazy) else np.asarray(x).astype(dtype)[()] for x in choices)
    for mask, choice in zip(masks[::-1], choices[::-1], strict=True):
        result = xp.where(mask, choice, result)
    return laid_out(result)


@device(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **options: Any) -> Any:
    (array,) = sizeable(x)
    if array.ndim == 0 or not isinstance(condlist, list | tuple) or not all(type(c) is ndarray for c in condlist):
        raise NeedsHost
    masks = _masks(condlist)
    if len(funclist) - len(masks) not in (0, 1) or any(mask.shape != array.shape for mask in masks):
        raise NeedsHost
    result = creation.zeros_like(array)
    for mask, piece in zip([*masks, ~sum(masks[1:], masks[0])], funclist, strict=False):
        if not callable(piece):
            result[mask] = piece
        elif (chosen := array[mask]).size:  # A function need not be elementwise, so it sees only its own piece.
            result[mask] = piece(chosen, *args, **options)
    return result


@device(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if type(dst) is not ndarray:
        raise NeedsHost
    leave_small_work(dst, *[x for x in (src, where) if isinstance(x, Lazy)])
    source, cell = src if type(src) in WEAK else as_array(src), np.empty((), dst.dtype)
    np.copyto(cell, np.zeros((), source.dtype) if isinstance(source, Lazy) else source, casting)
    source = source if isinstance(source, Lazy) else cell[()]
    if where is not True:
        (mask,) = _masks([where])
        if mask.ndim > dst.ndim:
            raise NeedsHost
        if isinstance(source, Lazy):
            source = source if source.dtype == dst.dtype else source.astype(dst.dtype)
            source = viewed(source, fitted(source._view, dst.shape))
        source = xp.where(viewed(mask, fitted(mask._view, dst.shape)), source, dst)
    assign(dst, source)


@device(np.sinc)
def sinc(x: Any) -> Any:
    angle = np.pi * sizeable(x)[0]
    angle = xp.where(angle, angle, np.finfo(angle.dtype).eps if angle.dtype.kind == "f" else 1e-20)
    return xp.sin(angle) / angle


@device(np.fix)
def fix(x: Any, out: Any = None) -> Any:
    return xp.trunc(sizeable(x)[0], out=out)


@composed(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    if not isinstance(x, Lazy | np.ndarray):
        raise NeedsHost
    (points,), coefficients = sizeable(x), as_array(p)
    if coefficients.ndim == 0:
        raise NeedsHost
    known, total = on_host(coefficients) if coefficients.ndim == 1 else None, creation.zeros_like(points)
    for place in range(len(coefficients)):
        total = total * points + (coefficients[place, ...] if known is None else known[place])
    return total


@composed(np.vander)
def vander(x: Any, N: Any = None, increasing: Any = False) -> Any:
    array = as_array(x)
    count = array.size if N is None else N
    if array.ndim != 1 or not isinstance(count, int | np.integer) or not 0 < count <= 64:  # a step for each column
        raise NeedsHost
    leave_small_work(array, result_size=array.size * int(count))
    array = array.astype(checked_dtype(np.promote_types(array.dtype, int)))
    powers = [creation.ones_like(array), array][:count]
    while len(powers) < count:
        powers.append(powers[-1] * array)
    return xp.stack(powers if increasing else powers[::-1], axis=1)


def _window(reference: Any, formula: Callable[[Any, int], Any]) -> Any:
    """The formula takes twice the distance from the middle, and the greatest that this is."""

    @device(reference)
    def function(M: Any) -> Any:
        if not isinstance(M, int | np.integer) or M < 2:
            raise NeedsHost
        leave_small_work(result_size=int(M))
        return formula(creation.positions((int(M),), (2,), np.dtype(float)) + (1 - int(M)), int(M) - 1)

    return function


hanning = _window(np.hanning, lambda n, end: 0.5 + 0.5 * xp.cos(np.pi * n / end))
hamming = _window(np.hamming, lambda n, end: 0.54 + 0.46 * xp.cos(np.pi * n / end))
blackman = _window(
    np.blackman, lambda n, end: 0.42 + 0.5 * xp.cos(np.pi * n / end) + 0.08 * xp.cos(2 * np.pi * n / end)
)
bartlett = _window(np.bartlett, lambda n, end: 1 - abs(n) / end)

__all__ = ["bartlett", "blackman", "copyto", "fix", "hamming", "hanning", "piecewise", "polyval", "select", "sinc"]
__all__ += ["vander"]
