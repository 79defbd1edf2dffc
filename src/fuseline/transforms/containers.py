"""The arrays in nested tuples, lists and dicts, and in objects that hold parameters."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from fuseline.errors import ArgumentError
from fuseline.runtime.memory.storage import Storage

of_models: WeakSet[Storage] = WeakSet()


class HasParameters(ABC):
    @abstractmethod
    def parameters(self) -> dict[str, Any]: ...


def map_leaves(function: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """The same containers around `function(path, leaf)`. A path is the keys and places, with dots between them."""
    prefix = f"{path}." if path else ""
    if isinstance(tree, dict):
        twin = copy.copy(tree)
        twin.update({key: map_leaves(function, value, f"{prefix}{key}") for key, value in tree.items()})
        return twin
    if type(tree) in (list, tuple) or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        items = [map_leaves(function, value, f"{prefix}{place}") for place, value in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(items)
    return None if tree is None else function(path, tree)


def leaves(tree: Any, path: str = "") -> dict[str, Any]:
    """By path, with a model's parameters in its place."""
    found: dict[str, Any] = {}

    def visit(name: str, leaf: Any) -> None:
        more = leaves(leaf.parameters(), name) if isinstance(leaf, HasParameters) else {name: leaf}
        if twice := more.keys() & found.keys():
            raise ArgumentError(f"two values have the path {min(twice)!r}; change one of their keys")
        found.update(more)

    map_leaves(visit, tree, path)
    return found
