"""Make one draw: a large one as a recorded operation, and a small one by NumPy.

A generator's whole state is NumPy's bit generator, and `exact` has kernels for NumPy's stream. In our own stream, a
large draw takes a key from it, and its elements are a function of that key and their positions. Which way such a draw
goes depends on its size alone, and never on a device or a threshold, so a seed gives one stream everywhere. A function
here raises NeedsHost only before it has drawn.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, NeedsHost, adopt, as_array, ndarray, on_host, supported, wrap
from fuseline.arrays.containers import mapped, ours_in
from fuseline.arrays.direct import opened, own
from fuseline.arrays.kinds import OURS
from fuseline.arrays.symbolic import TracedFloat, pinned
from fuseline.arrays.writing import assign, record_map
from fuseline.config import get_config
from fuseline.errors import ArgumentError
from fuseline.graph.ir.signature import Arg, Kind
from fuseline.graph.ir.view import Shape, View, dense_strides
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import FLOAT32, FLOAT64, DType
from fuseline.graph.ops.scalar import F32, F64, U32, Expr, Type, register_type
from fuseline.graph.ops.table import Op
from fuseline.numpy.core.bounds import bounded
from fuseline.numpy.dispatch.fallback import call_numpy
from fuseline.numpy.dispatch.redraws import recording
from fuseline.numpy.primitives.launching import owning
from fuseline.numpy.random._bits import KEY_WORDS, Bits, random_op
from fuseline.numpy.random._forms import DISTRIBUTIONS, LEGACY_UNIFORM, UNIFORM_COST, Distribution
from fuseline.numpy.random.exact import batches, tries
from fuseline.numpy.random.exact.tries import Method
from fuseline.runtime.log import recorder
from fuseline.runtime.memory import placement

LARGE = 16_384  # It is a part of the stream's definition. On a CPU, NumPy drew fewer in under half our time.
GLOBAL: Any = np.random.mtrand._rand  # behind the legacy functions, ours and NumPy's alike
_C_LONG = np.dtype("long")  # 32 bits on Windows
_UINT32 = np.dtype(np.uint32)
LEFT = object()
# NumPy's own value is the first parameter, if there are two, plus the last times the standard distribution's.
_SCALED = frozenset(("normal", "exponential", "laplace", "logistic", "gumbel", "rayleigh", "uniform"))


def _key(generator: Any) -> list[int]:
    """Some bit generators give only 32 bits at a time."""
    real = np.random.RandomState if isinstance(generator, np.random.RandomState) else np.random.Generator
    return [word & 0xFFFFFFFF for word in real._bit_generator.__get__(generator).random_raw(KEY_WORDS).tolist()]  # type: ignore[union-attr]


def _raise_if(bad: Callable[..., Any], *values: float) -> float:
    if bad(*values):
        raise ArithmeticError  # A replay gives way to the function's own Python, in which NumPy refuses the value.
    return 0.0


def directly(method: Any, generator: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """NumPy's result, or LEFT unless all our arrays among the arguments are small and on the host."""
    threshold, writes = get_config().min_gpu_elements, method.__name__ == "shuffle"
    if options.get("out") is not None:
        return LEFT
    args, options = list(args), dict(options)
    places: Any
    for places, keys in ((args, range(len(args))), (options, options)):
        for key in keys:
            if type(value := places[key]) in OURS:
                places[key] = opened(value, writes) if value.size < threshold else None
                if places[key] is None or (writes and not value._writeable):
                    return LEFT
    result = method(generator, *args, **options)
    if not supported(result):
        return result
    return own(result) if result.size < threshold else _placed(adopt(result))


def _placed(array: Any) -> Any:
    placement.settle(array._storage, array.size)
    return array


