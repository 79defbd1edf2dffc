"""Load what is served. Only workers do, so the server's process holds no weights and runs none of the user's code."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from fuseline.errors import ArgumentError
from fuseline.jobs import JobError
from fuseline.serving._datatypes import TEXT, is_string
from fuseline.serving._declaration import Declared
from fuseline.serving._signature import Signature, Tensor, check_shape


@dataclass(frozen=True)
class Target:
    path: Path  # of an ONNX file, a Python file, or the folder from which `module` is imported
    module: str | None = None
    function: str | None = None

    @classmethod
    def named_by(cls, text: str) -> Self:
        source, _, function = text.rpartition(":")
        if Path(text).is_file() and not text.endswith(".py"):
            return cls(Path(text).absolute())
        if source.endswith(".py") and function.isidentifier():
            if not Path(source).is_file():
                raise ArgumentError(f"there is no file {source}")
            return cls(Path(source).absolute(), None, function)
        if all(name.isidentifier() for name in (*source.split("."), function)):
            return cls(Path.cwd(), source, function)
        raise ArgumentError(f"{text} is no ONNX file, and is not written as module:function or file.py:function")

    @property
    def name(self) -> str:
        return self.function or self.path.stem


def _module(target: Target) -> ModuleType:
    sys.path.insert(0, str(target.path if target.module else target.path.parent))
    if target.module:
        try:
            return importlib.import_module(target.module)
        except ModuleNotFoundError as error:
            raise ArgumentError(f"cannot import {target.module} from {target.path}: {error}") from None
    spec = importlib.util.spec_from_file_location("__served__", target.path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _strings(spec: Tensor, given: Any) -> NDArray[Any]:
    strings, kind = np.array(given, object), str if spec.dtype == TEXT else bytes
    if wrong := [type(each).__name__ for each in strings.flat if not isinstance(each, kind)]:
        raise JobError(f"the output {spec.name!r} holds a {wrong[0]}, but is declared as {kind.__name__}")
    return strings


def _sendable(results: Iterable[Any]) -> tuple[Any, ...]:
    """The service deals out a list of strings to a batch's requests, and not an array of them."""
    return tuple(x.tolist() if x.dtype.hasobject and x.ndim == 1 else x for x in results)


def _checked(signature: Signature, result: Any) -> tuple[Any, ...]:
    """A client has been told the declared dtypes and shapes, so a result that has others is the function's fault."""
    names = list(signature.outputs_by_name)
    if isinstance(result, Mapping):
        result = tuple(result[name] for name in names) if result.keys() == set(names) else ()
    results = result if isinstance(result, tuple) else (result,)
    if len(results) != len(names):
        raise JobError(f"the function must return its outputs {names}, in a tuple or a dict if they are several")
    arrays = []
    for spec, value in zip(signature.outputs, results, strict=True):
        if is_string(spec.dtype):
            value = _strings(spec, value)
        elif not isinstance(getattr(value, "dtype", None), np.dtype):
            raise JobError(f"the output {spec.name!r} is a {type(value).__name__}, but must be an array")
        elif value.dtype != spec.dtype:
            raise JobError(f"the output {spec.name!r} has the dtype {value.dtype}, but is declared as {spec.dtype}")
        try:
            check_shape(spec, value.shape, {})
        except ArgumentError as error:
            raise JobError(f"the output {spec.name!r} {error}") from None
        arrays.append(value)
    return _sendable(arrays)


def _function(target: Target) -> tuple[Callable[..., Any], Signature]:
    module = _module(target)
    cloudpickle.register_pickle_by_value(module)  # The server must not import it to load one of its exceptions.
    declared = getattr(module, str(target.function), None)
    if not isinstance(declared, Declared):
        cause = "does not exist" if declared is None else "must declare its tensors with @fuseline.serving.tensors"
        raise ArgumentError(f"{target.module or target.path.name}:{target.function} {cause}")
    function, signature = declared.function, declared.signature

    def call(*inputs: Any) -> tuple[Any, ...]:
        given = [x.tolist() if isinstance(x, np.ndarray) and x.dtype.hasobject else x for x in inputs]
        return _checked(signature, function(**dict(zip(signature.inputs_by_name, given, strict=True))))

    return call, signature


def _onnx(target: Target) -> tuple[Callable[..., Any], Signature]:
    from fuseline.onnx import TensorSpec, load

    def tensor(spec: TensorSpec) -> Tensor:
        if spec.dtype is None:
            raise ArgumentError(f"{spec.name!r} is a sequence or an optional value, but the protocol has only tensors")
        dtype = TEXT if spec.dtype.hasobject else spec.dtype
        return Tensor(spec.name, dtype, (None,) if spec.shape is None else spec.shape, spec.shape is None)

    model = load(target.path)

    def call(*inputs: Any) -> tuple[Any, ...]:
        results = model(*[np.array(x, object) if isinstance(x, list) else x for x in inputs])
        return _sendable(results if isinstance(results, tuple) else [results])

    return call, Signature("onnx_onnxv1", tuple(map(tensor, model.inputs)), tuple(map(tensor, model.outputs)))


@functools.cache
def _loaded(target: Target) -> tuple[Callable[..., Any], Signature]:
    return _function(target) if target.function else _onnx(target)


def signature_of(target: Target) -> Signature:
    return _loaded(target)[1]


def _callable(target: Target) -> Callable[..., Any]:
    return _loaded(target)[0]


@dataclass(frozen=True)
class Job:
    """In a worker it is unpickled as the model itself, so `jit` sees that, and a new worker loads it again."""

    target: Target

    def __call__(self, *inputs: Any) -> Any:
        return _callable(self.target)(*inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _callable, (self.target,)
