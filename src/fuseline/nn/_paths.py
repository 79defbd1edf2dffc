"""Tell a profile which layer records each operation. A layer's path is counted from the outermost module that runs."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from fuseline.arrays.array import Lazy
from fuseline.profiling.figures import Layer, described
from fuseline.profiling.lines import scope
from fuseline.runtime.log.scopes import call_in

Children = Callable[[Any], Iterable[tuple[str, Any]]]

# By each module's id: the outermost module's class, and the path from there.
_paths: ContextVar[dict[int, tuple[str, str]]] = ContextVar("fuseline.paths")


def _paths_from(root: Any, children: Children) -> dict[int, tuple[str, str]]:
    """One that has several paths gets the shortest."""
    model = type(root).__name__
    found, waiting = {id(root): (model, "")}, [(root, "")]
    for module, prefix in waiting:
        for name, child in children(module):
            if id(child) not in found:
                found[id(child)] = model, prefix + name
                waiting.append((child, f"{prefix}{name}."))
    return found


def forward_in_scope(module: Any, children: Children, /, *args: Any, **options: Any) -> Any:
    paths = _paths.get({})
    if id(module) not in paths:
        paths = _paths_from(module, children) | paths
    shapes = tuple(described(x.dtype, x.shape) for x in (*args, *options.values()) if isinstance(x, Lazy))
    token, layer = _paths.set(paths), Layer(*paths[id(module)], type(module).__name__, shapes)
    try:
        return call_in(scope.get().inside(layer), module.forward, *args, **options)
    finally:
        _paths.reset(token)
