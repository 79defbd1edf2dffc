"""An ONNX model as a module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, as_array, ndarray
from fuseline.arrays.writing import copied
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ops import dtypes
from fuseline.nn._module import Module
from fuseline.onnx._files import Source, folder_of, naming_faults, read
from fuseline.onnx._graph import parsed
from fuseline.onnx._patterns import with_patterns
from fuseline.onnx._program import Program
from fuseline.onnx._specs import TensorSpec, signature_of
from fuseline.onnx._tensors import sort_tensors
from fuseline.transforms.jit import Unannounced


def _ours(value: Any) -> Any:
    """Unless it is of strings, or of another dtype that only the host has."""
    if isinstance(value, list | tuple):
        return list(map(_ours, value))
    return as_array(value) if hasattr(value, "dtype") and dtypes.supported(value.dtype) else value


def _input(spec: TensorSpec, value: Any) -> Any:
    if spec.dtype is None:
        return _ours(value)
    if not isinstance(value, Lazy):
        is_typed, value = hasattr(value, "dtype"), np.asarray(value)
        if value.dtype.kind in "UT" or (not is_typed and np.can_cast(value.dtype, spec.dtype, "same_kind")):
            value = np.asarray(value.tolist(), object if value.dtype.kind in "UT" else spec.dtype)
    spec.check(value.dtype, value.shape)
    return _ours(value)


def _output(value: Any, held: set[Any]) -> Any:
    """It is in C order, and shares memory with no input, weight or other output."""
    if isinstance(value, list):
        return [_output(item, held) for item in value]
    if not isinstance(value := _ours(value), Lazy):
        return value if value is None else np.array(value)
    if type(value) is not ndarray or value._storage in held or not (value.flags.c_contiguous and value.flags.writeable):
        value = copied(value, order=tuple(range(value.ndim)))
    held.add(value._storage)
    return value


def _outputs(program: Program, weights: Mapping[str, Any], buffers: Mapping[str, Any], *inputs: Any) -> tuple[Any, ...]:
    tensors = {**weights, **buffers}
    given = [x for value in (*tensors.values(), *inputs) for x in (value if type(value) is list else [value])]
    held = {x._storage for x in given if isinstance(x, Lazy)}
    return tuple(_output(value, held) for value in program.run(tensors, inputs))


class Model(Module):
    """What `load` gives. It takes its inputs by position or by name, and gives one output or a tuple of them.

    `inputs` and `outputs` describe those. `weights` and `buffers` hold its stored tensors by their names in the file.
    """

    def __init__(self, source: Source) -> None:
        proto = read(source)
        with naming_faults(source):
            model = parsed(proto, folder_of(source))
        self._signature = signature_of(proto.graph)
        model = model._replace(graph=with_patterns(model.graph, model.tensors))
        self.weights, buffers, constants = sort_tensors(model)
        self.buffers, self._buffers = buffers, frozenset(["buffers"])
        self._program, self._replayed, self.training = Program(model.graph, constants), Unannounced(_outputs), False

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._signature[0]

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._signature[1]

    def _given(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        names = [spec.name for spec in self.inputs]
        if unknown := named.keys() - names:
            raise ArgumentError(f"the model has no input {min(unknown)!r}; its inputs are {', '.join(names)}")
        if len(args) > len(names):
            raise ArgumentTypeError(f"the model was given {len(args)} inputs, but takes only {', '.join(names)}")
        if twice := named.keys() & names[: len(args)]:
            raise ArgumentTypeError(f"input {min(twice)!r} was given by position and by name")
        if missing := [str(spec) for spec in self.inputs[len(args) :] if spec.name not in named]:
            raise ArgumentTypeError(f"the model needs more inputs: {'; '.join(missing)}")
        return list(map(_input, self.inputs, [*args, *(named[name] for name in names[len(args) :])]))

    def forward(self, /, *args: Any, **named: Any) -> Any:
        outputs = self._replayed(self._program, self.weights, self.buffers, *self._given(args, named))
        return outputs[0] if len(outputs) == 1 else outputs


def load(source: Source) -> Model:
    """From a path, a file's bytes or an `onnx.ModelProto`. The model is in evaluation mode."""
    return Model(source)
