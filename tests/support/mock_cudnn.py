"""cuDNN's graph API for the emulator, as far as one convolution needs it. NumPy computes what the descriptors say.

The numbers are those of cudnn_graph.h. Its heuristics put first the engines that must not be chosen.
"""

import ctypes
import itertools
import weakref
from types import SimpleNamespace

import numpy as np
from ml_dtypes import bfloat16

from fuseline.backends.cuda.convolution import Convolutions

NOT_SUPPORTED = 3000
DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 9: bfloat16}
HANDLE, DATA_TYPE, INT64, FLOAT, DOUBLE, POINTER, MODE, HEURISTIC, DESCRIPTOR = 0, 1, 3, 4, 5, 6, 7, 8, 15
ELEMENTS = dict.fromkeys((HANDLE, POINTER, DESCRIPTOR), ctypes.c_void_p) | {INT64: ctypes.c_int64}
ELEMENTS |= {FLOAT: ctypes.c_float, DOUBLE: ctypes.c_double}  # The rest are enums.
OPERATIONS = {10: (700, "alpha beta window w x y"), 12: (706, "alpha beta window w dx dy")}
OPERATIONS |= {11: (712, "alpha beta window dw x dy")}
# For each kind of descriptor, the name and type of each attribute that must be set.
KINDS = {
    1: {100: ("sums", DATA_TYPE), 101: ("mode", MODE)}
    | {102 + n: (name, INT64) for n, name in enumerate(("dilation", "stride", "after", "before", "axes"))},
    4: {200: ("mode", HEURISTIC), 201: ("graph", DESCRIPTOR)},
    5: {400: ("handle", HANDLE), 401: ("config", DESCRIPTOR)},
    15: {800: ("handle", HANDLE), 801: ("operation", DESCRIPTOR)},
    16: {1000: ("ids", INT64), 1001: ("addresses", POINTER), 1003: ("workspace", POINTER)},
    17: {900: ("alignment", INT64), 901: ("dtype", DATA_TYPE), 902: ("shape", INT64), 903: ("strides", INT64)}
    | {906: ("id", INT64)},
} | {
    kind: {first + n: (name, DESCRIPTOR if n > 1 else None) for n, name in enumerate(names.split())}
    for kind, (first, names) in OPERATIONS.items()
}
LISTS = {"dilation", "stride", "after", "before", "ids", "addresses", "shape", "strides"}


def engine(name, numerical=(), behaviour=(), workspace=0):
    return SimpleNamespace(name=name, notes={(1303, 11): numerical, (1305, 19): behaviour}, workspace=workspace)


NEVER = [engine("atomic", [4]), engine("narrows inputs", [1]), engine("narrows sums", [2]), engine("unsupported")]
NEVER += [engine("compiles", behaviour=[0]), engine("greedy", workspace=1 << 30)]
TRANSFORMS = [engine("Winograd", [5, 6]), engine("FFT", [3])]
USUAL = [engine("tensor cores", [0, 9], [3], workspace=1000), engine("plain", [9], workspace=3000)]


