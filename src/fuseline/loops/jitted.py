"""Run a function that `jit` was given as one region, since a recording would unroll its loops."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

from fuseline.config import get_config
from fuseline.loops.model.values import Unsupported
from fuseline.loops.region import cells_of
from fuseline.loops.variants import Variants, may_run_natively
from fuseline.loops.walk import syntax
from fuseline.profiling.loops import report_for

_CALLS = 100  # that must pay for compiling. One recording costs as much as some thirty calls in NumPy.


class JittedSite:
    def __init__(self, function: FunctionType) -> None:
        self._function, self._code = function, function.__code__
        self._variants: Variants | None = None
        report = report_for(self._code.co_filename, self._code.co_firstlineno, -1)
        try:
            self._variants = Variants(syntax.function_source(function), report)
        except Unsupported as reason:
            report.reason = str(reason)

    @property
    def is_retired(self) -> bool:
        variants = self._variants
        return variants is None or variants.is_retired or (variants.next_attempt > 0 and not variants.is_compiled)

    def _variables(self, args: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any] | None:
        code, is_open = self._code, self._code.co_flags & inspect.CO_VARARGS
        if not options and len(args) == code.co_argcount and not code.co_kwonlyargcount and not is_open:
            return dict(zip(code.co_varnames, args, strict=False))
        try:
            bound = inspect.signature(self._function, follow_wrapped=False).bind(*args, **options)
        except TypeError:
            return None
        bound.apply_defaults()
        return dict(bound.arguments)

    def run(self, args: Sequence[Any], options: Mapping[str, Any]) -> list[Any] | None:
        """The result in a list, if native code has made the call."""
        function, variants = self._function, self._variants
        if variants is None or function.__code__ is not self._code or not may_run_natively(get_config()):
            return None
        if (variables := self._variables(args, options)) is None:
            return None
        return variants.call((function.__globals__, variables, cells_of(function)), _CALLS)
