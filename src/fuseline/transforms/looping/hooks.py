"""While a gradient is taken, give the program's functions that it may call a version of their code with hooked loops.

Both versions do the same. So it does no harm to miss a function, or to hook one that another thread is using.
"""

import builtins
import functools
import importlib
import inspect
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count, islice
from operator import attrgetter
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakSet

from fuseline import trust
from fuseline.arrays.memo import remember
from fuseline.bytecode import inner_code, jumps_back
from fuseline.config import get_config
from fuseline.errors import CompileError
from fuseline.frontend.source import compiled_like, definition_of, is_rewritten, stand_ins
from fuseline.guards import is_leaf
from fuseline.packages import is_installed
from fuseline.runtime.log.records import log
from fuseline.transforms.gradients.tape import Tape
from fuseline.transforms.looping import driver
from fuseline.transforms.looping.rewriting import HOOK, is_body, with_hooked_loops
from fuseline.transforms.looping.runs import Capture

_MOST_OBJECTS, _MOST_ITEMS = 500, 16  # that are searched, and of one container
_CALLED = ("__call__", "__init__", "forward")
_place = attrgetter("co_name", "co_firstlineno", "co_freevars")
_users: dict[FunctionType, WeakSet[object]] = {}  # with the tapes that need each hooked
_swapping = threading.RLock()  # The collector may finish an interrupted `capturing_loops` at any time.
_serials = count()
vars(builtins)[HOOK] = driver.repeat


@functools.lru_cache(maxsize=1024)
def _names_used(code: CodeType) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*code.co_names, *(name for inner in inner_code(code) for name in _names_used(inner))]))


@functools.lru_cache(maxsize=1024)
def _has_loops(code: CodeType) -> bool:
    resumes = code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    return not resumes and (jumps_back(code) or any(map(_has_loops, inner_code(code))))


def _cell_contents(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            yield cell.cell_contents


def _namespaces(value: Any) -> list[Any]:
    """Where its attributes may be, found without running any of the program's code."""
    classes = (value if isinstance(value, type) else type(value)).__mro__
    found = [vars(each) for each in classes if not trust.is_library_class(each)]
    is_open = not trust.is_library(value.__name__) if type(value) is ModuleType else not isinstance(value, type)
    with suppress(AttributeError):
        found += [object.__getattribute__(value, "__dict__")] if is_open else []
    return found


def _functions_behind(roots: Sequence[Any]) -> Iterator[FunctionType]:
    """The program's own. They are found by the names that they give each other."""
    waiting, seen, names = deque(roots), dict[int, Any](), dict.fromkeys(_CALLED)
    spaces: list[tuple[Any, int]] = []  # each with how many of the names have been looked for in it
    while waiting and len(seen) < _MOST_OBJECTS:
        value = waiting.popleft()
        if id(value) not in seen and not is_leaf(kind := type(value)):
            seen[id(value)] = value
            if kind is FunctionType and value.__globals__.get("__package__") == "fuseline.transforms":
                waiting.append(vars(value).get("__wrapped__"))
            elif kind is FunctionType:
                code = stand_ins.get(value.__code__, value.__code__)
                if not (trust.is_library_function(value) or is_installed(code.co_filename)):
                    names |= dict.fromkeys(used := _names_used(code))
                    waiting += [*map(value.__globals__.get, used), *_cell_contents(value), *(value.__defaults__ or ())]
                    yield value
            elif kind in (MethodType, staticmethod, classmethod):
                waiting += value.__func__, getattr(value, "__self__", None)
            elif kind is functools.partial:
                waiting += value.func, value.args, value.keywords
            elif kind in (list, tuple, dict):
                waiting += islice(value.values() if kind is dict else value, _MOST_ITEMS)
            elif str(kind.__module__).startswith("fuseline.transforms."):
                waiting.append(getattr(value, "__wrapped__", None))
            elif not trust.is_fixed(value) and not is_installed(_file_of(value)):
                spaces += [(each, 0) for each in _namespaces(value)]
        if not waiting:
            wanted = list(names)
            waiting += [space[name] for space, done in spaces for name in wanted[done:] if name in space]
            spaces = [(space, len(wanted)) for space, _ in spaces]


def _file_of(value: Any) -> str:
    kind = value if issubclass(type(value), type) else type(value)
    module = value if type(value) is ModuleType else sys.modules.get(kind.__module__)
    return "" if module is None else str(vars(module).get("__file__") or "")


def _all_inside(code: CodeType) -> Iterator[CodeType]:
    for inner in inner_code(code):
        yield from (inner, *_all_inside(inner))


def _finished(code: CodeType, outer: CodeType, original: CodeType) -> CodeType:
    """A traceback shows a loop's body as part of its function, and an inner function with no hook has its own code.

    Code is a key, and equal code may come from two files. So each that is new gets a constant that no other has.
    """
    if is_body(code.co_name):
        code = code.replace(co_name=outer.co_name, co_qualname=outer.co_qualname)
    elif HOOK not in _names_used(code):
        same = [each for each in _all_inside(original) if _place(each) == _place(code)]
        return same[0] if len(same) == 1 else code
    constants = (_finished(x, code, original) if type(x) is CodeType else x for x in code.co_consts)
    return code.replace(co_consts=(*constants, next(_serials)))


_hooked: dict[tuple[CodeType, str], CodeType | None] = {}


def _hooked_code(function: FunctionType) -> CodeType | None:
    code = function.__code__
    try:
        definition = with_hooked_loops(definition_of(function))
    except CompileError:
        return None
    if definition is None or (written := compiled_like(definition, code)) is None:
        return None
    hooked: CodeType | None = written
    if is_rewritten(code.co_filename):
        rewriting, originals = (importlib.import_module(f"fuseline.interop.{x}") for x in ("rewriting", "originals"))
        hooked = compiled_like(rewriting.rewrite_function(definition, function.__globals__), code)
    if hooked is None or hooked.co_freevars != code.co_freevars:
        return None
    hooked = _finished(hooked.replace(co_qualname=code.co_qualname), code, code)
    if is_rewritten(code.co_filename):
        originals.pair(hooked, written)
    stand_ins[hooked] = code
    return hooked


def _hook(function: FunctionType, tape: Tape) -> None:
    if function not in _users:
        if not _has_loops(code := function.__code__):
            return
        if (key := (code, code.co_filename)) not in _hooked:
            remember(_hooked, key, _hooked_code(function), 256)
        if (hooked := _hooked[key]) is None:
            return
        _users[function] = WeakSet([tape])
        function.__code__ = hooked
    _users[function].add(tape)


def _unhook(ended: Tape) -> None:
    """Also for any earlier gradient in which Ctrl-C came just here."""
    for function, tapes in list(_users.items()):
        tapes.discard(ended)
        if tapes.isdisjoint(log.observers):
            function.__code__ = stand_ins.get(function.__code__, function.__code__)
            del _users[function]


@contextmanager
def capturing_loops(tape: Tape, roots: Sequence[Any]) -> Iterator[None]:
    """For a tape whose backward pass will run once, unobserved. The roots are a function and its arguments."""
    token = driver.capture.set(Capture(tape))
    try:
        if get_config().compile_loops and sys.gettrace() is None:
            with _swapping:
                for function in _functions_behind(roots):
                    _hook(function, tape)
        yield
    finally:
        driver.capture.reset(token)
        with _swapping:
            _unhook(tape)