def _convolve(window, x, w, y, written):
    """One of the three from the other two, a tap of the filters at a time."""
    groups, padding = x.shape[1] // w.shape[1], [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)]
    padded = np.pad(x, padding)
    axes = list(zip(padded.shape[2:], w.shape[2:], window.stride, window.dilation, strict=True))
    assert y.shape == (len(x), len(w), *[(n - gap * (size - 1) - 1) // step + 1 for n, size, step, gap in axes])
    grouped = padded.reshape(len(x), groups, -1, *padded.shape[2:])
    filters, result = w.reshape(groups, -1, *w.shape[1:]), y.reshape(len(y), groups, -1, *y.shape[2:])
    assert len(axes) == window.axes and window.axes in (2, 3)
    for corner in np.ndindex(w.shape[2:]):
        under = grouped[..., *[slice(at * gap, None, step) for at, (*_, step, gap) in zip(corner, axes, strict=True)]]
        under, tap = under[..., *map(slice, y.shape[2:])], filters[..., *corner]
        if written == "y":
            result += np.einsum("ngc...,gkc->ngk...", under, tap)
        elif written == "dx":
            under += np.einsum("ngk...,gkc->ngc...", result, tap)
        else:
            tap += np.einsum("ngk...,ngc...->gkc...", result, under).reshape(*tap.shape, -1).sum(-1)
    inner = padded[..., *[slice(at, at + n) for at, n in zip(window.before, x.shape[2:], strict=True)]]
    return {"y": y, "dx": inner, "dw": w}[written]


class Cudnn:
    def __init__(self, emulator):
        self.emulator, self.descriptors, self.numbers, self.stream = emulator, {}, itertools.count(2), None
        self.engines, self.used = {0: NEVER + TRANSFORMS + USUAL, 2: []}, []  # by the heuristics' mode
        self.convolutions = Convolutions(self, weakref.finalize)

    def cudnnCreate(self, handle):
        handle._obj.value = 1

    def cudnnGetLastErrorString(self, message, size):
        message.value = b"The mock refuses."[: size.value - 1]

    def cudnnSetStream(self, handle, stream):
        assert handle.value == 1
        (self.stream,) = [known for known in self.emulator.streams if int(known) == stream.value]

    def cudnnBackendCreateDescriptor(self, kind, made):
        assert kind == 16 or self.emulator.captured is None
        made._obj.value = next(self.numbers)
        self.descriptors[made._obj.value] = SimpleNamespace(kind=kind, final=False)

    def cudnnBackendDestroyDescriptor(self, descriptor):
        self.descriptors.pop(descriptor.value).__dict__.clear()

    def cudnnBackendSetAttribute(self, descriptor, attribute, type, count, array):
        own = self.descriptors[descriptor.value]
        name, wanted = KINDS[own.kind][attribute]
        assert not own.final and type == (wanted if wanted is not None else type)
        assert isinstance(count, ctypes.c_int64) and array._type_ is ELEMENTS.get(type, ctypes.c_int)
        values = [self.descriptors[x] if type == DESCRIPTOR else x for x in array[: count.value]]
        assert type != DESCRIPTOR or all(value.final for value in values)
        (value,) = [values] if name in LISTS else values
        setattr(own, name, (value, type) if wanted is None else value)

    def cudnnBackendFinalize(self, descriptor):
        own = self.descriptors[descriptor.value]
        assert all(hasattr(own, name) for name, _ in KINDS[own.kind].values()) and getattr(own, "handle", 1) == 1
        assert own.kind != 17 or min(own.shape + own.strides) > 0
        own.final = not (own.kind == 5 and own.config.engine.name == "unsupported")
        return 0 if own.final else NOT_SUPPORTED

    def cudnnBackendGetAttribute(self, descriptor, attribute, type, room, count, array):
        own = self.descriptors[descriptor.value]
        assert own.final and isinstance(room, ctypes.c_int64)
        assert array is None or (array._type_ is ELEMENTS.get(type, ctypes.c_int) and len(array) >= room.value)
        if (own.kind, attribute, type) == (4, 202, DESCRIPTOR):
            found, kind = [{"engine": each, "graph": own.graph} for each in self.engines[own.mode]], 3
        elif (own.kind, attribute, type) == (3, 300, DESCRIPTOR):
            found, kind = [{"notes": own.engine.notes}], 2
        else:
            found = (
                [own.config.engine.workspace]
                if (own.kind, attribute, type) == (5, 402, INT64)
                else own.notes[attribute, type]
            )
        count._obj.value = len(found) if array is None else min(len(found), room.value)
        for place, value in enumerate(found[: room.value]):
            if type == DESCRIPTOR:
                assert self.descriptors[array[place]].kind == kind
                vars(self.descriptors[array[place]]).update(value, final=True)
            else:
                array[place] = value

    def _array(self, tensor, address):
        dtype, steps = np.dtype(DTYPES[tensor.dtype]), np.array(tensor.strides)
        memory = self.emulator.bytes_at(address, int((np.array(tensor.shape) - 1) @ steps + 1) * dtype.itemsize)
        assert address % tensor.alignment == 0
        return np.ndarray(tensor.shape, dtype, memory, 0, steps * dtype.itemsize)

    def cudnnBackendExecute(self, handle, plan, pack):
        plan, pack = self.descriptors[plan.value], self.descriptors[pack.value]
        assert handle.value == 1 and (plan.kind, pack.kind) == (5, 16) and plan.final and pack.final
        addresses, workspace = dict(zip(pack.ids, pack.addresses, strict=True)), pack.workspace
        self.used[:] = *self.used[-99:], plan.config.engine.name

        def run(*_):
            operation = plan.config.graph.operation
            names, window = OPERATIONS[operation.kind][1].split()[3:], operation.window
            written = {10: "y", 11: "dw", 12: "dx"}[operation.kind]
            tensors = {name: getattr(operation, name) for name in names}
            arrays = {name: self._array(tensor, addresses[tensor.id]) for name, tensor in tensors.items()}
            double = arrays[written].dtype == np.float64
            assert (window.mode, window.sums) == (1, int(double))
            assert (operation.alpha, operation.beta) == ((1, FLOAT + double), (0, FLOAT + double))
            if plan.config.engine.workspace:
                self.emulator.bytes_at(workspace, plan.config.engine.workspace)[:] = 0xFF
            wide = {
                name[-1]: np.zeros(x.shape) if name == written else x.astype("f8", "C") for name, x in arrays.items()
            }
            arrays[written][...] = _convolve(window, **wide, written=written)

        self.emulator.launcher(run, updatable=False)([], [], self.stream)
