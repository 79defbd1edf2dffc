"""Loop nests as kernels for a GPU, and the native code that launches them and reads their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any, NamedTuple, Protocol

from fuseline.codegen import ir
from fuseline.codegen.ir import State
from fuseline.codegen.regions import STATE, memory_at
from fuseline.graph.ops.casts import cast, from_memory, memory_type, to_memory
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.scalar import (
    BOOL,
    I32,
    I64,
    INDEX32,
    U8,
    Expr,
    Type,
    constant,
    from_parts,
    parts,
    select_number,
)
from fuseline.graph.ops.scalar import Number as Register
from fuseline.loops.model import poly
from fuseline.loops.model.code import Code, Given
from fuseline.loops.model.offload import PARTIALS, REQUEST, Offload, Word
from fuseline.loops.model.poly import ONE, ZERO, Poly
from fuseline.loops.model.values import Array, Unsupported

_MOST = (1 << 31) - (1 << 20)  # elements of a nest, so that indices take 32 bits
_FUEL = 120  # for a launch, and as much for each million elements, so that other threads run ten times a second
_PLANNING_NS = 300_000  # for plans, where a shape changes
_STEP_NS = 60  # for a thread to take one more element of a reduction
_FILLING = 1 << 16  # threads that keep a GPU busy


class Axis(NamedTuple):
    extent: Poly
    strides: tuple[Poly, ...]  # of each array
    is_reduced: bool


class Reducer(NamedTuple):
    """`take` adds an element of each map to the total, and `merge` adds another total."""

    start: Register
    take: Callable[..., Register]
    merge: Callable[[Register, Register], Register]
    dtype: DType  # of the total


class _Nest(Protocol):
    code: Code
    arrays: list[Array]
    axes: list[Axis]
    size: Poly
    cost: int

    def values(self, lanes: Any) -> list[Register]: ...


def _offload(code: Code) -> Offload:
    assert code.offload is not None
    return code.offload


def _word(code: Code, word: int) -> Expr:
    return code.load(_table(code), I64, 8 * word)


def _table(code: Code) -> Expr:
    return code.given("table", Given(lambda session: session.table))


def ask(code: Code, method: str, *words: Expr) -> Expr:
    """Call a method of the session. The result is a new reference, or 0 with an error set."""
    for slot, word in enumerate(words, code.slot(*REQUEST)):
        code.put(slot, word)
    caller = code.given(("ask", method), methodcaller(method))
    return code.call("PyObject_CallOneArg", I64, caller, code.load(STATE, I64, 8 * code.slot("session")))


def _by_driver(code: Code, natively: Callable[[], Expr], method: str, *words: Expr) -> None:
    """If the driver refuses, the session tries, and so raises the right error."""

    def by_session() -> None:
        code.do("Py_DecRef", result := ask(code, method, *words))
        code.check(result.ne(0))

    if not _offload(code).is_native:
        return by_session()
    entered = code.call(_word(code, Word.PUSH), I32, _word(code, Word.CONTEXT))
    code.add(ir.Assign(status := ir.Variable(I32), entered))
    with code.when(entered.eq(0)):
        code.add(ir.Assign(status, natively()))
        code.call(_word(code, Word.POP), I32, code.address_of(code.slot("context")))
    with code.when(code.read(status).ne(0)):
        return by_session()


def _download(code: Code, address: Expr, nbytes: Expr) -> Expr:
    """Gives the host's address of the bytes."""
    first, offload = code.slot("downloaded", 2 * PARTIALS), _offload(code)

    def natively() -> Expr:
        status = code.call(
            _word(code, Word.DOWNLOAD), I32, code.address_of(first), address, nbytes, _word(code, Word.STREAM)
        )
        return status | code.call(_word(code, Word.WAIT), I32, _word(code, Word.STREAM))

    code.charge(0, offload.wait_ns)
    if not code.dry:
        code.spend(Poly.of(3 * _FUEL))
        _by_driver(code, natively, "download", address, nbytes, constant(first, I64))
    return code.address_of(first)


def _host_element(code: Code, address: Expr, dtype: DType) -> Register:
    element = memory_type(dtype)
    offsets = range(0, dtype.itemsize, element.dtype.itemsize)
    return from_parts(tuple(from_memory(code.load(address, element, offset), dtype) for offset in offsets))


