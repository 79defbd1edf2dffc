"""Find out at start-up whether batching and padding change a model's answers.

A signature does not say whether the model treats each row alone, or masks what is padded. So a few requests run alone,
and then joined and padded, and a model whose answers differ by more than rounding is refused.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fuseline.errors import ArgumentError
from fuseline.serving._datatypes import FLOATS, TEXT, is_string
from fuseline.serving._signature import Arrays, Signature, Tensor

Run: TypeAlias = Callable[[Arrays], Arrays]

USUAL_SIZE = 32  # of an axis that may have any; the strides of most image models divide it
_WORDS = ["a", "river", "Seven", "boats", "sail", "under", "the", "old", "bridge"]


def _made_up_tensor(spec: Tensor, shape: Sequence[int], random: np.random.Generator, scale: int) -> NDArray[Any]:
    """Integers are 0 or 1, which suit a mask, a token and an index alike. No row of a mask is empty."""
    if is_string(spec.dtype):
        texts = [" ".join(random.choice(_WORDS, random.integers(1, 6 * scale))) for _ in np.ndindex(*shape)]
        return np.array(texts if spec.dtype == TEXT else [text.encode() for text in texts], object).reshape(shape)
    if spec.dtype in FLOATS:
        return np.asarray(random.uniform(0.1, scale, shape), spec.dtype)
    values = random.integers(0, 2, shape)
    if len(shape) > 1:
        values[:, :1] = 1
    return np.asarray(values, spec.dtype)


def made_up(signature: Signature, sizes: Mapping[str, int], rows: int = 1, seed: int = 0) -> Arrays:
    """A request. `sizes` are those of named axes, and each seed has larger floats and longer texts than the last."""
    random, arrays = np.random.default_rng(seed), []
    firsts = {spec.shape[0]: rows for spec in signature.inputs if spec.shape and isinstance(spec.shape[0], str)}
    known: dict[Any, int] = {**sizes, **firsts} if signature.batching else {**firsts, **sizes}
    for spec in signature.inputs:
        usual = [rows if place == 0 else USUAL_SIZE for place in range(len(spec.shape))]
        shape = [a if isinstance(a, int) else known.get(a, size) for a, size in zip(spec.shape, usual, strict=True)]
        arrays.append(_made_up_tensor(spec, shape, random, 1 + seed))
    return arrays


def _difference(wanted: NDArray[Any], got: NDArray[Any]) -> str | None:
    """Floats may differ in the second half of their digits, measured against the largest."""
    if wanted.shape != got.shape:
        return f"has the shape {list(got.shape)}, and not {list(wanted.shape)}"
    if wanted.dtype not in FLOATS:
        return None if np.array_equal(wanted, got) else "has other values"
    # A model with a float64 output may well work in float32.
    tolerance = max(float(np.spacing(wanted.dtype.type(1))), float(np.finfo(np.float32).eps)) ** 0.5
    wanted, got = wanted.astype(float), got.astype(float)
    finite = np.isfinite(wanted) & np.isfinite(got)
    if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True):
        return "has other NaNs or infinities"
    gap, scale = np.abs(wanted[finite] - got[finite]).max(initial=0), np.abs(wanted[finite]).max(initial=0)
    return f"differs by {gap:.3g}, where its largest is {scale:.3g}" if gap > tolerance * scale else None


def _change(signature: Signature, wanted: Arrays, got: Arrays) -> str | None:
    for spec, *pair in zip(signature.outputs, wanted, got, strict=True):
        if difference := _difference(*pair):
            return f"the output {spec.name!r} {difference}"
    return None


def _alone(signature: Signature, plain: Run, request: Arrays) -> Arrays:
    try:
        results = plain(request)
    except Exception as error:
        advice = "`examples` in its declaration" if signature.platform == "python" else "its axes' sizes with --size"
        told = f"batching cannot be checked, since the model fails on the shapes {[x.shape for x in request]}"
        raise ArgumentError(f"{told} with {error!r}. Give {advice}") from error
    for spec, result in zip(signature.outputs, results, strict=True):
        if result.shape[:1] != request[0].shape[:1]:
            told = f"for {len(request[0])} rows, the output {spec.name!r} has the shape {list(result.shape)}"
            raise ArgumentError(f"the model cannot be batched: {told}")
        if result.dtype in FLOATS and result.size and not np.isfinite(result).any():
            raise ArgumentError(f"batching cannot be checked, since the output {spec.name!r} has no finite value")
    return results


def _trial(signature: Signature, run: Run, request: Arrays, wanted: Arrays) -> str | None:
    try:
        return _change(signature, wanted, run(request))
    except Exception as error:
        return f"it fails with {error!r}"


def _with(request: Arrays, place: int, array: NDArray[Any]) -> Arrays:
    return [*request[:place], array, *request[place + 1 :]]


def _variations(request: Arrays, places: Iterable[int]) -> Iterator[Arrays]:
    """Each has one input wholly above zero or wholly below, which a maximum or a minimum would otherwise hide."""
    for place in places:
        if not (array := request[place]).dtype.hasobject:
            for sign in (1,) if array.dtype.kind in "bu" else (1, -1):
                yield _with(request, place, (sign * (3 * np.abs(array.astype(float)) + 2)).astype(array.dtype))


def _if_accepted(plain: Run, request: Arrays) -> Arrays | None:
    try:
        return plain(request)
    except Exception:
        return None


def _joined(pieces: Iterable[Arrays]) -> Arrays:
    return [np.concatenate(column) for column in zip(*pieces, strict=True)]


def _changes_in_a_batch(signature: Signature, plain: Run, rows: Sequence[Arrays]) -> Iterator[str | None]:
    answers = [_alone(signature, plain, row) for row in rows]
    if len({tuple(x.shape for x in answer) for answer in answers}) > 1:
        raise ArgumentError("the model cannot be batched, since the shapes of its outputs depend on its inputs' values")
    yield _trial(signature, plain, _joined(rows), _joined(answers))
    for other in _variations(rows[1], range(len(signature.inputs))):
        if got := _if_accepted(plain, _joined([other, rows[0]])):
            yield _change(signature, answers[0], [x[1:] for x in got])


def check_rows(signature: Signature, plain: Run, sizes: Mapping[str, int]) -> None:
    requests = signature.examples or [made_up(signature, sizes, rows, seed) for seed, rows in enumerate((1, 2, 2))]
    alike: dict[object, list[Arrays]] = {}
    for request in requests:
        for row in range(len(request[0])):
            alike.setdefault(tuple(x.shape[1:] for x in request), []).append([x[row : row + 1] for x in request])
    if len(rows := max(alike.values(), key=len, default=[])) < 2:
        raise ArgumentError("to check batching, the examples need two different rows of one shape")
    if change := next(filter(None, _changes_in_a_batch(signature, plain, rows)), None):
        raise ArgumentError(
            f"the model cannot be batched, since it does not treat each row alone: in a batch, {change}"
        )


def check_padding(signature: Signature, plain: Run, padded: Run, sizes: Mapping[str, int]) -> list[int]:
    """Returns the positions of the inputs that are masks.

    Attention with every position masked is an average over all of them, the padding too. So a request with such a row
    cannot be padded, even where all others can.
    """
    assert signature.batching is not None and signature.padded_axis is not None
    axis, buckets, places = signature.padded_axis, signature.batching.buckets, signature.padded(signature.inputs)

    def check(request: Arrays, wanted: Arrays | None) -> None:
        if wanted and (change := _trial(signature, padded, request, wanted)):
            raise ArgumentError(
                f"the model cannot be padded, since it does not mask what is added to the axis {axis!r}: {change}. "
                "Give another value to pad with, or batch it with no buckets"
            )

    def is_mask(request: Arrays, place: int) -> bool:
        blank = _with(request, place, np.full_like(request[place], signature.pad_value(place)))
        return not (wanted := _if_accepted(plain, blank)) or bool(_trial(signature, padded, blank, wanted))

    # Each is as far below its bucket as it can be, and has a few elements if there is room.
    lengths = [max(below + 1, min(3, bucket - 1)) for below, bucket in itertools.pairwise((0, *buckets))]
    first, axis_at = next(iter(places.items()))
    requests = [
        request
        for request in signature.examples or [made_up(signature, {**sizes, axis: n}, 2, 1) for n in lengths]
        if (length := request[first].shape[axis_at]) < buckets[-1] and length not in buckets
    ]
    if not requests:
        raise ArgumentError(
            f"padding cannot be checked, since no example has a length that is padded to {list(buckets)}"
        )
    for request in requests:
        check(request, _alone(signature, plain, request))
    masks = [place for place in places if is_mask(requests[0], place)]
    for request in _variations(requests[0], [place for place in places if place not in masks]):
        check(request, _if_accepted(plain, request))
    return masks
