"""Kernels with their arguments, and graphs of them whose arguments can be changed."""

import ctypes
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cuda

from fuseline.backends.arguments import ArgumentBlock, ArgumentLayout
from fuseline.backends.cuda.driver import check
from fuseline.backends.protocol import Launch, Memory
from fuseline.codegen.ir import Kernel


class Capture:
    """While a graph is being captured, `nodes` gets each kernel's."""

    def __init__(self) -> None:
        self.nodes: dict[Launch, list[Any]] | None = None


class Program:
    def __init__(self, kernel: Kernel, module: Any, capture: Capture) -> None:
        self.layout, self.capture = ArgumentLayout(kernel), capture
        self.functions = [
            (check(cuda.cuModuleGetFunction(module, function.name.encode()), "find a kernel"), function.threads)
            for function in kernel.functions
        ]

    def prepare(self, groups: Sequence[int], sizes: Sequence[int]) -> Launch:
        return KernelLaunch(self, groups, sizes)


class KernelLaunch:
    def __init__(self, program: Program, groups: Sequence[int], sizes: Sequence[int]) -> None:
        self._program, self.block = program, ArgumentBlock(program.layout, sizes)
        self._pointer = (ctypes.c_void_p * 1)(self.block.address)
        self._address = ctypes.addressof(self._pointer)
        self._calls = [(*function, count) for function, count in zip(program.functions, groups, strict=True)]
        self._parameters: list[Any] = []

    def __call__(self, buffers: Sequence[Memory], scalars: Sequence[Any], stream: Any) -> None:
        self.block.fill(buffers, scalars)
        nodes = self._program.capture.nodes
        for function, threads, count in self._calls:
            status = cuda.cuLaunchKernel(function, count, 1, 1, threads, 1, 1, 0, stream, self._address, 0)
            if status[0]:
                check(status, "launch a kernel")
            if nodes is not None:
                check(info := cuda.cuStreamGetCaptureInfo(stream), "follow a capture")
                nodes.setdefault(self, []).append(cuda.CUgraphNode(int(info[4][0])))

    def node_parameters(self) -> list[Any]:
        """They point at the argument block, so they hold whatever it was last filled with."""
        for function, threads, count in self._calls[len(self._parameters) :]:
            node = cuda.CUDA_KERNEL_NODE_PARAMS()
            node.func, node.kernelParams = function, self._address
            node.gridDimX, node.gridDimY, node.gridDimZ = count, 1, 1
            node.blockDimX, node.blockDimY, node.blockDimZ = threads, 1, 1
            self._parameters.append(node)
        return self._parameters


class Graph:
    def __init__(self, instance: Any, nodes: dict[Launch, list[Any]]) -> None:
        self._instance, self._nodes = instance, nodes

    def launch(self, stream: Any) -> None:
        check(cuda.cuGraphLaunch(self._instance, stream), "launch a graph")

    def update(self, launch: Launch, buffers: Sequence[Memory], scalars: Sequence[Any]) -> None:
        assert isinstance(launch, KernelLaunch)
        launch.block.fill(buffers, scalars)
        for node, parameters in zip(self._nodes[launch], launch.node_parameters(), strict=True):
            check(cuda.cuGraphExecKernelNodeSetParams(self._instance, node, parameters), "update a graph")
