"""Attention as one routine that stores no scores, where the device has it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, viewed, wrap
from fuseline.arrays.loop_variant import with_scalar_offset
from fuseline.arrays.tracking import alias, is_tracked, with_gradient
from fuseline.arrays.writing import blank, copied, zeros
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.graph.ir.routines import ALIGNMENT, FEATURES, MOST_PARTS, Routine
from fuseline.graph.ir.view import View, disjoint
from fuseline.graph.ops import dtypes
from fuseline.nn._dropout import Dropout
from fuseline.nn._shards import elements_before
from fuseline.numpy.linalg._routines import on_device
from fuseline.runtime import routines
from fuseline.runtime.log.records import log

FEW_QUERIES = 4  # They would leave a tile all but idle.
_PART, _GROUPS = 128, 128  # A query's keys are shared out in parts of at least so many, until there are so many groups.
BY_POSITION = (0, 2, 1, 3)  # Heads side by side, so that joining them is a view.


def _is_aligned(view: View) -> bool:
    each = ALIGNMENT // view.dtype.itemsize
    starts = (view.offset, *view.strides[:3])
    return view.strides[3] == 1 and not any(step % each for step in starts) and not view.loop_variant


def _aligned(x: Lazy) -> Any:
    return x if _is_aligned(x._view) else copied(x, order=BY_POSITION, recorded=True)


def _reads(q: Lazy, k: Lazy, v: Lazy, *optional: Any) -> list[Any]:
    return [*map(_aligned, (q, k, v)), *(x for x in optional if x is not None)]


def _forward(q: Lazy, k: Lazy, v: Lazy, bias: Any, start: Any, state: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    reads = _reads(q, k, v, bias, start, state)
    results = blank(reads, q.shape, q.dtype, BY_POSITION), blank(reads, (*q.shape[:3], 2), dtypes.FLOAT32)
    on_device("attention", reads, results, **options)
    return results


def _write_gradients(found: Sequence[Lazy], g: Lazy, out: Lazy, logs: Lazy, *args: Any) -> None:
    reads = [*_reads(*args[:-1]), _aligned(out), logs, _aligned(g)]
    on_device("attention_backward", reads, [blank(reads, out.shape[:3], dtypes.FLOAT32), *found], **args[-1])


def _backward(gradients: Any, results: Any, *args: Any) -> tuple[Any, ...]:
    found = [blank(results, x.shape, x.dtype, BY_POSITION) for x in args[:3]]
    _write_gradients(found, gradients[0], *results, *args)
    return *found, None, None, None, None


def _packed(parts: Sequence[Lazy]) -> Any:
    """All of their storage, if they divide it among them, as a layer's projections do. Otherwise None."""
    storage, views = parts[0]._storage, [x._view for x in parts]
    whole = log.whole(storage)
    divide = (
        all(x._storage is storage for x in parts)
        and all(view.dtype == whole.dtype and _is_aligned(view) and view.injective() for view in views)
        and sum(view.size for view in views) == whole.size
        and all(itertools.starmap(disjoint, itertools.combinations(views, 2)))
    )
    return wrap(storage, whole) if divide else None


def _unpacked(packed: Lazy, views: Sequence[View]) -> list[Any]:
    return [viewed(packed, view) for view in views]


def _packed_forward(packed: Lazy, views: Sequence[View], *rest: Any) -> tuple[Any, Any]:
    return _forward(*_unpacked(packed, views), *rest)


def _packed_backward(gradients: Any, results: Any, packed: Lazy, views: Sequence[View], *rest: Any) -> tuple[Any, ...]:
    """The three gradients go straight to their places in one array."""
    found = blank(results, packed.shape, packed.dtype)
    _write_gradients(_unpacked(found, views), gradients[0], *results, *_unpacked(packed, views), *rest)
    return found, None, None, None, None, None


def _differentiable(*args: Any) -> Any:
    if (packed := _packed(args[:3])) is None:
        return with_gradient("attention", _forward, _backward, args)
    views = tuple(x._view for x in args[:3])
    return with_gradient("attention", _packed_forward, _packed_backward, (packed, views, *args[3:]))


