"""Follow values through one function's bytecode, without running it.

A value is known while it goes from a variable through attributes and constant subscripts, or into a call. Any other use
makes it *escape*: from then on any code may do anything with it. So does an instruction that is not listed here, and
every jump, so being in doubt costs only precision. A branch on a known value is followed one way.
"""

from __future__ import annotations

import dis
import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple, Protocol, TypeAlias

from fuseline.bytecode import Step, inner_code, steps_of
from fuseline.guards import Opaque, Place


@dataclass(frozen=True, eq=False)
class Literal:
    value: Any


class Method(NamedTuple):
    function: Place
    receiver: Place


Value: TypeAlias = Place | Literal | Method | None  # None is unknown

_NULL = Literal(None)  # what Python puts beside a callee
_IDLE = frozenset(("NOP", "RESUME", "PRECALL", "MAKE_CELL", "COPY_FREE_VARS", "TO_BOOL", "NOT_TAKEN"))
_ONE_RESULT = ("BINARY_", "UNARY_", "BUILD_", "COMPARE_OP", "IS_OP", "CONTAINS_OP", "MAKE_FUNCTION", "SET_FUNCTION_")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_WRITES = ("STORE_FAST", "STORE_DEREF", "DELETE_FAST", "DELETE_DEREF")
_HARMLESS = ("LOAD_CLOSURE", "STORE_NAME", "DELETE_NAME")
_WITH_NAMES = frozenset(dis.opname[code] for code in (*dis.hasname, *dis.haslocal, *dis.hasfree))
_READ_THE_FRAME = ("super", "vars", "dir")


class World(Protocol):
    """What the values mean."""

    def escape(self, value: Value) -> None: ...
    def variable(self, function: Place, name: str, free: bool, stores: bool) -> Value: ...
    def attribute(self, owner: Value, name: str, stores: bool = False) -> Value: ...
    def item(self, holder: Value, key: Value, stores: bool = False) -> Value: ...
    def call(self, callee: Value, args: Sequence[Value], options: Mapping[str, Value]) -> Value: ...
    def test(self, value: Value, for_none: bool) -> bool | None: ...
    def imports(self, module: str) -> None: ...
    def formats(self) -> None: ...
    def reflects(self) -> None: ...


@lru_cache(maxsize=1024)
def _assignments(code: CodeType) -> Counter[str]:
    """How often each variable is assigned to, also by inner functions."""
    counts = Counter(step.argument for step in steps_of(code) if step.name in _WRITES)
    for inner in inner_code(code):
        counts.update({name: 2 for name in _assignments(inner) if name in inner.co_freevars})
    return counts


@lru_cache(maxsize=1024)
def _blocks(code: CodeType) -> tuple[dict[int, list[Step]], list[int]]:
    """The basic blocks by their offsets, in order, and the offsets at which the code may be entered."""
    entries = [0, *(entry.target for entry in dis.Bytecode(code).exception_entries)]  # type: ignore[attr-defined]
    starts = {*entries, *(step.argument for step in steps_of(code) if step.effect is None)}
    blocks: dict[int, list[Step]] = {}
    block: list[Step] = []
    for step in steps_of(code):
        if step.offset not in blocks and (step.offset in starts or block[-1].effect is None or block[-1].name in _ENDS):
            block = blocks[step.offset] = []
        block.append(step)
    return blocks, entries


def parameters_of(code: CodeType) -> tuple[str, ...]:
    """With those that collect the others last."""
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & 0x04) + bool(code.co_flags & 0x08)
    return code.co_varnames[:count]


