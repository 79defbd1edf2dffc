"""Schedule CPU rows that need several passes and expensive math, as a softmax does.

An expensive value is computed in the first pass that needs it, and kept in the cache for the other passes. Memory would
be idle during an expensive second pass, so that pass prefetches the next row, and the cache lines that this row will
store.
"""

from collections.abc import Collection, Iterable, Sequence

from fuseline.codegen import ir
from fuseline.codegen.templates.arrangement import LINE_BITS
from fuseline.codegen.templates.body import Body, Interface, Point, passes_of, stores_in_a_pass_of_its_own
from fuseline.graph.ops.scalar import Expr, Number, register_type
from fuseline.graph.ops.table import MATH
from fuseline.graph.passes.spec import UNIT, Spec

_ROOM = 1 << 16  # bytes of the stack, for all that a row keeps


def _along_the_row(spec: Spec, roots: Iterable[int], given: Collection[int] = ()) -> set[int]:
    """What the roots need at each element. What is given needs nothing more."""
    found, free, waiting = set[int](), spec.free_axes(), list(roots)
    while waiting:
        if (number := waiting.pop()) not in found and spec.reduced_axes[-1] in free[number]:
            found.add(number)
            waiting += () if number in given else spec.instructions[number].args
    return found


def _is_costly(spec: Spec, roots: Iterable[int], given: Collection[int] = ()) -> bool:
    needed = [spec.instructions[number] for number in _along_the_row(spec, roots, given).difference(given)]
    return sum(instruction.detail.cost for instruction in needed if instruction.kind == "op") >= MATH


def _roots(spec: Spec) -> list[list[int]]:
    """Of each pass."""
    roots = [[arg for number in numbers for arg in spec.instructions[number].args] for numbers in passes_of(spec)[1]]
    stored = [arg for output in spec.outputs for arg in output.args]
    return roots + [stored] * stores_in_a_pass_of_its_own(spec)


def _room_for_each(spec: Spec, kept: Collection[int]) -> int:
    """A whole number of the longest vectors."""
    return _ROOM // sum(register_type(spec.instructions[number].dtype).bits // 8 for number in kept) // 16 * 16


def worth_keeping(spec: Spec, length: int) -> tuple[int, ...]:
    """The instructions, for rows of this length."""
    earlier, kept, free = set[int](), set[int](), spec.free_axes()
    for roots in _roots(spec) if spec.reduced == 1 else ():
        needed = _along_the_row(spec, roots, earlier)
        for number in sorted(needed & earlier):
            if spec.instructions[number].dtype.kind == "f" and free[number][-1] == spec.outer:
                kept.update([number] * _is_costly(spec, [number], kept))
        earlier |= needed
    return tuple(sorted(kept)) if kept and length <= _room_for_each(spec, kept) else ()


class RowBody(Body):
    def __init__(self, interface: Interface, kept: Sequence[int]) -> None:
        super().__init__(interface)
        types = {number: register_type(self.spec.instructions[number].dtype) for number in kept}
        self._rows = {n: self.builder.shared_array(t, _room_for_each(self.spec, kept), True) for n, t in types.items()}
        self._begun, self._whole, self._passes = set[int](), set[int](), 0

    def end_pass(self) -> None:
        self._whole |= self._begun
        self._passes += 1

    def look_ahead(self, point: Point, next_row: Point) -> None:
        spec, last = self.spec, self.spec.reduced_axes[-1]
        if self._passes != 1 or not _is_costly(spec, _roots(spec)[1], self._whole):
            return
        loads = [i.detail for i in spec.instructions if i.kind == "load" and not i.args]
        wanted = [(output.buffer, output.address, point) for output in spec.outputs]
        wanted += [(buffer, address, {**point, **next_row}) for buffer, address in loads]
        for buffer, address, at in wanted:
            axes, memory = dict(address.strides), self.interface.buffers[buffer]
            if axes.get(last) == UNIT and min(axes) < spec.outer and max(axes) == last:
                first, step = self._position(address, at, consecutive=True), LINE_BITS // memory.type.bits
                self.builder.add(*[ir.Prefetch(memory, first + n) for n in range(0, point[last].value.lanes, step)])

    def _lower(self, number: int, args: list[Number], point: Point) -> Number:
        if number not in self._rows:
            return super()._lower(number, args, point)
        index = point[self.spec.outer]
        assert index.first is not None
        if number in self._whole:
            return self.builder.load(self._rows[number], index.first, None, index.value.lanes)
        value = super()._lower(number, args, point)
        assert isinstance(value, Expr)
        self.builder.store(self._rows[number], index.first, ir.spread(value, index.value.lanes), None)
        self._begun.add(number)
        return value
