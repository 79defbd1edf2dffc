"""cuFFT, cuSOLVER and cuBLAS's batched routines for the emulator: their documented meaning, on NumPy and SciPy.

Each function lists its parameters as the header has them: `i` for an int or an enum, `l` for 64 bits, `p` for a
pointer. Work goes on the stream that was set, touches only memory that is allocated, and clobbers what it may.
"""

import ctypes
import functools
import itertools
import re
import weakref
from types import SimpleNamespace

import numpy as np
from scipy.linalg import lapack

from fuseline.backends.cuda.fourier import Fourier
from fuseline.backends.cuda.solver import Solver

TRANSFORMS = {0x29: "C2C", 0x2A: "R2C", 0x2C: "C2R", 0x69: "Z2Z", 0x6A: "D2Z", 0x6C: "Z2D"}
DTYPES = {"R": np.float32, "C": np.complex64, "D": np.float64, "Z": np.complex128}
WORK = 100  # elements that a routine wants for each matrix
_POINTERS = (ctypes.c_void_p, ctypes.Array, type(ctypes.byref(ctypes.c_int())), type(None))
_TYPES = {"i": int, "l": (ctypes.c_int64, ctypes.c_size_t), "p": _POINTERS}
FUNCTIONS = {}  # by a pattern of names: the parameters and the function


def exported(pattern, parameters):
    """The function gets the pattern's groups, and then the arguments, with `byref` taken off."""
    return lambda function: FUNCTIONS.setdefault(pattern, (parameters, function))[1]


def _plain(arg):
    return arg._obj if hasattr(arg, "_obj") else getattr(arg, "value", arg)


def _lapack(letter, name):
    return getattr(lapack, letter.lower() + name)


