"""The code of a region as it is being built: its statements, its checks, and the words of its state block."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from fuseline.codegen import ir, regions
from fuseline.codegen.regions import STATE, memory_at
from fuseline.graph.ops.scalar import BOOL, F64, I64, Expr, Type, constant
from fuseline.loops.model import poly
from fuseline.loops.model.offload import Offload, Twofold
from fuseline.loops.model.poly import ANY, Poly
from fuseline.loops.model.values import Array, Unsupported, Value

REFUSED, FINISHED, BROKE, RETURNED, FIRST_EXIT = range(5)  # what the first word of the state block says
FUEL = 3_000_000  # about as many nanoseconds of work, between two looks at signals and other threads
HANDOVER_NS = 30_000  # to start a persistent kernel, and to take back its state
_SLOWER = 15  # than the host, for each operation on numbers


@dataclass
class Costs:
    """Estimates in nanoseconds, for one iteration of the region."""

    python: float = 0
    native: float = 0
    outside: float = 0  # that call-outs take themselves, which is in neither of those
    compiling: float = 0  # for the whole region, once
    largest: int = 0  # the elements of the largest operation
    stays_real: bool = False  # whether Python would leave that operation to NumPy
    irregular: bool = False  # whether shapes or offsets change, or values decide what runs
    shareable: float = 0  # the native work of the loops that make no call of Python's
    is_shared: bool = False  # whether threads share the iterations of one
    recording: float = 0  # what Python would take to record the work for plans
    on_device: float = 0  # for which a GPU's kernels are busy
    persistent: float = 0  # what `native` would be if a persistent kernel did the work
    largest_outside: int = 0  # the elements of the largest array that a call-out takes
    bytes_on_host: int = 0  # of the arrays that it finds there on entry
    bytes_on_device: int = 0


class Elsewhere(Exception):
    """The region is better on another device, or may be. Its argument is what it would cost on this one."""


class Serial(Exception):
    """The iterations of a loop cannot run side by side."""


@dataclass
class Task:
    """Iterations that another thread may run. It has a state block of its own, and may call nothing of Python's."""

    failed: ir.Block  # which a check that fails breaks out of
    moment: int  # What is older is the same in every iteration.
    assigned: dict[Hashable, None]
    counter: Poly = poly.ZERO
    accesses: list[tuple[Array, bool]] = field(default_factory=list)  # each with whether it writes
    state: Expr = STATE
    made: dict[Poly | None, Hashable] = field(default_factory=dict)  # by owner: the origin of an array of its own
    loops: int = 0  # that are open inside it
    allocate: Callable[..., Array] | None = None  # on a GPU, from a dtype, a shape and the order of its axes


