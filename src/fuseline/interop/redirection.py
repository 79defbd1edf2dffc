"""Rewrite a program's own modules as they are imported, and give them fuseline for `numpy` if the script records.

`sys.modules["numpy"]` is never touched, so installed libraries keep the real one.
"""

import builtins
import functools
import importlib
import os
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from typing import Any
from zipimport import zipimporter

from fuseline.arrays.kinds import SUBMODULES
from fuseline.interop.rewriting import Rewrite, compile_rewritten
from fuseline.interop.tiers import speaks_to_us, tier
from fuseline.packages import is_accelerated, is_installed

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
SCRIPT = "__fuseline_script__"  # the name under which a worker process can import its parent's script
_IMPORTED_LATE = ["fuseline.numpy", "fuseline.numpy.random", "fuseline.loops.variants", "fuseline.backends.cpu.backend"]
_IMPORTED_LATE += ["fuseline.runtime.launch.building", "fuseline.runtime.launch.job", "fuseline.kernels.vectorize"]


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


class _Rewriting:
    """A loader that keeps no bytecode in `__pycache__`, where plain Python would find it."""

    first: Rewrite | None = None

    def get_code(self: Any, fullname: str) -> types.CodeType:
        source = self.get_data(path := self.get_filename(fullname))
        if speaks_to_us(source) and not is_accelerated(path):  # A package has its own uses for the words.
            start_recording()
        return compile_rewritten(source, path, first=self.first)


class FileLoader(_Rewriting, SourceFileLoader):  # type: ignore[misc]
    pass


class _ZipLoader(_Rewriting, zipimporter):
    pass


class _Watched(SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        _after_import[self.name](module)


_after_import: dict[str, Callable[[types.ModuleType], None]] = {}


def after_import(name: str, action: Callable[[types.ModuleType], None]) -> None:
    """Of a module of Python source, which is not worth importing if the program never does."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _after_import[name] = action


class OwnModules:
    """Finds the modules in and below the program's folder, and those of the accelerated packages."""

    def __init__(self, folder: str, script: str | None) -> None:
        self._folder, self._script = os.path.join(folder, ""), script

    def __contains__(self, file: str | None) -> bool:
        if file is None or not file.endswith(".py") or file.startswith(OUR_FOLDER):
            return False
        return is_accelerated(file) or (not is_installed(file) and os.path.realpath(file).startswith(self._folder))

    def _later(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """A package that is installed for editing may have a finder of its own."""
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path) for finder in finders if hasattr(finder, "find_spec"))
        return next(filter(None, specs), None)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name == SCRIPT and self._script:
            return spec_from_file_location(name, self._script, loader=FileLoader(name, self._script))
        if (spec := self._later(name, path)) is None:
            return None
        loader: Any = spec.loader
        if type(loader) is SourceFileLoader and name in _after_import:
            spec.loader = _Watched(name, loader.path)
        elif type(loader) is SourceFileLoader and spec.origin in self:
            spec.loader = FileLoader(name, loader.path)
        elif type(loader) is zipimporter and spec.origin in self:
            spec.loader = _ZipLoader(os.path.join(loader.archive, loader.prefix))  # type: ignore[assignment]
        return spec


def yield_names_to(folder: str) -> None:
    """Before the script's folder is on the path. A module there with a standard one's name is the script's alone."""
    entries = os.listdir(folder or ".") if os.path.isdir(folder or ".") else ()
    names = sys.stdlib_module_names.intersection(name.removesuffix(".py") for name in entries)
    if shadowed := [name for name in names if getattr(PathFinder.find_spec(name, [folder]), "has_location", False)]:
        for name in _IMPORTED_LATE:
            importlib.import_module(name)
        for name in shadowed:
            if name != "encodings" and getattr(getattr(sys.modules.get(name), "__spec__", None), "has_location", False):
                del sys.modules[name]


def redirect_numpy(own: OwnModules) -> None:
    real_import = builtins.__import__
    is_installed(__file__)  # Its first call imports a module, about which the finder would ask it again.
    sys.meta_path.insert(sys.meta_path.index(PathFinder), own)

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
        if name.startswith("fuseline") and globals and "__fuseline_call__" in globals:
            start_recording()
        if not tier.records or level or name.partition(".")[0] != "numpy":
            return module
        if not globals or "__fuseline_call__" not in globals:
            return module
        if not fromlist or name.removeprefix("numpy.") not in ("numpy", *SUBMODULES):
            return module if fromlist else _ours("numpy")
        return _ours(name)

    builtins.__import__ = redirecting_import
