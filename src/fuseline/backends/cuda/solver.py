"""Dense linear algebra on cuSOLVER, with cuBLAS for stacks of small matrices, in float64 and complex128.

Some of these calls wait or allocate, so none is captured in a graph. The handles have memory of their own, so each
call waits for the one before it, whatever their streams.
"""

import math
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fuseline.backends.protocol import Backend, Event, LibraryCall, Memory, Stream
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.errors import DeviceError
from fuseline.graph.ir.routines import SMALL_SIDE, Routine
from fuseline.graph.ir.view import View

# The numbers are those of cublas_api.h and library_types.h.
_LOWER = _AS_IT_IS = 0
_DATA_TYPES = {"D": 1, "Z": 5}
_MOST_AT_ONCE = 1 << 14  # matrices; some batched routines refuse more than 2**15
_MOST_ELEMENTS = 1 << 24  # in one batched call, which bounds its workspace
_LARGEST_BATCHED = 512  # a matrix with more elements than a square of this side fills the device alone
_SPARE = 256  # bytes at the start of the workspace, for a status that can only report a bad argument


class _Work(NamedTuple):
    """`issue` takes a count of matrices, a pointer for each operand, and pointers to the workspace and the spare."""

    issue: Callable[..., None]
    workspace: int = 0
    at_once: int = 1
    tabled: tuple[int, ...] = ()  # operands that are passed as a table of each matrix's address


