"""Count the work of a script's loops and functions, and hand one to `fuseline.loops` once that may outweigh compiling.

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

from fuseline.arrays.float_errors import listens_for_float_errors
from fuseline.arrays.kinds import ARRAYS, SEQUENCES, known_size
from fuseline.config import get_config
from fuseline.interop.library_calls import LIBRARYS, PYTHONS, reason_to_refuse
from fuseline.interop.loop_hooks import ELEMENTS_A_NODE, HOOKS, LoopKey
from fuseline.interop.tiers import tier
from fuseline.profiling.loops import report_for

_PLAIN: dict[str, Any] = {"plain": iter, "unwrapped": operator.call, "while": itertools.repeat}
_ENTRY_NS = 3000  # counted for each start of a loop, so that short ones are soon decided
_SHORTEST_NS, _MOST_SHORT_ONES = 50_000, 100  # of the runs of a comprehension
_SHORTEST_RUN_NS = 5000  # of a loop, on average. Entering native code from a loop's hook takes three times that.
_MOST_PATIENCE = 9  # It triples whenever hot code finds that the program listens for floating-point errors.
TOO_SHORT = "it is too short"
_LISTENING = "the program asks for floating-point errors"
_AWAITED_FOR = 2  # times that work, since a hook's count of it is rougher than the compiler's
_WEIGHED_CALL = 8  # at which a function's arrays are looked at
_REPLAYED_FROM = 10  # times the weight on small arrays. A function of little but loops is watched only for that.
# Native code has to call Python for each item of these, and for most uses of one. Only a long body repays that.
_OF_OBJECTS = frozenset(map(type, map(iter, ("", "\N{DEGREE SIGN}", {0}, {0: 0}, {0: 0}.values(), {0: 0}.items()))))
_LONG_BODY_NS = 5000
LEAST_GAIN = 0.15  # the share of a region's time that native code must save
# `hot` is the nanoseconds of work from which a loop is looked at. `done` counts those of all loops so far, and
# `undecided` the loops that are running and may still be compiled. `first` says that none has been looked at yet.
# `pythons` is the part of `done` that was in loops which native code is known not to speed up.
# `on_ours` gives the nanoseconds that the runtime has counted, which the source cannot show.
# `awaited` is the work after which a running loop that has been looked at will be compiled, with those inside it.
work = SimpleNamespace(hot=25_000_000, done=0, pythons=0, undecided=0, awaited=0, first=True, on_ours=int)


def _largest_array(frame: FrameType) -> int:
    """Of the variables that the code can see, and of the attributes of the program's objects among them."""
    values = [*map(frame.f_globals.get, frame.f_code.co_names), *read_locals(frame).values()]
    own = [value for value in values if HOOKS in vars(sys.modules.get(type(value).__module__, sys))]
    return max(map(known_size, itertools.chain(values, *(_attributes(value) for value in own))), default=0)


def _attributes(value: Any) -> list[Any]:
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return []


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


def _source_of(items: Any) -> Any:
    """The iterator itself, or the first that a `zip` or an `enumerate` draws from."""
    return next(iter(items.__reduce__()[1]), None) if type(items) in (zip, enumerate) else items


