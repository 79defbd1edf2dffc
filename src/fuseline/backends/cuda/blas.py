"""Matrix products on cuBLAS, in full precision: no TF32, and 16-bit floats are summed in float32.

cuBLAS is column-major, so a row-major `left @ right` is asked for as `right.T @ left.T`, which needs no copy.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_void_p
from typing import Any

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from fuseline.backends.protocol import Launch, Memory
from fuseline.errors import DeviceError
from fuseline.graph import dtypes
from fuseline.graph.view import View, matrix_layout

_COMPUTE_32F, _COMPUTE_64F = 68, 70
# cudaDataType and cublasComputeType_t
_TYPES = {
    "float16": (2, _COMPUTE_32F),
    "bfloat16": (14, _COMPUTE_32F),
    "float32": (0, _COMPUTE_32F),
    "float64": (1, _COMPUTE_64F),
    "complex64": (4, _COMPUTE_32F),
    "complex128": (5, _COMPUTE_64F),
}
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1


class Blas:
    def __init__(self, stream: int) -> None:
        try:
            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        except (RuntimeError, OSError) as error:
            raise DeviceError(f"cuBLAS did not load; it comes with fuseline's `cuda` extra: {error}") from None
        self._library.cublasGetStatusName.restype = ctypes.c_char_p
        self._handle = c_void_p()
        self._check(self._library.cublasCreate_v2(ctypes.byref(self._handle)))
        self._check(self._library.cublasSetStream_v2(self._handle, c_void_p(stream)))
        self._check(self._library.cublasSetMathMode(self._handle, _DISALLOW_REDUCED_PRECISION_REDUCTION))

    def _check(self, status: int) -> None:
        if status:
            raise DeviceError(f"cuBLAS failed: {self._library.cublasGetStatusName(status).decode()}")

    def prepare(self, left: View, right: View) -> Launch:
        (batch, rows, inner), columns, dtype = left.shape, right.shape[2], left.dtype
        data_type, compute_type = _TYPES[dtype.name]
        factors = np.array([1, 0], dtypes.widened(dtype))
        one, zero = (factors[place:].ctypes.data_as(c_void_p) for place in (0, 1))
        pointers = c_void_p(), c_void_p(), c_void_p()
        flags, matrices = [], []
        views = right, left, View.dense((batch, rows, columns), dtype)
        for pointer, view in zip(pointers, views, strict=True):
            layout = matrix_layout(view)
            assert layout is not None
            flags.append(c_int(layout[0]))
            matrices.append([pointer, c_int(data_type), c_int64(layout[1])] + [c_int64(view.strides[0])] * (batch > 1))
        args = [self._handle, *flags[:2], *map(c_int64, (columns, rows, inner)), one, *matrices[0], *matrices[1]]
        args += [zero, *matrices[2], *[c_int64(batch)] * (batch > 1), c_int(compute_type), c_int(_DEFAULT_ALGORITHM)]
        gemm = self._library.cublasGemmStridedBatchedEx_64 if batch > 1 else self._library.cublasGemmEx_64
        left_start, right_start = left.offset * dtype.itemsize, right.offset * dtype.itemsize

        def launch(buffers: Sequence[Memory], scalars: Sequence[Any]) -> None:
            pointers[0].value = buffers[1].handle + right_start
            pointers[1].value = buffers[0].handle + left_start
            pointers[2].value = buffers[2].handle
            self._check(gemm(*args))

        return launch
