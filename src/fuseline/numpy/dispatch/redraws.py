"""Record the random draws of a traced function, so that each replay makes them again in the same order.

The result of a draw, which is a kernel's key, a small array or a float, goes into cells of the trace's `ScalarTape`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fuseline.arrays.symbolic import ScalarTape
from fuseline.config import Config
from fuseline.graph.ir.view import View
from fuseline.runtime.log.records import Tracer, log
from fuseline.runtime.memory.storage import Storage


class Redraw(NamedTuple):
    generator: Any  # None for the one behind the legacy functions, and where the draw makes a generator
    draw: Callable[[Any], Sequence[Any]]  # from the generator to the values of the cells
    cells: Sequence[int]


class Recording(Tracer):
    def __init__(self, config: Config, tape: ScalarTape, outside: Config) -> None:
        """`outside` has the settings that the call would have had if it were not recorded."""
        super().__init__(config)
        self.outside = outside
        self.tape, self.redraws = tape, list[Redraw]()
        self.keys: dict[int, Sequence[int]] = {}  # by entry of the log: the cells of its first scalars
        self.arrays: dict[int, int] = {}  # by the slot of a constant: its cell
        self.generators: dict[int, int] = {}  # by the id of one that the function made: its cell
        self.has_floats = False
        # Of each traced subscript: the storage or its slot, the region, its offset's cell, and the parent's.
        self.slices: list[tuple[Storage | int, View, int, int]] = []

    def note(self, generator: Any, draw: Callable[[Any], Sequence[Any]], values: Sequence[Any]) -> Sequence[int]:
        self.redraws.append(Redraw(generator, draw, [self.tape.add(None, value) for value in values]))
        return self.redraws[-1].cells


def recording() -> Recording | None:
    """If this thread is tracing a function."""
    tracer = log.tracer
    return tracer if isinstance(tracer, Recording) and tracer.is_mine() else None


def refuse(what: str) -> None:
    if (trace := recording()) is not None:
        trace.refuse(what)
