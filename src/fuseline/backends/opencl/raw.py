"""Run OpenCL C that the user wrote.

Such kernels take no buffer offsets, and each launch fills an image from a block.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any, cast

from fuseline.backends.opencl.backend import OpenCLBackend
from fuseline.backends.opencl.buffers import Block
from fuseline.backends.opencl.driver import cl
from fuseline.backends.opencl.queues import Stream
from fuseline.backends.protocol import Launch, Memory
from fuseline.backends.raw import Compiled, Dialect, Limits, Packing, Parameter, Request
from fuseline.codegen.tuning import Tuning
from fuseline.config import Config
from fuseline.errors import ArgumentError, ArgumentTypeError, CompileError, ConfigError
from fuseline.graph.ir.view import View

_ORDERS = {1: "R", 2: "RG", 4: "RGBA"}
_CHANNELS = {"float32": "FLOAT", "float16": "HALF_FLOAT"}
_CHANNELS |= {f"int{bits}": f"SIGNED_INT{bits}" for bits in (8, 16, 32)}
_CHANNELS |= {f"uint{bits}": f"UNSIGNED_INT{bits}" for bits in (8, 16, 32)}
_MOST_GROUPS = ((1 << 31) - 1, 65535, 65535)  # in NVIDIA's hardware; OpenCL has no way to ask


def dialect(backend: OpenCLBackend, config: Config) -> Dialect:
    handle, options = backend.device.handle, " ".join(backend.queues.settings.build_options).replace("-D ", "-D")
    macros = dict.fromkeys([*handle.extensions.split(), "__ENDIAN_LITTLE__"], "1")
    macros |= dict.fromkeys(("__OPENCL_C_VERSION__", "CL_VERSION_1_2"), "120")
    macros["__OPENCL_VERSION__"] = handle.version.split()[1].replace(".", "") + "0"
    macros |= {"CL_VERSION_1_0": "100", "CL_VERSION_1_1": "110"} | dict.fromkeys(
        ["__IMAGE_SUPPORT__"] * handle.image_support, "1"
    )
    for name, equals, text in (option[2:].partition("=") for option in options.split() if option.startswith("-D")):
        macros[name] = text if equals else "1"
    return Dialect(("opencl",), "opencl", macros, f"#pragma OPENCL FP_CONTRACT {'ON' if config.fast_math else 'OFF'}\n")


def _image_format(backend: OpenCLBackend, parameter: Parameter, view: View) -> Any:
    handle, what = backend.device.handle, f"the image {parameter.name!r}"
    if not backend.queues.settings.images:
        raise ConfigError(f"{what} needs the OpenCL setting images, which is off; use OpenCLConfig(images=True)")
    if not handle.image_support:
        raise ArgumentError(f"{what} cannot be passed, since {backend.info} has no images")
    order = _ORDERS.get(view.shape[2] if len(view.shape) == 3 else len(view.shape) - 1 if len(view.shape) == 2 else 0)
    most = handle.image2d_max_height, handle.image2d_max_width
    if order is None or view.shape[0] > most[0] or view.shape[1] > most[1]:
        raise ArgumentError(
            f"{what} has shape {view.shape}, but must be (height, width) or (height, width, channels), "
            f"with 1, 2 or 4 channels and at most {most} pixels"
        )
    access = cl.mem_flags.WRITE_ONLY if parameter.written else cl.mem_flags.READ_ONLY
    wanted = getattr(cl.channel_order, order), getattr(cl.channel_type, _CHANNELS.get(view.dtype.name, ""), None)
    for found in cl.get_supported_image_formats(backend.context, access, cl.mem_object_type.IMAGE2D):
        if (found.channel_order, found.channel_data_type) == wanted:
            return found
    raise ArgumentTypeError(f"{what} is {view.dtype} with the channels {order}, which {backend.info} does not have")


class _Function:
    def __init__(self, backend: OpenCLBackend, name: str, handle: Any) -> None:
        self.backend, self.name, self.handle, device = backend, name, handle, backend.device
        threads, static = (
            handle.get_work_group_info(which, device.handle)
            for which in (cl.kernel_work_group_info.WORK_GROUP_SIZE, cl.kernel_work_group_info.LOCAL_MEM_SIZE)
        )
        if device.takes_ptx:  # NVIDIA's driver answers 256 for kernels that can run with more.
            threads = device.largest_group
        grid = _MOST_GROUPS if device.takes_ptx else ((1 << 32) - 1,) * 3
        self.limits = Limits(
            threads, tuple(device.handle.max_work_item_sizes[:3]), grid, device.handle.local_mem_size - static
        )
        self.alignment = device.handle.mem_base_addr_align // 8  # of a sub-buffer

    def prepare(self, request: Request) -> Launch:
        return _Launch(self, request)


class _Launch:
    def __init__(self, function: _Function, request: Request) -> None:
        self._function, self._backend, self._group = function, function.backend, request.group
        self._threads = tuple(count * extent for count, extent in zip(request.grid, request.group, strict=True))
        numbered = list(enumerate(request.parameters))
        self._values = [(n, Packing(p.fields, p.nbytes), len(p.fields)) for n, p in numbered if p.kind == "value"]
        self._locals = [(n, cl.LocalMemory(request.shared_bytes)) for n, p in numbered if p.kind == "local"]
        arrays = zip([(n, p) for n, p in numbered if p.kind in ("array", "image")], request.views, strict=True)
        self._arrays = [
            (n, p.written, view, _image_format(self._backend, p, view) if p.kind == "image" else None)
            for (n, p), view in arrays
        ]

    def _copy(self, stream: Stream, target: Any, source: Any, **places: Any) -> None:
        def enqueue(queue: Any, after: list[Any]) -> Any:
            return cl.enqueue_copy(queue, target, source, wait_for=after, **places)

        self._backend.queues.submit(stream, f"a copy for {self._function.name}", enqueue)

    def _image(self, block: Block, written: bool, view: View, format: Any, stream: Stream, back: list[Any]) -> Any:
        size, buffer = view.shape[1::-1], block.allocation.buffer
        access = cl.mem_flags.WRITE_ONLY if written else cl.mem_flags.READ_ONLY
        image = cl.create_image(self._backend.context, access, format, size)
        places = {"offset": block.within.handle, "origin": (0, 0), "region": size}
        self._copy(stream, image, buffer, **places)  # Pixels that the kernel does not write keep their values.
        back += [(buffer, image, places)] * written
        return image

    def _part(self, block: Block, written: bool, stream: Stream, back: list[Any]) -> Any:
        """A buffer that starts where the block does."""
        buffer, start = block.allocation.buffer, block.within.handle
        if start % self._function.alignment == 0:
            return buffer.get_sub_region(start, block.nbytes)
        copy = cl.Buffer(self._backend.context, cl.mem_flags.READ_WRITE, block.nbytes)
        self._copy(stream, copy, buffer, src_offset=start, byte_count=block.nbytes)
        back += [(buffer, copy, {"dst_offset": start, "byte_count": block.nbytes})] * written
        return copy

    def _stand_ins(self, blocks: Sequence[Block], stream: Stream, back: list[Any]) -> list[Any]:
        """What the kernel takes for each block. `back` gets the copies that must follow it."""
        written = {block.handle for block, array in zip(blocks, self._arrays, strict=True) if array[1] and not array[3]}
        parts: dict[int, Any] = {}
        given = []
        for block, (_, writes, view, format) in zip(blocks, self._arrays, strict=True):
            if format is None and block.within.handle and block.handle not in parts:
                parts[block.handle] = self._part(block, block.handle in written, stream, back)
            if format is None:
                given.append(parts.get(block.handle, block.allocation.buffer))
            else:
                given.append(self._image(block, writes, view, format, stream, back))
        return given

    def __call__(self, buffers: Sequence[Memory], scalars: Sequence[Any], stream: Stream) -> None:
        handle, numbers, back = self._function.handle, iter(scalars), list[Any]()
        try:
            given = self._stand_ins(cast("Sequence[Block]", buffers), stream, back)
        except cl.Error as error:
            raise self._backend.active().failure(error, f"bind an array to {self._function.name!r}") from None
        values = [(place, packing.pack(list(islice(numbers, count)))) for place, packing, count in self._values]

        def enqueue(queue: Any, after: list[Any]) -> Any:
            for array, memory in zip(self._arrays, given, strict=True):
                handle.set_arg(array[0], memory)
            for place, local in self._locals:
                handle.set_arg(place, local)
            for place, packed in values:
                handle._set_arg_buf(place, packed)
            return cl.enqueue_nd_range_kernel(queue, handle, self._threads, self._group, None, after)

        self._backend.queues.submit(stream, self._function.name, enqueue)
        for target, source, places in back:
            self._copy(stream, target, source, **places)


def load_raw(backend: OpenCLBackend, compiled: Compiled, config: Config) -> _Function:
    compiler = backend.compiler.tuned(Tuning.of(config))
    (handle,) = compiler.functions([compiled.name], compiled.binary, lambda: compiled.source)
    with backend.active().doing("load a kernel"):
        function = _Function(backend, compiled.name, handle)
        try:
            agrees = handle.num_args == len(compiled.parameters)
            for place, parameter in enumerate(compiled.parameters):
                if parameter.kind == "value":
                    handle._set_arg_buf(place, bytes(parameter.nbytes))
        except cl.LogicError:
            agrees = False
    if not agrees:
        raise CompileError(f"the compiler gave {compiled.name!r} other parameters than its source seems to declare")
    return function
