"""Run convolutions through cuDNN's graph API, in which each engine declares how it rounds.

We take the first engine that cuDNN's heuristics suggest and our rules on rounding allow. Engines are never timed, so
each run gives the same bits. A plan owns no workspace, so it can run on any stream, and its calls can be captured.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_void_p, create_string_buffer
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias

from fuseline.backends.protocol import LibraryCall, Memory
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.errors import DeviceError
from fuseline.graph.ir.routines import Routine
from fuseline.graph.ir.view import Shape, View
from fuseline.graph.ops import dtypes


class _Type(NamedTuple):
    number: int
    element: Any


class _Attribute(NamedTuple):
    number: int
    type: _Type


# The numbers are those of cudnn_graph.h: the types of attributes, the kinds of descriptor, and their attributes.
_HANDLE, _POINTER, _DESCRIPTOR = (_Type(number, c_void_p) for number in (0, 6, 15))
_DATA_TYPE, _CONVOLUTION_MODE, _HEURISTIC_MODE, _NUMERICAL, _BEHAVIOUR = (_Type(n, c_int) for n in (1, 7, 8, 11, 19))
_INT64, _FLOAT, _DOUBLE = _Type(3, c_int64), _Type(4, c_float), _Type(5, c_double)
_CONVOLUTION, _ENGINE, _CONFIG, _HEURISTIC, _PLAN, _GRAPH, _PACK, _TENSOR = 1, 2, 3, 4, 5, 15, 16, 17
_SUMS_IN, _MODE = _Attribute(100, _DATA_TYPE), _Attribute(101, _CONVOLUTION_MODE)
_DILATION, _STRIDE, _PADDING_AFTER, _PADDING_BEFORE, _AXES = (_Attribute(n, _INT64) for n in range(102, 107))
_ASKED_HOW, _ASKED_ABOUT = _Attribute(200, _HEURISTIC_MODE), _Attribute(201, _DESCRIPTOR)
_ANSWERS, _ITS_ENGINE = _Attribute(202, _DESCRIPTOR), _Attribute(300, _DESCRIPTOR)
_PLAN_HANDLE, _PLAN_CONFIG = _Attribute(400, _HANDLE), _Attribute(401, _DESCRIPTOR)
_PLAN_WORKSPACE = _Attribute(402, _INT64)
_GRAPH_HANDLE, _GRAPH_OPERATIONS = _Attribute(800, _HANDLE), _Attribute(801, _DESCRIPTOR)
_ALIGNMENT, _SHAPE, _STRIDES, _ID = (_Attribute(number, _INT64) for number in (900, 902, 903, 906))
_ELEMENTS = _Attribute(901, _DATA_TYPE)
_PACK_IDS, _PACK_ADDRESSES = _Attribute(1000, _INT64), _Attribute(1001, _POINTER)
_PACK_WORKSPACE = _Attribute(1003, _POINTER)
_NUMERICAL_NOTES, _BEHAVIOUR_NOTES = _Attribute(1303, _NUMERICAL), _Attribute(1305, _BEHAVIOUR)
# The kind of descriptor, and the attributes for alpha, beta, the convolution and the routine's operands.
_OPERATIONS = {
    "convolution": (10, 700, 701, 702, 704, 703, 705),
    "convolution_to_images": (12, 706, 707, 708, 711, 709, 710),
    "convolution_to_filters": (11, 712, 713, 714, 716, 717, 715),
}
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 9}
_CROSS_CORRELATION = 1
_INSTANT, _FALLBACK = 0, 2
_TENSOR_CORES, _NARROWS_INPUTS, _NARROWS_SUMS, _NONDETERMINISTIC = 0, 1, 2, 4
_TRANSFORMS = {3, 5, 6, 7, 8}  # FFT, and Winograd's with each size of tile
_COMPILES = 0  # a behaviour: making its plan runs NVRTC

_IDS = (1, 2, 3)
_MOST_NOTES = 64
_MOST_ELEMENTS = 2**31 - 1  # Many engines index with 32 bits.
_WORKSPACE = 32 << 20  # offered beyond twice the operands, which some engines pad or lay out again
_PLANS_KEPT = 256

_Values: TypeAlias = dict[_Attribute, Sequence[Any]]


@dataclass(eq=False)
class _Plan:
    descriptor: int
    workspace: int


def _barred(view: View, fast_math: bool) -> set[int]:
    """The numerical notes that rule an engine out. For float32, tensor cores mean TF32."""
    inexact = _TRANSFORMS | ({_TENSOR_CORES} if view.dtype == dtypes.FLOAT32 else set())
    return {_NARROWS_INPUTS, _NARROWS_SUMS, _NONDETERMINISTIC} | (set() if fast_math else inexact)


def _strides(shape: Shape, order: Shape) -> list[int]:
    """A view has 0 for an axis of extent 1, where cuDNN needs the stride that tells it the layout."""
    return [math.prod(shape[faster] for faster in order[order.index(axis) + 1 :]) for axis in range(len(shape))]


class _Descriptors:
    """Some descriptors, which may refer to one another and so are destroyed together."""

    def __init__(self, library: Any) -> None:
        self._library, self._made = library, list[c_void_p]()

    def close(self) -> None:
        while self._made:
            self._library.cudnnBackendDestroyDescriptor(self._made.pop())

    def call(self, name: str, *args: Any) -> None:
        if status := getattr(self._library, name)(*args):
            self._library.cudnnGetLastErrorString(reason := create_string_buffer(512), c_size_t(len(reason)))
            raise DeviceError(f"{name} failed with status {status}. {reason.value.decode(errors='replace')}".strip())

    def empty(self, kind: int) -> int:
        self.call("cudnnBackendCreateDescriptor", kind, byref(made := c_void_p()))
        self._made.append(made)
        return made.value or 0

    def make(self, kind: int, attributes: _Values) -> int:
        made = self.empty(kind)
        for (name, (type, element)), values in attributes.items():
            array = (element * len(values))(*values)
            self.call("cudnnBackendSetAttribute", c_void_p(made), name, type, c_int64(len(array)), array)
        self.call("cudnnBackendFinalize", c_void_p(made))
        return made

    def get(self, descriptor: int, attribute: _Attribute, room: Sequence[int]) -> list[int]:
        """`room` has a zero for each number that is wanted, or an empty descriptor for each that is to be filled."""
        (name, (type, element)), count = attribute, c_int64()
        array = (element * len(room))(*room)
        self.call("cudnnBackendGetAttribute", c_void_p(descriptor), name, type, c_int64(len(room)), byref(count), array)
        return list(array[: count.value])

    def count(self, descriptor: int, attribute: _Attribute) -> int:
        (name, (type, _)), count = attribute, c_int64()
        self.call("cudnnBackendGetAttribute", c_void_p(descriptor), name, type, c_int64(0), byref(count), None)
        return count.value


def _operation(made: _Descriptors, routine: Routine) -> int:
    options, dtype = dict(routine.options), routine.views[0].dtype
    shapes = [view.shape for view in routine.views]
    if len(shapes[0]) == 3:  # cuDNN takes two axes or three, so these become images of one row.
        shapes = [(*shape[:2], 1, shape[2]) for shape in shapes]
        options |= {name: (n, *options[name]) for name, n in (("stride", 1), ("padding", 0), ("dilation", 1))}
        options["order"] = (0, 1, 2, 3) if options["order"] == (0, 1, 2) else (0, 2, 3, 1)
    window: _Values = {_SUMS_IN: [_DATA_TYPES[dtypes.widened(dtype).name]], _MODE: [_CROSS_CORRELATION]}
    window |= {_AXES: [len(shapes[0]) - 2], _PADDING_BEFORE: options["padding"], _PADDING_AFTER: options["padding"]}
    parts = [made.make(_CONVOLUTION, window | {_DILATION: options["dilation"], _STRIDE: options["stride"]})]
    for number, shape in zip(_IDS, shapes, strict=True):
        layout: _Values = {_SHAPE: shape, _STRIDES: _strides(shape, options["order"]), _ALIGNMENT: [16]}
        parts.append(made.make(_TENSOR, {_ELEMENTS: [_DATA_TYPES[dtype.name]], _ID: [number]} | layout))
    (kind, alpha, beta, *names), factor = _OPERATIONS[routine.name], _DOUBLE if dtype == dtypes.FLOAT64 else _FLOAT
    operands: _Values = {_Attribute(name, _DESCRIPTOR): [part] for name, part in zip(names, parts, strict=True)}
    return made.make(kind, operands | {_Attribute(alpha, factor): [1], _Attribute(beta, factor): [0]})


def _allowed(made: _Descriptors, graph: int, barred: set[int]) -> Iterator[int]:
    """The configurations of engines, from the one that is thought quickest."""
    for mode in (_INSTANT, _FALLBACK):
        configs = []
        with suppress(DeviceError):
            heuristic = made.make(_HEURISTIC, {_ASKED_ABOUT: [graph], _ASKED_HOW: [mode]})
            room = [made.empty(_CONFIG) for _ in range(made.count(heuristic, _ANSWERS))]
            configs = made.get(heuristic, _ANSWERS, room) if room else []
        for config in configs:
            made.get(config, _ITS_ENGINE, [engine := made.empty(_ENGINE)])
            notes, habits = (made.get(engine, of, [0] * _MOST_NOTES) for of in (_NUMERICAL_NOTES, _BEHAVIOUR_NOTES))
            if barred.isdisjoint(notes) and _COMPILES not in habits:
                yield config


class Convolutions:
    def __init__(self, library: Any, retire: Callable[[object, Callable[[], object]], None]) -> None:
        """`retire` has a function called some time after an object goes, when no work can be using it."""
        self._library, self._retire = library, retire
        self._plan = lru_cache(_PLANS_KEPT)(self._plan_or_refusal)

    @cached_property
    def _handle(self) -> c_void_p:
        _Descriptors(self._library).call("cudnnCreate", byref(handle := c_void_p()))
        return handle

    def drop_plans(self) -> None:
        self._plan.cache_clear()

    def close(self) -> None:
        if (handle := vars(self).pop("_handle", None)) is not None:
            _Descriptors(self._library).call("cudnnDestroy", handle)

    def _choose(self, made: _Descriptors, routine: Routine) -> _Plan:
        if max(view.size for view in routine.views) > _MOST_ELEMENTS:
            raise DeviceError("an operand is too large")
        handle, most = self._handle.value, _WORKSPACE + 2 * sum(view.nbytes for view in routine.views)
        graph = made.make(_GRAPH, {_GRAPH_OPERATIONS: [_operation(made, routine)], _GRAPH_HANDLE: [handle]})
        for config in _allowed(made, graph, _barred(routine.views[0], dict(routine.options)["fast_math"])):
            with suppress(DeviceError):  # The heuristics also name engines that cannot do it.
                plan = made.make(_PLAN, {_PLAN_HANDLE: [handle], _PLAN_CONFIG: [config]})
                (workspace,) = made.get(plan, _PLAN_WORKSPACE, [0])
                if workspace <= most:
                    return _Plan(plan, workspace)
        raise DeviceError("none is deterministic, precise enough and within the workspace")

    def _plan_or_refusal(self, routine: Routine) -> _Plan | str:
        made = _Descriptors(self._library)
        try:
            plan = self._choose(made, routine)
        except DeviceError as error:
            made.close()
            return str(error)
        self._retire(plan, made.close)
        return plan

    def prepare(self, routine: Routine) -> LibraryCall:
        if isinstance(plan := self._plan(routine), str):
            raise UnsupportedByDevice(f"an engine in cuDNN for {routine} ({plan})")

        def launch(buffers: Sequence[Memory], scalars: Sequence[Any], stream: Any) -> None:
            addresses: _Values = {_PACK_ADDRESSES: [memory.handle for memory in buffers[:3]], _PACK_IDS: _IDS}
            with closing(_Descriptors(self._library)) as made:
                pack = made.make(_PACK, addresses | {_PACK_WORKSPACE: [buffers[3].handle if plan.workspace else None]})
                made.call("cudnnSetStream", self._handle, c_void_p(int(stream)))
                made.call("cudnnBackendExecute", self._handle, c_void_p(plan.descriptor), c_void_p(pack))

        return LibraryCall(launch, plan.workspace, capturable=True)
