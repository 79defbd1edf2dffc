"""Run a hooked loop. Iterations that are like a recorded one need no Python, and any other runs as it is written."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

from fuseline.arrays.costs import reports_float_errors
from fuseline.config import get_config, settings
from fuseline.numpy.dispatch.redraws import recording
from fuseline.runtime.log.records import log
from fuseline.transforms.looping.items import Items
from fuseline.transforms.looping.rewriting import HANDED_OVER
from fuseline.transforms.looping.runs import Capture
from fuseline.transforms.looping.sites import Site, site_of
from fuseline.transforms.tracing.trace import RUNS_A_LOOP, abandon

_LONG = 24  # iterations. Recording a loop and planning it costs about as much as differentiating a dozen.
_TOO_LONG_TO_UNROLL = 256  # into the recording of a function or a loop around it, which fuses more
_OTHER_ITEMS = "it goes over something else than a range, a fuseline array or a list of numbers"
Parts = Sequence[tuple[Any, bool]]  # of a body, and whether each is left to Python
capture: ContextVar[Capture | None] = ContextVar("capture", default=None)


def _may_capture(current: Capture | None) -> bool:
    config = get_config()
    if current is None or log.observers != [current.tape] or not current.tape.is_mine() or reports_float_errors():
        return False
    is_lazy = config.graph_compilation and not config.debug and config.execution_mode in ("auto", "deferred")
    return config.compile_loops and is_lazy


def _in_parts(parts: Parts, values: Sequence[Any], take: Any = None) -> Any:
    for part, is_pythons in parts:  # A generator would turn the program's StopIteration into another error.
        taken = None if is_pythons or take is None else take(part, 1)
        if (result := part(*values) if taken is None else taken[1]) is not None:
            return result
    return None


def _finished(result: Any, parts: Parts, values: Sequence[Any], take: Any = None) -> Any:
    """An iteration for which the whole body gave this result. Gives True if it ends the loop."""
    if type(result) is not int:
        return result
    ending = parts[result][0](*values, **{HANDED_OVER: True})
    return _in_parts(parts[result + 1 :], values, take) if ending is None else ending


def _run_long(current: Capture | None, body: Any, parts: Parts, items: Items, position: int) -> bool:
    def take(part: Any, most: int) -> tuple[int, Any] | None:
        site = site_of(part)
        is_possible = current is not None and site.is_live and log.tracer is None and _may_capture(current)
        return site.take(current, part, items, position, most) if current and is_possible else None

    while position < (count := items.count()):
        values = items.arguments(position)
        done, result = take(body, count - position) or (1, _in_parts(parts, values, take) if parts else body(*values))
        if _finished(result, parts, values, take):
            return True
        position += done
    return False


def repeat(body: Any, parts: Parts, function: Any, *args: Any) -> bool:
    """Run a loop over `function(*args)`, over the one argument, or else for ever. Gives whether it ended in a break."""
    current = capture.get()
    if (items := Items.of(function, args) if _may_capture(current) or not args else None) is None:
        for position, item in enumerate(function(*args) if function is not None else args[0]):
            if position == _LONG and _may_capture(current):
                site_of(body).report.reason = _OTHER_ITEMS
            if _finished(body(item), parts, [item]):
                return True
        return False
    sites = [site_of(body), *(site_of(part) for part, is_pythons in parts if not is_pythons)]
    long, position = _LONG if log.tracer is None else _TOO_LONG_TO_UNROLL, 0
    is_long = items.count() >= long if args else any(site.has_run for site in sites)
    while not is_long and position < min(items.count(), long):
        if _finished(body(*(values := items.arguments(position))), parts, values):
            return True
        position += 1
    if position >= items.count():
        return False
    return _run_outside_recordings(current, sites, functools.partial(_run_long, current, body, parts, items, position))


def _run_outside_recordings(current: Capture | None, sites: Sequence[Site], loop: Callable[[], bool]) -> bool:
    """A recording that is under way is given up, for good if this loop gains by that."""
    for site in sites:
        site.enter()
    tracer = recording() if _may_capture(current) and any(site.is_live for site in sites) else None
    if tracer is not None:
        abandon(tracer)
        current.tape.on_custom = None  # type: ignore[union-attr]
    try:
        with nullcontext() if tracer is None else settings(tracer.outside):
            return loop()
    finally:
        if tracer is not None and any(site.has_run for site in sites):
            tracer.refusal = RUNS_A_LOOP
