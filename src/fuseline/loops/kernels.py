"""A region's kernels on one device, and their launches from Python."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from fuseline.arrays.memo import remember
from fuseline.backends.arguments import ArgumentLayout
from fuseline.backends.protocol import Launch, Program
from fuseline.codegen import ir
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.config import Config, get_config
from fuseline.graph.ops.scalar import INDEX32, Expr, Type
from fuseline.loops.model.values import Unsupported
from fuseline.loops.residents import Residents
from fuseline.profiling.counters import counters
from fuseline.runtime.device import Device, device_for
from fuseline.runtime.launch.streams import chosen_stream_set
from fuseline.runtime.log.records import lock

_COPYING_THREADS = 64


class Loaded(NamedTuple):
    program: Program
    words: struct.Struct  # its addresses and its scalars
    offsets: Sequence[tuple[int, int]]  # for each buffer: which scalar, and the bytes of an element
    written: set[int] | None  # the numbers of those buffers, or None if the data decide where it reads or writes
    launches: dict[object, Launch]  # by the number of groups

    def launch(self, residents: Residents, groups: int, values: Sequence[int]) -> None:
        buffers, scalars = [], list(values[len(self.offsets) :])
        for address, (place, width) in zip(values, self.offsets, strict=False):
            memory, start = residents.locate(address)
            buffers.append(memory)
            scalars[place] = start // width
        launch = self.launches.get(groups) or remember(self.launches, groups, self.program.prepare([groups], ()))
        launch(buffers, scalars, residents.stream)
        counters.launches += 1


def _written(kernel: ir.Kernel) -> set[int] | None:
    accesses = [x for x in ir.statements_in(kernel.functions[0].body) if isinstance(x, ir.Load | ir.Store)]
    loaded = {each.result for each in accesses if isinstance(each, ir.Load)}
    if loaded & ir.expressions_in((), *(each.index for each in accesses)):
        return None
    return {each.memory.number for each in accesses if isinstance(each, ir.Store) and not each.memory.shared_length}


def _copying() -> tuple[ir.Kernel, list[int]]:
    builder, (source, target) = ir.Builder(), (ir.Memory(Type("u", 32), number) for number in range(2))
    first, other, count = (Expr("scalar", INDEX32, detail=number) for number in range(3))
    place = Expr("group", INDEX32) * _COPYING_THREADS + Expr("thread", INDEX32)
    builder.store(target, other + place, builder.load(source, first + place, place < count), place < count)
    return ir.Kernel(INDEX32, 0, [source, target], [INDEX32] * 3, [builder.function("copy", _COPYING_THREADS)]), [0, 1]


class Kernels:
    def __init__(self, device: Device, kernels: Sequence[tuple[ir.Kernel, list[int]]], config: Config) -> None:
        self.device, self.backend = device, device.backend
        self.has_failed_a_round = False  # of iterations side by side
        self.loaded = self._load(kernels, config)

    def _load(self, kernels: Sequence[tuple[ir.Kernel, list[int]]], config: Config) -> list[Loaded]:
        from fuseline.codegen.templates import choice  # A loop on the CPU needs no template.

        keys, loaded = [(None, choice.Given(kernel)) for kernel, _ in kernels], []
        with lock, self.backend.active():
            self.device.residency.configure(config)
            # Native code fills in their arguments, and knows nothing of the table that bounds checks take.
            programs = self.device.kernels.programs(keys, config.replace(debug=False))
        for key, (kernel, offsets) in zip(keys, kernels, strict=True):
            if isinstance(program := programs[key], UnsupportedByDevice):
                raise Unsupported(f"{self.device} lacks {program}")
            places = list(zip(offsets, [buffer.type.dtype.itemsize for buffer in kernel.buffers], strict=True))
            written = None if self.backend.native_calls() else _written(kernel)
            loaded.append(Loaded(program, ArgumentLayout(kernel).changing, places, written, {}))
        return loaded

    @cached_property
    def _copier(self) -> Loaded:
        return self._load([_copying()], get_config())[0]

    def copy(self, residents: Residents, source: int, target: int, nbytes: int) -> None:
        """The addresses and the length are multiples of 4."""
        self._copier.launch(residents, -(-nbytes // 4 // _COPYING_THREADS), (source, target, 0, 0, nbytes // 4))

    def is_in_use(self, config: Config) -> bool:
        device = device_for(config)
        return device is self.device and device.backend is self.backend and chosen_stream_set.get() is None