class Code:
    """What lasts from one pass over the source to the next is made here, and the rest in `begin`."""

    def __init__(self, lanes: int, threads: int, offload: Offload | None = None) -> None:
        self.offload = offload
        self.lanes, self.threads = lanes, threads  # of float32 in a vector register, and of the processor
        self.has_masks = lanes >= 16  # whether masked loads and stores are single, quick instructions
        self.prologue: list[Any] = []  # runs on entry, and exits with REFUSED
        self.initial: dict[int, Any] = {}  # by slot: an object, or a function that gives a number
        self.kinds: dict[Hashable, tuple[int, Value]] = {None: (0, Value())}  # with its tag, and a value of the kind
        self.slots, self.roots = 1, 0
        self._slot_of: dict[Hashable, int] = {}
        self._integers: dict[Expr, Poly] = {}
        self._always: dict[Hashable, int] = {}  # the facts that the prologue has checked
        self.on_entry = False
        self.takes_ours = False  # whether the program's arrays are ours
        self.fuel = ir.Variable(I64)
        self.begin(dry=True)

    def begin(self, dry: bool) -> None:
        """A dry pass only looks for the types, so it may leave out code."""
        self.dry, self.costs, self.weight = dry, Costs(), 1.0  # The weight is how often this code runs.
        self.blocks: list[list[Any]] = [[]]
        self.facts: dict[Hashable, int] = {}  # by a polynomial's key: a number that it is not below
        self.exit: Callable[[], int] = lambda: REFUSED
        self.site: Hashable = None  # stands for the expression that is being compiled, in every pass
        self.temporaries: list[int] = []  # the roots that the present statement uses
        self.written: set[Hashable] = set()  # origins
        self._assumed: Expr | None = None
        self.task: Task | None = None
        self.calls = 0  # that need Python
        self.steps = 0  # that are twofold
        self.has_handed_over = False  # whether a persistent kernel would have left this block to the host by now
        if self.offload is not None:
            self.offload.kernels, self.offload.read_on_host = [], set()

    def add(self, *statements: Any) -> None:
        self.blocks[-1] += statements

    @contextmanager
    def block(self, body: list[Any] | None = None) -> Iterator[list[Any]]:
        """Collect statements that may not run, so what they check is forgotten afterwards."""
        facts, depth, has_handed_over = self.facts.copy(), len(self.blocks), self.has_handed_over
        self.blocks.append([] if body is None else body)
        try:
            yield self.blocks[-1]
        finally:
            del self.blocks[depth:]
            self.facts, self.has_handed_over = facts, has_handed_over

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.block() as body:
            yield
        self.add(ir.If(condition, body))

    @contextmanager
    def entering(self) -> Iterator[None]:
        """Add to the prologue."""
        outside = self.exit, self.facts, self.on_entry, self._assumed, self.weight
        self.exit, self.facts, self.on_entry, self._assumed, self.weight = lambda: REFUSED, self._always, True, None, 0
        self.blocks.append(self.prologue)
        task, calls, has_handed_over, self.task = self.task, self.calls, self.has_handed_over, None
        try:
            yield
        finally:
            self.blocks.pop()
            self.exit, self.facts, self.on_entry, self._assumed, self.weight = outside
            self.task, self.calls, self.has_handed_over = task, calls, has_handed_over

    @contextmanager
    def assuming(self, condition: Expr) -> Iterator[None]:
        """For code that has no effect, and whose checks count only if the condition holds."""
        outside = self._assumed, self.facts.copy()
        self._assumed = condition if self._assumed is None else self._assumed & condition
        try:
            yield
        finally:
            self._assumed, self.facts = outside

    def check(self, condition: Expr) -> None:
        if condition.op == "constant" and condition.detail:
            return
        unless = condition if self._assumed is None else condition | ~self._assumed
        if self.task is None:
            self.add(regions.Exit(self.exit(), None if unless.op == "constant" else unless))
        else:
            fail: Any = ir.Break(self.task.failed)
            self.add(fail if unless.op == "constant" else ir.If(~unless, [fail]))

    def needs_python(self) -> None:
        self.calls += 1
        if self.task is not None:
            raise Serial
        if self.offload is not None and not self.has_handed_over:
            self.costs.persistent, self.has_handed_over = self.costs.persistent + HANDOVER_NS * self.weight, True

    def twofold(self, on_host: Callable[[], ir.State], in_a_team: Callable[[Any], ir.State], size: Any = None) -> Any:
        """Add a step of a GPU's region, and give its results."""
        persistent, has_handed_over, task, self.task = self.costs.persistent, self.has_handed_over, self.task, None
        try:
            with self.block() as body:
                results = tuple(map(self.settled, on_host()))
        finally:
            self.costs.persistent, self.has_handed_over, self.task = persistent, has_handed_over, task
        self.steps += 1
        self.add(Twofold(body, results, in_a_team, size))
        return results

    def touch(self, array: Array, is_written: bool = False) -> None:
        if self.task is not None and array.owner is not None:
            self.task.accesses.append((array, is_written))

    def is_at_least(self, value: Poly, least: int = 0) -> bool:
        key, rest = value.split()
        return value.low >= least or any(
            key in facts and facts[key] + rest >= least for facts in (self.facts, self._always)
        )

    def is_known(self, fact: Hashable) -> bool:
        return fact in self.facts or fact in self._always

    def know(self, fact: Hashable) -> None:
        self.facts[fact] = 0

    def learn(self, not_negative: Poly) -> None:
        key, rest = not_negative.split()
        self.facts[key] = max(-rest, self.facts.get(key, -rest))

    def require_at_least(self, value: Poly, least: int = 0) -> None:
        if value.high < least and self._assumed is None:
            raise Unsupported("an operation that fails")
        if not self.is_at_least(value, least):
            self.check(value.expr >= least)
            self.learn(value - least)

    def require_within(self, value: Poly, low: int, high: int) -> Poly:
        if not self.is_at_least(value, low):
            self.check(value.expr >= low)
        if not self.is_at_least(-value, -high):
            self.check(value.expr <= high)
        return value.within(low, high)

    def require_equal(self, a: Poly, b: Poly) -> None:
        if not (self.is_at_least(a - b) and self.is_at_least(b - a)):
            if (a - b).constant is not None:
                raise Unsupported("shapes that do not fit")
            self.check(a.expr.eq(b.expr))
            self.learn(a - b)
            self.learn(b - a)

    def fixed(self, value: Poly) -> int:
        """Its example, as a constant. If it is known on entry, another value takes another variant."""
        if value.constant is None:
            if value.born:
                raise Unsupported("an axis or a step that changes")
            with self.entering():
                self.check(value.expr.eq(value.example))
        return value.example

    def _is_surely(self, not_negative: Poly) -> bool:
        """What is so on this entry is required of every entry."""
        if not self.is_at_least(not_negative) and not not_negative.born and not_negative.example >= 0:
            with self.entering():
                self.require_at_least(not_negative)
        return self.is_at_least(not_negative)

    def smaller(self, a: Poly, b: Poly) -> Poly:
        return a if self._is_surely(b - a) else b if self._is_surely(a - b) else poly.smaller(a, b)

    def larger(self, a: Poly, b: Poly) -> Poly:
        if self._is_surely(b - a) or self._is_surely(a - b):
            return (b if self.is_at_least(b - a) else a).within(max(a.low, b.low), ANY[1])
        return poly.larger(a, b)

    def atom(self, expr: Expr, example: int = 1, bounds: tuple[int, int] = ANY) -> Poly:
        if expr.op == "constant":
            return Poly.of(expr.detail)
        if expr not in self._integers:
            self._integers[expr] = Poly.atom(expr.to(I64), bounds, example, 0 if self.on_entry else None)
        return self._integers[expr]

    def tag_of(self, value: Value) -> int:
        return self.kinds.setdefault(value.kind, (len(self.kinds), value))[0]

    def is_kind(self, tag: Expr, value: Value) -> Expr:
        return tag.eq(self.tag_of(value))

    def load(self, address: Expr, type: Type = I64, offset: int = 0) -> Expr:
        index, result = constant(offset // type.dtype.itemsize, I64), Expr("variable", type)
        self.add(ir.Load(result, memory_at(address, type), index, None))
        return result

    def settled(self, value: Expr) -> Expr:
        """Worked out here and once, where an expression would be worked out in each block that uses it."""
        self.add(ir.Assign(variable := ir.Variable(value.type), value))
        return self.read(variable)

    def read(self, variable: ir.Variable) -> Expr:
        self.add(ir.Read(result := Expr("variable", variable.type), variable))
        return result

    @property
    def builder(self) -> ir.Builder:
        """For loop nests. It adds to the present block."""
        builder = ir.Builder()
        builder.blocks = self.blocks
        return builder

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If that turns out to be unsupported, none of its code is kept."""
        length, facts, costs = len(self.blocks[-1]), self.facts.copy(), replace(self.costs)
        try:
            yield
        except Unsupported:
            del self.blocks[-1][length:]
            self.facts, self.costs = facts, costs
            raise

    def call(self, function: str | Expr, result: Type, *args: Expr) -> Expr:
        self.needs_python()
        self.add(regions.Call(made := Expr("variable", result), function, args))
        return made

    @property
    def keeps_roots(self) -> bool:
        """A task on the CPU makes no array, and frees none."""
        return self.task is None or self.offload is not None

    def do(self, function: str, *args: Expr) -> None:
        if not self.keeps_roots:
            raise Serial
        self.add(regions.Call(None, function, args))

    def slot(self, name: Hashable, count: int = 1) -> int:
        """The first of some words of the state block."""
        if name not in self._slot_of:
            self._slot_of[name], self.slots = self.slots, self.slots + count
        return self._slot_of[name]

    def root(self, name: Hashable, count: int = 1) -> int:
        """The same, for words that own a reference. They lie before the block's address."""
        if (name, None) not in self._slot_of:
            self.roots += count
            self._slot_of[name, None] = -self.roots
        return self._slot_of[name, None]

    def address_of(self, slot: int) -> Expr:
        return STATE + 8 * slot

    def put(self, slot: int, value: Expr) -> None:
        """As a double or a 64-bit integer, for Python to read."""
        if self.task is not None and self.offload is not None:
            return  # It gives the host its variables when it ends.
        value = value.to(F64 if value.type.kind == "f" else I64)
        self.add(
            ir.Store(memory_at(self.task.state if self.task else STATE, value.type), constant(slot, I64), value, None)
        )

    def temporary(self) -> Expr:
        """The address of a root that is emptied when the statement ends."""
        self.temporaries.append(root := self.root(("temporary", len(self.temporaries))))
        return self.address_of(root)

    def hold(self, address: Expr) -> None:
        if self.keeps_roots:
            self.do("hold", self.temporary(), address)

    def release_temporaries(self, first: int) -> None:
        for root in self.temporaries[first:]:
            self.do("take", self.address_of(root), constant(0, I64))

    def given(self, name: Hashable, value: Any) -> Expr:
        """The address of an object, or the number that a `Given` gives, which is set before the code runs."""
        self.initial[slot := self.slot(("given", name))] = value
        return self.load(STATE, offset=8 * slot)

    def object(self, value: Any) -> Expr:
        return self.given(id(value), value)

    def charge(self, python: float, native: float = 0) -> None:
        """A GPU's thread is slow at short work on numbers. Long work is a call, which it would leave to the host."""
        on_a_thread = native + _SLOWER * min(max(native, 0), 30)
        self.costs.python += python * self.weight
        self.charge_step(on_a_thread if self.task and self.offload else native, on_a_thread)

    def charge_step(self, native: float, persistent: float) -> None:
        self.costs.native += native * self.weight
        self.costs.persistent += (native if self.has_handed_over else persistent) * self.weight

    def charge_ours(self, python: float) -> None:
        """What Python would spend only if the arrays were ours."""
        self.charge(python * self.takes_ours)

    def charge_recording(self, nanoseconds: float) -> None:
        self.costs.recording += nanoseconds * self.weight

    def spend(self, nanoseconds: Poly) -> None:
        self.add(ir.Assign(self.fuel, self.read(self.fuel) - nanoseconds.expr))


@dataclass(frozen=True)
class Given:
    """A number that differs from one process or one entry to the next, such as a function's address."""

    number: Callable[[Any], int]  # from the session


TRUE, FALSE = constant(1, BOOL), constant(0, BOOL)


def all_hold(conditions: Sequence[Expr]) -> Expr:
    found = ir.all_of(conditions)
    return TRUE if found is None else found


def any_holds(conditions: Sequence[Expr]) -> Expr:
    return ~all_hold([~condition for condition in conditions])
