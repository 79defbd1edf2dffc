"""Find the functions that stand on the core. Their modules are imported when one of them is first wanted.

A module's `__all__` names what it adds to `fuseline.numpy`, or to the submodule that its `SUBMODULE` names. Its
`METHODS` has methods of arrays, and its `UFUNC_METHODS` those of ufuncs, which take NumPy's own ufunc first.
"""

import importlib
import pkgutil
from functools import cache
from typing import Any


@cache
def _members(package: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for topic in pkgutil.iter_modules(importlib.import_module(f"fuseline.numpy.{package}").__path__):
        module = importlib.import_module(f"fuseline.numpy.{package}.{topic.name}")
        prefix = f"{module.SUBMODULE}." if hasattr(module, "SUBMODULE") else ""
        found |= {prefix + name: getattr(module, name) for name in getattr(module, "__all__", ())}
        for owner, table in (("ndarray", "METHODS"), ("ufunc", "UFUNC_METHODS")):
            found |= {f"{owner}.{name}": method for name, method in getattr(module, table, {}).items()}
    return found


def member(path: str) -> Any:
    """By a path such as "sort", "linalg.solve", "ndarray.cumsum" or "ufunc.at". None if we have no such function."""
    if path.startswith("random."):
        return _members("random").get(path)
    first, second = ("linalg", "functions") if path.startswith(("linalg.", "fft.")) else ("functions", "linalg")
    return _members(first).get(path) or _members(second).get(path)
