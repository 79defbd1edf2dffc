"""The CPU's matrix product, for a left factor whose rows and inner axis are not evenly spaced.

The element in a row and at a step of the inner axis lies at the sum of an offset for the row and one for the step. Two
tables of int64, which follow the product's other buffers, hold them. So the windows of a convolution need no copy.
"""

from collections.abc import Sequence

from fuseline.codegen import ir
from fuseline.codegen.ir import Memory
from fuseline.codegen.templates.cpu.simd_product import Schedule, Task
from fuseline.graph.ops.scalar import I64, Expr


class _IndexedTask(Task):
    def __init__(self, schedule: Schedule) -> None:
        assert not schedule.packed
        super().__init__(schedule)
        self.of_rows, self.of_steps = (Memory(I64, len(self.buffers) + number) for number in range(2))
        self.buffers += [self.of_rows, self.of_steps]

    def _lines(self, batch: Expr, rows: Sequence[Expr], start: Expr) -> list[Expr]:
        return [self.left[0] + self.builder.load(self.of_rows, row, None).to(row.type) for row in rows]

    def _along(self, start: Expr, at: Expr, across: Expr) -> Expr:
        return self.builder.load(self.of_steps, start + at, None).to(at.type)


def build(schedule: Schedule) -> ir.Kernel:
    (task := _IndexedTask(schedule)).product()
    return task.kernel()
