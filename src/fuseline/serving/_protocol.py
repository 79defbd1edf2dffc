"""The messages of the Open Inference Protocol, with Triton's extensions for binary tensors and for scheduling.

A request's JSON is checked against the model's signature before any binary data is read, and each shape before its
array is made, so the size that a shape claims costs nothing.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import orjson
from numpy.typing import NDArray

from fuseline.errors import ArgumentError
from fuseline.serving import _encodings
from fuseline.serving._datatypes import DATATYPES, element_bytes, is_string
from fuseline.serving._errors import RequestError, shown
from fuseline.serving._signature import Signature, Tensor, check_shape

T = TypeVar("T")

VERSION = "1"  # of the model, since a server has only one
EXTENSIONS = ("binary_tensor_data", "schedule_policy")
_KINDS = {dict: "an object", list: "an array", str: "a string", int: "a whole number", bool: "true or false"}
# To ignore one of these would give an answer to another question than the client's.
_UNSUPPORTED = frozenset({"sequence_id", "shared_memory_region", "classification"})
_REQUIRED: Any = object()
_MOST_AXES = 32


class Binary(NamedTuple):
    """An input whose data is still to be read."""

    spec: Tensor
    shape: list[int]
    place: slice


@dataclass(slots=True)
class Request:
    id: str | None
    inputs: dict[str, NDArray[Any] | Binary]
    outputs: dict[str, bool]  # whether each is wanted as binary data
    binary_size: int
    array_bytes: int  # that the inputs will take
    priority: int
    timeout: int  # microseconds, or 0


class Reply(NamedTuple):
    status: int
    pieces: Sequence[bytes | memoryview]
    headers: Sequence[tuple[bytes, bytes]] = ((b"content-type", b"application/json"),)


def json_reply(value: object, status: int = 200) -> Reply:
    return Reply(status, [orjson.dumps(value)])


def metadata(name: str, signature: Signature) -> dict[str, Any]:
    def tensor(spec: Tensor) -> dict[str, Any]:
        shape = [axis if isinstance(axis, int) else -1 for axis in spec.shape]
        return {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": shape}

    tensors = {"inputs": list(map(tensor, signature.inputs)), "outputs": list(map(tensor, signature.outputs))}
    return {"name": name, "versions": [VERSION], "platform": signature.platform, **tensors}


def _finite(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(f"{shown(text)} is too large a number")
    return value


def _parsed(text: bytes) -> Any:
    try:
        try:
            return orjson.loads(text)
        except orjson.JSONDecodeError:
            if b"NaN" not in text and b"Infinity" not in text:
                raise
        # Triton's clients write these two, which JSON lacks and only Python's slower parser reads.
        value = json.loads(text.decode(), parse_float=_finite)
        orjson.dumps(value)  # It refuses half of a surrogate pair, and an integer beyond 64 bits.
    except (ValueError, orjson.JSONEncodeError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    return value


def _field(owner: object, key: str, kind: type[T], where: str, default: T = _REQUIRED) -> T:
    if type(owner) is not dict:
        raise RequestError(f"{where} is {shown(owner)}, but must be an object")
    value = owner.get(key)
    if type(value) is kind:
        return value
    if value is not None:
        raise RequestError(f"{key!r} of {where} is {shown(value)}, but must be {_KINDS[kind]}")
    if default is _REQUIRED:
        raise RequestError(f"{where} has no {key!r}")
    return default


def _count(parameters: dict[str, Any], key: str, where: str, default: int) -> int:
    if parameters.get(key) is None:
        return default
    if (value := _field(parameters, key, int, where)) < 0:
        raise RequestError(f"{key!r} of {where} is {value}, but must not be negative")
    return value


def _parameters(owner: object, where: str) -> dict[str, Any]:
    parameters: dict[str, Any] = _field(owner, "parameters", dict, where, {})
    for name in _UNSUPPORTED.intersection(parameters):
        if parameters[name]:
            raise RequestError(f"{where} has the parameter {name!r}, which this server does not support")
    return parameters


def _named(entry: object, role: str, specs: Mapping[str, Tensor], seen: Mapping[str, object]) -> Tensor:
    name = _field(entry, "name", str, f"an {role}")
    if name not in specs:
        raise RequestError(f"the model has no {role} {shown(name)}; it has {', '.join(map(repr, specs))}")
    if name in seen:
        raise RequestError(f"the {role} {name!r} is named twice")
    return specs[name]


def _shape(entry: object, spec: Tensor, where: str, axes: dict[str, int]) -> list[int]:
    if (datatype := _field(entry, "datatype", str, where)) != DATATYPES[spec.dtype]:
        raise RequestError(f"{where} has the datatype {shown(datatype)}, but must have {DATATYPES[spec.dtype]}")
    shape: list[Any] = _field(entry, "shape", list, where)
    if len(shape) > _MOST_AXES or set(map(type, shape)) - {int} or min(shape, default=0) < 0:
        raise RequestError(f"{where} has the shape {shown(shape)}, which must be a few whole numbers from 0 up")
    try:
        check_shape(spec, shape, axes)
    except ArgumentError as error:
        raise RequestError(f"{where} {error}") from None
    return shape


def _outputs(message: object, signature: Signature, binary: bool) -> dict[str, bool]:
    wanted: dict[str, bool] = {}
    for entry in _field(message, "outputs", list, "the request", []):
        name = _named(entry, "output", signature.outputs_by_name, wanted).name
        where = f"the output {name!r}"
        wanted[name] = _field(_parameters(entry, where), "binary_data", bool, where, binary)
    return wanted or dict.fromkeys(signature.outputs_by_name, binary)


def _decoded(decode: Callable[..., NDArray[Any]], data: object, spec: Tensor, shape: list[int]) -> NDArray[Any]:
    try:
        return decode(data, spec.dtype, shape)
    except ArgumentError as error:
        raise RequestError(f"the input {spec.name!r} {error}") from None


def parse(text: bytes, signature: Signature, most_bytes: int) -> Request:
    """`most_bytes` bounds the arrays, which may be larger than their JSON."""
    message, inputs, axes = _parsed(text), dict[str, NDArray[Any] | Binary](), dict[str, int]()
    binary_size = array_bytes = 0
    for entry in _field(message, "inputs", list, "the request"):
        spec = _named(entry, "input", signature.inputs_by_name, inputs)
        where = f"the input {spec.name!r}"
        shape, each = _shape(entry, spec, where, axes), element_bytes(spec.dtype)
        # A tensor with no elements counts too, since a model may make a large one from its other axes.
        array_bytes += math.prod(filter(None, shape)) * each
        if array_bytes > most_bytes:
            raise RequestError(f"{where} has the shape {shape}, which passes the limit of {most_bytes:,} bytes", 413)
        if (size := _count(_parameters(entry, where), "binary_data_size", where, -1)) < 0:
            inputs[spec.name] = _decoded(_encodings.from_json, _field(entry, "data", list, where), spec, shape)
            continue
        if entry.get("data") is not None:
            raise RequestError(f"{where} has both data and a binary_data_size")
        if not is_string(spec.dtype) and size != (needed := math.prod(shape) * each):
            raise RequestError(f"{where} has a binary_data_size of {size:,}, but its shape {shape} takes {needed:,}")
        inputs[spec.name] = Binary(spec, shape, slice(binary_size, binary_size := binary_size + size))
    if len(inputs) < len(signature.inputs):
        missing = ", ".join(repr(name) for name in signature.inputs_by_name if name not in inputs)
        raise RequestError(f"the request lacks the input {missing}")
    parameters = _parameters(message, where := "the request")
    outputs = _outputs(message, signature, _field(parameters, "binary_data_output", bool, where, False))
    name = None if message.get("id") is None else _field(message, "id", str, where)
    priority, timeout = _count(parameters, "priority", where, 0), _count(parameters, "timeout", where, 0)
    return Request(name, inputs, outputs, binary_size, array_bytes, priority, timeout)


def take_arrays(request: Request, signature: Signature, binary: memoryview) -> list[NDArray[Any]]:
    """In the signature's order. The request lets go of them."""
    inputs = [request.inputs.pop(name) for name in signature.inputs_by_name]
    return [
        _decoded(_encodings.from_binary, binary[x.place], x.spec, x.shape) if isinstance(x, Binary) else x
        for x in inputs
    ]


def inference_reply(model: str, request: Request, results: Mapping[str, NDArray[Any]]) -> Reply:
    outputs, pieces = [], []
    for name, binary in request.outputs.items():
        array = results[name]
        datatype = "BYTES" if array.dtype.hasobject else DATATYPES[array.dtype]
        output: dict[str, object] = {"name": name, "datatype": datatype, "shape": array.shape}
        outputs.append(output)
        if binary:
            pieces.append(_encodings.to_binary(array))
            output["parameters"] = {"binary_data_size": len(pieces[-1])}
            continue
        try:
            output["data"] = _encodings.to_json(array)
        except ArgumentError as error:
            raise RequestError(f"the output {name!r} {error}") from None
    message = {"model_name": model, "model_version": VERSION, "outputs": outputs}
    if request.id is not None:
        message["id"] = request.id
    text = orjson.dumps(message, option=orjson.OPT_SERIALIZE_NUMPY)
    if not pieces:
        return Reply(200, [text])
    headers = [(b"content-type", b"application/octet-stream"), (b"inference-header-content-length", b"%d" % len(text))]
    return Reply(200, [text, *pieces], headers)
