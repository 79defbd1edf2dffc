"""Run WGSL that the user wrote. Its uniform bindings are stored in the queue's argument buffer."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from fuseline.backends.protocol import Launch, Memory
from fuseline.backends.raw import Compiled, Dialect, Limits, Packing, Request
from fuseline.backends.webgpu.backend import WebGpuBackend
from fuseline.backends.webgpu.launching import rejections, shader_module
from fuseline.backends.webgpu.queue import ARGUMENT_ALIGNMENT
from fuseline.config import Config

_BOUND_KEPT = 8  # sets of addresses, for each launch
# Two blocks may lie in one buffer, which wgpu will not bind both read-only and writable.
_TYPE = r"\w+\s*(?:<(?:[^<>]|<(?:[^<>]|<[^<>]*>)*>)*>\s*)?"
_READ_ONLY = re.compile(rf"\b(var\s*<\s*storage\s*|ptr\s*<\s*storage\s*,\s*{_TYPE})(,\s*read\s*)?,?\s*>")


def dialect(backend: WebGpuBackend, config: Config) -> Dialect:
    return Dialect(("wgsl",), aliases=False, validate=partial(shader_module, backend.active()))


def _rounded(nbytes: int, step: int) -> int:
    return -(-nbytes // step) * step


class _Function:
    def __init__(self, backend: WebGpuBackend, compiled: Compiled) -> None:
        self.queue, parameters = backend.active(), compiled.parameters
        device, limit = self.queue.device, self.queue.device.limits
        module = shader_module(self.queue, _READ_ONLY.sub(r"\1, read_write>", compiled.source))
        self.uniforms: dict[tuple[int, int], tuple[int, int]] = {}  # by binding: where it starts, and its size
        end = 0
        for binding, nbytes in {p.binding: _rounded(p.nbytes, 16) for p in parameters if p.kind == "value"}.items():
            self.uniforms[binding], end = (end, nbytes), _rounded(end + nbytes, ARGUMENT_ALIGNMENT)
        fields = [(self.uniforms[p.binding][0] + at, dtype) for p in parameters for at, dtype in p.fields]
        self.pack = Packing(fields, end).pack
        self.arrays = [p.binding for p in parameters if p.kind == "array"]
        kinds: dict[tuple[int, int], dict[str, Any]] = {
            p.binding: {"type": "uniform", "has_dynamic_offset": True, "min_binding_size": self.uniforms[p.binding][1]}
            if p.kind == "value"
            else {"type": "storage", "min_binding_size": p.least}
            for p in parameters
        }
        self.layouts = [
            device.create_bind_group_layout(
                entries=[{"binding": n, "visibility": "COMPUTE", "buffer": kinds[g, n]} for g, n in kinds if g == group]
            )
            for group in range(1 + max((group for group, _ in kinds), default=-1))
        ]
        whole = device.create_pipeline_layout(bind_group_layouts=self.layouts)
        stage = {"module": module, "entry_point": compiled.name}
        self.pipeline = device.create_compute_pipeline(layout=whole, compute=stage)
        group = tuple(limit[f"max-compute-workgroup-size-{axis}"] for axis in "xyz")
        grid = (limit["max-compute-workgroups-per-dimension"],) * 3
        self.limits = Limits(limit["max-compute-invocations-per-workgroup"], group, grid, 1 << 62)  # none is dynamic

    def prepare(self, request: Request) -> Launch:
        return _Launch(self, request)


class _Launch:
    def __init__(self, function: _Function, request: Request) -> None:
        self._function, self._calls = function, [(function.pipeline, *request.grid)]
        self._sizes = [_rounded(view.nbytes, 4) for view in request.views]  # exact, for arrayLength
        self._bound: dict[tuple[int, ...], list[tuple[Any, int]]] = {}

    def _bind(self, buffers: Sequence[Any]) -> list[tuple[Any, int]]:
        function, bound = self._function, []
        ranges = {binding: (function.queue.arguments, *place) for binding, place in function.uniforms.items()}
        for binding, block, nbytes in zip(function.arrays, buffers, self._sizes, strict=True):
            ((buffer, start, _, _),) = block.spans(nbytes)
            ranges[binding] = buffer, start, nbytes
        for group, layout in enumerate(function.layouts):
            entries = [
                {"binding": number, "resource": {"buffer": buffer, "offset": start, "size": size}}
                for (own, number), (buffer, start, size) in ranges.items()
                if own == group
            ]
            uniforms = sum(own == group for own, _ in function.uniforms)
            bound.append((function.queue.device.create_bind_group(layout=layout, entries=entries), uniforms))
        return bound

    def __call__(self, buffers: Sequence[Memory], scalars: Sequence[Any], stream: None) -> None:
        handles = tuple([memory.handle for memory in buffers])
        if (bound := self._bound.get(handles)) is None:
            if len(self._bound) >= _BOUND_KEPT:
                del self._bound[next(iter(self._bound))]
            bound = self._bound[handles] = self._bind(buffers)
        self._function.queue.dispatch(self._function.pack(scalars), bound, self._calls)


def load_raw(backend: WebGpuBackend, compiled: Compiled, config: Config) -> _Function:
    with rejections():
        return _Function(backend, compiled)
