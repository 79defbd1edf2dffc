"""Rewrite the modules beside a script, and give them and the script fuseline for `numpy` if the script records.

`sys.modules["numpy"]` is never touched, so installed libraries keep the real one.
"""

import builtins
import functools
import importlib
import os
import sys
import types
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from itertools import pairwise

from fuseline.arrays.kinds import SUBMODULES
from fuseline.interop.boundary import HELPERS
from fuseline.interop.rewriting import compile_rewritten
from fuseline.interop.tiers import speaks_to_us, tier
from fuseline.packages import is_installed

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_IMPORTED_LATE = ("fuseline.numpy", "fuseline.numpy.random", "fuseline.loops.variants", "fuseline.backends.cpu.backend")


def _ours(name: str) -> types.ModuleType:
    return functools.reduce(getattr, name.split(".")[1:], importlib.import_module("fuseline.numpy"))


def start_recording() -> None:
    """The modules that have imported the real NumPy get ours in its place."""
    if tier.records:
        return
    tier.records = True
    tier.use_the_gpu()
    tier.load()
    importlib.import_module("fuseline.runtime.stepping").steps.end_warm_up()
    real = {id(sys.modules.get(name)): name for name in ("numpy", *(f"numpy.{each}" for each in SUBMODULES))}
    real[id(sys.modules["numpy"].ndarray)] = "numpy.ndarray"
    for module in list(sys.modules.values()):
        if type(module) is types.ModuleType and "__fuseline_call__" in (names := vars(module)):
            names.update({name: _ours(real[id(x)]) for name, x in names.items() if x is not None and id(x) in real})


class _Loader(SourceFileLoader):
    """It keeps no bytecode in `__pycache__`, where plain Python would find it."""

    def get_code(self, fullname: str) -> types.CodeType:
        if speaks_to_us(source := self.get_data(self.path)):
            start_recording()
        return compile_rewritten(source, self.path)

    def exec_module(self, module: types.ModuleType) -> None:
        module.__dict__.update(HELPERS)
        super().exec_module(module)


class _Neighbours:
    """Finds the modules in and below the script's folder."""

    def __init__(self, script: str) -> None:
        self._script, self._folder = script, os.path.join(os.path.dirname(os.path.realpath(script)), "")

    def __contains__(self, file: object) -> bool:
        if not isinstance(file, str) or file == self._script:
            return file == self._script
        return (
            os.path.abspath(file).startswith(self._folder)
            and not is_installed(file)
            and not file.startswith(OUR_FOLDER)
        )

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec is None or type(spec.loader) is not SourceFileLoader or spec.origin not in self:
            # Python would search the same path again, unless another finder has come between.
            return spec if (self, PathFinder) in pairwise(sys.meta_path) else None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def enter_folder(folder: str) -> None:
    """Put the script's folder on the path. A module there that has a standard one's name is the script's alone."""
    names = sys.stdlib_module_names.intersection(name.removesuffix(".py") for name in os.listdir(folder))
    if shadowed := [name for name in names if getattr(PathFinder.find_spec(name, [folder]), "has_location", False)]:
        for name in _IMPORTED_LATE:
            importlib.import_module(name)
        for name in shadowed:
            if name != "encodings" and getattr(getattr(sys.modules.get(name), "__spec__", None), "has_location", False):
                del sys.modules[name]
    sys.path[0] = folder


def redirect_numpy(script: str) -> None:
    real_import, neighbours = builtins.__import__, _Neighbours(script)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), neighbours)

    def redirecting_import(
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> types.ModuleType:
        module = real_import(name, globals, locals, fromlist, level)
        if isinstance(fromlist, list):  # C extensions import so, with the globals of whatever Python code called them.
            return module
        if name.startswith("fuseline") and globals and globals.get("__file__") in neighbours:
            start_recording()
        if not tier.records or level or name.partition(".")[0] != "numpy":
            return module
        if not globals or globals.get("__file__") not in neighbours:
            return module
        if not fromlist or name.removeprefix("numpy.") not in ("numpy", *SUBMODULES):
            return module if fromlist else _ours("numpy")
        return _ours(name)

    builtins.__import__ = redirecting_import
