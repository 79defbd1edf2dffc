"""Record copies, fills and assignments. The other array functions are built on these."""

import sys
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, NeedsHost, adopt, as_array, on_host, to_numpy, viewed, wrap
from fuseline.arrays.costs import reports_float_errors
from fuseline.arrays.direct import opened
from fuseline.arrays.host import is_held_on_a_gpu, lend
from fuseline.arrays.loop_variant import with_scalar_offset, write_at_scalar_offset
from fuseline.arrays.memo import memoise
from fuseline.config import get_config
from fuseline.errors import ArgumentError, OutputCastError
from fuseline.graph.ir import signature
from fuseline.graph.ir.signature import Arg, Signature
from fuseline.graph.ir.view import Shape, View, disjoint
from fuseline.graph.ops.dtypes import FLOAT32, FLOAT64, DType
from fuseline.graph.ops.table import COPY, Op
from fuseline.packages import OUR_PACKAGES
from fuseline.runtime.log import reading, recorder
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.sharing import Shared, host_pin
from fuseline.runtime.memory.storage import Zeros
from fuseline.runtime.stepping import steps

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)  # NumPy may warn or raise beyond it.
_writes: dict[object, Signature] = {}


def warn(message: str, category: type[Warning]) -> None:
    """At the program's own line."""
    frame, level = sys._getframe(), 1
    while OUR_PACKAGES[frame.f_globals.get("__package__")] and frame.f_back:
        frame, level = frame.f_back, level + 1
    log.unrepeatable += 1
    warnings.warn(message, category, stacklevel=level)


def shape_text(shape: Shape) -> str:
    return str(shape).replace(" ", "")


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " ".join(map(shape_text, shapes))
        raise ArgumentError(f"operands could not be broadcast together with shapes {listed}") from None


def kernel_scalar(value: Any, dtype: DType) -> Any:
    """The Python number that assigning the value to an element of this dtype leaves there."""
    cell = np.empty((), dtype)
    cell[()] = value
    return cell.item()


def empty_result(shape: Shape, dtype: DType) -> Any:
    return adopt(np.empty(shape, dtype))


@lru_cache(maxsize=8192)
def _map_signature(
    op: Op, sources: tuple[Any, ...], loop: tuple[DType, ...], shape: Shape, dtype: DType, order: Shape | None
) -> Signature:
    """A source is an array's view, a position, or None for a number."""
    pairs = zip(sources, loop, strict=True)
    args = [Arg.array(source) if type(source) is View else source or Arg.scalar(to) for source, to in pairs]
    return signature.elementwise(op, args, loop, shape, dtype, order)


def record_map(
    op: Op, operands: Sequence[Any], loop: tuple[DType, ...], shape: Shape, dtype: DType, order: Shape | None = None
) -> Any:
    """An operand is an array, a position, or a Python number that its loop dtype holds exactly."""
    if 0 in shape:
        return empty_result(shape, dtype)
    args: list[Any] = []
    storages, scalars = [], []
    for operand in operands:
        if isinstance(operand, Lazy):
            operand = with_scalar_offset(operand) if (operand._its_view or operand._view).loop_variant else operand
            args.append(operand._its_view)
            storages.append(operand._its_storage or operand._storage)
        elif type(operand) is Arg:
            args.append(operand)
        else:
            args.append(None)
            scalars.append(operand)
    found = _map_signature(op, tuple(args), loop, shape, dtype, order)
    return wrap(recorder.record(found, storages, tuple(scalars)), found.result)


def mapped_alone(op: Op, array: Lazy, dtype: DType, order: Shape | None = None) -> Any:
    """`record_map` of one array, in one dtype."""
    view = array._its_view or array._view
    if view.loop_variant or not view.size:
        return record_map(op, [array], (dtype,), view.shape, dtype, order)
    found = _map_signature(op, (view,), (dtype,), view.shape, dtype, order)
    return wrap(recorder.record_usual(found, array._its_storage or array._storage, None, ()), found.result)