class _Kernel(ir.Builder):
    """What does not depend on the thread is worked out by the host, and passed."""

    def __init__(self, code: Code) -> None:
        super().__init__()
        self.code, self.threads = code, _offload(code).group
        self.thread, self.group = Expr("thread", INDEX32), Expr("group", INDEX32)
        self._inner: dict[Expr, Expr | None] = {self.thread: self.thread, self.group: self.group}
        self._passed: dict[Expr, Expr] = {}  # by the host's value
        self._numbers: dict[Poly, Expr] = {}
        self._buffers: dict[tuple[Poly, Type], tuple[ir.Memory, Expr]] = {}  # each with the offset of its address

    def _variable(self, type: Type, lanes: int = 1, depth: int | None = None) -> Expr:
        made = super()._variable(type, lanes, depth)
        self._inner[made] = made
        return made

    def _scalar(self, value: Expr) -> Expr:
        if value not in self._passed:
            scalar = self._passed[value] = Expr("scalar", value.type, detail=len(self._passed))
            self._inner[scalar] = scalar
        return self._passed[value]

    def _rebuilt(self, expr: Expr) -> Expr | None:
        """None for a value of the host's."""
        if expr not in self._inner:
            found = None
            if any([self._rebuilt(arg) is not None for arg in expr.args]):  # noqa: C419
                args = tuple(map(self.own, expr.args))
                found = (
                    expr
                    if all(a is b for a, b in zip(args, expr.args, strict=True))
                    else Expr(expr.op, expr.type, *args, detail=expr.detail)
                )
                self._inner[found] = found
            self._inner[expr] = found
        return self._inner[expr]

    def own(self, expr: Expr) -> Expr:
        if (found := self._rebuilt(expr)) is not None:
            return found
        return expr if expr.op == "constant" else self._scalar(expr)

    def owned(self, value: Register) -> State:
        return tuple(map(self.own, parts(value)))

    def number(self, value: Poly) -> Expr:
        if value not in self._numbers:
            is_constant = value.constant is not None
            self._numbers[value] = (
                constant(value.example, INDEX32) if is_constant else self._scalar(value.expr.to(INDEX32))
            )
        return self._numbers[value]

    def _places(self, array: Array, index: Expr) -> tuple[ir.Memory, list[Expr]]:
        element, count = memory_type(array.dtype), 1 + (array.dtype.kind == "c")
        if (key := (array.address, element)) not in self._buffers:
            self._buffers[key] = ir.Memory(element, len(self._buffers)), self._scalar(constant(0, INDEX32))
        memory, offset = self._buffers[key]
        return memory, [offset + self.own(index) * count + part for part in range(count)]

    def fetch(self, array: Array, index: Expr, mask: Expr | None) -> Register:
        memory, places = self._places(array, index)
        return from_parts(tuple(from_memory(self.load(memory, place, mask), array.dtype) for place in places))

    def put(self, array: Array, index: Expr, value: Register, mask: Expr | None) -> None:
        memory, places = self._places(array, index)
        for place, part in zip(places, parts(value), strict=True):
            self.store(memory, place, self.own(to_memory(part, array.dtype)), None if mask is None else self.own(mask))

    def launch(self, name: str, groups: Poly) -> None:
        code, offload = self.code, _offload(self.code)
        if len(self._buffers) > offload.target.max_buffers:
            raise Unsupported("more arrays than one kernel can take")
        memories = [memory for memory, _ in self._buffers.values()]
        offsets = [offset.detail for _, offset in self._buffers.values()]
        kernel = ir.Kernel(INDEX32, 0, memories, [x.type for x in self._passed], [self.function(name, self.threads)])
        offload.kernels.append((kernel, offsets))
        number, words = len(offload.kernels) - 1, [*(address.expr for address, _ in self._buffers), *self._passed]
        first = code.slot(("arguments", len(words)), len(words) + 1) + 1

        def natively() -> Expr:
            grid = [groups.expr.to(I32), *(constant(each, I32) for each in (1, 1, self.threads, 1, 1, 0))]
            code.put(first - 1, code.address_of(first))
            code.add(
                ir.Store(
                    memory_at(_table(code), I64), constant(Word.LAUNCHES, I64), _word(code, Word.LAUNCHES) + 1, None
                )
            )
            rest = _word(code, Word.STREAM), code.address_of(first - 1), constant(0, I64)
            return code.call(_word(code, Word.LAUNCH), I32, _word(code, Word.FUNCTIONS + number), *grid, *rest)

        with code.when(groups.expr > 0):
            for slot, word in enumerate(words, first):
                word = word.to(U8) if word.type == BOOL else word
                code.add(ir.Store(memory_at(code.address_of(slot), word.type), constant(0, I64), word, None))
            _by_driver(code, natively, "launch", constant(number, I64), groups.expr, constant(first, I64))


