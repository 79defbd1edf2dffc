"""`%load_ext fuseline`: later cells behave as a script does under `fuseline run`."""

import ast
import functools
import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fuseline.interop.activation import Activation, activate
from fuseline.interop.callees import left_out
from fuseline.interop.clocks import finished
from fuseline.interop.redirection import OwnModules, start_recording
from fuseline.interop.rewriting import rewrite_cell
from fuseline.interop.tiers import speaks_to_us, tier
from fuseline.profiling.fallbacks import tally
from fuseline.profiling.reports.fallbacks import fallback_report

_TIMED_FILE, _TIMEIT_FILE = "<timed exec>", "<magic-timeit>"  # as IPython names the code of `%time` and `%timeit`
_TIMEIT_FUNCTION = "def inner(_it, _timer):\n    for _i in _it: pass"


@dataclass
class _Timing:
    """A magic that times code, while it runs."""

    name: str
    has_globals: bool  # whether the variables of `%time` are the notebook's, as a loop's hook would take them to be
    setup: str | None = None  # of `%timeit`, which has that transformed first


def _finish_at_the_end(module: ast.Module) -> None:
    """IPython gives the value of a last statement that is an expression."""
    if module.body and isinstance(last := module.body[-1], ast.Expr):
        last.value = ast.Call(ast.Name("__fuseline_finished__", ast.Load()), [last.value], [])
    else:
        module.body += ast.parse("__fuseline_finished__()").body
    ast.fix_missing_locations(module)


def _rewrite_timed(module: ast.Module, setup: str, namespace: dict[str, Any]) -> None:
    """`%timeit` puts its setup and a loop around this code in one function, so it is rewritten as a part of that."""
    function: Any = ast.parse(_TIMEIT_FUNCTION).body[0]
    function.body[0].body = module.body
    function.body[:0] = ast.parse(setup).body
    whole: Any = ast.parse(source := ast.unparse(function))
    rewrite_cell(whole, source, _TIMEIT_FILE, namespace, with_loops=True)
    module.body = whole.body[0].body[-1].body


class Extension:
    """IPython takes it for a transformer of syntax trees."""

    def __init__(self, shell: Any) -> None:
        self._shell, self._parse = shell, shell.compile.ast_parse
        self._timing: _Timing | None = None
        self._magics = {
            (kind, name): shell.find_magic(name, kind) for kind in ("line", "cell") for name in ("time", "timeit")
        }

    def load(self) -> None:
        shell = self._shell
        activate(Activation(folder := os.path.realpath(os.getcwd()), records=tier.has_arrays))
        if not tier.records:  # Such a function would hand our arrays to libraries, so it is given real ones.
            own = OwnModules(folder, None)
            left_out.update(
                name for name, x in list(sys.modules.items()) if getattr(x, "__dict__", {}).get("__file__") in own
            )
            left_out.add(shell.user_global_ns["__name__"])
        shell.compile.ast_parse = self._parsed
        shell.ast_transformers.append(self)
        shell.events.register("post_run_cell", self._report)
        for (kind, name), magic in self._magics.items():
            shell.magics_manager.magics[kind][name] = self._including_work(magic, name)
        shell.register_magic_function(self.fuseline_profile, "cell")

    def unload(self) -> None:
        shell = self._shell
        shell.compile.ast_parse = self._parse
        shell.ast_transformers.remove(self)
        shell.events.unregister("post_run_cell", self._report)
        for (kind, name), magic in self._magics.items():
            shell.magics_manager.magics[kind][name] = magic

    def _parsed(self, source: str, filename: str = "<unknown>", *args: Any, **options: Any) -> Any:
        """A transformer is given only the tree."""
        tree = self._parse(source, filename, *args, **options)
        tree.fuseline_origin = source, filename
        return tree

    def visit(self, module: ast.Module) -> ast.Module:
        if not hasattr(module, "fuseline_origin"):
            return module
        source, path = module.fuseline_origin
        if speaks_to_us(source.encode()):
            start_recording()
        if path != "<unknown>":
            rewrite_cell(module, source, path, self._shell.user_global_ns, with_loops=True)
        elif (timing := self._timing) is not None:
            if timing.setup is not None and module.body:
                _rewrite_timed(module, timing.setup, self._shell.user_global_ns)
            else:
                rewrite_cell(module, source, _TIMED_FILE, self._shell.user_global_ns, with_loops=timing.has_globals)
            timing.setup = source if timing.name == "timeit" and timing.setup is None else None
            _finish_at_the_end(module)
        return module

    def _including_work(self, magic: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(magic)
        def timed(*args: Any, **options: Any) -> Any:
            own, outer = options.get("local_ns"), self._timing
            self._timing = _Timing(name, name == "time" and (own is None or own is self._shell.user_global_ns))
            try:
                return finished(magic)(*args, **options)
            finally:
                self._timing = outer

        return timed

    def _report(self, result: object) -> None:
        """An error that a GPU has found belongs to the cell that caused it."""
        if report := fallback_report(tally):
            print(report, end="", file=sys.stderr)
            tally.clear()
        try:
            tier.raise_deferred_errors()
        except Exception:
            self._shell.showtraceback(exception_only=True)

    def fuseline_profile(self, line: str, cell: str) -> None:
        """Run the cell, and show where fuseline's time went."""
        tier.load()
        finished()
        with importlib.import_module("fuseline.runtime.profiling").profile() as profile:
            self._shell.run_cell(cell)
            finished()
        print(profile)


def load_ipython_extension(shell: Any) -> None:
    Extension(shell).load()


def unload_ipython_extension(shell: Any) -> None:
    """What has been defined stays as it is."""
    next(each for each in shell.ast_transformers if isinstance(each, Extension)).unload()
