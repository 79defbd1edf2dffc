"""Sequences, which are lists that nothing changes, maps, and optional values, which may be None."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuseline.errors import ArgumentError, BoundsError
from fuseline.onnx._specs import Map
from fuseline.onnx.operators.table import either, operator


def _place(sequence: list[Any], position: Any, beyond: int = 0) -> int:
    """Counted from the start. It may be so many places beyond the last."""
    if not -len(sequence) <= (place := int(np.asarray(position).item())) < len(sequence) + beyond:
        raise BoundsError(f"position {place} is out of bounds for a sequence of length {len(sequence)}")
    return place + len(sequence) * (place < 0)


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> Any:
    return []


@operator("SequenceConstruct", as_given=True)
def sequence_construct(*items: Any) -> Any:
    return list(items)


@operator("SequenceLength")
def sequence_length(sequence: list[Any]) -> Any:
    return np.array(len(sequence), np.int64)


@operator("SequenceAt", static="position")
def sequence_at(sequence: list[Any], position: Any) -> Any:
    return sequence[_place(sequence, position)]


@operator("SequenceInsert", static="position", as_given=True)
def sequence_insert(sequence: list[Any], item: Any, position: Any = None) -> Any:
    place = len(sequence) if position is None else _place(sequence, position, beyond=1)
    return [*sequence[:place], item, *sequence[place:]]


@operator("SequenceErase", static="position")
def sequence_erase(sequence: list[Any], position: Any = None) -> Any:
    place = _place(sequence, -1 if position is None else position)
    return sequence[:place] + sequence[place + 1 :]


@operator("SplitToSequence", static="split", as_given=True)
def split_to_sequence(data: Any, split: int | list[int] | None = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    extent, before = data.shape[axis], (slice(None),) * (axis % data.ndim)
    if split is None:
        return [data[*before, slice(place, place + 1) if keepdims else place, ...] for place in range(extent)]
    if split < 1 if isinstance(split, int) else sum(split) != extent or min(split, default=0) < 0:
        raise ArgumentError(f"an axis of extent {extent} cannot be split into parts of {split}")
    edges = [*range(0, extent, split), extent] if isinstance(split, int) else itertools.accumulate(split, initial=0)
    return [data[*before, start:stop] for start, stop in itertools.pairwise(edges)]


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: list[Any], *, axis: int, new_axis: int = 0) -> Any:
    return (either.stack if new_axis else either.concatenate)(sequence, axis)


@operator("Optional", as_given=True)
def optional(value: Any = None, *, type: Any = None) -> Any:
    return value


@operator("OptionalHasElement", as_given=True)
def optional_has_element(value: Any = None) -> Any:
    return np.array(value is not None)


@operator("OptionalGetElement", as_given=True)
def optional_get_element(value: Any) -> Any:
    if value is None:
        raise ArgumentError("an optional value that the model needs is None")
    return value


@operator("ai.onnx.ml.DictVectorizer")
def dict_vectorizer(items: Map, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()) -> Any:
    """The reference implementation gives another dtype and shape than ONNX specifies."""
    absent = "" if items.dtype.kind == "O" else 0
    return np.array([[items.get(key, absent) for key in string_vocabulary or int64_vocabulary]], items.dtype)


@operator("ai.onnx.ml.ZipMap")
def zip_map(scores: Any, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()) -> Any:
    """A dict for each row, with which a classifier from scikit-learn ends. The reference implementation lacks it."""
    rows = scores.tolist() if scores.ndim > 1 else [scores.tolist()]
    return [dict(zip(classlabels_strings or classlabels_int64s, row, strict=True)) for row in rows]
