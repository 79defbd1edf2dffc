"""Give recorded operations their layer, and a backward pass's operations their forward site.

A scope is entered only for work that a profile may see, so other work pays for none.
"""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from fuseline.config import Config, get_config
from fuseline.profiling import history
from fuseline.profiling.lines import Origin, Scope, Site, origin_of, outside, scope
from fuseline.runtime.log.records import log

_P = ParamSpec("_P")
_T = TypeVar("_T")


def may_be_profiled(config: Config) -> bool:
    """What `jit` records now may be replayed in a later profile."""
    return config.profiling or bool(history.listeners) or log.tracer is not None


def call_in(within: Scope, function: Callable[_P, _T], /, *args: _P.args, **options: _P.kwargs) -> _T:
    token, log.program = scope.set(within), None
    try:
        return function(*args, **options)
    finally:
        scope.reset(token)


def call_at(site: Site | None, function: Callable[_P, _T], /, *args: _P.args, **options: _P.kwargs) -> _T:
    """Record again what was first recorded at this site."""
    within = scope.get() if site is None else Scope(origin_of(site), outside(sys._getframe()), site)
    return call_in(within, function, *args, **options)


def backward_pass(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """A decorator for a function that calls `gradient_of` before each of its steps."""

    @functools.wraps(function)
    def scoped(*args: _P.args, **options: _P.kwargs) -> _T:
        if not may_be_profiled(get_config()):
            return function(*args, **options)
        return call_in(
            Scope(Origin(scope.get().origin.layer, True), outside(sys._getframe())), function, *args, **options
        )

    return scoped


def gradient_of(site: Site) -> None:
    """What is recorded next counts for this site. A gradient function of the program's keeps its own lines."""
    if (frame := scope.get().frame) is not None:
        scope.set(Scope(Origin(origin_of(site).layer, True), frame, site))
