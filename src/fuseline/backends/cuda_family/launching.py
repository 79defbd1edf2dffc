"""Launch kernels with their arguments. The driver copies the argument block at each launch, so one block is reused."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from fuseline.backends.arguments import ArgumentBlock, ArgumentLayout
from fuseline.backends.cuda_family.driver import Context
from fuseline.backends.protocol import Launch, Memory
from fuseline.codegen.ir import Kernel


class Arguments(Protocol):
    def fill(self, buffers: Sequence[Memory], scalars: Sequence[Any]) -> None: ...


class Dispatch(NamedTuple):
    function: Any
    grid: tuple[int, ...]
    group: tuple[int, ...]
    shared_bytes: int = 0


class Program:
    def __init__(self, kernel: Kernel, module: Any, context: Context) -> None:
        self.layout, self.context, find = ArgumentLayout(kernel), context, context.driver.find_function
        self.functions = [
            (context.check(find(module, function.name.encode()), "find a kernel"), function.threads)
            for function in kernel.functions
        ]

    def prepare(self, groups: Sequence[int], sizes: Sequence[int]) -> Launch:
        block, pairs = ArgumentBlock(self.layout, sizes), zip(self.functions, groups, strict=True)
        calls = [Dispatch(function, (count, 1, 1), (threads, 1, 1)) for (function, threads), count in pairs]
        return KernelLaunch(self, self.context, calls, block, [block.address])


class KernelLaunch:
    def __init__(
        self, owner: object, context: Context, calls: Sequence[Dispatch], block: Arguments, addresses: Sequence[int]
    ) -> None:
        """The module stays loaded while its owner lives. Each parameter has an address in the block."""
        self.owner, self._context, self._launch = owner, context, context.driver.launch
        self.calls, self.block, self._pointers = calls, block, (ctypes.c_void_p * len(addresses))(*addresses)
        self.parameters = ctypes.addressof(self._pointers)
        self._heads = [(call.function, *call.grid, *call.group, call.shared_bytes) for call in calls]

    def __call__(self, buffers: Sequence[Memory], scalars: Sequence[Any], stream: Any) -> None:
        if self._context.capture is not None:
            return self._context.capture(self, buffers, scalars, stream)
        self.block.fill(buffers, scalars)
        for head in self._heads:
            status = self._launch(*head, stream, self.parameters, 0)
            if status[0]:
                self._context.check(status, "launch a kernel")
