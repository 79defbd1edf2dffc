"""Bind buffers to kernels and launch them.

A kernel is printed again for each way in which its buffers alias each other or are split across bindings.
"""

import ctypes
import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import wgpu

from fuseline.backends.arguments import ArgumentBlock, ArgumentLayout
from fuseline.backends.protocol import Launch, Memory
from fuseline.backends.webgpu.queue import Queue
from fuseline.codegen.ir import Kernel
from fuseline.codegen.printers.wgsl import WITNESS, WITNESS_BINDING, print_wgsl
from fuseline.codegen.printers.wgsl_expressions import Abilities
from fuseline.codegen.printers.wgsl_memory import Binding
from fuseline.errors import CompileError

_BOUND_KEPT = 8  # sets of addresses, for each launch


class Block(Memory):
    """A stretch of an allocation, which is a row of buffers that have `piece` bytes each, but for the last."""

    __slots__ = ("buffers", "piece", "start")

    def __init__(self, handle: int, nbytes: int, buffers: list[Any], piece: int, start: int = 0) -> None:
        super().__init__(handle, nbytes)
        self.buffers, self.piece, self.start = buffers, piece, start

    def spans(self, nbytes: int) -> Iterator[tuple[Any, int, int, int]]:
        """Its first bytes, as buffer, place in that, place in the block, and size."""
        done = 0
        while done < nbytes:
            number, start = divmod(self.start + done, self.piece)
            size = min(nbytes - done, self.piece - start)
            yield self.buffers[number], start, done, size
            done += size


@contextmanager
def rejections() -> Iterator[None]:
    try:
        yield
    except (wgpu.GPUValidationError, wgpu.GPUInternalError) as error:
        if "device is lost" in str(error):
            raise
        raise CompileError(f"wgpu rejected a kernel:\n{error}") from None


def shader_module(queue: Queue, source: str) -> Any:
    with rejections():
        return queue.device.create_shader_module(code=source)


class _Variant(NamedTuple):
    layout: Any
    pipelines: list[Any]


class Program:
    def __init__(self, kernel: Kernel, source: str, abilities: Abilities, queue: Queue, piece: int) -> None:
        self.queue, self._kernel, self._abilities, self._piece = queue, kernel, abilities, piece
        self.witness = queue.witness() if WITNESS in source else None
        sizes = kernel.sizes + 1 + len(kernel.functions)
        self.arguments = ArgumentLayout(dataclasses.replace(kernel, sizes=sizes, buffers=()))
        self.argument_bytes = -(-8 * (sizes + len(kernel.scalars)) // 16) * 16
        # Metal and Direct3D 12 compile when a pipeline is made. Until the launch, the CPU can still take the kernel.
        plain = tuple(Binding(buffer.number, 1) for buffer in kernel.buffers)
        self._variants = {plain: self._compiled(plain, source)}

    def variant(self, layout: tuple[Binding, ...]) -> _Variant:
        if layout not in self._variants:
            source = print_wgsl(self._kernel, self._abilities, layout, self._piece)
            self._variants[layout] = self._compiled(layout, source)
        return self._variants[layout]

    def _compiled(self, layout: tuple[Binding, ...], source: str) -> _Variant:
        device, module = self.queue.device, shader_module(self.queue, source)
        with rejections():
            kinds: list[dict[str, Any]] = [{"type": "uniform", "has_dynamic_offset": True}]
            kinds += [{"type": "storage"}] * sum(binding.pieces for binding in set(layout))
            entries = [{"binding": n, "visibility": "COMPUTE", "buffer": kind} for n, kind in enumerate(kinds)]
            entries += [{**entries[-1], "binding": WITNESS_BINDING}] if self.witness else []
            group = device.create_bind_group_layout(entries=entries)
            whole = device.create_pipeline_layout(bind_group_layouts=[group])
            stages = [{"module": module, "entry_point": f"run_{function.name}"} for function in self._kernel.functions]
            return _Variant(group, [device.create_compute_pipeline(layout=whole, compute=stage) for stage in stages])

    def prepare(self, groups: Sequence[int], sizes: Sequence[int]) -> Launch:
        return KernelLaunch(self, groups, sizes)


class KernelLaunch:
    def __init__(self, program: Program, groups: Sequence[int], sizes: Sequence[int]) -> None:
        self._program, self._block = program, ArgumentBlock(program.arguments, (*sizes, 0, *groups))
        self._nbytes = program.arguments.sizes.size + program.arguments.changing.size
        longest = program.queue.device.limits["max-compute-workgroups-per-dimension"]
        rows = [-(-count // longest) for count in groups]
        self._grids = [(-(-count // down), down) for count, down in zip(groups, rows, strict=True)]
        self._bound: dict[tuple[int, ...], tuple[Any, list[tuple[Any, int, int]]]] = {}

    def variant(self, blocks: Sequence[int], pieces: Sequence[int]) -> _Variant:
        """Buffers that are one block have the same number."""
        return self._program.variant(tuple(Binding(first, pieces[first]) for first in map(blocks.index, blocks)))

    def _bind(self, buffers: Sequence[Any], handles: tuple[int, ...]) -> tuple[Any, list[tuple[Any, int, int]]]:
        program, spans = self._program, {handles.index(x.handle): list(x.spans(x.nbytes)) for x in buffers}
        variant = self.variant(handles, [len(spans[handles.index(handle)]) for handle in handles])
        ranges = [(program.queue.arguments, 0, program.argument_bytes)]
        ranges += [(buffer, start, size) for own in spans.values() for buffer, start, _, size in own]
        entries = [
            {"binding": number, "resource": {"buffer": buffer, "offset": start, "size": size}}
            for number, (buffer, start, size) in enumerate(ranges)
        ]
        entries += [{"binding": WITNESS_BINDING, "resource": {"buffer": program.witness}}] if program.witness else []
        calls = [(pipeline, *grid) for pipeline, grid in zip(variant.pipelines, self._grids, strict=True)]
        return [(program.queue.device.create_bind_group(layout=variant.layout, entries=entries), 1)], calls

    def __call__(self, buffers: Sequence[Memory], scalars: Sequence[Any], stream: None) -> None:
        handles = tuple([memory.handle for memory in buffers])
        key = (*handles, *[memory.nbytes for memory in buffers])
        if (bound := self._bound.get(key)) is None:
            if len(self._bound) >= _BOUND_KEPT:
                del self._bound[next(iter(self._bound))]
            bound = self._bound[key] = self._bind(buffers, handles)
        self._block.fill((), scalars)
        self._program.queue.dispatch(ctypes.string_at(self._block.address, self._nbytes), *bound)
