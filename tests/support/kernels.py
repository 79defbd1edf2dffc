"""Samples of generated kernels, for compilers whose devices are not here. Programs make them on the emulator."""

import functools
from unittest import mock

import numpy as np

import fuseline as fl
import fuseline.numpy as xp
from fuseline.arrays.writing import record_map
from fuseline.codegen.templates import choice
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.table import ADD_BIAS, ERF, OPS
from fuseline.runtime import device as devices

from support import COMPLEX, DTYPES, FLOATS, outcome, quiet, sample
from support.emulator import Emulator


def made_by(program, lanes):
    """The kernels by their keys. The program returns its results, so that they are computed."""
    name, made, build = f"cpu:{200 + lanes}", {}, choice.build
    if name not in devices.opened:
        devices.opened[name] = devices.Device(Emulator(200 + lanes, lanes=lanes, blas=False), fl.get_config())
    fl.synchronize()
    settings = {"min_gpu_elements": 0, "kernel_cache": False, "disk_cache": False, "cache_graphs": False}
    watch = mock.patch.object(choice, "build", lambda key: made.get(key) or made.setdefault(key, build(key)))
    with watch, quiet(), fl.settings(device=name, **settings):
        fl.evaluate(*program())
        fl.synchronize()
    return made


def _array(shape, dtype="float32"):
    return xp.array(sample(shape, dtype))


def _templates():
    """A kernel of each form, and for rows each way of meeting: in a warp, across warps, and held in registers."""
    rows, large = _array((17, 4096)), _array((2, 70_000))
    yield from (_array(5) + 1, large * 2.5, _array((2000, 3)).sum(1), _array((3, 100)).argmax(1))
    yield from (rows - rows.max(1, keepdims=True), _array((3, 1000)).sum(1), large.sum(), _array((500, 40)).sum(0))
    yield _array((3000, 8)).sum(0)
    yield _array(9)[_array(4, "int64") + 1]
    yield xp.maximum(_array((8, 8)) @ _array((8, 8)) + _array(8), 0)
    yield from (_array((4, inner)) @ _array((4, inner)).T for inner in (300, 1000))


def _dtypes():
    """Each dtype is loaded, exchanged between threads, converted, combined with a scalar, and stored."""
    for dtype in DTYPES:
        x = _array((3, 100), dtype)
        yield from (x.max(1), x.astype("float32"), x + dtype.type(1))


def _products():
    return [_array((5, 3), dtype) @ _array((3, 5), dtype) for dtype in (FLOATS[0], FLOATS[3], COMPLEX[0])]


def _operations(dtype):
    x, y = _array(6, dtype), abs(_array(6, dtype)).astype(dtype)
    for op in OPS.values():
        if op.reference and op.form((dtype,)):
            result = outcome(lambda: getattr(xp, op.name)(*(x, y)[: op.reference.nin]))
            yield from () if isinstance(result, str) else [result]
    yield from (xp.where(x == y, x, y), x.copy(), x**3, x**4, xp.maximum(x + y, 0))
    if dtypes.kind(dtype) == "f":
        yield from (*xp.modf(x), *xp.frexp(x), fl.nn.gelu(x), fl.grad(lambda a: xp.sin(a).sum())(x))
        yield from (fl.nn.gelu(x, approximate="tanh"), record_map(ADD_BIAS, [x, y], (dtype,) * 2, x.shape, dtype))
        yield record_map(ERF, [x], (dtype,), x.shape, dtype)
    if dtype == np.int64:
        with fl.deferred():  # Only then is an index tested on the device, when that is the CPU.
            yield _array(64, dtype)[x * 0]
    if dtypes.kind(dtype) == "c":
        yield from ((x * y).real + 1, (x * y).imag + 1)


@functools.cache
def of_templates(lanes):
    return made_by(_templates, lanes)


def of_dtypes(lanes):
    return made_by(_dtypes, lanes)


def of_products(lanes):
    return made_by(_products, lanes)


def of_operations(lanes):
    """Every row of the op table, in each width at which a compiler's code differs."""
    names = ("bool", "int8", "uint32", "int64", "float32", "float64", "complex64")
    return made_by(lambda: [result for name in names for result in _operations(np.dtype(name))], lanes)