def _decoded(reads: Sequence[Lazy], keys: int, cache: Sequence[Lazy], options: dict[str, Any]) -> Any:
    """`cache` is empty, or has the operands from the tickets on."""
    *rows, width = shape = reads[0].shape
    count = math.prod(rows)
    parts = max(min(-(-keys // _PART), _GROUPS // count, MOST_PARTS), 1)
    out = blank(reads, shape, reads[0].dtype, BY_POSITION)
    partials = blank(reads, (*rows, parts * (width + 2)), dtypes.FLOAT32)
    rest = cache or [zeros((count + 1,), dtypes.INT32) if parts > 1 else blank(reads, (1,), dtypes.INT32)]
    on_device("attention_decoding", reads, [out, partials, *rest], **options, parts=parts, cached=bool(cache))
    return out


def in_four_axes(x: Any, batch: tuple[int, ...], last: tuple[int, ...]) -> Any:
    x = viewed(x, x._view.broadcast((*batch, *last)), writeable=False)
    return x.reshape(-1, batch[-1] if batch else 1, *last)


def _offered(name: str, width: int, *arrays: Lazy) -> bool:
    if any(x.dtype != arrays[0].dtype or not x.size for x in arrays):
        return False
    sample = Routine(name, (View.dense((1, 1, 1, width), arrays[0].dtype),), 1)
    return routines.backend_of([x._storage for x in arrays]).source_of(sample) is not None


def as_bias(mask: Any, dtype: Any) -> Any:
    return xp.where(mask, dtype.type(0), -xp.inf) if mask.dtype == bool else mask.astype(dtype, copy=False)


def _bias(mask: Any, batch: tuple[int, ...], last: tuple[int, int], bools: bool) -> tuple[Any, dict[str, Any]]:
    """The mask as an operand, and the options that describe it. `bools` is whether the routine takes those."""
    if mask is None:
        return None, {}
    mask = mask if bools and mask.dtype == bool else as_bias(mask, dtypes.FLOAT32)
    return in_four_axes(with_scalar_offset(mask), batch, last), {"biased": True, "boolean": mask.dtype == bool}


def fused_attention(
    q: Any, k: Any, v: Any, mask: Any, start: Any, scale: float, dropout: Dropout | None, nan_if_blind: bool
) -> Any:
    """None where it does not apply, as for a second derivative, or a mask that needs a gradient."""
    width = -(-max(q.shape[-1], v.shape[-1]) // FEATURES) * FEATURES
    decoding = q.shape[-2] <= FEW_QUERIES and dropout is None and not is_tracked(q, k, v)
    name = "attention_decoding" if decoding else "attention"
    if not _offered(name, width, q, k, v) or len(log.tapes) > 1 or is_tracked(mask):
        return None
    batch = xp.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))
    arrays = []
    for x in (q, k, v):
        x = xp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])]) if x.shape[-1] < width else x
        arrays.append(in_four_axes(x, batch, x.shape[-2:]))
    bias, options = _bias(mask, batch, (q.shape[-2], k.shape[-2]), decoding)
    if not isinstance(start, Lazy) and start:
        start = xp.full((), start, dtypes.INT32)
    options |= {"scale": scale, "causal": start is not None, "shifted": isinstance(start, Lazy)}
    options |= {"nan_if_blind": True} if nan_if_blind else {}
    state = None
    if dropout is not None:
        state, (threshold, boost) = alias(dropout.random_state), dropout._rule()
        options |= {"dropped": True, "threshold": threshold, "boost": float(boost)}
        options["skipped"] = elements_before(math.prod(batch) * q.shape[-2] * k.shape[-2])
    args: tuple[Any, ...] = (*arrays, bias, start if options["shifted"] else None, state, options)
    try:
        if decoding:
            out = _decoded(_reads(*args[:-1]), k.shape[-2], (), options)
        else:
            out = (_differentiable if is_tracked(*arrays) else _forward)(*args)[0]
    except UnsupportedByDevice:  # It does not fit the budget whole.
        return None
    if dropout is not None:
        dropout._advance(state)
    return out[..., : v.shape[-1]].reshape(*batch, q.shape[-2], v.shape[-1])


def fused_step(q: Any, k: Any, v: Any, mask: Any, scale: float, cache: Sequence[Lazy]) -> tuple[Any, Any] | None:
    """Extend a cache and attend to it in one launch. It gives the result and whether they fitted, or else None.

    `cache` has the tickets, keys, values and length.
    """
    (_, keys, values, _), (*batch, count, width) = cache, q.shape
    if count > FEW_QUERIES or width % FEATURES or q.shape != k.shape or is_tracked(q, k, v, mask, keys, values):
        return None
    if not _offered("attention_decoding", width, q, k, v, keys):
        return None
    bias, options = _bias(mask, tuple(batch), (count, keys.shape[2]), True)
    reads = _reads(q, k, v, bias)
    fits = blank(reads, (), dtypes.BOOL)
    try:
        out = _decoded(reads, keys.shape[2], [*cache, fits], options | {"scale": scale, "causal": True})
    except UnsupportedByDevice:
        return None
    return alias(out), fits  # An error for a full cache then marks what is made from this copy, and not the cache.
