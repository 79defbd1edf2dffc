"""Build CUDA graphs by stream capture, so that they include cuBLAS's kernels.

The arguments of our own kernels can be changed after the capture.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from cuda.bindings import driver as cuda

from fuseline.backends.cuda_family.backend import DriverBackend
from fuseline.backends.cuda_family.driver import Context
from fuseline.backends.cuda_family.launching import Dispatch, KernelLaunch, Program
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


def _launch_early(call: Dispatch, stream: Any, parameters: int) -> Any:
    """It may start before the kernels that it follows have quite ended."""
    config, early = cuda.CUlaunchConfig(), cuda.CUlaunchAttribute()
    early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = call.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = call.group
    config.sharedMemBytes, config.hStream, config.attrs, config.numAttrs = call.shared_bytes, stream, [early], 1
    return cuda.cuLaunchKernelEx(config, call.function, parameters, 0)


def _launch_in_order(call: Dispatch, stream: Any, parameters: int) -> Any:
    return cuda.cuLaunchKernel(call.function, *call.grid, *call.group, call.shared_bytes, stream, parameters, 0)


def capture(backend: DriverBackend, stream: Any, issue: Callable[[], None], early: bool) -> Graph | None:
    """`early` says that generated kernels wait for those before them, so that the graph need not."""
    context, nodes = backend.active(), _Nodes()

    def follow(launch: KernelLaunch, buffers: Sequence[Memory], scalars: Sequence[Any], on: Any) -> None:
        launch.block.fill(buffers, scalars)
        start = _launch_early if early and type(launch.owner) is Program else _launch_in_order
        for call in launch.calls:
            context.check(start(call, on, launch.parameters), "launch a kernel")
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