class Flow:
    """One run through the code of a function, or of one that is defined inside it."""

    def __init__(self, world: World, function: Place, code: CodeType, outer: Flow | None = None) -> None:
        self._world, self._function, self._code, self._outer = world, function, code, outer
        self._assignments = _assignments(code) + Counter(parameters_of(code))
        self._known: dict[str, Value] = {}
        self._read_early: set[str] = set()
        self._stack: list[Value] = []
        self._keywords: tuple[str, ...] = ()
        self._inner: list[CodeType] = []

    def run(self, arguments: Mapping[str, Value]) -> int:
        """Returns the number of steps that it took."""
        for name, value in arguments.items():
            self._store(name, value)
        blocks, entries = _blocks(self._code)
        following = dict(zip(blocks, list(blocks)[1:], strict=False))
        waiting, done, count = sorted(entries), set(), 0
        while waiting:
            if (start := heapq.heappop(waiting)) in done:
                continue
            done.add(start)
            *body, last = blocks[start]
            for step in body:
                self._step(step)
            jumps = self._branch(last)
            self._clear()
            if last.effect is None and jumps is not False:
                heapq.heappush(waiting, last.argument)
            if not jumps and not last.name.startswith(_ENDS) and start in following:
                heapq.heappush(waiting, following[start])
            count += len(body) + 1
        return count + sum(Flow(self._world, self._function, code, self).run({}) for code in self._inner)

    def _branch(self, step: Step) -> bool | None:
        """Whether the last step of a block jumps, if that is known."""
        if not step.name.startswith("POP_JUMP"):
            self._step(step)
            return None
        outcome = self._world.test(self._pop(), for_none=step.name.endswith("NONE"))
        return None if outcome is None else outcome == step.name.endswith(("IF_TRUE", "IF_NONE"))

    def _pop(self) -> Value:
        return self._stack.pop() if self._stack else None

    def _take(self, count: int) -> list[Value]:
        return [self._pop() for _ in range(count)][::-1]

    def _clear(self) -> None:
        while self._stack:
            self._world.escape(self._stack.pop())

    def _load(self, name: str, stores: bool = False) -> Value:
        if name in self._code.co_freevars:
            outer = self._outer
            return outer._load(name, stores) if outer else self._world.variable(self._function, name, True, stores)
        if name not in self._known:
            self._read_early.add(name)
        return self._known.get(name)

    def _store(self, name: str, value: Value) -> None:
        if name in self._code.co_freevars:
            self._load(name, stores=True)
        elif self._assignments[name] == 1 and name not in self._read_early:
            self._known[name] = value
            return
        self._world.escape(value)

    def _push(self, step: Step, value: Value, extra: int) -> None:
        """`extra` is the step's effect when it also makes ready for a call."""
        self._stack += [_NULL, value] if step.effect == extra else [value]

    def _call(self, count: int, keywords: tuple[str, ...]) -> None:
        first, second, *args = self._take(count + 2)
        if first is not _NULL and second is not _NULL:  # A decorator, or a callee that has escaped.
            self._world.escape(first)
            first, args = None, [second, *args]
        given = len(args) - len(keywords)
        options = dict(zip(keywords, args[given:], strict=True))
        self._stack.append(self._world.call(second if first is _NULL else first, args[:given], options))

    def _step(self, step: Step) -> None:
        world, stack, argument = self._world, self._stack, step.argument
        match step.name:
            case name if name in _IDLE:
                pass
            case "PUSH_NULL":
                stack.append(_NULL)
            case "LOAD_CONST":
                self._inner += [argument] * isinstance(argument, CodeType)
                stack.append(Literal(argument))
            case "LOAD_FAST" if argument in self._code.co_freevars:  # The cell itself, for an inner function.
                stack.append(None)
            case "LOAD_FAST" | "LOAD_DEREF":
                stack.append(self._load(argument))
            case "STORE_FAST" | "STORE_DEREF":
                self._store(argument, self._pop())
            case "DELETE_FAST" | "DELETE_DEREF":
                self._store(argument, None)
            case "LOAD_GLOBAL":
                for local in (*self._code.co_varnames, *self._code.co_freevars) if argument in _READ_THE_FRAME else ():
                    world.escape(self._load(local) if local != "__class__" else None)
                self._push(step, world.variable(self._function, argument, False, False), 2)
            case "STORE_GLOBAL" | "DELETE_GLOBAL":
                world.variable(self._function, argument, False, True)
                self._clear()
            case "LOAD_FROM_DICT_OR_GLOBALS" | "LOAD_FROM_DICT_OR_DEREF":
                is_global = step.name.endswith("GLOBALS")
                stack.append(
                    world.variable(self._function, argument, False, False) if is_global else self._load(argument)
                )
                self._clear()
            case "LOAD_ATTR":
                self._push(step, world.attribute(self._pop(), argument), 1)
            case "LOAD_SUPER_ATTR" | "IMPORT_FROM":
                self._clear()
                world.attribute(None, argument)
            case "STORE_ATTR" | "DELETE_ATTR":
                world.attribute(self._pop(), argument, stores=True)
                world.escape(self._pop() if step.name == "STORE_ATTR" else None)
            case "BINARY_SUBSCR":
                stack.append(world.item(*self._take(2)))  # type: ignore[arg-type]
            case "STORE_SUBSCR":
                value, holder, key = self._take(3)
                world.item(holder, key, stores=True)
                world.escape(value)
            case "COPY" | "SWAP":
                stack += (top := self._take(argument))
                if step.name == "COPY":
                    stack.append(top[0])
                else:
                    stack[-1], stack[-argument] = top[0], top[-1]
            case "KW_NAMES":
                self._keywords = argument
            case "CALL":
                keywords, self._keywords = self._keywords, ()
                self._call(argument, keywords)
            case "CALL_KW" if isinstance(names := stack[-1] if stack else None, Literal):
                stack.pop()
                self._call(argument, names.value)
            case "IMPORT_NAME":
                level = self._take(2)[0]
                world.imports(argument if isinstance(level, Literal) and not level.value else "." + argument)
                stack.append(None)
            case _:
                self._other(step)

    def _other(self, step: Step) -> None:
        name, stack = step.name, self._stack
        top = getattr(stack[-1], "value", None) if stack else None
        if name.startswith(("FORMAT_", "CONVERT_")) or (step.argument in ("%", "%=") and type(top) not in (int, float)):
            self._world.formats()
        elif name == "MATCH_CLASS":
            self._world.reflects()
        elif name in _WITH_NAMES and name not in _HARMLESS:
            raise Opaque(f"the instruction {name}, which is new to fuseline")
        if name.startswith(_ONE_RESULT) and step.effect is not None:
            for operand in self._take(1 - step.effect):
                self._world.escape(operand)
            stack.append(None)
        elif name == "LOAD_CLOSURE":
            stack.append(None)
        else:
            self._clear()
