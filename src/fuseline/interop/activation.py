"""Run a script as Python would, but on fuseline, and report on it when it ends."""

from __future__ import annotations

import ast
import atexit
import builtins
import contextlib
import copy
import gc
import json
import os
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline.arrays.array import running
from fuseline.backends import platforms
from fuseline.config import Config, get_config
from fuseline.interop import hot_loops
from fuseline.interop.boundary import HELPERS, with_real_scalars
from fuseline.interop.redirection import OUR_FOLDER, redirect_numpy
from fuseline.interop.rewriting import compile_rewritten
from fuseline.profiling import history
from fuseline.profiling.fallbacks import tally
from fuseline.profiling.reports.fallbacks import fallback_report
from fuseline.runtime.log import recorder
from fuseline.runtime.stepping import TINY, steps

if TYPE_CHECKING:
    from fuseline.profiling.profile import Profile

# Once it has freed a block of this size, glibc keeps smaller ones to use again, where it would map each anew.
_REUSED_BYTES = 30 << 20


def _let_json_take_scalars() -> None:
    """A lazy scalar may come from a `default=` function, after the call's arguments were converted."""
    encode = json.JSONEncoder.iterencode

    def iterencode(self: json.JSONEncoder, o: Any, _one_shot: bool = False) -> Any:
        encoder = copy.copy(self)
        encoder.default = lambda o: with_real_scalars(self.default(o))  # type: ignore[method-assign]
        return encode(encoder, with_real_scalars(o), _one_shot)

    json.JSONEncoder.iterencode = iterencode  # type: ignore[method-assign]


def _without_hooks(trace: types.TracebackType | None) -> types.TracebackType | None:
    """A frame that entered a compiled region is left out, since a later one has the line that it had reached."""
    kept: list[types.TracebackType] = []
    entered = None  # the place of such a frame
    while trace is not None:
        names, code = trace.tb_frame.f_globals, trace.tb_frame.f_code
        if names.get("__name__") == hot_loops.__name__ or str(names.get("__package__")).startswith("fuseline.loops"):
            entered = len(kept) - 1 if entered is None else entered
        else:
            if entered is not None and kept and kept[entered].tb_frame.f_code.co_name == code.co_name:
                kept.pop()
            kept, entered = [*kept, trace], None
        trace = trace.tb_next
    for each in reversed(kept):
        trace = types.TracebackType(trace, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return trace


def _report(error: BaseException) -> int:
    """Print an uncaught error as Python would, from the script's frame on, and return the exit code."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code.co_filename.startswith((OUR_FOLDER, ast.__file__)):
        trace = trace.tb_next
    trace = _without_hooks(trace)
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


def check_device() -> None:
    """Fail before the script has done half its work."""
    config = get_config()
    if config.device != "auto" or config.usage_level == "always_gpu":
        platforms.choose(config, str)


def profile_script(argv: Sequence[str], show: bool, paths: Sequence[Path]) -> int | str:
    """As `run_script`, and however the script ends its profile is shown or saved."""
    from fuseline.runtime import profiling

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


def _may_warm_up(config: Config) -> bool:
    """Not if a setting says where or when work is to run."""
    chosen = config.usage_level, config.execution_mode, config.host_fallback, config.memory_limit
    is_usual = chosen == ("default", "auto", "warn", None) and config.device in ("auto", "cpu")
    return is_usual and config.min_gpu_elements == TINY and not history.listeners


def run_script(argv: Sequence[str]) -> int | str:
    """Returns what `sys.exit` takes."""
    script = os.path.abspath(argv[0])
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__dict__.update(HELPERS, __file__=script, __builtins__=builtins, __cached__=None)
    sys.argv = list(argv)
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    redirect_numpy(script)
    _let_json_take_scalars()
    tally.on = running.script = True
    if _may_warm_up(get_config()):
        steps.warm_up()
    np.empty(_REUSED_BYTES, np.uint8)
    gc.freeze()  # What has been imported stays, and looking through it takes 20 ms at exit alone.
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