def blank(beside: Sequence[Lazy], shape: Shape, dtype: DType, order: Shape | None = None) -> Any:
    """An array with no values yet, on the device of some others. `order` has its axes from slowest to fastest."""
    whole = View.dense(shape if order is None else [shape[axis] for axis in order], dtype)
    storage = recorder.record(signature.blank(whole), [array._storage for array in beside])
    return wrap(storage, whole if order is None else whole.transposed(sorted(range(len(order)), key=order.__getitem__)))


def zeros(shape: Shape, dtype: Any) -> Any:
    """Recorded, however small, so that it can be made on any device."""
    return record_map(COPY, [0], (np.dtype(dtype),), shape, np.dtype(dtype))


def warn_if_imaginary_part_is_lost(source: DType, target: DType) -> None:
    if source.kind == "c" and target.kind not in "cb":
        warn("Casting complex values to real discards the imaginary part", np.exceptions.ComplexWarning)


def copied(array: Lazy, dtype: DType | None = None, order: Shape | None = None, recorded: bool = False) -> Any:
    """A new array, cast to the dtype, with its axes laid out in this order, or else as the array's are."""
    dtype = array.dtype if dtype is None else dtype
    if not recorded and array.size < get_config().min_gpu_elements and (host := on_host(array)) is not None:
        if order is None:
            return adopt(host.astype(dtype))
        return adopt(host.transpose(order).astype(dtype, "C").transpose(np.argsort(order)))
    if dtype != array.dtype and not recorded and array.dtype.kind in "fc" and reports_float_errors():
        return copied(adopt(lend(array).astype(dtype)), order=order) if order else adopt(lend(array).astype(dtype))
    warn_if_imaginary_part_is_lost(array.dtype, dtype)
    return mapped_alone(COPY, array, dtype, order)


def in_c_order(array: Lazy) -> Any:
    return copied(array, order=tuple(range(array.ndim)))


def fitted(source: View, shape: Shape) -> View:
    """The source of an assignment, without leading axes of extent 1, broadcast to the region's shape."""
    view = source
    while len(view.shape) > len(shape) and view.shape[0] == 1:
        view = view.transposed(range(1, len(view.shape)))
    pairs = zip(view.shape[::-1], shape[::-1], strict=False)
    if len(view.shape) > len(shape) or any(have not in (1, want) for have, want in pairs):
        shapes = f"from shape {shape_text(source.shape)} into shape {shape_text(shape)}"
        raise ArgumentError(f"could not broadcast input array {shapes}")
    return view.broadcast(shape)


def assignable(value: Any, dtype: DType) -> Any:
    """The right side of an assignment, as one of our arrays or as a number."""
    if isinstance(value, Lazy):
        return value
    if type(value) is float and (dtype is FLOAT64 or (dtype is FLOAT32 and abs(value) < _LARGEST_FLOAT32)):
        return value
    if isinstance(value, int | float | complex | np.generic | str):
        return kernel_scalar(value, dtype)
    if isinstance(value, list | tuple):
        return adopt(np.array(value, dtype))
    try:
        return as_array(value)
    except NeedsHost:
        return adopt(np.array(value, dtype))


def require_writeable(array: Lazy, what: str = "assignment destination") -> None:
    if not array._writeable:
        raise ArgumentError(f"{what} is read-only")


def _memory_to_write(array: Lazy, threshold: int) -> Any:
    if threshold:
        opened(array, writing=True)  # so that the next write is direct
    return reading.writable_host_memory(array._storage, threshold) if threshold else None


def _reads_its_own_writes(region: View, source: View) -> bool:
    """Between overlapping vectors that step the same way at different rates, NumPy copies element by element."""
    if len(region.shape) != 1 or not source.shape or source.strides[-1] == region.strides[0]:
        return False
    return source.strides[-1] * region.strides[0] > 0 and not disjoint(region, source)


