"""Run a script as Python would, except that it and the modules beside it get fuseline for `numpy`.

`sys.modules["numpy"]` is never touched, so installed libraries keep the real one.
"""

import ast
import atexit
import builtins
import contextlib
import copy
import importlib
import json
import os
import sys
import types
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

import fuseline.numpy
from fuseline.cli.boundary import HELPERS, compile_rewritten, with_real_scalars
from fuseline.cli.report import fallback_report
from fuseline.numpy._fallback import is_installed
from fuseline.numpy._namespace import SUBMODULES
from fuseline.observe.fallbacks import tally
from fuseline.observe.profile import Profile
from fuseline.runtime import profiling, recorder

_OUR_FOLDER = os.path.dirname(fuseline.__file__) + os.sep


class _Loader(SourceFileLoader):
    """It keeps no bytecode on disk, where plain Python would find it."""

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
            and not file.startswith(_OUR_FOLDER)
        )

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec is None or type(spec.loader) is not SourceFileLoader or spec.origin not in self:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def _redirect_numpy(script: str) -> None:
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
        # C extensions import with a list, and with the globals of whatever Python code called them.
        if level or name.partition(".")[0] != "numpy" or isinstance(fromlist, list):
            return module
        if not globals or globals.get("__file__") not in neighbours:
            return module
        if not fromlist or name == "numpy":
            return fuseline.numpy
        return importlib.import_module(f"fuseline.{name}") if name.removeprefix("numpy.") in SUBMODULES else module

    builtins.__import__ = redirecting_import


def _let_json_take_scalars() -> None:
    """A lazy scalar may come from a `default=` function, after the call's arguments were converted."""
    encode = json.JSONEncoder.iterencode

    def iterencode(self: json.JSONEncoder, o: Any, _one_shot: bool = False) -> Any:
        encoder = copy.copy(self)
        encoder.default = lambda o: with_real_scalars(self.default(o))  # type: ignore[method-assign]
        return encode(encoder, with_real_scalars(o), _one_shot)

    json.JSONEncoder.iterencode = iterencode  # type: ignore[method-assign]


def _report(error: BaseException) -> int:
    """Print an uncaught error as Python would, from the script's frame on, and return the exit code."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code.co_filename.startswith((_OUR_FOLDER, ast.__file__)):
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def _say(text: str) -> None:
    with contextlib.suppress(ValueError, OSError, AttributeError):  # The script may have closed either stream.
        sys.stdout.flush()
    with contextlib.suppress(ValueError, OSError):
        print(text, end="", file=sys.__stderr__)


def _report_fallbacks(process: int) -> None:
    if os.getpid() == process and (report := fallback_report(tally)):
        _say(report)


def _report_profile(profile: Profile, show: bool, paths: Sequence[Path]) -> bool:
    """Returns whether every file was written. If one was not, the table is shown, so that the run is not lost."""
    failures = ""
    for path in paths:
        try:
            profile.save(path)
        except OSError as error:
            failures += f"fuseline: the profile was not saved: {error}\n"
    if show or failures:
        _say(f"{profile}\n{failures}")
    return not failures


def profile_script(argv: Sequence[str], show: bool, paths: Sequence[Path]) -> int | str:
    """As `run_script`, and however the script ends its profile is shown or saved."""
    process, paths = os.getpid(), [path.absolute() for path in paths]  # It may fork, or change folder.
    block = contextlib.ExitStack()
    profile = block.enter_context(profiling.profile())
    status = run_script(argv)
    try:
        block.close()
    except Exception as error:  # From work that the script left pending. Its own error is the one to show.
        status = status or _report(error)
    if os.getpid() != process or _report_profile(profile, show, paths):
        return status
    return status or 1


def run_script(argv: Sequence[str]) -> int | str:
    """Returns what `sys.exit` takes."""
    script = os.path.abspath(argv[0])
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__dict__.update(HELPERS, __file__=script, __builtins__=builtins, __cached__=None)
    sys.argv = list(argv)
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    _redirect_numpy(script)
    _let_json_take_scalars()
    tally.on = True
    atexit.register(_report_fallbacks, os.getpid())  # The script's threads and exit handlers come first.
    try:
        try:
            with open(script, "rb") as file:
                code = compile_rewritten(file.read(), script, is_script=True)
            exec(code, main.__dict__)
        except SystemExit as exit:
            if not (exit.code is None or (isinstance(exit.code, int) and exit.code == 0)):
                return exit.code
        recorder.raise_deferred_errors()
    except BaseException as error:
        return _report(error)
    return 0
