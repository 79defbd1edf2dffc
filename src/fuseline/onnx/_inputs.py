"""Check the arguments of a call against what the model declares, and make arrays of them."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.arrays.array import Lazy, as_array
from fuseline.arrays.writing import warn
from fuseline.errors import ArgumentError, ArgumentTypeError, GradientError, HostFallbackError, OutOfMemoryError
from fuseline.graph.ops import dtypes
from fuseline.onnx._specs import Input, Map, Signature, TensorSpec


def ours(value: Any) -> Any:
    """Unless it is of strings, or of another dtype that only the host has."""
    return as_array(value) if hasattr(value, "shape") and dtypes.supported(value.dtype) else value


def _strings(name: str, value: Any) -> NDArray[Any]:
    given = np.array(value, object)
    if others := [type(item).__name__ for item in given.flat if not isinstance(item, str | bytes)]:
        raise ArgumentTypeError(f"input {name!r} must be strings, and not {others[0]}")
    try:
        items = [item.decode() if isinstance(item, bytes) else str(item) for item in given.flat]
    except UnicodeDecodeError as error:
        raise ArgumentError(f"input {name!r} has bytes that are not UTF-8") from error
    return np.array(items, object).reshape(given.shape)


def _numbers(name: str, value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """From Python's numbers and lists. A float is rounded, and nothing else may change."""
    try:
        given = np.asarray(value)
    except ValueError as error:
        raise ArgumentError(f"input {name!r} has lists of different lengths") from error
    is_whole = dtype.name.startswith(("bool", "int", "uint"))
    if given.size and dtypes.kind(given.dtype) not in ("biu" if is_whole else "biuf" + dtype.kind.strip("V")):
        found = "objects, or integers of over 64 bits" if given.dtype == object else given.dtype
        raise ArgumentTypeError(f"input {name!r} must be {dtype}, and not {found}")
    with np.errstate(all="ignore"):
        made = given.astype(dtype)
        lost = made != given if is_whole else np.isfinite(given) & ~np.isfinite(made)
    if lost.any():
        raise ArgumentError(f"input {name!r} must be {dtype}, which cannot hold {given[lost][0]}")
    return made


def _tensor(spec: TensorSpec, value: Any) -> Any:
    if value is None:
        raise ArgumentTypeError(f"input {spec.name!r} is None, but the model takes {spec}")
    if spec.dtype is not None and not isinstance(value, Lazy):
        if spec.dtype.kind == "O":
            value = _strings(spec.name, value)
        else:
            value = np.asarray(value) if hasattr(value, "dtype") else _numbers(spec.name, value, spec.dtype)
    if spec.dtype is not None:
        spec.check(value.dtype, value.shape)
    return value


def _map(spec: TensorSpec, value: Any) -> Map:
    if not isinstance(value, Mapping):
        raise ArgumentTypeError(f"input {spec.name!r} is a map, so give a dict and not a {type(value).__name__}")
    values = np.asarray(_tensor(spec, list(value.values())))
    made = Map(zip(value, values.tolist(), strict=True))
    made.dtype = values.dtype
    return made


def _value(spec: TensorSpec, nesting: Sequence[str], value: Any) -> Any:
    if not nesting:
        return ours(_tensor(spec, value))
    if nesting[0] == "optional":
        return None if value is None else _value(spec, nesting[1:], value)
    if nesting[0] == "map":
        return _map(spec, value)
    if not isinstance(value, list | tuple):
        raise ArgumentTypeError(f"input {spec.name!r} is a sequence, so give a list and not a {type(value).__name__}")
    return [_value(spec, nesting[1:], item) for item in value]


def _checked(declared: Input, value: Any) -> Any:
    return _value(declared.tensor, declared.nesting, value)


def arguments(signature: Signature, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inputs in order, and by name the values that replace initializers."""
    names = [each.tensor.name for each in signature.inputs]
    if unknown := named.keys() - names - signature.defaults.keys():
        raise ArgumentError(f"the model has no input {min(unknown)!r}; its inputs are {', '.join(names)}")
    if len(args) > len(names):
        raise ArgumentTypeError(f"the model was given {len(args)} inputs, but takes only {', '.join(names)}")
    if twice := named.keys() & names[: len(args)]:
        raise ArgumentTypeError(f"input {min(twice)!r} was given by position and by name")
    needed = [each.spec for each in signature.inputs[len(args) :] if each.nesting[:1] != ("optional",)]
    if missing := [str(spec) for spec in needed if spec.name not in named]:
        raise ArgumentTypeError(f"the model needs more inputs: {'; '.join(missing)}")
    inputs = list(map(_checked, signature.inputs, [*args, *map(named.get, names[len(args) :])]))
    return inputs, {name: _checked(signature.defaults[name], named[name]) for name in named if name not in names}


def _disagreements(declared: Sequence[Input], inputs: Sequence[Any]) -> dict[str, dict[int, str]]:
    """For each name of axes whose extents differ, an input that has each extent."""
    found: dict[str, dict[int, str]] = defaultdict(dict)
    for each, value in zip(declared, inputs, strict=True):
        for place, axis in enumerate(each.spec.shape or ()):
            if type(axis) is str:
                found[axis].setdefault(value.shape[place], each.tensor.name)
    return {axis: extents for axis, extents in found.items() if len(extents) > 1}


@contextlib.contextmanager
def naming_axes(declared: Sequence[Input], inputs: Sequence[Any]) -> Iterator[None]:
    """Exporters give one name to axes that may differ, so only a failure shows that they had to agree."""
    disagreements = _disagreements(declared, inputs)
    try:
        yield
    except (GradientError, HostFallbackError, OutOfMemoryError):
        raise
    except Exception as error:
        for axis, extents in disagreements.items():
            listed = " and ".join(f"{extent} in input {name!r}" for extent, name in extents.items())
            raise ArgumentError(f"axis {axis!r} is {listed}, and the model failed: {error}") from error
        raise
    for axis, extents in disagreements.items():
        if 1 in extents:
            warn(f"axis {axis!r} is 1 in input {extents[1]!r} but not in all inputs, so it may broadcast", UserWarning)
