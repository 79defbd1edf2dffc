"""Run a program as Python would, but on fuseline, and report on it when it ends."""

from __future__ import annotations

import ast
import atexit
import contextlib
import gc
import os
import sys
import types
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fuseline.config import get_config
from fuseline.interop import hot_loops
from fuseline.interop.activation import Activation, activate, paths_of
from fuseline.interop.programs import Program
from fuseline.interop.redirection import OUR_FOLDER, yield_names_to
from fuseline.interop.rewriting import compile_rewritten
from fuseline.interop.tiers import speaks_to_us, tier
from fuseline.profiling.fallbacks import tally
from fuseline.profiling.reports.fallbacks import fallback_report

if TYPE_CHECKING:
    from fuseline.profiling.profile import Profile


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
        trace = types.TracebackType(trace, each.tb_frame, each.tb_lasti, each.tb_lineno or 0)  # It may have no line.
    return trace


def _report(error: BaseException) -> int:
    """Print an uncaught error as Python would, from the script's frame on, and return the exit code."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code.co_filename.startswith(
        (OUR_FOLDER, ast.__file__, "<frozen runpy>")
    ):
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
        from fuseline.backends import platforms

        platforms.choose(config, str)


def profile_script(argv: Sequence[str], accelerate: Sequence[str], show: bool, paths: Sequence[Path]) -> int | str:
    """As `run_script`, and however the script ends its profile is shown or saved."""
    from fuseline.runtime import profiling

    process, paths = os.getpid(), [path.absolute() for path in paths]  # It may fork, or change folder.
    block = contextlib.ExitStack()
    profile = block.enter_context(profiling.profile())
    status = run_script(argv, accelerate, records=True)
    try:
        block.close()
    except Exception as error:  # From work that the script left pending. Its own error is the one to show.
        status = status or _report(error)
    if os.getpid() != process or _report_profile(profile, show, paths):
        return status
    return status or 1


def accelerated_paths(program: Program, names: Sequence[str]) -> list[str]:
    """It puts the program on the path, since a package may be found from there."""
    program.put_on_the_path()
    return [path for name in names for path in paths_of(name, os.path.realpath(program.first_on_the_path))]


def run_script(argv: Sequence[str], accelerate: Sequence[str] = (), records: bool = False) -> int | str:
    """`argv` is what would follow `python`. Returns what `sys.exit` takes."""
    program = Program.named_by(argv)
    text, folder = program.text(), os.path.realpath(program.first_on_the_path)
    if program.is_on_the_path:
        yield_names_to(program.first_on_the_path)
    paths = accelerated_paths(program, accelerate)
    activate(Activation(folder, program.script, paths, records or speaks_to_us(text), get_config().device))
    gc.freeze()  # What has been imported stays, and looking through it takes 20 ms at exit alone.
    atexit.register(_report_fallbacks, os.getpid())  # The script's threads and exit handlers come first.
    try:
        try:
            program.run(text, partial(compile_rewritten, is_script=True))
        except SystemExit as exit:
            if not (exit.code is None or (isinstance(exit.code, int) and exit.code == 0)):
                return exit.code
        tier.raise_deferred_errors()
    except BaseException as error:
        return _report(error)
    return 0
