"""Record a launch of a template that the planner does not choose by itself."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from fuseline.arrays.array import Lazy
from fuseline.codegen import ir
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.codegen.templates.arrangement import Arrangement
from fuseline.codegen.templates.choice import Given
from fuseline.config import Config
from fuseline.graph.ir import signature
from fuseline.graph.ir.calls import Call
from fuseline.runtime.launch.executable import Prepared
from fuseline.runtime.launch.kernels import KernelCache
from fuseline.runtime.log import recorder


class _Code(NamedTuple):
    """A call's sizes start with the groups of each function, so one such object serves all sizes."""

    given: Given
    functions: int

    def prepare(self, sizes: tuple[int, ...], kernels: KernelCache, config: Config) -> Prepared | UnsupportedByDevice:
        (program,) = kernels.programs([(None, self.given)], config).values()
        if isinstance(program, UnsupportedByDevice):
            return program
        return Prepared(program.prepare(sizes[: self.functions], sizes[self.functions :]), (), self.functions)

    def source(self, kernels: KernelCache, config: Config) -> str:
        return kernels.printed((None, self.given), config)[1]


@cache
def _code(build: Callable[[Any], ir.Kernel], schedule: Any) -> _Code:
    return _Code(Given(kernel := build(schedule)), len(kernel.functions))


@lru_cache(maxsize=1024)
def _call(name: str, build: Callable[[Any], ir.Kernel], arranged: Arrangement, written: tuple[int, ...]) -> Call:
    return Call(name, written, (*arranged.groups, *arranged.extras), _code(build, arranged.schedule), sized=True)


_signature = lru_cache(maxsize=1024)(signature.launch)


def record_template(
    name: str,
    build: Callable[[Any], ir.Kernel],
    arranged: Arrangement,
    operands: Sequence[Lazy],
    written: Sequence[int],
    scalars: Sequence[Any] = (),
) -> None:
    """`written` has places among the operands, and the scalars are NumPy's."""
    call, views = _call(name, build, arranged, tuple(written)), tuple(x._view for x in operands)
    found = _signature(call, views, tuple(x.dtype for x in scalars))
    recorder.record_call(found, [x._storage for x in operands], tuple(scalars))
