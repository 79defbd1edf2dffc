"""Read and check a model's file. Nothing in it is run."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError, EncodeError

from fuseline.errors import ArgumentTypeError, FuselineError
from fuseline.onnx._functions import check_calls
from fuseline.onnx._protos import tensors_in
from fuseline.onnx._specs import Signature, TensorSpec, signature_of

Source: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

_POINTER = b"version https://git-lfs"


class ModelError(FuselineError, ValueError):
    """An ONNX model is damaged or invalid, or has an operator that nothing here implements."""


def path_of(source: Source) -> Path | None:
    if isinstance(source, bytes | onnx.ModelProto):
        return None
    if not isinstance(source, str | os.PathLike):
        raise ArgumentTypeError(f"a model is a path, bytes or an onnx.ModelProto, and not a {type(source).__name__}")
    return Path(source).absolute()


@contextlib.contextmanager
def naming_faults(source: Source) -> Iterator[None]:
    name = path_of(source) or "the model"
    try:
        yield
    except (DecodeError, EncodeError) as error:
        raise ModelError(f"{name} is truncated, is nested too deeply, or is not an ONNX model: {error}") from error
    except (onnx.checker.ValidationError, onnx.defs.SchemaError, ValueError, RuntimeError) as error:
        raise ModelError(f"{name} is not a valid ONNX model: {error}") from error


def _contents(path: Path) -> bytes:
    if not stat.S_ISREG((facts := path.stat()).st_mode):
        raise ValueError("it is a folder, so name the .onnx file in it" if path.is_dir() else "it is not a plain file")
    if facts.st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError("it has more than 2 GiB, so it may be the external data of a smaller .onnx file")
    return path.read_bytes()


def _parsed(source: Source) -> onnx.ModelProto:
    """A model of our own, which may be changed."""
    if isinstance(source, onnx.ModelProto):
        source = source.SerializeToString()
    if not (contents := source if isinstance(source, bytes) else _contents(Path(source))):
        raise ValueError("it is empty")
    if contents.startswith(_POINTER):
        raise ValueError("it is a Git LFS pointer, so fetch the file itself with `git lfs pull`")
    return onnx.load_model_from_string(contents)


def _check(model: onnx.ModelProto) -> None:
    """ONNX's checker, without two of its rules.

    It asks for a name and for ranks, which exporters leave out and nothing needs. It also looks for external data,
    unless the location is `#`, and would refuse the links that `_stored` allows.
    """
    graph = model.graph
    graph.name = graph.name or "model"
    for value in (*graph.input, *graph.output):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.shape.SetInParent()
    tensors = tensors_in([node for each in (graph, *model.functions) for node in each.node], graph)
    locations = [(each, each.value) for tensor in tensors for each in tensor.external_data if each.key == "location"]
    for entry, _ in locations:
        entry.value = "#"
    onnx.checker.check_model(model)
    for entry, location in locations:
        entry.value = location


def read(source: Source) -> tuple[onnx.ModelProto, Signature]:
    """Without its external data."""
    with naming_faults(source):
        model = _parsed(source)
        signature = signature_of(model.graph)
        check_calls(model)
        _check(model)
    return model, signature


def describe(source: Source) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    """A model's inputs and outputs. It touches no device, and reads no external data."""
    signature = read(source)[1]
    return signature.input_specs(), signature.outputs