class Draw:
    """One call of a generator's method."""

    def __init__(self, generator: Any, name: str) -> None:
        self.generator, self.name, self.legacy = generator, name, isinstance(generator, np.random.RandomState)
        self.integer = _C_LONG if self.legacy else dtypes.INT64  # the dtype of whole numbers, unless one is given
        self._trace, self._faults = recording(), list[tuple[Lazy, str]]()

    def is_large(self, count: int) -> bool:
        return count >= LARGE and get_config().random_stream == "fuseline"

    def _note(self, draw: Callable[[Any], Sequence[Any]], values: Sequence[Any]) -> Sequence[int]:
        assert self._trace is not None
        if self.generator is GLOBAL:
            return self._trace.note(None, lambda _: draw(GLOBAL), values)
        return self._trace.note(self.generator, draw, values)

    def by_numpy(self, name: str, /, *args: Any, **options: Any) -> Any:
        """The result of NumPy's own method, with our arrays in place of its own."""
        method = getattr(np.random.RandomState if self.legacy else np.random.Generator, name)
        writes = name == "shuffle" or options.get("out") is not None
        if self._trace is None and (result := directly(method, self.generator, args, options)) is not LEFT:
            return result
        if self._trace is None or writes or next(ours_in([*args, *options.values()]), None) is not None:
            return call_numpy(method.__get__(self.generator), args, options, fallback=False)
        args, options = mapped(args, pinned), mapped(options, pinned)
        value = method(self.generator, *args, **options)
        return self._traced(value, partial(_again, method, *copy.deepcopy((args, options))))

    def _traced(self, value: Any, draw: Callable[[Any], Sequence[Any]]) -> Any:
        trace = self._trace
        assert trace is not None
        if type(value) is float:
            trace.has_floats = True
            return TracedFloat(trace.tape, value, self._note(draw, [value])[0])
        if value is None:
            self._note(draw, [value])
            return None
        if not isinstance(value, np.ndarray | np.generic) or not supported(host := np.asarray(value, order="C")):
            trace.refuse(f"it draws a Python {type(value).__name__} with {self.name}")
            return value
        (cell,), array = self._note(draw, [host]), adopt(host)
        if host.size:
            trace.arrays[trace.constants[-1].slot] = cell
        return wrap(array._storage, array._view, scalar=isinstance(value, np.generic))

    def exactly(self, method: Callable[[bool], Method], shape: Shape, name: str, *args: Any, **options: Any) -> Any:
        """The numbers that NumPy's method of this name would draw. `method` takes whether the device is a GPU."""
        if self._trace is not None or (count := math.prod(shape)) < LARGE:
            raise NeedsHost
        target = batches.target_for(self.generator, count)
        real = partial(getattr(np.random.RandomState if self.legacy else np.random.Generator, name), self.generator)
        flat = batches.drawn(
            self.generator, method(target.simt), count, target, lambda n: real(*args, size=n, **options)
        )
        return owning(flat, View.dense(shape, flat.dtype))

    def standard(self, name: str, shape: Shape, dtype: DType = FLOAT64) -> Any:
        """NumPy's own uniform or normal numbers."""
        options = {} if self.legacy else {"dtype": dtype}
        if name in ("random", "uniform"):
            return self.exactly(lambda simt: tries.uniform(dtype), shape, "random", **options)
        if name not in ("standard_normal", "normal"):
            raise NeedsHost
        return self.exactly(
            tries.polar if self.legacy else partial(tries.normal, dtype), shape, "standard_normal", **options
        )

    def by_kernel(self, op: Op, shape: Shape, dtype: DType, operands: Sequence[Any] = (), loop: DType = FLOAT64) -> Any:
        """`loop` is the dtype in which the operation takes its operands."""
        recorder.require_room(f"{dtype}{list(shape)}", (count := math.prod(shape)) * dtype.itemsize)
        counter, key = _UINT32 if count <= 1 << 32 else dtypes.UINT64, _key(self.generator)
        position = Arg(Kind.POSITION, View.of(0, shape, dense_strides(shape), counter))
        operands = [x.placeholder() if type(x) is TracedFloat else x for x in operands]
        loops = (*[_UINT32] * KEY_WORDS, counter, *[loop] * len(operands))
        result = record_map(op, [*key, position, *operands], loops, shape, dtype, tuple(range(len(shape))))
        if self._trace is not None:
            self._trace.keys[result._storage.slot] = self._note(_key, key)
        return result

    def require(self, bad: Callable[..., Any], values: Sequence[Any], what: str = "a parameter") -> None:
        """Leave it to NumPy to refuse values that are known now. `checked` tests the others."""
        known = [on_host(x) if isinstance(x, Lazy) else x.concrete if type(x) is TracedFloat else x for x in values]
        if any(x is None for x in known):
            self._faults.append((as_array(xp.any(bad(*values))), what))
            return
        with np.errstate(all="ignore"):
            if (found := bad(*known)) is not False and np.any(found):
                raise NeedsHost
        if self._trace is not None and TracedFloat in map(type, values):
            self._trace.tape.apply(partial(_raise_if, bad), *values)

    def checked(self, result: Any) -> Any:
        while self._faults:
            error_flag, what = self._faults.pop(0)
            handler = partial(_fault, f"{self.name} was given {what} that NumPy refuses")
            recorder.watch(error_flag._storage, handler, result._storage if isinstance(result, Lazy) else None)
        return result


