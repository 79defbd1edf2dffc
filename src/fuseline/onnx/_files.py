"""Read and check a model. Nothing in a file is run, and nothing outside its folder is read."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from fuseline.errors import FuselineError
from fuseline.onnx._specs import TensorSpec, signature_of

Source: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto


class ModelError(FuselineError, ValueError):
    """An ONNX model is damaged or invalid, or has an operator that nothing here implements."""


@contextlib.contextmanager
def naming_faults(source: Source) -> Iterator[None]:
    name = "the model" if isinstance(source, bytes | onnx.ModelProto) else os.fspath(source)
    try:
        yield
    except DecodeError as error:
        raise ModelError(f"{name} is truncated, or is not an ONNX model: {error}") from error
    except (onnx.checker.ValidationError, ValueError) as error:
        raise ModelError(f"{name} is not a valid ONNX model: {error}") from error


def folder_of(source: Source) -> Path | None:
    """Where its external data lies."""
    return None if isinstance(source, bytes | onnx.ModelProto) else Path(source).absolute().parent


def read(source: Source) -> onnx.ModelProto:
    """Without its external data."""
    with naming_faults(source):
        given = source if isinstance(source, bytes | onnx.ModelProto) else Path(source).read_bytes()
        model = onnx.load_model_from_string(given) if isinstance(given, bytes) else given
        onnx.checker.check_model(source)
    return model


def describe(source: Source) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    """A model's inputs and outputs. It touches no device, and reads no external data."""
    return signature_of(read(source).graph)