class _Thread(NamedTuple):
    """Where one thread is in a nest. It stands in for the CPU's lanes."""

    kernel: _Kernel
    arrays: Sequence[Array]
    steps: Sequence[tuple[Axis, Expr]]
    mask: Expr | None

    def along(self, axes: Sequence[Axis], place: Expr) -> _Thread:
        """`place` counts the elements of these axes in order."""
        steps = list(self.steps)
        for axis in axes[:0:-1]:
            extent = self.kernel.number(poly.larger(axis.extent, ONE))
            steps.append((axis, place % extent))
            place = place / extent
        return self._replace(steps=[*steps, *((axis, place) for axis in axes[:1])])

    def offset(self, number: int) -> Expr:
        terms = (place * self.kernel.number(axis.strides[number]) for axis, place in self.steps)
        return sum(terms, constant(0, INDEX32))

    def read(self, number: int) -> Register:
        if (array := self.arrays[number]).owner is None:
            return sum((place.to(I64) * axis.strides[number].expr for axis, place in self.steps), array.address.expr)
        return self.kernel.fetch(array, self.offset(number), self.mask)

    def gather(self, array: Array, index: Expr) -> Register:
        return self.kernel.fetch(array, index.to(INDEX32), self.mask)


def _parts_of(count: Poly, each: int) -> Poly:
    return poly.quotient(count + (each - 1), Poly.of(each))