def _may_lend(array: Lazy, value: Lazy) -> bool:
    followed = log.tapes or log.followers(array._storage) or log.followers(value._storage)
    return log.tracer is None and not followed and not is_held_on_a_gpu(array)


def _assign_on_host(array: Lazy, value: Any, region: View) -> None:
    """NumPy writes only the region, whereas a plan may write back the rest too, which others may be changing."""
    target = lend(viewed(array, region))
    if isinstance(value, Lazy):
        recorder.evaluate([value._storage])
        value = to_numpy(value) if (host := on_host(value)) is None else host
    target[...] = value


def assign(array: Lazy, value: Any, region: View | None = None) -> None:
    """`array[...] = value`, or the same on another region of the array's storage."""
    region, storage = region or array._view, array._its_storage or array._storage
    if not array._writeable:
        require_writeable(array)
    lazy, threshold = isinstance(value, Lazy), get_config().min_gpu_elements
    heavy = region.size >= threshold and region.size >= steps.limit
    if lazy:
        its_storage, its_view = value._its_storage or value._storage, value._its_view or value._view
        if its_storage is storage and its_view is region:
            return  # the last step of `array[key] += other`
        if its_storage is storage and _reads_its_own_writes(region, its_view) and _may_lend(array, value):
            return _assign_on_host(array, value, region)
    if type(storage) is Shared and log.tracer is None and host_pin(storage) is not None:
        return _assign_on_host(array, value, region)
    if lazy:
        if its_view.dtype is not region.dtype:
            if its_view.dtype.kind in "fc" and reports_float_errors() and _may_lend(array, value):
                return _assign_on_host(array, value, region)
        elif heavy and (found := _writes.get((region, its_view))):
            recorder.record_usual(found, storage, its_storage, (), True)
            return
    if not heavy and (region.size == 1 or type(storage.data) is not Zeros or not recorder.target([storage]).simt):
        if storage.data is None or storage.slot >= 0 or (lazy and value._storage.data is None):
            steps.add(log.records, threshold)
        with lock:  # Another thread's flush must not move the values meanwhile.
            source = (on_host(value) if (host := opened(value)) is None else host) if lazy else value
            if (source is not None or not lazy) and (memory := _memory_to_write(array, threshold)) is not None:
                region.on(memory)[...] = source
                return
    if lazy and value._view.loop_variant:
        value = with_scalar_offset(value)
    if not lazy:
        value = assignable(value, region.dtype)
        lazy = isinstance(value, Lazy)
    if lazy and value._view.dtype is not region.dtype:
        warn_if_imaginary_part_is_lost(value.dtype, region.dtype)
    key = (region, value._view if lazy else None)
    found = _writes.get(key)
    if found is None:
        arg = Arg.array(fitted(value._view, region.shape)) if lazy else Arg.scalar(region.dtype)
        if region.size == 0:
            return
        if not region.injective():
            raise ArgumentError("cannot assign to a view in which several indices share one element")
        if region.loop_variant and write_at_scalar_offset(array, region, arg, value):
            return
        found = memoise(_writes, key, signature.write(region, arg))
    recorder.record_usual(found, storage, value._storage if lazy else None, () if lazy else (value,), True)


def deliver(result: Any, out: Any, name: str, casting: Any = "same_kind") -> Any:
    """Give a function's result to its `out=` argument, if there is one."""
    if out is None:
        return result
    if out.dtype.kind == "O":
        raise NeedsHost  # NumPy puts Python's numbers there.
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise OutputCastError(
            f"Cannot cast ufunc {name!r} output from {result.dtype!r} to {out.dtype!r} with casting rule {casting!r}"
        )
    if result.shape != out.shape:
        raise ArgumentError(f"{name} gives shape {shape_text(result.shape)}, but out has shape {shape_text(out.shape)}")
    if isinstance(out, Lazy):
        require_writeable(out, "output array")
    out[...] = result
    return out