def _at_once(a: View) -> int:
    """How many of these matrices one call should take. Batched routines give each only a group of threads."""
    batch, side = a.shape[0], math.isqrt(a.size // a.shape[0])
    if side > min(SMALL_SIDE * batch, _LARGEST_BATCHED):
        return 1
    return min(batch, _MOST_AT_ONCE, _MOST_ELEMENTS // side**2)


def _counts(a: View, at_once: int) -> set[int]:
    return {at_once, a.shape[0] % at_once or at_once}


def _rounded(nbytes: int) -> int:
    return -(-nbytes // 256) * 256


class Solver:
    def __init__(self, backend: Backend, cusolver: Any, cublas: Any) -> None:
        self._backend, self._cusolver, self._cublas = backend, cusolver, cublas
        self._solver_handle, self._blas_handle = self._create("cusolverDnCreate"), self._create("cublasCreate_v2")
        self._stream: Stream = None
        self._last: Event = None

    def _call(self, name: str, *args: Any) -> None:
        if status := getattr(self._cublas if name.startswith("cublas") else self._cusolver, name)(*args):
            raise DeviceError(f"{name} failed with status {status}")

    def _create(self, name: str) -> c_void_p:
        self._call(name, byref(made := c_void_p()))
        return made

    def _solver(self, name: str, *args: Any) -> None:
        self._call(f"cusolverDn{name}", self._solver_handle, *args)

    def _blas(self, name: str, *args: Any) -> None:
        self._call(f"cublas{name}", self._blas_handle, *args)

    def _length(self, name: str, *args: Any, after: Sequence[Any] = ()) -> int:
        """The workspace of a routine, in elements."""
        self._solver(f"{name}_bufferSize", *args, byref(length := c_int()), *after)
        if length.value < 0:
            raise DeviceError(f"the workspace of {name} overflows 32 bits")
        return length.value

    @cached_property
    def _eigh_settings(self) -> c_void_p:
        return self._create("cusolverDnCreateSyevjInfo")

    @cached_property
    def _svd_settings(self) -> c_void_p:
        return self._create("cusolverDnCreateGesvdjInfo")

    @cached_property
    def _settings(self) -> c_void_p:
        return self._create("cusolverDnCreateParams")

    def close(self) -> None:
        for name, kind in (("_eigh_settings", "SyevjInfo"), ("_svd_settings", "GesvdjInfo"), ("_settings", "Params")):
            if name in vars(self):
                self._call(f"cusolverDnDestroy{kind}", vars(self).pop(name))
        self._solver("Destroy")
        self._blas("Destroy_v2")

    def _lu(self, letter: str, a: View, *_: View) -> _Work:
        n, at_once = a.shape[1], _at_once(a)

        def many(count: int, a: c_void_p, pivots: c_void_p, info: c_void_p, *_: c_void_p) -> None:
            self._blas(f"{letter}getrfBatched", n, a, n, pivots, info, count)

        def one(count: int, a: c_void_p, pivots: c_void_p, info: c_void_p, work: c_void_p, _: c_void_p) -> None:
            self._solver(f"{letter}getrf", n, n, a, n, work, pivots, info)

        if at_once > 1:
            return _Work(many, 0, at_once, (0,))
        return _Work(one, self._length(f"{letter}getrf", n, n, None, n) * a.dtype.itemsize)

    def _lu_solve(self, letter: str, a: View, pivots: View, b: View) -> _Work:
        (_, columns, n), at_once = b.shape, min(_at_once(a), _MOST_ELEMENTS * b.shape[0] // b.size)

        def many(count: int, a: c_void_p, pivots: c_void_p, b: c_void_p, *_: c_void_p) -> None:
            self._blas(f"{letter}getrsBatched", _AS_IT_IS, n, columns, a, n, pivots, b, n, byref(c_int()), count)

        def one(count: int, a: c_void_p, pivots: c_void_p, b: c_void_p, _: c_void_p, spare: c_void_p) -> None:
            self._solver(f"{letter}getrs", _AS_IT_IS, n, columns, a, n, pivots, b, n, spare)

        return _Work(many, 0, at_once, (0, 2)) if at_once > 1 else _Work(one)

    def _cholesky(self, letter: str, a: View, _: View) -> _Work:
        n, at_once = a.shape[1], _at_once(a)

        def many(count: int, a: c_void_p, info: c_void_p, *_: c_void_p) -> None:
            self._solver(f"{letter}potrfBatched", _LOWER, n, a, n, info, count)

        def one(count: int, a: c_void_p, info: c_void_p, work: c_void_p, _: c_void_p) -> None:
            self._solver(f"{letter}potrf", _LOWER, n, a, n, work, length, info)

        if at_once > 1:
            return _Work(many, 0, at_once, (0,))
        length = self._length(f"{letter}potrf", _LOWER, n, None, n)
        return _Work(one, length * a.dtype.itemsize)

    def _qr(self, letter: str, a: View, tau: View) -> _Work:
        (_, n, m), at_once = a.shape, _at_once(a)

        def many(count: int, a: c_void_p, tau: c_void_p, *_: c_void_p) -> None:
            self._blas(f"{letter}geqrfBatched", m, n, a, m, tau, byref(c_int()), count)

        def one(count: int, a: c_void_p, tau: c_void_p, work: c_void_p, spare: c_void_p) -> None:
            self._solver(f"{letter}geqrf", m, n, a, m, tau, work, length, spare)

        if at_once > 1:
            return _Work(many, 0, at_once, (0, 1))
        length = self._length(f"{letter}geqrf", m, n, None, m)
        return _Work(one, length * a.dtype.itemsize)

    def _form_q(self, letter: str, tau: View, a: View) -> _Work:
        (_, n, m), k, name = a.shape, tau.shape[1], "Dorgqr" if letter == "D" else "Zungqr"
        length = self._length(name, m, n, k, None, m, None)

        def one(count: int, tau: c_void_p, a: c_void_p, work: c_void_p, spare: c_void_p) -> None:
            self._solver(name, m, n, k, a, m, tau, work, length, spare)

        return _Work(one, length * a.dtype.itemsize)

    def _eigh(self, letter: str, a: View, *_: View, vectors: bool) -> _Work:
        n, at_once, name = a.shape[1], _at_once(a), "Dsyev" if letter == "D" else "Zheev"
        head = int(vectors), _LOWER, n

        def many(count: int, a: c_void_p, values: c_void_p, info: c_void_p, work: c_void_p, _: c_void_p) -> None:
            self._solver(f"{name}jBatched", *head, a, n, values, work, length, info, self._eigh_settings, count)

        def one(count: int, a: c_void_p, values: c_void_p, info: c_void_p, work: c_void_p, _: c_void_p) -> None:
            self._solver(f"{name}d", *head, a, n, values, work, length, info)

        if at_once > 1 and n <= SMALL_SIDE:
            tails = [(self._eigh_settings, count) for count in _counts(a, at_once)]
            length = max(self._length(f"{name}jBatched", *head, None, n, None, after=tail) for tail in tails)
            return _Work(many, length * a.dtype.itemsize, at_once)
        if at_once > 1 and hasattr(self._cusolver, "cusolverDnXsyevBatched"):  # from CUDA 12.6
            return self._eigh_of_medium(letter, a, vectors, min(at_once, 256))
        length = self._length(f"{name}d", *head, None, n, None)
        return _Work(one, length * a.dtype.itemsize)

    def _eigh_of_medium(self, letter: str, a: View, vectors: bool, at_once: int) -> _Work:
        n, kind, on_device, on_host = c_int64(a.shape[1]), _DATA_TYPES[letter], c_size_t(), c_size_t()

        def problem(a: c_void_p | None, values: c_void_p | None) -> tuple[Any, ...]:
            return self._settings, int(vectors), _LOWER, n, kind, a, n, _DATA_TYPES["D"], values, kind

        for count in _counts(a, at_once):
            needs = c_size_t(), c_size_t()
            self._solver("XsyevBatched_bufferSize", *problem(None, None), *map(byref, needs), c_int64(count))
            on_device.value, on_host.value = max(on_device.value, needs[0].value), max(on_host.value, needs[1].value)

        def many(count: int, a: c_void_p, values: c_void_p, info: c_void_p, work: c_void_p, _: c_void_p) -> None:
            host = np.empty(on_host.value, np.uint8)
            spaces = work, on_device, c_void_p(host.ctypes.data), on_host
            self._solver("XsyevBatched", *problem(a, values), *spaces, info, c_int64(count))
            if host.size:  # The work may still be using it.
                self._backend.finish(self._backend.record(self._stream))

        return _Work(many, on_device.value, at_once)

    def _svd(self, letter: str, a: View, values: View, info: View, *vectors: View) -> _Work:
        (_, n, m), length = a.shape, self._length(f"{letter}gesvd", *a.shape[:0:-1])
        job, start = ord("N" if not vectors else "A" if vectors[0].shape[1] == m else "S"), _rounded(8 * 5 * n)

        def one(count: int, a: c_void_p, values: c_void_p, info: c_void_p, *rest: Any) -> None:
            (u, vh), reals = rest[:2] if vectors else (None, None), rest[-2]
            spaces = c_void_p(reals.value + start), length, reals
            self._solver(f"{letter}gesvd", job, job, m, n, a, m, values, u, m, vh, n, *spaces, info)

        return _Work(one, start + length * a.dtype.itemsize)

    def _small_svd(self, letter: str, a: View, *_: View) -> _Work:
        (batch, n, m), name, settings = a.shape, f"{letter}gesvdjBatched", self._svd_settings
        at_once, blank = min(batch, _MOST_AT_ONCE), (1, m, n, None, m, None, None, m, None, n)
        length = max(self._length(name, *blank, after=(settings, count)) for count in _counts(a, at_once))

        def many(count: int, a: c_void_p, values: c_void_p, info: c_void_p, *rest: c_void_p) -> None:
            u, v, work, _ = rest
            self._solver(name, 1, m, n, a, m, values, u, m, v, n, work, length, info, settings, count)

        return _Work(many, length * a.dtype.itemsize, at_once)

    def prepare(self, routine: Routine) -> LibraryCall:
        views, backend, batch = routine.views, self._backend, routine.views[0].shape[0]
        if max(view.size for view in views) // batch >= 1 << 31:
            raise UnsupportedByDevice("a routine in cuSOLVER for a matrix of 2**31 elements or more")
        letter = "Z" if views[0].dtype.kind == "c" else "D"
        try:
            work: _Work = getattr(self, f"_{routine.name}")(letter, *views, **dict(routine.options))
        except DeviceError as error:
            raise UnsupportedByDevice(f"a routine in cuSOLVER for matrices of this size ({error})") from None
        strides, table_bytes = [view.nbytes // batch for view in views], _rounded(8 * work.at_once)
        start = _SPARE + table_bytes * len(work.tabled)

        def launch(buffers: Sequence[Memory], scalars: Sequence[Any], stream: Any) -> None:
            *operands, scratch = buffers
            self._enter(stream)
            try:
                for first in range(0, batch, work.at_once):
                    count = min(work.at_once, batch - first)
                    starts = [memory.handle + first * stride for memory, stride in zip(operands, strides, strict=True)]
                    for number, place in enumerate(work.tabled):
                        table = backend.part(scratch, _SPARE + number * table_bytes, 8 * count)
                        backend.upload(np.arange(count, dtype=np.int64) * strides[place] + starts[place], table, stream)
                        starts[place] = table.handle
                    work.issue(count, *map(c_void_p, (*starts, scratch.handle + start, scratch.handle)))
            finally:
                self._last = backend.record(stream)

        return LibraryCall(launch, start + max(work.workspace, 256), capturable=False)

    def _enter(self, stream: Any) -> None:
        if self._last is not None:
            self._backend.wait(stream, self._last)
        self._stream = stream
        self._solver("SetStream", c_void_p(int(stream)))
        self._blas("SetStream_v2", c_void_p(int(stream)))
