"""Choose a schedule for a spec at given sizes, and build the kernel for a schedule.

This is the templates' entry point.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from fuseline.codegen import ir
from fuseline.codegen.templates.arrangement import Arrangement
from fuseline.codegen.templates.cpu import simd, simd_product, simd_stencil, simd_vector_product
from fuseline.codegen.templates.gpu import product, simt, simt_stencil, small_product
from fuseline.codegen.verify import verify
from fuseline.graph.ir.target import Target
from fuseline.graph.passes.products import is_small
from fuseline.graph.passes.spec import Spec
from fuseline.graph.plan import Product
from fuseline.graph.stencils.tiles import ranked_tiles

_RIVALS = 6

KernelKey: TypeAlias = tuple[Spec | None, Hashable]  # with a schedule, which alone describes a product


@dataclass(frozen=True, eq=False)
class Given:
    """In place of a schedule: a kernel that a user wrote."""

    kernel: ir.Kernel


def arrange(work: Spec | Product, sizes: Sequence[int], target: Target) -> tuple[KernelKey, Arrangement]:
    if isinstance(work, Product):
        on_cpu = simd_vector_product if 1 in (work.left.shape[1], work.right.shape[2]) else simd_product
        on_gpu = small_product if is_small(work.left, work.right, target) else product
        found = (on_gpu if target.simt else on_cpu).arrange(work, target)
        return (None, found.schedule), found
    if work.outline:
        found = (simt_stencil.arrange if target.simt else simd_stencil.arrange)(work, sizes, target)
    else:
        found = (simt.arrange if target.simt else simd.arrange)(work, sizes, target)
    return (work, found.schedule), found


def rivals(spec: Spec, sizes: Sequence[int], target: Target) -> list[Arrangement]:
    """Arrangements that give the same bits, the usual one first, and that are safe to run on any values."""
    if any(i.kind in ("reduce", "gather") or (i.kind == "op" and i.detail.loops) for i in spec.instructions):
        return []
    if spec.outline:
        arrange_on = simt_stencil.arrange_on if target.simt else simd_stencil.arrange_on
        tiles = ranked_tiles(spec.outline, tuple(sizes[: spec.outer]), target)[:_RIVALS]
        return [arrange_on(tile, spec, sizes, target) for _, tile in tiles]
    if not target.simt or spec.reduced or any(output.combine for output in spec.outputs):
        return []
    # A template gives a thread more elements if the device seems smaller.
    others = [
        replace(target, group=group, threads=threads)
        for threads in (target.threads, 1, math.prod(sizes[: spec.outer]) // 2)
        for group in target.group_sizes
    ]
    return list(dict.fromkeys(simt.arrange(spec, sizes, other) for other in (target, *others)))[:_RIVALS]


def build(key: KernelKey) -> ir.Kernel:
    spec, schedule = key
    if isinstance(schedule, Given):
        return verify(schedule.kernel)
    if isinstance(schedule, product.Schedule):
        return verify(product.build(schedule))
    if isinstance(schedule, small_product.Schedule):
        return verify(small_product.build(schedule))
    if isinstance(schedule, simd_product.Schedule):
        return verify(simd_product.build(schedule))
    if isinstance(schedule, simd_vector_product.Schedule):
        return verify(simd_vector_product.build(schedule))
    assert spec is not None
    if isinstance(schedule, simt.Schedule):
        return verify(simt.build(spec, schedule))
    if isinstance(schedule, simt_stencil.Schedule):
        return verify(simt_stencil.build(spec, schedule))
    if isinstance(schedule, simd_stencil.Schedule):
        return verify(simd_stencil.build(spec, schedule))
    assert isinstance(schedule, simd.Schedule)
    return verify(simd.build(spec, schedule))
