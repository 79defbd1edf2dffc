"""Build the code of a GPU's threads from the expressions of a region, which are the host's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from fuseline.codegen import ir
from fuseline.codegen.ir import State
from fuseline.graph.ops.casts import from_memory, memory_type, to_memory
from fuseline.graph.ops.scalar import INDEX32, Expr, Type, constant, from_parts, parts
from fuseline.graph.ops.scalar import Number as Register
from fuseline.loops.forms import driver
from fuseline.loops.model.code import Code
from fuseline.loops.model.poly import Poly
from fuseline.loops.model.values import Array, Unsupported

ZERO_INDEX = constant(0, INDEX32)


class Threads(ir.Builder, ABC):
    """Groups of so many threads, which share some work. A value that does not depend on the thread is *taken*."""

    filling = 1 << 16  # about how many threads there are in all, if there is work for them

    def __init__(self, code: Code, threads: int) -> None:
        super().__init__()
        self.code, self.threads, target = code, threads, driver.offload_of(code).target
        self.warp = min(target.lanes, threads) if target.shuffles else 1  # threads that can exchange registers
        self.thread, self.group = Expr("thread", INDEX32), Expr("group", INDEX32)
        self.scalars: dict[Expr, Expr] = {}  # by the host's value
        self._own = {self.thread, self.group}
        self._rebuilt: dict[Expr, Expr | None] = {}

    def _variable(self, type: Type, lanes: int = 1, depth: int | None = None) -> Expr:
        return self.marked(super()._variable(type, lanes, depth))

    def marked(self, value: Expr) -> Expr:
        """As one that the threads work out."""
        self._own.add(value)
        return value

    def passed(self, value: Expr) -> Expr:
        """As an argument of the kernel."""
        if value not in self.scalars:
            self.scalars[value] = self.marked(Expr("scalar", value.type, detail=len(self.scalars)))
        return self.scalars[value]

    @abstractmethod
    def taken(self, value: Expr) -> Expr: ...

    @abstractmethod
    def _memory(self, array: Array) -> tuple[ir.Memory, Expr]:
        """With the index of its first element."""

    @abstractmethod
    def over(self, groups: Poly, body: Callable[..., None], at_once: int = 1) -> None:
        """Do the work of so many groups. The body takes the numbers of up to `at_once`, which may be past the last."""

    def _mine(self, expr: Expr) -> Expr | None:
        """None for a value of the host's."""
        if expr in self._own:
            return expr
        if expr not in self._rebuilt:
            found = None
            if any([self._mine(arg) is not None for arg in expr.args]):  # noqa: C419
                args = tuple(map(self.own, expr.args))
                is_same = all(a is b for a, b in zip(args, expr.args, strict=True))
                self._own.add(found := expr if is_same else Expr(expr.op, expr.type, *args, detail=expr.detail))
            self._rebuilt[expr] = found
        return self._rebuilt[expr]

    def own(self, expr: Expr) -> Expr:
        if (found := self._mine(expr)) is not None:
            return found
        return expr if expr.op == "constant" else self.taken(expr)

    def owned(self, value: Register) -> State:
        return tuple(map(self.own, parts(value)))

    def number(self, value: Poly) -> Expr:
        return self.taken(value.index) if value.constant is None else constant(value.example, INDEX32)

    def _places(self, array: Array, index: Expr) -> tuple[ir.Memory, list[Expr]]:
        (memory, offset), count = self._memory(array), 1 + (array.dtype.kind == "c")
        return memory, [offset + self.own(index) * count + part for part in range(count)]

    def fetch(self, array: Array, index: Expr, mask: Expr | None) -> Register:
        memory, places = self._places(array, index)
        return from_parts(tuple(from_memory(self.load(memory, place, mask), array.dtype) for place in places))

    def put(self, array: Array, index: Expr, value: Register, mask: Expr | None) -> None:
        memory, places = self._places(array, index)
        for place, part in zip(places, parts(value), strict=True):
            self.store(memory, place, self.own(to_memory(part, array.dtype)), None if mask is None else self.own(mask))

    def fold(self, first: Expr, stop: Expr, step: Expr, start: State, body: Callable[[Expr, State], State]) -> State:
        """Like `loop`, for a step that is not a constant."""
        counter, cells = ir.Variable(INDEX32), [ir.Variable(each.type) for each in start]
        self.add(*map(ir.Assign, (counter, *cells), (first, *start)))
        with self.block() as each:
            self.add(ir.If((number := self.read(counter)) >= stop, [ir.Jump("break")]))
            self.add(*map(ir.Assign, (counter, *cells), (number + step, *body(number, tuple(map(self.read, cells))))))
        self.add(ir.Repeat(each))
        return tuple(map(self.read, cells))

    def passed_round(self, values: State, giver: tuple[Expr, Expr], taker: tuple[Expr, Expr | None]) -> State:
        """Through shared memory. Each of the two is a place there, and whether this thread takes part."""
        bits = [value.to(Type("u", 8)) if value.type.kind == "b" else value for value in values]
        memories = [self.shared_array(each.type, self.threads) for each in bits]
        for memory, each in zip(memories, bits, strict=True):
            self.store(memory, giver[0], each, giver[1])
        self.barrier()
        return tuple(self.load(memory, *taker).to(old.type) for memory, old in zip(memories, values, strict=True))


class Launch(Threads):
    """A kernel for one step, with a group for each part of its work. The host works out what it takes."""

    def __init__(self, code: Code, name: str) -> None:
        super().__init__(code, driver.offload_of(code).group)
        self._name = name
        self._buffers: dict[tuple[Poly, Type], tuple[ir.Memory, Expr]] = {}  # each with the offset of its address

    def taken(self, value: Expr) -> Expr:
        return self.passed(value)

    def _memory(self, array: Array) -> tuple[ir.Memory, Expr]:
        if (key := (array.address, element := memory_type(array.dtype))) not in self._buffers:
            self._buffers[key] = ir.Memory(element, len(self._buffers)), self.passed(constant(0, INDEX32))
        return self._buffers[key]

    def over(self, groups: Poly, body: Callable[..., None], at_once: int = 1) -> None:
        """It adds the launch to the region."""
        body(self.group)
        if len(self._buffers) > driver.offload_of(self.code).target.max_buffers:
            raise Unsupported("more arrays than one kernel can take")
        memories, offsets = zip(*self._buffers.values(), strict=True)
        function = self.function(self._name, self.threads)
        kernel = ir.Kernel(INDEX32, 0, memories, [x.type for x in self.scalars], [function])
        words = [*(address.expr for address, _ in self._buffers), *self.scalars]
        driver.launch(self.code, kernel, [offset.detail for offset in offsets], words, groups.expr)
