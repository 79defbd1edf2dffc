"""Find the functions that stand on the core. Each module is imported when a name that it may have is first wanted.

A module's `__all__` names what it adds to `fuseline.numpy`, or to the submodule that its `SUBMODULE` names. Its
`METHODS` has methods of arrays, and its `UFUNC_METHODS` those of ufuncs, which take NumPy's own ufunc first. Most
modules bring in the compiler, so one is passed over if its source does not spell the name in a string.
"""

import importlib
import importlib.util
import pkgutil
import re
from functools import cache
from typing import Any


@cache
def _sources(package: str) -> dict[str, str | None]:
    """By the name of each module. An installation may have no source."""
    topics = pkgutil.iter_modules(importlib.import_module(f"fuseline.numpy.{package}").__path__)
    specs: list[Any] = [importlib.util.find_spec(f"fuseline.numpy.{package}.{topic.name}") for topic in topics]
    return {spec.name: spec.loader.get_source(spec.name) for spec in specs}


@cache
def _members(topic: str) -> dict[str, Any]:
    module = importlib.import_module(topic)
    prefix = f"{module.SUBMODULE}." if hasattr(module, "SUBMODULE") else ""
    found = {prefix + name: getattr(module, name) for name in getattr(module, "__all__", ())}
    for owner, table in (("ndarray", "METHODS"), ("ufunc", "UFUNC_METHODS")):
        found |= {f"{owner}.{name}": method for name, method in getattr(module, table, {}).items()}
    return found


@cache
def member(path: str) -> Any:
    """By a path such as "sort", "linalg.solve", "ndarray.cumsum" or "ufunc.at". None if we have no such function."""
    if path.startswith("random."):  # Its modules make their names from tables.
        topics = list(_sources("random"))
    else:
        name = path.rpartition(".")[2]
        spelt = re.compile(f'[" ]{re.escape(name)}[" ]').search
        packages = ("linalg",) if path.startswith(("linalg.", "fft.")) else ("functions", "linalg")
        sources = [pair for package in packages for pair in _sources(package).items()]
        topics = [topic for topic, text in sources if text is None or (name in text and spelt(text))]
    return next((found for topic in topics if (found := _members(topic).get(path)) is not None), None)