def _fault(message: str, bad: bool, line: object) -> Exception | None:
    return ArgumentError(f"{message} ({line})") if bad else None


def _again(method: Any, args: Sequence[Any], options: Mapping[str, Any], generator: Any) -> Sequence[Any]:
    value = method(generator, *args, **options)
    return [np.asarray(value, order="C") if isinstance(value, np.ndarray | np.generic) else value]


def shape_of(size: Any, *parameters: Any) -> Shape:
    """Of the result. NumPy is left to say what is wrong with a size."""
    shapes = [x.shape for x in parameters if isinstance(x, Lazy)]
    try:
        shape: Shape = np.broadcast_shapes(*shapes) if size is None else np.empty(size, "V0").shape
        if size is not None and shapes and np.broadcast_shapes(shape, *shapes) != shape:
            raise NeedsHost
    except (TypeError, ValueError):
        raise NeedsHost from None
    if math.prod(shape) >= 1 << 52:
        raise NeedsHost
    return shape


def _parameter(value: Any, kinds: str = "biuf") -> Any:
    """A Python number, or one of our arrays."""
    if type(value) is int or (type(value) in (float, TracedFloat) and "f" in kinds):
        return value
    try:
        array: Any = np.asarray(value) if issubclass(type(value), np.generic) else as_array(value)
    except ValueError:
        raise NeedsHost from None
    if dtypes.kind(array.dtype) not in kinds or array.itemsize > 8:
        raise NeedsHost
    return array if isinstance(array, Lazy) else array.item()


def _float(value: Any) -> Any:
    if isinstance(value, Lazy | np.ndarray):
        return value.astype(FLOAT64) if value.dtype != FLOAT64 else value
    return value if type(value) is TracedFloat else float(value)


def _in_float64(bad: Callable[..., Any], *values: Any) -> Any:
    return bad(*map(_float, values))


def from_distribution(draw: Draw, size: Any = None, *, name: str = "", **given: Any) -> Any:
    name = name or draw.name
    row = LEGACY_UNIFORM if draw.legacy and name == "uniform" else DISTRIBUTIONS[name]
    if row.dtype == dtypes.INT64 != draw.integer:  # NumPy then has narrower limits for the parameters too.
        raise NeedsHost
    raw = row.defaults | given
    waits = any(type(x) is TracedFloat or (isinstance(x, Lazy) and on_host(x) is None) for x in given.values())
    values = [_parameter(x, "biu" if parameter == "n" else "biuf") for parameter, x in raw.items()]
    shape = shape_of(size, *values)
    large = draw.is_large(math.prod(shape))
    # NumPy's scalar is a Python float, whose type a lazy one would not have.
    waits = waits and name in _SCALED and bool(shape or not any(isinstance(x, Lazy) for x in values))
    if not (large or waits or (name in ("uniform", "normal") and math.prod(shape) >= LARGE)):
        raise NeedsHost
    if row.bad is not None:
        draw.require(partial(_in_float64, row.bad), values)
    values = [_float(x) for x in values]
    if not large:
        try:
            unit = draw.standard(name, shape)
        except NeedsHost:
            if not waits:
                raise
            unit = draw.by_numpy(name, size=shape or size)
        unit = unit * (values[1] - values[0] if name == "uniform" else values[-1])
        return values[0] + unit if len(values) == 2 else unit
    if row.shortcut is not None and all(type(x) is float for x in values):
        row = row.shortcut(*values) or row
    return draw.by_kernel(row.op, shape, row.dtype, values)


def _shape_to_fill(draw: Draw, size: Any, dtype: Any, out: Any, *parameters: Any) -> tuple[Shape, DType]:
    dtype = np.dtype(dtype)
    if dtype not in (FLOAT32, FLOAT64):
        raise NeedsHost
    if out is None:
        return shape_of(size, *parameters), dtype
    fits = type(out) is ndarray and out.dtype == dtype and out._writeable and out._view.contiguous
    if not fits or (size is not None and shape_of(size) != out.shape):
        raise NeedsHost
    return shape_of(out.shape, *parameters), dtype