class Counted:
    """A loop or a function of the script. An iteration of a function is a call."""

    def __init__(self, text: str) -> None:
        self._text, self.key = text, LoopKey.parsed(text)
        self.weight, self.work, self.iterations = self.key.weight, 0, 0  # The last two are what Python has done.
        self._is_weighed = self.key.reach == "elements"
        self.compiler: Any = None
        self.is_retired, self._patience, self._reason = False, 1, ""
        self._is_screened = False

    def retire(self, reason: str = "") -> None:
        hooks[self._text], self.is_retired, self._reason = self._plain(), True, reason
        if reason:
            report_for(self.key.path, self.key.line, self.key.column).reason = reason

    def _plain(self) -> Any:
        return None

    def _is_enough(self, total: int, own: int) -> bool:
        """It waits a while for a loop around it, which would take it in. The first has to pay for an import too."""
        if total < work.hot * self._patience:
            return False
        if not self._is_screened:
            return True
        if total < _AWAITED_FOR * work.awaited:
            return False
        return bool(total >= work.hot * ((4 if work.undecided > own else 1) + work.first * (1 if tier.records else 4)))

    def _weigh(self, frame: FrameType, count: int | None) -> None:
        size = _largest_array(frame) // (max(count or 1, 1) if self.key.reach == "rows" else 1)
        self.weight, self._is_weighed = self.weight * (1 + size // ELEMENTS_A_NODE), True

    def _is_pythons(self, pythons: int, spent: int) -> bool:
        """Whether its inner loops leave too little to gain, which is known without importing the compiler."""
        return self.compiler is None and not self.key.is_leaf and pythons > (1 - LEAST_GAIN) * spent

    def _passes_screening(self, frame: FrameType, total: int, own: int) -> bool:
        """Importing the compiler and asking it take long, so what is sure to be refused loses its hook well before."""
        if self._is_screened:
            return True
        self._is_screened = True
        if work.hot and (reason := reason_to_refuse(self.key, frame.f_globals, read_locals(frame))):
            self.retire(reason)
        return not self.is_retired and self._is_enough(total, own)

    def _find_compiler(self, name: str) -> bool:
        if not get_config().compile_loops:
            self.retire()
        elif work.hot and listens_for_float_errors():
            self._patience *= 3
            if self._patience > _MOST_PATIENCE:
                self.retire(_LISTENING)
        else:
            self.compiler, work.first = getattr(importlib.import_module("fuseline.loops.sites"), name)(self), False
        return self.compiler is not None


class Function(Counted):
    next_try = 0.0  # the number of the call

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._start = work.pythons, work.done

    def enter(self, closure: Any, *args: Any) -> list[Any] | None:
        """The result in a list, if native code has made the call."""
        if self.iterations == _WEIGHED_CALL:
            self._weigh(sys._getframe(1), None)
            if self._is_pythons(work.pythons - self._start[0], work.done - self._start[1] + self.weight):
                self.retire()
                return None
        if self.key.reach == "loops" and not (work.hot and self._may_be_replayed()):
            self.retire()
            return None
        return self._offer(self.weight, closure, args)

    def _may_be_replayed(self) -> bool:
        return not self._is_weighed or (self.weight >= _REPLAYED_FROM * self.key.weight and tier.has_arrays)

    def replay_instead(self, *details: Any) -> None:
        """Of native code, which comes back if the function's calls cannot be replayed."""
        self.compiler = importlib.import_module("fuseline.transforms.hot_functions").ReplaySite(self, *details)

    def _offer(self, promised: int, closure: Any, args: tuple[Any, ...]) -> list[Any] | None:
        self.iterations += 1
        if self.compiler is None or self.iterations < self.next_try:
            self.work, work.done = self.work + promised, work.done + promised
            if self.compiler or not self._is_enough(self.work, 0):
                return None
            if not (self._passes_screening(sys._getframe(2), self.work, 0) and self._find_compiler("FunctionSite")):
                return None
        return self.compiler.run(sys._getframe(2).f_globals, closure, args)  # type: ignore[no-any-return]


def _count(value: Any) -> int:
    if type(value) in ARRAYS:
        return len(value) if value.ndim else 0
    return value if type(value) is int else len(value) if type(value) in (list, tuple) else 0


class Comprehension(Function):
    short_ones = 0

    def enter(self, closure: Any, *sizes: Any) -> list[Any] | None:
        promised = self.weight * max(map(_count, sizes), default=0)
        if promised < _SHORTEST_NS and work.hot:
            self.short_ones += 1
            if self.short_ones > _MOST_SHORT_ONES:
                self.retire()
            return None
        return self._offer(promised, closure, ())


class Loop(Counted):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._form, self.runs = self.key.form.rstrip("+"), 0

    def _plain(self) -> Any:
        plain = _PLAIN[self._form]
        return partial(next, itertools.repeat(plain)) if self.key.form.endswith("+") else plain

    def with_cells(self, closure: Any) -> Callable[..., Any]:
        return partial(self.enter, closure=closure)

    def enter(self, *args: Any, closure: Any = None) -> Any:
        function = _PLAIN[self._form]
        if function is operator.call:
            function, args = args[0], args[1:]
        items, count, self.runs = function(*args), None, self.runs + 1
        if function in (iter, enumerate, zip, reversed) and args and type(args[0]) in SEQUENCES:
            count = len(args[0]) if type(args[0]) is not range or abs(args[0].stop - args[0].start) < 1 << 62 else None
        elif type(source := _source_of(items)) in _OF_OBJECTS and self.weight < _LONG_BODY_NS and work.hot:
            self._leave_to_python(operator.length_hint(source))
            return items
        if count is not None and self.key.is_leaf and self._is_weighed and self.compiler is None:
            promised = _ENTRY_NS + count * self.weight
            if not self._is_enough(self.work + promised, 0):
                self.work += promised
                self.iterations += count
                work.done += promised
                return items
        elif count is not None and self.compiler is not None and not self.compiler.is_worth_entering(count):
            work.done += count * self.weight
            return items
        if function not in (iter, enumerate, zip, reversed) or not SEQUENCES.issuperset(map(type, args)):
            function, args = iter, (items,)
        return self._run(items, function, args, count, closure)

    def _leave_to_python(self, count: int) -> None:
        """It is counted for a while, so that the loops around it learn where their time goes."""
        spent = _ENTRY_NS + count * self.weight
        self.work, work.done, work.pythons = self.work + spent, work.done + spent, work.pythons + spent
        if self.work >= work.hot and self.compiler is None:
            self.retire()

    def _is_hot(self, position: int, count: int | None, spent: int, own: int) -> bool:
        each = spent // position if position else self.weight if self.key.is_leaf and count is not None else 0
        total = self.work + spent + each * (count - position if count else 0)
        if not (self._is_enough(total, own) and self._passes_screening(sys._getframe(2), total, own)):
            return False
        if work.hot and self.runs > _MOST_SHORT_ONES and total < self.runs * (_ENTRY_NS + _SHORTEST_RUN_NS):
            self.retire(TOO_SHORT)
        return True

    def _run(self, items: Any, function: Any, args: tuple[Any, ...], count: int | None, closure: Any) -> Iterator[Any]:
        position, start, own, again = 0, work.done, int(self.compiler is None and (count is None or count > 2)), 0
        work.undecided, work.done, on_ours = work.undecided + own, work.done + _ENTRY_NS, work.on_ours()
        pythons, awaited = work.pythons, work.awaited
        try:
            while not self.is_retired:
                if position and not self._is_weighed:
                    self._weigh(sys._getframe(1), count)
                if work.pythons > pythons and self._is_pythons(
                    work.pythons - pythons, max(work.done - start + self.weight, work.on_ours() - on_ours)
                ):
                    self.retire()
                    break
                if (
                    position >= again
                    and position != count
                    and (
                        self.compiler
                        or self._is_hot(position, count, max(work.done - start, work.on_ours() - on_ours), own)
                    )
                ):
                    if self.is_retired or not (self.compiler or self._find_compiler("LoopSite")):
                        break
                    work.undecided, own, before = work.undecided - own, 0, position
                    position = self.compiler.run(sys._getframe(1), closure, function, args, position, count)
                    if position is None:
                        return
                    if position > before:
                        items = resumed(function, args, position)
                    again, work.awaited = self.compiler.next_try(position), max(awaited, self.compiler.awaited)
                if (item := next(items, self)) is self:
                    return
                position, self.iterations, work.done = position + 1, self.iterations + 1, work.done + self.weight
                box, item = [item], None
                yield box.pop()
        finally:
            spent = max(work.done - start, counted := work.on_ours() - on_ours)
            work.undecided, work.awaited, self.work = (
                work.undecided - own,
                min(awaited, work.awaited),
                self.work + spent,
            )
            self.weight = (
                max(self.weight, counted // position)
                if self.key.is_leaf and position and not self.compiler
                else self.weight
            )
        for item in items:  # `yield from` would close a generator that the script goes on using.
            yield item
        if self._reason in (PYTHONS, LIBRARYS):  # The loops around it are told, also of what was no longer counted.
            whole = spent * count // position if count and position else spent + (count or 0) * self.weight
            work.done = max(work.done, start + whole)
            work.pythons = pythons + work.done - start


class _Hooks(dict[str, Any]):
    """By key. `endings` has, by thread, how native code ended a loop: with a break, a result or StopIteration."""

    __slots__ = ("endings",)

    def __init__(self) -> None:
        self.endings: dict[int, tuple[Any, ...] | StopIteration] = {}

    def __missing__(self, text: str) -> Any:
        if kind := {"function": Function, "value": Comprehension}.get(text.partition(":")[0]):
            return self.setdefault(text, kind(text).enter)
        loop = Loop(text)
        return self.setdefault(text, loop.with_cells if loop.key.form.endswith("+") else loop.enter)

    def __reduce__(self) -> str:
        return "hooks"

    def has_ended(self) -> bool:
        return threading.get_ident() in self.endings

    def returns(self) -> bool:
        return bool(self.endings[threading.get_ident()])

    def ending(self) -> Any:
        if isinstance(found := self.endings.pop(threading.get_ident()), StopIteration):
            raise found
        return next(iter(found), None)


hooks = _Hooks()
