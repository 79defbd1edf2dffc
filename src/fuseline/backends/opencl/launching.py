"""Kernels with their arguments. The driver's kernel object keeps its arguments, so only changes are passed on."""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from fuseline.backends.arguments import ArgumentBlock, ArgumentLayout
from fuseline.backends.opencl.buffers import Block, fault
from fuseline.backends.opencl.devices import Device
from fuseline.backends.opencl.driver import cl
from fuseline.backends.opencl.queues import Queues, Stream
from fuseline.backends.protocol import Launch, Memory
from fuseline.codegen.ir import Function, Kernel
from fuseline.errors import ArgumentError

_ALIGNMENT = 256  # of a block that a kernel takes


class _Function:
    def __init__(self, function: Function, handle: Any, kernel: Kernel, device: Device, context: Any) -> None:
        self.name, self.threads = function.name, function.threads
        self.largest_group = device.largest_group
        if not device.takes_ptx:  # NVIDIA's driver answers 256 for kernels that can run with more.
            self.largest_group = handle.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device.handle)
        self._handle, self._context, self._by_value = handle, context, device.features.by_value(kernel)
        self._bound: list[Any] = [None] * (len(kernel.buffers) + 1)
        self._block_buffer = None

    def enqueue(self, groups: int, blocks: Sequence[Block], arguments: bytes, queue: Any, after: list[Any]) -> Any:
        handle, bound = self._handle, self._bound
        for place, block in enumerate(blocks):
            if (buffer := block.allocation.buffer) is not bound[place]:
                bound[place] = None  # An interruption must not leave a record that differs from the driver's.
                handle.set_arg(place, buffer)
                bound[place] = buffer
        if arguments != bound[-1]:
            bound[-1] = None
            if self._by_value:
                handle._set_arg_buf(len(blocks), arguments)  # `set_arg` tries other types first, and is far slower
            else:  # Launches in flight still read the last one, and the driver keeps it for them.
                flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
                self._block_buffer = cl.Buffer(self._context, flags, hostbuf=arguments)
                handle.set_arg(len(blocks), self._block_buffer)
            bound[-1] = arguments
        return cl.enqueue_nd_range_kernel(queue, handle, (groups * self.threads,), (self.threads,), None, after)


class Program:
    def __init__(self, kernel: Kernel, handles: Sequence[Any], device: Device, context: Any, queues: Queues) -> None:
        self._layout, self._buffers = ArgumentLayout(kernel), len(kernel.buffers)
        self._info, self._context, self._queues = device.info, context, queues
        pairs = zip(kernel.functions, handles, strict=True)
        self._functions = [_Function(function, handle, kernel, device, context) for function, handle in pairs]

    def prepare(self, groups: Sequence[int], sizes: Sequence[int]) -> Launch:
        calls = list(zip(self._functions, groups, strict=True))
        block, queues = ArgumentBlock(self._layout, sizes), self._queues
        view = (ctypes.c_char * (self._layout.sizes.size + self._layout.changing.size)).from_address(block.address)
        misshapen = next(filter(None, (_shape_fault(*call) for call in calls)), None)

        def launch(buffers: Sequence[Memory], scalars: Sequence[Any], stream: Stream) -> None:
            if queues.settings.validation and (wrong := misshapen or self._argument_fault(buffers, scalars)):
                raise ArgumentError(f"the kernel {calls[0][0].name!r} on {self._info} {wrong}")
            blocks = cast("Sequence[Block]", buffers)
            block.fill([memory.within for memory in blocks], scalars)
            for function, count in calls:
                queues.submit(stream, function.name, partial(function.enqueue, count, blocks, view.raw))

        return launch

    def _argument_fault(self, buffers: Sequence[Memory], scalars: Sequence[Any]) -> str | None:
        wanted, given = (self._buffers, len(self._layout.scalars)), (len(buffers), len(scalars))
        if given != wanted:
            return "takes {} buffers and {} scalars, but was given {} and {}".format(*wanted, *given)
        for place, memory in enumerate(buffers):
            if wrong := fault(memory, self._context):
                return f"was given a buffer {place} that {wrong}"
            if memory.handle % _ALIGNMENT:
                return f"was given a buffer {place} that does not start at a multiple of {_ALIGNMENT} bytes"
        return None


def _shape_fault(function: _Function, groups: int) -> str | None:
    if function.threads > function.largest_group:
        return (
            f"has groups of {function.threads} threads, but the device can run it with at most "
            f"{function.largest_group}; lower work_group_size"
        )
    return f"needs at least one group, but was given {groups}" if groups < 1 else None