def _delivered(draw: Draw, result: Any, out: Any) -> Any:
    if out is None:
        return result
    assign(out, draw.checked(result))
    return out


def _of_type(method: Callable[[Bits, Type], Expr], type: Type) -> Callable[[Bits], Expr]:
    def form(bits: Bits) -> Expr:
        return method(bits, type)

    form.__name__ = method.__name__
    return form


def _standard(name: str, method: Callable[[Bits, Type], Expr], cost: int) -> Callable[..., Any]:
    ops = {type.dtype: Distribution(_of_type(method, type), cost=cost).op for type in (F32, F64)}

    def standard(draw: Draw, size: Any = None, dtype: Any = FLOAT64, out: Any = None, **others: Any) -> Any:
        shape, dtype = _shape_to_fill(draw, size, dtype, out)
        if draw.is_large(math.prod(shape)) and others.get("method", "zig") in ("zig", "inv"):
            return _delivered(draw, draw.by_kernel(ops[dtype], shape, dtype), out)
        try:
            return _delivered(draw, draw.standard(name, shape, dtype), out)
        except NeedsHost:
            if out is None:
                raise
        return _delivered(draw, draw.by_numpy(name, shape, dtype, **others), out)

    return standard


random = _standard("random", Bits.uniform, UNIFORM_COST)
standard_normal = _standard("standard_normal", Bits.normal, DISTRIBUTIONS["normal"].cost)
standard_exponential = _standard("standard_exponential", Bits.exponential, DISTRIBUTIONS["exponential"].cost)


def standard_gamma(draw: Draw, shape: Any, size: Any = None, dtype: Any = FLOAT64, out: Any = None) -> Any:
    size, dtype = _shape_to_fill(draw, size, dtype, out, value := _parameter(shape))
    return _delivered(draw, xp.asarray(from_distribution(draw, size, name="gamma", shape=value), dtype), out)


def _below(bits: Bits, count: Expr) -> Expr:
    return bits.below(count)


def integers(draw: Draw, low: Any, high: Any = None, size: Any = None, dtype: Any = int, endpoint: Any = False) -> Any:
    dtype = draw.integer if dtype is int else np.dtype(dtype)
    bounds = map(pinned, (0, low) if high is None else (low, high))
    low, high = (_parameter(int(x) if type(x) is float and math.isfinite(x) else x, "iu") for x in bounds)
    shape, extra = shape_of(size, low, high), int(bool(endpoint))
    if dtype.kind not in "biu" or not dtype.isnative or math.prod(shape) < LARGE:
        raise NeedsHost
    is_exact = not draw.is_large(math.prod(shape))
    if is_exact and not (type(low) is int is type(high) and high + extra - low > 1):
        raise NeedsHost
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    draw.require(
        lambda a, b: (a < least) | (b > most + 1 - extra) | (a > b if extra else a >= b), [low, high], "bounds"
    )
    if is_exact:
        method, name = (
            tries.integers(low, high + extra - low, dtype, draw.legacy),
            "randint" if draw.legacy else "integers",
        )
        return bounded(
            draw.exactly(lambda simt: method, shape, name, low, high + extra, dtype=dtype), low, high - 1 + extra
        )

    def wrapped(x: Any, type: DType) -> Any:
        return xp.asarray(x, type) if isinstance(x, Lazy) else x % (1 << 8 * type.itemsize)

    word = _UINT32 if dtype.itemsize <= 4 else dtypes.UINT64
    if isinstance(low, Lazy) or isinstance(high, Lazy):
        count, narrowest = wrapped(high, word) - wrapped(low, word) + extra, word
    else:
        narrowest = _UINT32 if high - low + extra <= 1 << 32 else word
        count = wrapped(high - low + extra, narrowest)
    cost = UNIFORM_COST * (1 if register_type(narrowest) == U32 else 3)
    offsets = draw.by_kernel(random_op(_below, cost, False), shape, narrowest, [count], narrowest)
    drawn = xp.asarray(xp.asarray(offsets, word) + wrapped(low, word), dtype)
    return drawn if isinstance(low, Lazy) or isinstance(high, Lazy) else bounded(drawn, low, high - 1 + extra)
