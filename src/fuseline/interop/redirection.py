"""Give fuseline for `numpy` to a script and the modules beside it.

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

from fuseline.arrays.host import SUBMODULES
from fuseline.interop.boundary import HELPERS
from fuseline.interop.rewriting import compile_rewritten
from fuseline.profiling.lines import is_installed
from fuseline.runtime.stepping import steps

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class _Loader(SourceFileLoader):
    """It keeps no bytecode in `__pycache__`, where plain Python would find it."""

    def get_code(self, fullname: str) -> types.CodeType:
        return compile_rewritten(self.get_data(self.path), self.path)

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


def redirect_numpy(script: str) -> None:
    real_import, neighbours = builtins.__import__, _Neighbours(script)
    ours = importlib.import_module("fuseline.numpy")
    sys.meta_path.insert(sys.meta_path.index(PathFinder), neighbours)

    def redirecting_import(
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> types.ModuleType:
        module = real_import(name, globals, locals, fromlist, level)
        if name.startswith("fuseline") and globals and globals.get("__file__") in neighbours:
            steps.end_warm_up()  # A script that speaks to fuseline expects its work to be recorded.
        # C extensions import with a list, and with the globals of whatever Python code called them.
        if level or name.partition(".")[0] != "numpy" or isinstance(fromlist, list):
            return module
        if not globals or globals.get("__file__") not in neighbours:
            return module
        if not fromlist or name.removeprefix("numpy.") not in ("numpy", *SUBMODULES):
            return module if fromlist else ours
        return functools.reduce(getattr, name.split(".")[1:], ours)

    builtins.__import__ = redirecting_import
