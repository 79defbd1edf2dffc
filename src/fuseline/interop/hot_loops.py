"""Count the work of a script's loops, and hand a loop to `fuseline.loops` once that may outweigh compiling it.

Only counts and sizes decide, so every run takes the same way. A loop that will not pay gets its plain iterator back.
"""

from __future__ import annotations

import importlib
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np

from fuseline.arrays.array import ndarray
from fuseline.config import get_config
from fuseline.interop.loop_hooks import LoopKey

SEQUENCES = frozenset((range, list, tuple, np.ndarray, ndarray))
_PLAIN: dict[str, Any] = {"plain": iter, "unwrapped": operator.call, "while": itertools.repeat}
_ENTRY_NS = 3000  # counted for each start of a loop, so that short ones are soon decided
_ELEMENTS_A_NODE = 300  # that NumPy takes as long for as Python takes for a node
# `hot` is the nanoseconds of work from which a loop is looked at. `done` counts those of all loops so far, and
# `undecided` the loops that are running and may still be compiled.
work = SimpleNamespace(hot=25_000_000, done=0, undecided=0)


def _largest_array(frame: FrameType) -> int:
    """Of the variables that the code can see, and of their attributes."""
    values = [*map(frame.f_globals.get, frame.f_code.co_names), *read_locals(frame).values()]
    values += [
        x
        for value in values
        if type(value).__module__ == frame.f_globals.get("__name__")
        for x in getattr(value, "__dict__", {}).values()
    ]
    return max(
        [
            value._its_view.size
            if type(value) is ndarray and value._its_view
            else value.size
            if type(value) is np.ndarray
            else 0
            for value in values
        ],
        default=0,
    )


def read_locals(frame: FrameType) -> dict[str, Any]:
    if frame.f_locals is frame.f_globals:
        return {}
    values = dict(snapshot := frame.f_locals)
    if type(snapshot) is dict:  # Before Python 3.13 it is a copy, which would keep the values alive.
        snapshot.clear()
    return values


def resumed(function: Any, args: tuple[Any, ...], position: int) -> Iterator[Any]:
    """The items of a loop from this one on. One that is an iterator has kept its own place."""
    if not SEQUENCES.issuperset(map(type, args)) or not position:
        return function(*args)  # type: ignore[no-any-return]
    if function is iter and type(args[0]) is not list:
        args, position = (args[0][position:],), 0
    return itertools.islice(function(*args), position, None)


class Loop:
    """One of the script's."""

    def __init__(self, text: str) -> None:
        self._text, self.key = text, LoopKey.parsed(text)
        self._form = self.key.form.rstrip("+")
        self.weight, self.work, self.iterations = self.key.weight, 0, 0  # The last two are what Python has done.
        self._is_weighed = self.key.reach == "elements"
        self.compiler: Any = None
        self.is_retired = False

    def retire(self) -> None:
        plain, self.is_retired = _PLAIN[self._form], True
        hooks[self._text] = partial(next, itertools.repeat(plain)) if self.key.form.endswith("+") else plain

    def with_cells(self, closure: Any) -> Callable[..., Any]:
        return partial(self.enter, closure=closure)

    def enter(self, *args: Any, closure: Any = None) -> Any:
        function = _PLAIN[self._form]
        if function is operator.call:
            function, args = args[0], args[1:]
        items, count = function(*args), None
        if function in (iter, enumerate, zip, reversed) and args and type(args[0]) in SEQUENCES:
            count = len(args[0]) if type(args[0]) is not range or abs(args[0].stop - args[0].start) < 1 << 62 else None
        if count is not None and self.key.is_leaf and self._is_weighed and self.compiler is None:
            promised = _ENTRY_NS + count * self.weight
            if self.work + promised < self._threshold(0):
                self.work, self.iterations, work.done = (
                    self.work + promised,
                    self.iterations + count,
                    work.done + promised,
                )
                return items
        elif count is not None and self.compiler is not None and not self.compiler.is_worth_entering(count):
            work.done += count * self.weight
            return items
        if function not in (iter, enumerate, zip, reversed) or not SEQUENCES.issuperset(map(type, args)):
            function, args = iter, (items,)
        return self._run(items, function, args, count, closure)

    def _threshold(self, own: int) -> int:
        """A loop waits a while for one around it, which would take it in."""
        return int(work.hot * (4 if work.undecided > own else 1))

    def _weigh(self, frame: FrameType, count: int | None) -> None:
        size = _largest_array(frame) // (max(count or 1, 1) if self.key.reach == "rows" else 1)
        self.weight, self._is_weighed = self.weight * (1 + size // _ELEMENTS_A_NODE), True

    def _is_hot(self, frame: FrameType, position: int, count: int | None, spent: int, own: int) -> bool:
        each = spent // position if position else self.weight if self.key.is_leaf and count is not None else 0
        if self.work + spent + each * (count - position if count else 0) < self._threshold(own):
            return False
        if not get_config().compile_loops:
            self.retire()
            return False
        self.compiler = importlib.import_module("fuseline.loops.sites").LoopSite(self, frame)
        return True

    def _run(self, items: Any, function: Any, args: tuple[Any, ...], count: int | None, closure: Any) -> Iterator[Any]:
        position, start, own, again = 0, work.done, int(self.compiler is None and (count is None or count > 2)), 0
        work.undecided, work.done = work.undecided + own, work.done + _ENTRY_NS
        try:
            while not self.is_retired:
                if position and not self._is_weighed:
                    self._weigh(sys._getframe(1), count)
                if (
                    position >= again
                    and position != count
                    and (self.compiler or self._is_hot(sys._getframe(1), position, count, work.done - start, own))
                ):
                    work.undecided, own, before = work.undecided - own, 0, position
                    position = self.compiler.run(sys._getframe(1), closure, function, args, position, count)
                    if position is None:
                        return
                    if position > before:
                        items = resumed(function, args, position)
                    again = self.compiler.next_try(position)
                if (item := next(items, self)) is self:
                    return
                position, self.iterations, work.done = position + 1, self.iterations + 1, work.done + self.weight
                box, item = [item], None
                yield box.pop()
        finally:
            work.undecided, self.work = work.undecided - own, self.work + work.done - start
        for item in items:  # `yield from` would close a generator that the script goes on using.
            yield item


class _Hooks(dict[str, Any]):
    """By a loop's key. `endings` has, by thread, how native code ended a loop: with a break, or with a result."""

    __slots__ = ("endings",)

    def __init__(self) -> None:
        self.endings: dict[int, tuple[Any, ...]] = {}

    def __missing__(self, text: str) -> Any:
        loop = Loop(text)
        return self.setdefault(text, loop.with_cells if loop.key.form.endswith("+") else loop.enter)

    def __reduce__(self) -> str:
        return "hooks"

    def has_ended(self) -> bool:
        return threading.get_ident() in self.endings

    def returns(self) -> bool:
        return bool(self.endings[threading.get_ident()])

    def ending(self) -> Any:
        return next(iter(self.endings.pop(threading.get_ident())), None)


hooks = _Hooks()
