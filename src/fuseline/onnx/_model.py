"""An ONNX model as a module."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, Self

import numpy as np

from fuseline.arrays.array import Lazy, ndarray
from fuseline.arrays.writing import copied
from fuseline.errors import ArgumentError
from fuseline.nn._module import Module
from fuseline.onnx._files import Source, naming_faults, path_of, read
from fuseline.onnx._graph import Parsed, parsed
from fuseline.onnx._inputs import arguments, naming_axes, ours
from fuseline.onnx._patterns import with_patterns
from fuseline.onnx._program import Program, place_of_model
from fuseline.onnx._specs import Signature, TensorSpec
from fuseline.onnx._tensors import sort_tensors
from fuseline.runtime.log.records import log
from fuseline.transforms.jit import Quiet


def _items(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if type(value) is list:
            yield from _items(value)
        elif value is not None:
            yield value


def _output(value: Any, held: set[Any]) -> Any:
    """It is in C order, and shares memory with no input, weight or other output."""
    if isinstance(value, list):
        return [_output(item, held) for item in value]
    if not isinstance(value := ours(value), Lazy):
        return np.array(value, order="C") if hasattr(value, "shape") else value
    if type(value) is not ndarray or value._storage in held or not (value.flags.c_contiguous and value.flags.writeable):
        value = copied(value, order=tuple(range(value.ndim)))
    held.add(value._storage)
    return value


def _outputs(program: Program, dtype: Any, place: Any, tables: Iterable[Mapping[str, Any]], *inputs: Any) -> Any:
    """A trace has the names of its layers, so the model's `place` among others is part of its key."""
    tensors = {name: value for table in tables for name, value in table.items()}
    held = {x._storage for x in _items((*tensors.values(), *inputs)) if isinstance(x, Lazy)}
    return tuple(_output(value, held) for value in program.run(tensors, inputs, dtype))


def _read(source: Source) -> tuple[Parsed, Signature]:
    """The file's own copy of the weights goes when this returns."""
    proto, signature = read(source)
    with naming_faults(source):
        return parsed(proto, path_of(source)), signature


class _Replayed(Quiet):
    _compiles_loops = False  # Its loops are over nodes and tensors, and not over elements.


class Model(Module):
    """What `load` gives. It takes its inputs by position or by name, and gives one output or a tuple of them.

    `inputs` and `outputs` describe those. `weights` and `buffers` hold its stored tensors by their names in the file.
    """

    def __init__(self, source: Source) -> None:
        model, self._signature = _read(source)
        fixed = {name: values for name, values in model.tensors.items() if name not in self._signature.defaults}
        model = model._replace(graph=with_patterns(model.graph, fixed))
        del fixed
        self.weights, buffers, constants = sort_tensors(model)
        self.buffers, self._buffers = buffers, frozenset(["buffers"])
        self._program, self._replayed, self.training = Program(model.graph, constants), _Replayed(_outputs), False

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._signature.input_specs()

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._signature.outputs

    def freeze(self, frozen: bool = True, *, only: str | Iterable[str] | None = None) -> Self:
        """`only` has names of weights, or patterns such as `"encoder.*"`. The others then stay as they were."""
        if only is None:
            return super().freeze(frozen)
        chosen = set[str]()
        for pattern in [only] if isinstance(only, str) else only:
            if not (found := [name for name in self.weights if name == pattern or fnmatchcase(name, pattern)]):
                raise ArgumentError(f"the pattern {pattern!r} fits the name of no weight")
            chosen.update(f"weights.{name}" for name in found)
        before = frozenset(filter(self._is_frozen, (f"weights.{name}" for name in self.weights)))
        self._frozen = before | chosen if frozen else before - chosen
        return self

    def forward(self, /, *args: Any, **named: Any) -> Any:
        inputs, replacements = arguments(self._signature, args, named)
        run: Any = self._replayed
        if not all(isinstance(item, Lazy) for item in _items((*inputs, *replacements.values()))):
            run = _outputs  # A trace would take these values for constants.
            log.unrepeatable += 1
            if log.tracer is not None and log.tracer.is_mine():
                log.tracer.refuse("it gives an ONNX model strings, or other values that only the host holds,")
        tables = self.weights, self.buffers, replacements
        with naming_axes(self._signature.inputs, inputs):
            outputs = run(self._program, self._compute_dtype, place_of_model(), tables, *inputs)
        return outputs[0] if len(outputs) == 1 else outputs


def load(source: Source) -> Model:
    """From a path, a file's bytes or an `onnx.ModelProto`. The model is in evaluation mode."""
    return Model(source)
