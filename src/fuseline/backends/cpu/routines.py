"""Run NumPy's own FFTs and linear algebra on a plan's memory. NumPy releases the GIL, so threads can share a batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.backends.cpu.threads import Helpers
from fuseline.backends.protocol import Launch, Memory
from fuseline.graph.ir.routines import Routine

_SHARED_FROM = 1 << 15  # elements; handing work to a thread costs about as much as transforming a fifth of these
_THREADED_SIDE = 64  # BLAS has threads of its own for larger matrices
_helpers = Helpers()


def _shared_axis(routine: Routine, axis: int | None) -> int | None:
    """An axis of every operand along which the work falls apart."""
    source, *others = routine.views[:-1]
    if max(view.size for view in routine.views) < _SHARED_FROM:
        return None
    if axis is not None:
        apart = [other for other in source.memory_order() if other != axis and source.shape[other] > 1]
        return next((other for other in apart if source.shape[other] >= 8), apart[0] if apart else None)
    stacked = len(source.shape) > 2 and min(source.shape[-2:]) <= _THREADED_SIDE
    alike = all(view.shape[:-2] == source.shape[:-2] for view in others[: routine.reads - 1])
    return max(range(len(source.shape) - 2), key=source.shape.__getitem__) if stacked and alike else None


def _transform(function: Any, reads: int, options: dict[str, Any], arrays: Sequence[NDArray[Any]]) -> None:
    function(arrays[0], **options, out=arrays[1])


def _factor(function: Any, reads: int, options: dict[str, Any], arrays: Sequence[NDArray[Any]]) -> None:
    if (function is np.linalg.lstsq or options.get("compute_uv")) and not np.isfinite(arrays[0]).all():
        raise np.linalg.LinAlgError  # LAPACK refuses NaN, and can loop for ever on an infinity.
    results = function(*arrays[:reads], **options)
    for out, result in zip(arrays[reads:], results if isinstance(results, tuple) else [results], strict=True):
        out[...] = result if result.size else 0  # lstsq leaves its residuals out where they mean nothing


def prepare(routine: Routine, threads: int) -> Launch:
    module, name = routine.name.split(".")
    function, options = getattr(getattr(np, module), name), dict(routine.options)
    run: Callable[..., None] = _transform if module == "fft" else _factor
    axis, keys = _shared_axis(routine, options.get("axis")), list[Any]([...])
    if axis is not None:
        extent = routine.views[0].shape[axis]
        step = math.ceil(extent / threads)
        keys = [(*[slice(None)] * axis, slice(start, start + step)) for start in range(0, extent, step)]

    def launch(buffers: Sequence[Memory], scalars: Sequence[Any], stream: None) -> None:
        *arrays, status = (view.on(memory.host) for view, memory in zip(routine.views, buffers, strict=True))  # type: ignore[arg-type]
        waiting, errors = iter(keys), list[Exception]()

        @np.errstate(all="ignore")
        def share() -> None:
            for key in waiting:
                try:
                    run(function, routine.reads, options, [array[key] for array in arrays])
                except Exception as error:
                    errors.append(error)

        _helpers.run(len(keys) - 1, share)
        status[...] = bool(errors)
        for error in errors:
            if not isinstance(error, np.linalg.LinAlgError):
                raise error

    return launch