def _charge(nest: _Nest, depth: int = 0) -> None:
    """`depth` is how many elements one thread takes."""
    code, offload = nest.code, _offload(nest.code)
    extents = [[axis.extent.example for axis in nest.axes if axis.strides[n] != 0] for n in range(len(nest.arrays))]
    sizes = {
        (x.owner, x.dtype): poly.product(map(Poly.of, own)).example * x.dtype.itemsize
        for x, own in zip(nest.arrays, extents, strict=True)
        if x.owner is not None
    }
    busy = max(sum(sizes.values()) / offload.bandwidth, nest.size.example * nest.cost / offload.target.threads * 30)
    code.charge(0, max(offload.launch_ns, 2000 + busy, depth * _STEP_NS))
    code.charge_recording(_PLANNING_NS * bool(nest.size.born))
    code.costs.on_device += busy * code.weight
    code.costs.compiling += offload.compiling_ns
    code.require_within(nest.size, 0, _MOST)
    if not code.dry:
        code.spend(_parts_of(nest.size * _FUEL, 1 << 20) + _FUEL * offload.launch_ns // 4000)


def write(nest: _Nest) -> None:
    """The nest's first array is the target. Its maps are the source, and perhaps where that is wanted."""
    _charge(nest)
    if not nest.code.dry:
        kernel = _Kernel(nest.code)
        place = kernel.group * kernel.threads + kernel.thread
        at = _Thread(kernel, nest.arrays, (), inside := place < kernel.number(nest.size)).along(nest.axes, place)
        value, *only = nest.values(at)
        kernel.put(nest.arrays[0], at.offset(0), value, ir.all_of([inside, *(parts(each)[0] for each in only)]))
        kernel.launch("assign", _parts_of(nest.size, kernel.threads))


def put(code: Code, array: Array, value: Register) -> None:
    """The array's first element."""
    code.charge(0, _offload(code).launch_ns)
    code.costs.compiling += _offload(code).compiling_ns
    if not code.dry:
        kernel = _Kernel(code)
        code.spend(Poly.of(_FUEL))
        kernel.put(array, constant(0, INDEX32), value, kernel.thread.eq(0))
        kernel.launch("put", ONE)


def get(code: Code, array: Array) -> Register:
    """The array's first element."""
    offload = _offload(code)
    if len(array.origins) == 1 and (origin := next(iter(array.origins))) in offload.on_host:
        offload.read_on_host.add(origin)
        return _host_element(code, (array.address + offload.on_host[origin]).expr, array.dtype)
    return _host_element(code, _download(code, array.address.expr, constant(array.dtype.itemsize, I64)), array.dtype)


def _together(kernel: _Kernel, reducer: Reducer, total: Register, lane: Expr, lanes: int, apart: int) -> Register:
    """Merge the totals of some threads, whose numbers are so far apart. The first of them gets the result."""
    dtype = reducer.dtype
    memories = [kernel.shared_array(memory_type(dtype), kernel.threads) for _ in parts(total) if lanes > 1]
    while (lanes := lanes // 2) >= 1:
        for memory, part in zip(memories, parts(total), strict=True):
            kernel.store(
                memory, kernel.thread, kernel.own(to_memory(part, dtype)), (lane >= lanes) & (lane < 2 * lanes)
            )
        kernel.barrier()
        theirs = [kernel.load(memory, kernel.thread + lanes * apart, lane < lanes) for memory in memories]
        total = reducer.merge(total, from_parts(tuple(from_memory(each, dtype) for each in theirs)))
        kernel.compute(kernel.owned(total))
        total = from_parts(kernel.owned(total))
    return total


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def reduce(nest: _Nest, reducer: Reducer, target: Array | None) -> Register:
    """Some threads share each result. One number is first reduced in parts, which the host merges."""
    code, threads = nest.code, _offload(nest.code).group
    kept, summed = ([axis for axis in nest.axes if axis.is_reduced == side] for side in (False, True))
    outputs, length = (poly.product(axis.extent for axis in axes) for axes in (kept, summed))
    is_by_rows, span = nest.axes[-1].is_reduced or target is None, length
    if target is None:
        outputs = poly.smaller(_parts_of(length, 8 * threads), Poly.of(PARTIALS))
        span, lanes = _parts_of(poly.quotient(length + outputs - 1, outputs), threads) * threads, threads
    else:
        wanted = length.example // 4 if is_by_rows else min(_FILLING // max(outputs.example, 1), length.example // 4)
        lanes = min(_power_of_two(wanted), threads if is_by_rows else threads // 8)
    _charge(nest, span.example // lanes)
    if target is not None:
        code.require_within(outputs, 0, _MOST)
    partials = Array(reducer.dtype, (), (), code.atom(_word(code, Word.PARTIALS)), ZERO)
    if not code.dry:
        kernel, each = _Kernel(code), threads // lanes
        lane, row = (
            (kernel.thread % lanes, kernel.thread / lanes)
            if is_by_rows
            else (kernel.thread / each, kernel.thread % each)
        )
        row, zero = kernel.group * each + row, constant(0, INDEX32)
        inside, count = row < kernel.number(outputs), kernel.number(span)
        at = (
            _Thread(kernel, nest.arrays, (), None).along(kept, row)
            if target
            else _Thread(kernel, nest.arrays, (), None)
        )
        first = lane if target else row * count + lane

        def add(step: Expr, state: State) -> State:
            mask = inside & (first + step < kernel.number(length))
            total = reducer.take(from_parts(state), *nest.values(at._replace(mask=mask).along(summed, first + step)))
            return kernel.owned(select_number(mask, total, from_parts(state)))

        total = from_parts(kernel.loop(zero, count, lanes, kernel.owned(reducer.start), add))
        total, is_first = _together(kernel, reducer, total, lane, lanes, 1 if is_by_rows else each), inside & lane.eq(0)
        if target is None:
            kernel.put(partials, row, total, is_first)
        else:
            kernel.put(target, at.offset(0), cast(total, reducer.dtype, target.dtype), is_first)
        kernel.launch("reduce", _parts_of(outputs, each))
    if target is not None:
        return reducer.start
    width = reducer.dtype.itemsize
    found = _download(code, partials.address.expr, (poly.larger(outputs, ONE) * width).expr)

    def merge(number: Expr, state: State) -> State:
        return parts(reducer.merge(from_parts(state), _host_element(code, found + number * width, reducer.dtype)))

    return from_parts(code.builder.loop(constant(0, I64), outputs.expr, 1, parts(reducer.start), merge))
