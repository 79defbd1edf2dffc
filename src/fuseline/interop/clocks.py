"""Finish the work that has been put off before the program reads a clock, so that its timings include that work."""

import ast
import functools
from types import ModuleType
from typing import Any

from fuseline.interop.loop_hooks import word_of
from fuseline.interop.tiers import tier

_OF_TIME = ("time", "perf_counter", "monotonic", "process_time")
_CLOCKS = frozenset((*_OF_TIME, *(f"{name}_ns" for name in _OF_TIME), "default_timer", "now", "utcnow"))
_MODULES = ("time", "timeit", "datetime")
TIMEIT_FILE = "<timeit-src>"


def calls_of_clocks(nodes: list[ast.AST], is_a_cell: bool) -> set[ast.AST]:
    """An earlier cell may have imported one."""
    modules, functions = set(_MODULES), set(_CLOCKS if is_a_cell else ())
    for node in nodes:
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and node.module in _MODULES):
            modules |= {each.asname for each in node.names if each.asname and each.name in _MODULES}
            functions |= {each.asname or each.name for each in node.names if each.name in _CLOCKS}

    def is_clock(function: ast.expr) -> bool:
        if isinstance(function, ast.Attribute):
            return function.attr in _CLOCKS and word_of(function.value) in modules
        return word_of(function) in functions

    return {x for x in nodes if isinstance(x, ast.Call) and not x.args and not x.keywords and is_clock(x.func)}


def finished(value: Any = None) -> Any:
    """The value, once all the arrays that anything holds have been computed. A trace or a gradient is left whole."""
    if tier.has_arrays:
        from fuseline.runtime.log import flush, recorder
        from fuseline.runtime.log.records import lock, log

        with lock:
            if log.tracer is None and not log.observers and not log.busy:
                flush.flush_all()
                recorder.synchronize()
    return value


def include_work_in(timeit: ModuleType) -> None:
    """What a timed function returns is dropped at once, so `boundary` finishes that."""
    measure = timeit.Timer.timeit

    @functools.wraps(measure)
    def measuring(self: Any, *args: Any, **options: Any) -> Any:
        timer, self.timer = self.timer, lambda: finished(timer)()
        try:
            return measure(self, *args, **options)
        finally:
            self.timer = timer

    timeit.Timer.timeit = measuring
