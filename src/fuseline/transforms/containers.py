"""The arrays in nested tuples, lists, dicts and dataclasses, and in objects that hold parameters."""

import contextlib
import copy
import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from weakref import WeakSet

from fuseline.arrays.array import NeedsHost, as_array, wrap
from fuseline.arrays.symbolic import TracedFloat
from fuseline.arrays.writing import record_map
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.table import COPY
from fuseline.runtime.log.records import log
from fuseline.runtime.memory.storage import Storage
from fuseline.transforms.wrappers import Wrapper

of_models: WeakSet[Storage] = WeakSet()
searched: WeakSet[type] = WeakSet()  # dataclasses whose fields have been read here, where `jit` sees no mention of them


class HasParameters(ABC):
    @abstractmethod
    def parameters(self) -> dict[str, Any]: ...


def model_in(value: Any) -> Any:
    """The model that `checkpoint`, `jit` or `vmap` was given. Any other value comes back as it is."""
    inner = value
    while isinstance(inner, Wrapper):
        inner = inner.__wrapped__
    return inner if isinstance(inner, HasParameters) else value


def is_dataclass(kind: type) -> bool:
    """Whether it is a dataclass, and neither a model nor another container."""
    return dataclasses.is_dataclass(kind) and not issubclass(kind, HasParameters | dict | list | tuple)


def fields_of(record: Any) -> dict[str, Any]:
    """Those that have a value."""
    return {x.name: getattr(record, x.name) for x in dataclasses.fields(record) if hasattr(record, x.name)}


def other_attributes(record: Any) -> list[str]:
    """Of a dataclass: those that it would lack if it were made again from its fields."""
    names = getattr(record, "__dict__", {}).keys() - fields_of(record).keys()
    return sorted(x for x in names if not isinstance(getattr(type(record), x, None), functools.cached_property))


def record_of(kind: type, fields: Mapping[str, Any]) -> Any:
    """It has these fields and nothing else. Its `__post_init__` does not run, since that may expect other values."""
    record: Any = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def _items(tree: Any) -> dict[Any, Any] | None:
    """Of a container, by key, place or name."""
    if isinstance(tree, dict):
        return dict(tree.items())
    if type(tree) in (list, tuple) or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        return dict(enumerate(tree))
    if is_dataclass(type(tree)):
        if type(tree) not in searched:
            searched.add(type(tree))
            if (tracer := log.tracer) is not None:
                tracer.disturbed = True  # The next recording will watch those fields.
        static = {field.name for field in dataclasses.fields(tree) if field.metadata.get("static")}
        return {name: value for name, value in fields_of(tree).items() if name not in static}
    return None


def _with_items(tree: Any, items: dict[Any, Any]) -> Any:
    if isinstance(tree, dict):
        (twin := copy.copy(tree)).update(items)
        return twin
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))(items.values())
    if others := other_attributes(tree):
        raise ArgumentTypeError(
            f"{type(tree).__name__}.{others[0]} is no field, so a copy with other arrays would lack it; make it "
            "a field or a property"
        )
    return record_of(type(tree), fields_of(tree) | items)


def _within(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def place_of(name: str, path: str) -> str:
    """For a message."""
    return f"{name} at {path!r}" if path else name


def each_leaf(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """With its path, which is the keys, places and names that lead to it, with dots between them."""
    if (items := _items(tree)) is not None:
        for key, item in items.items():
            yield from each_leaf(item, _within(path, key))
    elif tree is not None:
        yield path, tree


def map_leaves(function: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """The same containers around `function(path, leaf)`."""
    if (items := _items(tree)) is None:
        return None if tree is None else function(path, tree)
    return _with_items(tree, {key: map_leaves(function, item, _within(path, key)) for key, item in items.items()})


def map_outline(
    function: Callable[[str, Any, Any], Any], outline: Any, tree: Any, its_name: str, name: str, path: str = ""
) -> Any:
    """The tree with `function(path, leaf, part)` in place of each part at which the outline has a leaf, or None."""
    if (wanted := _items(outline)) is None:
        return function(path, outline, tree)
    if (items := _items(tree)) is None or items.keys() != wanted.keys():
        found = f"is of type {type(tree).__name__}" if items is None else f"has the items {list(items)}"
        raise ArgumentError(f"{place_of(name, path)} {found}, but {its_name} has the items {list(wanted)} there")
    parts = {key: map_outline(function, wanted[key], x, its_name, name, _within(path, key)) for key, x in items.items()}
    return _with_items(tree, parts)


def array_at(leaf: Any, where: str) -> Any:
    """A leaf as one of our arrays or scalars."""
    if type(leaf) is TracedFloat:
        made = record_map(COPY, [leaf.placeholder()], (dtypes.FLOAT64,), (), dtypes.FLOAT64)
        return wrap(made._storage, made._view, scalar=True)
    with contextlib.suppress(NeedsHost, ValueError):
        if not isinstance(leaf, HasParameters):
            return as_array(leaf)
    kind = f"{leaf.dtype} array" if hasattr(leaf, "dtype") else type(leaf).__name__
    raise ArgumentTypeError(f"{where} must be a number or an array of numbers, but is of type {kind}")


def leaves(tree: Any, path: str = "") -> dict[str, Any]:
    """By path, with a model's parameters in its place."""
    found: dict[str, Any] = {}
    for name, leaf in each_leaf(tree, path):
        more = leaves(model.parameters(), name) if isinstance(model := model_in(leaf), HasParameters) else {name: leaf}
        if twice := more.keys() & found.keys():
            raise ArgumentError(f"two values have the path {min(twice)!r}; change one of their keys")
        found.update(more)
    return found
