"""The way into the templates: choose a schedule for some sizes, and build the kernel for a schedule."""

from collections.abc import Hashable, Sequence

from fuseline.codegen import ir, simd, simt
from fuseline.codegen.arrangement import Arrangement
from fuseline.codegen.verify import verify
from fuseline.graph.spec import Spec
from fuseline.graph.target import Target


def arrange(spec: Spec, sizes: Sequence[int], target: Target) -> Arrangement:
    return simt.arrange(spec, sizes, target) if target.simt else simd.arrange(spec, sizes, target)


def build(spec: Spec, schedule: Hashable) -> ir.Kernel:
    if isinstance(schedule, simt.Schedule):
        return verify(simt.build(spec, schedule))
    assert isinstance(schedule, simd.Schedule)
    return verify(simd.build(spec, schedule))
