"""Operators that run bodies. Python takes the branches and the iterations, so a trace has only those that ran.

That is right for a condition or a count on the host, which comes from constants and shapes. One that comes from data is
in our array, and reading that ends the recording.
"""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from fuseline.errors import ArgumentError
from fuseline.onnx._specs import TensorSpec
from fuseline.onnx.operators.table import either, maker_of, operator


class Body(Protocol):
    @property
    def outputs(self) -> Sequence[TensorSpec]: ...

    def __call__(self, *inputs: Any) -> tuple[Any, ...]: ...


def _zeros(shape: Sequence[int], dtype: Any) -> Any:
    return maker_of(shape).zeros(shape, dtype)


def _stacked(items: Sequence[Any], axis: int = 0) -> Any:
    if len(shapes := dict.fromkeys(item.shape for item in items)) > 1:
        raise ArgumentError(f"a scan output must keep its shape, but has {' and '.join(map(str, list(shapes)[:2]))}")
    return either.stack(items, axis)


def _none_like(item: Any, axis: int = 0) -> Any:
    shape = list(item.shape)
    shape.insert(axis % (len(shape) + 1), 0)
    return np.empty(shape, item.dtype)


def _none_of(spec: TensorSpec) -> Any:
    """As in ONNX Runtime, an axis whose extent is not declared is empty."""
    return np.empty((0, *(axis if type(axis) is int else 0 for axis in spec.shape or ())), spec.dtype)


@operator("If", static="condition", as_given=True)
def branch(condition: Any, *, then_branch: Body, else_branch: Body) -> Any:
    return then_branch() if np.asarray(condition).item() else else_branch()


@operator("Loop", static="count", as_given=True)
def loop(count: Any = None, condition: Any = None, *carried: Any, body: Body) -> Any:
    """A loop that has a count and no condition ignores the one that its body gives."""
    is_counted, kept, rows = count is not None and condition is None, len(carried), []
    condition = np.array(True) if condition is None else condition
    for iteration in itertools.count() if count is None else range(np.asarray(count).item()):
        if not (is_counted or condition.item()):
            break
        condition, *given = body(np.array(iteration, np.int64), condition, *carried)
        carried = tuple(given[:kept])
        rows.append(given[kept:])
    if rows:
        return *carried, *map(_stacked, zip(*rows, strict=True))
    if all(spec.dtype is not None for spec in body.outputs[1 + kept :]):
        return *carried, *map(_none_of, body.outputs[1 + kept :])
    return *carried, *map(_none_like, body(np.array(0, np.int64), condition, *carried)[1 + kept :])


@operator("Scan", since=9, as_given=True)
def scan(
    *values: Any,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> Any:
    kept = len(values) - num_scan_inputs
    carried, of_inputs, of_outputs = values[:kept], [0] * num_scan_inputs, [0] * (len(body.outputs) - kept)
    ways = zip(values[kept:], scan_input_axes or of_inputs, scan_input_directions or of_inputs, strict=True)
    scanned = [either.moveaxis(x, axis, 0)[:: -1 if backwards else 1] for x, axis, backwards in ways]
    if len(set(lengths := [len(x) for x in scanned])) != 1:
        raise ArgumentError(f"the inputs of a scan must have one length, and not {lengths}")
    if not lengths[0]:
        examples = body(*carried, *(_zeros(x.shape[1:], x.dtype) for x in scanned))[kept:]
        return *carried, *map(_none_like, examples, scan_output_axes or of_outputs)
    rows = []
    for iteration in range(lengths[0]):
        given = body(*carried, *(x[iteration, ...] for x in scanned))
        carried = given[:kept]
        rows.append(given[kept:])
    ways = zip(
        zip(*rows, strict=True), scan_output_axes or of_outputs, scan_output_directions or of_outputs, strict=True
    )
    return *carried, *(_stacked(items[:: -1 if backwards else 1], axis) for items, axis, backwards in ways)


@operator("Scan", since=8, static="lengths", as_given=True)
def scan_of_batch(
    lengths: Sequence[int] | None,
    *values: Any,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
) -> Any:
    """Each value has the batch's axis first. What is shorter than the longest is padded with zeros."""
    kept, (batch, longest) = len(values) - num_scan_inputs, values[-1].shape[:2]
    lengths = [longest] * batch if lengths is None else lengths
    if any(len(x) != len(lengths) for x in values) or not all(0 <= length <= longest for length in lengths):
        raise ArgumentError(f"a scan needs inputs of {len(lengths)} sequences, with lengths from 0 to {longest}")

    def of_one(items: Sequence[Any], length: int) -> list[Any]:
        inputs = *items[:kept], *(x[:length] for x in items[kept:])
        given = scan(*inputs, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        padded = (either.concatenate([x, _zeros((longest - length, *x.shape[1:]), x.dtype)]) for x in given[kept:])
        return [*given[:kept], *padded]

    if not batch:
        return tuple(map(_none_like, of_one([_zeros(x.shape[1:], x.dtype) for x in values], 0)))
    rows = [of_one([x[place, ...] for x in values], length) for place, length in enumerate(lengths)]
    return tuple(map(_stacked, zip(*rows, strict=True)))


@operator("SequenceMap", as_given=True)
def sequence_map(sequence: list[Any], *others: Any, body: Body) -> Any:
    """Each iteration gets the whole of an input that is a tensor."""
    columns = [x if isinstance(x, list) else [x] * len(sequence) for x in (sequence, *others)]
    if len(set(lengths := list(map(len, columns)))) > 1:
        raise ArgumentError(f"the sequences of a map must have one length, and not {lengths}")
    rows = list(map(body, *columns))
    return tuple([row[place] for row in rows] for place in range(len(body.outputs)))
