"""Average arrays over the workers. The terms are added in rank order on every path, so each run gives the same bits."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import NeedsHost, as_array, to_numpy
from fuseline.distributed import _nccl
from fuseline.distributed._group import group
from fuseline.distributed._joining import cut, joined
from fuseline.distributed._messages import Purpose
from fuseline.errors import ArgumentTypeError
from fuseline.graph.ops import dtypes
from fuseline.profiling import figures
from fuseline.runtime.log import recorder
from fuseline.runtime.stepping import steps
from fuseline.transforms.containers import map_leaves, place_of
from fuseline.transforms.grad import custom_gradient

_ALIGNED = 4  # elements, so that each piece starts at a multiple of 16 bytes


def in_rank_order(parts: Sequence[Any]) -> Any:
    """The mean of NumPy's arrays, or of ours."""
    with np.errstate(all="ignore"):
        return functools.reduce(operator.add, parts) / len(parts)


def between_cards(flat: Any, cards: _nccl.Cards, purpose: Purpose) -> Any:
    """Each worker averages one piece, since NCCL's own reduction adds in an order that depends on the hardware."""
    length = (flat.size // (cards.size * _ALIGNED) + 1) * _ALIGNED
    pieces = xp.zeros(cards.size * length, flat.dtype, device=cards.device)
    pieces[: flat.size] = flat.to_device(cards.device)
    recorder.evaluate([pieces._storage])  # The card works during the meeting.
    group.meet(purpose)  # NCCL would hang, or mix up arrays, if the workers disagreed.
    recorder.raise_deferred_errors()  # The others must not get the gradient of a step that has failed.
    own = in_rank_order(list(cards.all_to_all(pieces).reshape(cards.size, length)))
    return cards.all_gather(own)[: flat.size]


def _backward(gradient: Any, result: Any, flat: Any, purpose: Purpose) -> Any:
    return _averaged(gradient, purpose=purpose._replace(name=f"the gradient of {purpose.name}"))


@custom_gradient(_backward)
def _averaged(flat: Any, purpose: Purpose) -> Any:
    if group.size == 1:
        return flat
    if cards := _nccl.connection(purpose):
        return between_cards(flat, cards, purpose).to_device(flat.device)
    return as_array(group.meet(purpose, to_numpy(flat), in_rank_order)).to_device(flat.device)


def _checked(path: str, leaf: Any) -> Any:
    with contextlib.suppress(NeedsHost, ValueError):
        if dtypes.kind((array := as_array(leaf)).dtype) in "fc":
            return array
    kind = f"{leaf.dtype} array" if hasattr(leaf, "dtype") else type(leaf).__name__
    where = place_of("the value", path) if path else "its argument"
    raise ArgumentTypeError(f"mean needs floating-point values, but {where} is of type {kind}")


@functools.lru_cache(maxsize=4096)  # Spelling a dtype takes several microseconds.
def described(path: str, dtype: Any, shape: tuple[int, ...]) -> str:
    return place_of(figures.described(dtype, shape), path)


def averaged(tree: Any, name: str) -> Any:
    """`name` is what the program called. The arrays of each dtype cross as one."""
    found: list[tuple[str, Any]] = []
    map_leaves(lambda path, leaf: found.append((path, leaf)), tree)
    paths, arrays = [path for path, _ in found], list(itertools.starmap(_checked, found))
    facts, by_dtype = [], dict[Any, list[int]]()
    for place in sorted(range(len(paths)), key=paths.__getitem__):  # A dict's order may differ between workers.
        facts.append(described(paths[place], arrays[place].dtype, arrays[place].shape))
        by_dtype.setdefault(dtypes.widened(arrays[place].dtype), []).append(place)
    with steps.held():
        for places in by_dtype.values():
            own = [arrays[place] for place in places]
            flat = _averaged(joined(own), purpose=Purpose(name, tuple(facts)))
            for place, part in zip(places, cut(flat, own), strict=True):
                arrays[place] = part
    results = iter(arrays)
    return map_leaves(lambda _, leaf: next(results)[()] if np.isscalar(leaf) else next(results), tree)


def mean(gradients: Any) -> Any:
    """The mean over the workers of each array or float, in containers of the same structure.

    Every worker must make the same calls, and each gets the same bits. Outside a worker the result is a copy.
    """
    return averaged(gradients, "mean")
