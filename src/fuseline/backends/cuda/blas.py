"""Matrix products on cuBLASLt, in full precision: no TF32, and 16-bit floats are summed in float32.

cuBLAS is column-major, so a row-major `left @ right` is asked for as `right.T @ left.T`, which needs no copy.
"""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from fuseline.backends.cuda.libraries import match_bindings
from fuseline.backends.protocol import Launch, Memory
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.errors import DeviceError
from fuseline.graph.ir.view import View, matrix_layout
from fuseline.graph.ops import dtypes
from fuseline.graph.plan import Product

# The numbers are those of cublasLt.h and library_types.h.
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "complex64": 4, "complex128": 5, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_TRANSPOSE_A, _EPILOGUE, _BIAS_POINTER = 3, 7, 8
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MAX_WORKSPACE, _REDUCTION_SCHEMES, _ALIGNMENT_A = 1, 3, 5
_PLAIN, _RELU, _BIAS = 1, 2, 4
_ARCH_MISMATCH, _NOT_SUPPORTED = 8, 15
_REDUCE_IN_COMPUTE_TYPE = 2  # The other schemes round partial sums to the result's type, or add in no fixed order.
_WORKSPACE = 32 << 20  # offered; with 8 MiB, Hopper gets a choice that is a third slower for 64 x 512 x 512


class _Heuristic(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("rest", c_int * 6))


class Blas:
    def __init__(self) -> None:
        try:
            match_bindings("cublasLt")
            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
        except (RuntimeError, OSError) as error:
            raise DeviceError(f"cuBLAS did not load; it comes with the `cuda` or `cuda12` extra: {error}") from None
        self._library.cublasLtGetStatusName.restype = ctypes.c_char_p
        self._handle = c_void_p()
        self._check(self._library.cublasLtCreate(byref(self._handle)))

    def _check(self, status: int) -> None:
        if status:
            raise DeviceError(f"cuBLAS failed: {self._library.cublasLtGetStatusName(status).decode()}")

    def _create(self, kind: str, *args: Any, attributes: dict[int, Any]) -> c_void_p:
        made = c_void_p()
        self._check(getattr(self._library, f"cublasLt{kind}Create")(byref(made), *args))
        weakref.finalize(made, getattr(self._library, f"cublasLt{kind}Destroy"), c_void_p(made.value)).atexit = False
        for attribute, value in attributes.items():
            setter = getattr(self._library, f"cublasLt{kind}SetAttribute")
            self._check(setter(made, attribute, byref(value), c_size_t(ctypes.sizeof(value))))
        return made

    def _matrix(self, view: View) -> tuple[c_void_p, bool]:
        layout, (batch, rows, columns) = matrix_layout(view), view.shape
        assert layout is not None
        stored = map(c_uint64, (rows, columns) if layout[0] else (columns, rows))
        batched = {_BATCH_COUNT: c_int(batch), _BATCH_STRIDE: c_int64(view.strides[0])} if batch > 1 else {}
        args = _DATA_TYPES[view.dtype.name], *stored, c_int64(layout[1])
        return self._create("MatrixLayout", *args, attributes=batched), layout[0]

    def prepare(self, product: Product) -> tuple[Launch, int]:
        left, right, bias, relu, _ = product
        dtype, wide = left.dtype, dtypes.widened(left.dtype)
        views = right, left, View.dense((*left.shape[:2], right.shape[2]), dtype)
        (a, transpose_a), (b, transpose_b), (c, _) = map(self._matrix, views)
        bias_pointer = c_void_p(256)  # The heuristic looks at its alignment.
        attributes: dict[int, Any] = {_TRANSPOSE_A: c_int(transpose_a), _TRANSPOSE_A + 1: c_int(transpose_b)}
        attributes[_EPILOGUE] = c_uint32(_BIAS * bias | _RELU * relu or _PLAIN)
        attributes |= {_BIAS_POINTER: bias_pointer} if bias else {}
        compute = _COMPUTE_64F if dtypes.component(dtype) == dtypes.FLOAT64 else _COMPUTE_32F
        compute = _COMPUTE_TF32 if product.allow_tf32 and dtype == dtypes.FLOAT32 else compute
        operation = self._create("MatmulDesc", compute, _DATA_TYPES[wide.name], attributes=attributes)

        wishes: dict[int, Any] = {
            _MAX_WORKSPACE: c_uint64(_WORKSPACE),
            _REDUCTION_SCHEMES: c_uint32(_REDUCE_IN_COMPUTE_TYPE),
        }
        for place, view in enumerate((*views, views[2])):
            bits = (view.offset | view.strides[0]) * dtype.itemsize | 256
            wishes[_ALIGNMENT_A + place] = c_uint32(bits & -bits)
        preference, choice, found = self._create("MatmulPreference", attributes=wishes), _Heuristic(), c_int()
        ask = self._library.cublasLtMatmulAlgoGetHeuristic
        status = ask(self._handle, operation, a, b, c, c, preference, 1, byref(choice), byref(found))
        if status in (_ARCH_MISMATCH, _NOT_SUPPORTED) or not (status or found.value):
            raise UnsupportedByDevice(f"an algorithm in cuBLAS for {left} @ {right}")
        self._check(status)

        factors = np.array([1, 0], wide)
        one, zero = (factors[place:].ctypes.data_as(c_void_p) for place in (0, 1))
        first, second, out, workspace, on = (c_void_p() for _ in range(5))
        args = self._handle, operation, one, first, a, second, b, zero, out, c, out, c, byref(choice)
        args_and_rest = (*args, workspace, c_size_t(choice.workspace), on)
        multiply, set_attribute = self._library.cublasLtMatmul, self._library.cublasLtMatmulDescSetAttribute
        left_start, right_start = left.offset * dtype.itemsize, right.offset * dtype.itemsize

        def launch(buffers: Sequence[Memory], scalars: Sequence[Any], stream: Any) -> None:
            first.value, second.value = buffers[1].handle + right_start, buffers[0].handle + left_start
            out.value, workspace.value, on.value = buffers[2 + bias].handle, buffers[-1].handle, int(stream)
            if bias and bias_pointer.value != buffers[2].handle:
                bias_pointer.value = buffers[2].handle
                self._check(set_attribute(operation, _BIAS_POINTER, byref(bias_pointer), c_size_t(8)))
            self._check(multiply(*args_and_rest))

        return launch, choice.workspace
