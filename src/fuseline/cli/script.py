"""Run a script as Python would, except that it and the modules beside it get fuseline for `numpy`.

`sys.modules["numpy"]` is never touched, so installed libraries keep the real one.
"""

import builtins
import contextlib
import importlib
import json
import os
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

import fuseline.numpy
from fuseline.numpy._array import Scalar, to_numpy
from fuseline.numpy._namespace import SUBMODULES, is_installed
from fuseline.runtime import recorder

_OUR_FOLDER = os.path.dirname(fuseline.__file__) + os.sep


def _redirect_numpy(script: str) -> None:
    real_import, folder = builtins.__import__, os.path.join(os.path.dirname(os.path.realpath(script)), "")

    def belongs_to_script(file: object) -> bool:
        if not isinstance(file, str) or file == script:
            return file == script
        return os.path.abspath(file).startswith(folder) and not is_installed(file) and not file.startswith(_OUR_FOLDER)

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
        if not globals or not belongs_to_script(globals.get("__file__")):
            return module
        if not fromlist or name == "numpy":
            return fuseline.numpy
        return importlib.import_module(f"fuseline.{name}") if name.removeprefix("numpy.") in SUBMODULES else module

    builtins.__import__ = redirecting_import


def _computed(value: Any) -> Any:
    if type(value) is Scalar:
        return to_numpy(value)[()]
    if isinstance(value, dict):
        return {_computed(key): _computed(item) for key, item in value.items()}
    return [_computed(item) for item in value] if isinstance(value, list | tuple) else value


def _let_json_take_scalars() -> None:
    """NumPy's float64 is a real float, so scripts hand `a.mean()` to `json`, which takes nothing less."""
    encode = json.JSONEncoder.iterencode

    def iterencode(self: json.JSONEncoder, o: Any, _one_shot: bool = False) -> Any:
        with contextlib.suppress(RecursionError):  # json has its own words for a circular reference.
            o = _computed(o)
        return encode(self, o, _one_shot)

    json.JSONEncoder.iterencode = iterencode  # type: ignore[method-assign]


def _report(error: BaseException) -> int:
    """Print an uncaught error as Python would, from the script's frame on, and return the exit code."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def run_script(argv: Sequence[str]) -> int | str:
    """Returns what `sys.exit` takes."""
    script = os.path.abspath(argv[0])
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__dict__.update(__file__=script, __builtins__=builtins, __cached__=None)
    sys.argv = list(argv)
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    _redirect_numpy(script)
    _let_json_take_scalars()
    try:
        try:
            with open(script, "rb") as file:
                code = compile(file.read(), script, "exec", dont_inherit=True)
            exec(code, main.__dict__)
        except SystemExit as exit:
            if exit.code:
                return exit.code
        recorder.raise_deferred_errors()
    except BaseException as error:
        return _report(error)
    return 0
