"""Graphs captured from streams, so that they hold cuBLAS's kernels too. The arguments of ours can be changed."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from cuda.bindings import driver as cuda

from fuseline.backends.cuda_family.backend import DriverBackend
from fuseline.backends.cuda_family.driver import Context
from fuseline.backends.cuda_family.launching import KernelLaunch
from fuseline.backends.protocol import Launch, Memory
from fuseline.errors import DeviceError

_Nodes: TypeAlias = dict[Launch, list[Any]]


def _node_parameters(launch: KernelLaunch) -> list[Any]:
    """They point at the argument block, so they hold whatever it was last filled with."""
    nodes = [cuda.CUDA_KERNEL_NODE_PARAMS() for _ in launch.calls]
    for node, (function, grid, group, shared_bytes) in zip(nodes, launch.calls, strict=True):
        node.func, node.kernelParams, node.sharedMemBytes = function, launch.parameters, shared_bytes
        node.gridDimX, node.gridDimY, node.gridDimZ = grid
        node.blockDimX, node.blockDimY, node.blockDimZ = group
    return nodes


class Graph:
    def __init__(self, instance: Any, nodes: _Nodes, context: Context) -> None:
        self._instance, self._nodes, self._check = instance, nodes, context.check
        self._updates: dict[Launch, list[tuple[Any, Any]]] = {}  # each node with its parameters

    def launch(self, stream: Any) -> None:
        self._check(cuda.cuGraphLaunch(self._instance, stream), "launch a graph")

    def update(self, launch: Launch, buffers: Sequence[Memory], scalars: Sequence[Any]) -> None:
        assert isinstance(launch, KernelLaunch)
        launch.block.fill(buffers, scalars)
        if launch not in self._updates:
            self._updates[launch] = list(zip(self._nodes[launch], _node_parameters(launch), strict=True))
        for node, parameters in self._updates[launch]:
            self._check(cuda.cuGraphExecKernelNodeSetParams(self._instance, node, parameters), "update a graph")


def record_as_node(context: Context, event: Any, stream: Any) -> None:
    """An ordinary record only orders the streams of a capture."""
    flag = int(cuda.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)
    context.check(cuda.cuEventRecordWithFlags(event, stream, flag), "record an event")


def capture(backend: DriverBackend, stream: Any, issue: Callable[[], None]) -> Graph | None:
    context, nodes = backend.active(), _Nodes()

    def follow(launch: KernelLaunch, buffers: Sequence[Memory], scalars: Sequence[Any], on: Any) -> None:
        launch.block.fill(buffers, scalars)
        for function, grid, group, shared_bytes in launch.calls:
            launched = cuda.cuLaunchKernel(function, *grid, *group, shared_bytes, on, launch.parameters, 0)
            context.check(launched, "launch a kernel")
            # CUDA 13 returns more than CUDA 12, but only after the stream's last nodes.
            context.check(info := cuda.cuStreamGetCaptureInfo(on), "follow a capture")
            nodes.setdefault(launch, []).append(cuda.CUgraphNode(int(info[4][0])))

    backend.destroy_unused()
    (status,) = cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    if context.failed(status, "begin a capture"):
        return None
    try:
        context.capture, issued = follow, False
        with contextlib.suppress(DeviceError):
            issue()
            issued = True
    finally:
        context.capture = None
        status, template = cuda.cuStreamEndCapture(stream)
    if context.failed(status, "end a capture"):
        return None
    status, instance = cuda.cuGraphInstantiate(template, 0) if issued else (True, None)
    if status:
        cuda.cuGraphDestroy(template)
        return None
    graph = Graph(instance, nodes, context)
    backend.destroy_after(graph, cuda.cuGraphExecDestroy, instance)
    backend.destroy_after(graph, cuda.cuGraphDestroy, template)
    return graph