class Libraries:
    def __init__(self, emulator):
        self.emulator, self.calls, self.plans, self.streams = emulator, [], {}, {}
        self.handles = itertools.count(1)
        self.fourier = Fourier(self, weakref.finalize, lambda: emulator.captured is not None)
        self.solver = Solver(emulator, self, self)

    def __getattr__(self, name):
        for pattern, (parameters, function) in FUNCTIONS.items():
            if match := re.fullmatch(pattern, name):
                return functools.partial(
                    self._call, name, parameters, functools.partial(function, self, *match.groups())
                )
        raise AttributeError(name)

    def _call(self, name, parameters, function, *args):
        assert all(isinstance(arg, _TYPES[kind]) for arg, kind in zip(args, parameters, strict=True)), name
        assert self.emulator.captured is None or re.match("cufft(Exec|Set)", name), f"{name} cannot be captured"
        self.calls[:] = *self.calls[-999:], name
        return function(*map(_plain, args)) or 0

    def later(self, handle, work):
        self.emulator.launcher(lambda *_: work(), updatable=False)([], [], self.streams[handle])

    def at(self, address, dtype, *shape):
        assert address % np.dtype(dtype).itemsize == 0
        return (
            self.emulator.bytes_at(address, int(np.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)
        )

    def matrices(self, address, letter, m, n, leading, count=1):
        assert leading >= m
        return self.at(address, DTYPES[letter], count, n, leading)[:, :, :m].mT

    def tabled(self, table, letter, m, n, leading, count):
        return [self.matrices(int(address), letter, m, n, leading)[0] for address in self.at(table, np.int64, count)]

    def use(self, work, length, letter, count=1):
        assert length >= WORK * count
        self.at(work, DTYPES[letter], length)[:] = np.nan

    @exported("cufftCreate|cusolverDnCreate(?:Params|SyevjInfo|GesvdjInfo)?|cublasCreate_v2", "p")
    def create(self, made):
        made.value = next(self.handles)

    @exported("cufftSetStream", "ip")
    @exported("cusolverDnSetStream|cublasSetStream_v2", "pp")
    def set_stream(self, handle, stream):
        (self.streams[handle],) = [known for known in self.emulator.streams if int(known) == stream]

    @exported("cufftSetAutoAllocation", "ii")
    def set_allocation(self, plan, automatic):
        self.plans[plan] = SimpleNamespace(automatic=automatic, work=None)

    @exported("cufftDestroy", "i")
    def destroy(self, plan):
        del self.plans[plan]

    @exported("cufftSetWorkArea", "ip")
    def set_work_area(self, plan, work):
        self.plans[plan].work = work

    @exported("cufftMakePlanMany64", "iippllpllilp")
    def make_plan(self, handle, rank, lengths, *rest):
        plan, (kind, batch, workspace) = self.plans[handle], rest[6:]
        assert not plan.automatic and 1 <= rank <= 3 and min(lengths[:rank]) > 1
        plan.kind, plan.lengths, plan.batch, plan.sides = TRANSFORMS[kind], lengths[:rank], batch, []
        for letter, (embedding, stride, distance) in zip(plan.kind[::2], (rest[:3], rest[3:6]), strict=True):
            shape = plan.lengths[:]
            shape[-1] = shape[-1] // 2 + 1 if letter in "CZ" and plan.kind[0] != plan.kind[2] else shape[-1]
            if embedding is None:
                embedding, stride, distance = shape, 1, np.prod(shape)
            strides = [distance, *(stride * np.prod(embedding[axis + 1 : rank], dtype=int) for axis in range(rank))]
            plan.sides.append((np.dtype(DTYPES[letter]), np.array([batch, *shape]), np.array(strides)))
        plan.workspace = workspace.value = 4096 * (rank > 1 or lengths[0] % 2)

    @exported("cufftExec(C2C|Z2Z)", "ippi")
    @exported("cufftExec(R2C|D2Z|C2R|Z2D)", "ipp")
    def transform(self, kind, handle, source, result, direction=None):
        plan, work = self.plans[handle], self.plans[handle].work
        assert kind == plan.kind and source != result and not (source | result) % (8 if "C" in kind else 16)

        def run():
            x, y = (
                np.lib.stride_tricks.as_strided(
                    self.at(address, dtype, (shape - 1) @ steps + 1), shape, steps * dtype.itemsize
                )
                for address, (dtype, shape, steps) in zip((source, result), plan.sides, strict=True)
            )
            options = {
                "s": plan.lengths,
                "axes": range(1, x.ndim),
                "norm": "backward" if direction == -1 else "forward",
            }
            if plan.workspace:
                self.at(work, np.uint8, plan.workspace)[:] = 0xFF
            if direction:
                y[...] = {-1: np.fft.fftn, 1: np.fft.ifftn}[direction](x, **options)
            elif y.dtype.kind == "c":
                y[...] = np.fft.rfftn(x, **options | {"norm": "backward"})
            else:
                assert x.ndim == 2 and not x[:, 0].imag.any() and (y.shape[1] % 2 or not x[:, -1].imag.any())
                y[...], x[...] = np.fft.irfftn(x, **options), np.nan

        self.later(handle, run)

    @exported("cusolverDn[DZ](?:getrf|potrf|geqrf)_bufferSize", "piipip")
    @exported("cusolverDn(?:Dorgqr|Zungqr)_bufferSize", "piiipipp")
    @exported("cusolverDn(?:Dsy|Zhe)evd_bufferSize", "piiipipp")
    @exported("cusolverDn[DZ]gesvd_bufferSize", "piip")
    def length(self, *args):
        args[-1].value = WORK

    @exported("cusolverDn(?:Dsy|Zhe)evjBatched_bufferSize", "piiipipppi")
    @exported("cusolverDn[DZ]gesvdjBatched_bufferSize", "piiipippipippi")
    def length_for_many(self, *args):
        args[-3].value = WORK * args[-1]

    @exported("cusolverDnXsyevBatched_bufferSize", "ppiiliplipippl")
    def bytes_for_many(self, *args):
        args[-3].value, args[-2].value = 8 * WORK * args[-1], 16

    def each(self, handle, matrices, factor, info=None, work=None):
        """`factor` takes a number and a matrix, and returns the status."""

        def run():
            work and self.use(*work)
            statuses = [factor(*pair) or 0 for pair in enumerate(matrices())]
            if info is not None:
                self.at(info, np.int32, len(statuses))[:] = statuses

        self.later(handle, run)

    def _lu(self, letter, pivots, number, a):
        a[...], rows, info = _lapack(letter, "getrf")(a)
        self.at(pivots, np.int32, number + 1, len(a))[number] = rows + 1
        return info

    @exported("cusolverDn([DZ])getrf", "piipippp")
    def getrf(self, letter, handle, m, n, a, lda, work, pivots, info):
        stack = functools.partial(self.matrices, a, letter, m, n, lda)
        self.each(handle, stack, functools.partial(self._lu, letter, pivots), info, (work, WORK, letter))

    @exported("cublas([DZ])getrfBatched", "pipippi")
    def getrf_many(self, letter, handle, n, a, lda, pivots, info, count):
        stack = functools.partial(self.tabled, a, letter, n, n, lda, count)
        self.each(handle, stack, functools.partial(self._lu, letter, pivots), info)

    @exported("cusolverDn([DZ])getrs", "piiipippip")
    @exported("cublas([DZ])getrsBatched", "piiipippipi")
    def getrs(self, letter, handle, turned, n, columns, a, lda, pivots, b, ldb, info, count=None):
        find = self.matrices if count is None else self.tabled
        assert isinstance(info, int) == (count is None)  # cuBLAS has its status on the host

        def solve(number, pair):
            rows = self.at(pivots, np.int32, number + 1, n)[number] - 1
            pair[1][...] = _lapack(letter, "getrs")(pair[0], rows, pair[1], trans=turned)[0]

        sides = (a, letter, n, n, lda, count or 1), (b, letter, n, columns, ldb, count or 1)
        self.each(handle, lambda: zip(*itertools.starmap(find, sides), strict=True), solve, None if count else info)

    def _cholesky(self, letter, upper, number, a):
        factor, info = _lapack(letter, "potrf")(a, lower=not upper)
        a[...] = np.where(np.tri(len(a), dtype=bool).T if upper else np.tri(len(a), dtype=bool), factor, np.nan)
        return info or int(np.isnan(factor).any())

    @exported("cusolverDn([DZ])potrf", "piipipip")
    def potrf(self, letter, handle, upper, n, a, lda, work, length, info):
        stack = functools.partial(self.matrices, a, letter, n, n, lda)
        self.each(handle, stack, functools.partial(self._cholesky, letter, upper), info, (work, length, letter))

    @exported("cusolverDn([DZ])potrfBatched", "piipipi")
    def potrf_many(self, letter, handle, upper, n, a, lda, info, count):
        stack = functools.partial(self.tabled, a, letter, n, n, lda, count)
        self.each(handle, stack, functools.partial(self._cholesky, letter, upper), info)

    @exported("cusolverDn([DZ])geqrf", "piipippip")
    def geqrf(self, letter, handle, m, n, a, lda, tau, work, length, info):
        def factor(_, matrix):
            matrix[...], self.at(tau, matrix.dtype, min(m, n))[:] = _lapack(letter, "geqrf")(matrix)[:2]

        self.each(handle, functools.partial(self.matrices, a, letter, m, n, lda), factor, info, (work, length, letter))

    @exported("cublas([DZ])geqrfBatched", "piipippi")
    def geqrf_many(self, letter, handle, m, n, a, lda, taus, info, count):
        def factor(number, matrix):
            tau = self.at(int(self.at(taus, np.int64, count)[number]), matrix.dtype, min(m, n))
            matrix[...], tau[:] = _lapack(letter, "geqrf")(matrix)[:2]

        info.value = 0
        self.each(handle, functools.partial(self.tabled, a, letter, m, n, lda, count), factor)

    @exported("cusolverDn(D(?=or)|Z(?=un))(..gqr)", "piiipippip")
    def orgqr(self, letter, name, handle, m, n, k, a, lda, tau, work, length, info):
        def form(_, matrix):
            matrix[...] = _lapack(letter, name)(matrix, self.at(tau, matrix.dtype, k))[0]

        assert m >= n >= k
        self.each(handle, functools.partial(self.matrices, a, letter, m, n, lda), form, info, (work, length, letter))

    @exported("cusolverDn(D(?=sy)|Z(?=he))..evd", "piiipippip")
    @exported("cusolverDn(D(?=sy)|Z(?=he))..evjBatched", "piiipippippi")
    def syevd(self, letter, handle, vectors, upper, n, a, lda, values, work, length, info, settings=None, count=1):
        def factor(number, matrix):
            assert np.isfinite(matrix).all()
            self.at(values, np.float64, count, n)[number], found = np.linalg.eigh(matrix, "LU"[upper])
            matrix[...] = found if vectors else np.nan

        stack = functools.partial(self.matrices, a, letter, n, n, lda, count)
        self.each(handle, stack, factor, info, work and (work, length, letter, count))

    @exported("cusolverDnXsyevBatched", "ppiiliplipiplplpl")
    def syev_many(self, handle, settings, vectors, upper, n, kind, a, lda, real, values, computed, *rest):
        (work, nbytes, host, host_bytes, info, count), letter = rest, {1: "D", 5: "Z"}[kind]
        assert (real, computed, host_bytes) == (1, kind, 16) and nbytes >= 8 * WORK * count
        ctypes.memset(host, 0, host_bytes)
        self.later(handle, lambda: self.use(work, nbytes // 8, "D", count))
        self.syevd(letter, handle, vectors, upper, n, a, lda, values, None, 0, info, settings, count)

    @exported("cusolverDn([DZ])gesvd", "piiiipippipipipp")
    def gesvd(self, letter, handle, job, other_job, m, n, a, lda, values, u, ldu, vh, ldvh, work, length, reals, info):
        def factor(_, matrix):
            assert np.isfinite(matrix).all()
            left, self.at(values, np.float64, n)[:], right = np.linalg.svd(matrix, job == ord("A"))
            matrix[...] = self.at(reals, np.float64, n)[:] = np.nan
            if job != ord("N"):
                self.matrices(u, letter, *left.shape, ldu)[0], self.matrices(vh, letter, n, n, ldvh)[0] = left, right

        assert m >= n and job == other_job and chr(job) in "ASN" and ldu >= m and ldvh >= n and work - reals >= 8 * n
        self.each(handle, functools.partial(self.matrices, a, letter, m, n, lda), factor, info, (work, length, letter))

    @exported("cusolverDn([DZ])gesvdjBatched", "piiipippipipippi")
    def gesvd_many(self, letter, handle, vectors, m, n, a, lda, values, u, ldu, v, ldv, work, length, info, _, count):
        def factor(number, matrix):
            assert np.isfinite(matrix).all()
            left, self.at(values, np.float64, count, min(m, n))[number], right = np.linalg.svd(matrix)
            self.matrices(u, letter, m, m, ldu, count)[number], matrix[...] = left, np.nan
            self.matrices(v, letter, n, n, ldv, count)[number] = right.conj().T

        assert vectors == 1 and max(m, n) <= 32
        stack = functools.partial(self.matrices, a, letter, m, n, lda, count)
        self.each(handle, stack, factor, info, (work, length, letter, count))
