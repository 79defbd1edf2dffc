"""What only the CPU has: its thread pool, its matrix product, and rows that keep values."""

import ctypes
import dataclasses
import itertools
import mmap
import platform
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite.binding import ffi

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.backends import platforms
from fuseline.backends.cpu import thread_pool
from fuseline.backends.cpu.backend import CpuBackend
from fuseline.backends.cpu.compiler import _LINKS_A_SESSION, _WORTH_TIDYING, LlvmCompiler
from fuseline.backends.protocol import Memory
from fuseline.codegen.templates import choice
from fuseline.codegen.tuning import Tuning
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.view import View
from fuseline.graph.passes import products
from fuseline.graph.plan import Product

from support import assert_same, run_python, sample

# Adds 1 to each task's cell, without atomics, so a task that is taken twice or not at all shows.
COUNTING = """
define void @count(ptr %cells, ptr %counter, i64 %stop) {
entry:
  br label %take
take:
  %task = atomicrmw add ptr %counter, i64 1 monotonic
  %more = icmp slt i64 %task, %stop
  br i1 %more, label %work, label %done
work:
  %cell = getelementptr i64, ptr %cells, i64 %task
  %old = load volatile i64, ptr %cell
  %new = add i64 %old, 1
  store volatile i64 %new, ptr %cell
  br label %take
done:
  ret void
}
"""


@pytest.fixture(scope="module")
def count():
    compiler = LlvmCompiler()
    library = compiler.link(compiler.compile(COUNTING), ["count"])
    yield library["count"]


@pytest.mark.parametrize("callers", [1, 3])
def test_each_task_is_done_once_and_before_the_launch_returns(count, callers):
    def launches(seed):
        draw = np.random.default_rng(seed)
        for turn in range(600):
            tasks, threads = draw.choice([0, 1, 2, 3, 17, 5000, 40_000]), draw.integers(1, 10)
            cells = np.zeros(tasks + 1, np.int64)
            thread_pool.prepare([thread_pool.step(count, cells.ctypes.data, tasks, threads)] * 3)()
            assert (cells[:-1] == 3).all() and cells[-1] == 0
            if turn % 20 == 0:
                time.sleep(draw.random() / 200)  # Helpers are then asleep, or about to be.

    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(launches, range(callers)))


@pytest.mark.parametrize("threads", ["usual", "refused", "greenlets", "small stacks"])
def test_work_is_done_whatever_threads_there_are_and_waiting_helpers_do_not_spoil_the_exit(threads):
    code = """
        import os, sys, threading, fuseline.numpy as xp
        from fuseline.backends.cpu import thread_pool
        if sys.argv[1] == "refused":
            thread_pool._start_thread = lambda function, argument: None
        elif sys.argv[1] == "greenlets":  # which run on the thread that starts them, until they choose to stop
            threading.Thread.start = threading.Thread.run
        elif sys.argv[1] == "small stacks":
            threading.stack_size(max(1 << 16, os.name == "posix" and os.sysconf("SC_THREAD_STACK_MIN")))  # Arm: 2**17
        grown = xp.exp(xp.arange(3_000_000.0).reshape(-1, 1000) % 7)
        print(round(float((grown / grown.sum(1, keepdims=True))[:, 0].sum()), 6))
    """
    grown = np.exp(np.arange(3_000_000.0).reshape(-1, 1000) % 7)
    done = run_python(threads, code=code, FUSELINE_DEVICE="cpu", FUSELINE_MAX_CONCURRENT_COMPILATIONS="1")
    assert (float(done.stdout), done.stderr) == (pytest.approx((grown[:, 0] / grown.sum(1)).sum()), "")


def test_a_spinning_thread_pauses():
    encoding = b"\xf3\x90" if platform.machine() in ("x86_64", "AMD64") else b"\xdf\x3f\x03\xd5"  # pause, or isb
    assert encoding in LlvmCompiler().tuned(Tuning(level=0)).compile(thread_pool._source())


def fenced(values, at_end):
    """Memory that ends at a page that cannot be touched, or starts at one."""
    page, pages = mmap.PAGESIZE, -(-values.nbytes // mmap.PAGESIZE)
    whole = np.frombuffer(mmap.mmap(-1, (pages + 2) * page), np.uint8)
    for number in (0, pages + 1):
        fence = ctypes.c_void_p(whole.ctypes.data + number * page)
        if sys.platform == "win32":  # 1 is PAGE_NOACCESS.
            assert ctypes.windll.kernel32.VirtualProtect(fence, page, 1, ctypes.byref(ctypes.c_ulong()))
        else:
            assert ctypes.CDLL(None).mprotect(fence, page, 0) == 0
    host = whole[page + at_end * (pages * page - values.nbytes) :][: values.nbytes]
    host[:] = values.ravel().view(np.uint8)
    return Memory(host.ctypes.data, host.size, host)


def matrices(shape, dtype, turned, seed):
    """In a view with an offset and gaps, and NaN in those."""
    _, rows, columns = shape
    lines, length = (columns, rows) if turned else (rows, columns)
    strides = (1, length + 2) if turned else (length + 2, 1)
    view = View.of(seed, shape, (lines * (length + 2) + 1, *strides), dtype)
    flat = np.full(view.span()[1], np.nan, dtype)
    view.on(flat.view(np.uint8))[...] = sample(shape, dtype, seed)
    return view, flat


@pytest.mark.parametrize("processor", [(None, None), ("haswell", "+avx,+avx2,+fma")], ids=["native", "avx2"])
@pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)
def test_products_of_every_edge_touch_only_their_arrays(processor, dtype):
    if processor[0] and "+avx2" not in LlvmCompiler().fingerprint:
        pytest.skip("this processor has no AVX2")
    cpu = CpuBackend(dataclasses.replace(platforms.host(), multiprocessors=5), LlvmCompiler(*processor))
    draw, programs = np.random.default_rng(0), {}
    for case in range(300):
        rows, inner = draw.choice([2, 5, 6, 7, 49, 301]).item(), draw.choice([1, 3, 16, 127, 128, 129, 300]).item()
        batch, columns, epilogue = [1, 1, 3][case % 3], draw.choice([2, 8, 17, 64, 65, 131]).item(), case % 3 == 0
        if case >= 150:  # A vector on either side.
            count, inner = draw.choice([1, 3, 16, 17, 70, 4099]).item(), draw.choice([1, 3, 4, 17, 130]).item()
            count, inner = [(count, inner), (19, 14_001), (3, 90_001), (1, 270_001)][max(case % 7 - 3, 0)]
            rows, columns = (1, count) if case % 2 else (count, 1)
            epilogue &= columns > 1
        elif case >= 110:  # A left factor to pack, an inner axis to cut, and tiles of several panels.
            rows, inner, columns = [(301, 523, 70), (31, 8300, 19), (5, 12289, 3), (1153, 131, 1027)][case % 4]
        (left, a), (right, b) = (
            matrices(shape, dtype, draw.random() < 0.5, seed)
            for seed, shape in enumerate([(batch, rows, inner), (batch, inner, columns)])
        )
        key, arranged = choice.arrange(Product(left, right, epilogue, epilogue), (), cpu.target)
        if key not in programs:
            kernel = choice.build(key)
            programs[key] = cpu.load(kernel, cpu.compiler.compile(cpu.compiler.source(kernel)))
        wanted, bias = left.on(a.view(np.uint8)) @ right.on(b.view(np.uint8)), sample(columns, dtype)
        scratch = [np.full(nbytes // dtype.itemsize, np.nan, dtype) for nbytes in arranged.scratch]
        buffers = [fenced(x, case % 5 > 0) for x in (a, b, *[bias] * epilogue, np.full_like(wanted, np.nan), *scratch)]
        programs[key].prepare(arranged.groups, arranged.extras)(buffers, (), None)
        wanted = np.maximum(wanted + bias, 0) if epilogue else wanted
        np.testing.assert_array_equal(buffers[2 + epilogue].host.view(dtype), wanted.ravel())
    forms = {(getattr(s, "packed", None), getattr(s, "dots", None), s.results.split) for _, s in programs}
    assert len(forms) == 8


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_products_in_neons_four_lanes(dtype):
    """Any processor can run that schedule. Two float64 lanes are fewer than the lines that are read at a time."""
    cpu = CpuBackend(platforms.host(), LlvmCompiler())
    target = dataclasses.replace(cpu.target, lanes=4, registers=32)
    for rows, inner, columns, turned in [(13, 131, 19, False), (7, 9, 5, True), (7, 19, 1, False), (1, 19, 7, False)]:
        (left, a), (right, b) = (
            matrices((1, rows, inner), np.dtype(dtype), False, 0),
            matrices((1, inner, columns), np.dtype(dtype), turned, 1),
        )
        key, arranged = choice.arrange(Product(left, right, False, False), (), target)
        program = cpu.load(kernel := choice.build(key), cpu.compiler.compile(cpu.compiler.source(kernel)))
        wanted = left.on(a.view(np.uint8)) @ right.on(b.view(np.uint8))
        buffers = [fenced(x, True) for x in (a, b, np.full_like(wanted, np.nan))]
        program.prepare(arranged.groups, arranged.extras)(buffers, (), None)
        np.testing.assert_array_equal(buffers[2].host.view(dtype), wanted.ravel())


@pytest.mark.parametrize(
    ("system", "registers", "wanted"), [("linux", 32, True), ("darwin", 32, False), ("linux", 16, False)]
)
def test_four_lanes_take_the_template_with_neon_but_not_with_sse_or_apples_blas(monkeypatch, system, registers, wanted):
    monkeypatch.setattr(products, "sys", SimpleNamespace(platform=system))
    square = View.dense((1, 64, 64), np.dtype("float32"))
    assert products.is_generated(square, square, Target(False, 4, 2, 0, 0, registers=registers)) == wanted


@pytest.fixture
def generated(need):
    need(products.suits_templates(CpuBackend(platforms.host(), LlvmCompiler()).target), "a processor with AVX or NEON")
    fl.configure(device="cpu", min_gpu_elements=0)


def test_a_long_product_with_its_own_transpose_is_symmetric(generated):
    a = np.random.default_rng(0).standard_normal((20_001, 70))
    found = np.asarray((ours := fnp.array(a)).T @ ours)
    np.testing.assert_allclose(found, a.T @ a, atol=1e-9)
    assert_same(found, found.T)


@pytest.mark.parametrize("rows", [70, 500])
def test_a_result_has_the_same_bits_in_any_batch_or_layout(generated, rows):
    a = np.random.default_rng(0).standard_normal((rows, 333), np.float32)
    ours, turned = fnp.array(a), fnp.array(a.T.copy())
    whole = np.asarray(ours @ ours.T)
    np.testing.assert_allclose(whole, a.astype("f8") @ a.T, atol=2e-4)
    assert_same(whole, whole.T)
    for left, right in itertools.product((ours, turned.T), (ours.T, turned)):
        assert_same(left[9:12] @ right[:, 30:], whole[9:12, 30:])


def test_infinities_and_nan_stay_in_their_rows_and_columns(generated):
    a, b = sample((7, 200)) + 5, sample((200, 19), seed=1) + 5
    a[6, 199], a[0, 3], b[130, 18], b[0, 0] = np.inf, -np.inf, np.nan, 0
    with np.errstate(all="ignore"):
        assert_same(fnp.maximum(fnp.array(a) @ fnp.array(b) + 1, 0), np.maximum(a @ b + 1, 0))
        for left, right in [(a, b[:, 1]), (a[1], b), (b.T, a[6]), (b[:, 0], a.T)]:
            assert_same(fnp.maximum(fnp.array(left) @ fnp.array(right), 0), np.maximum(left @ right, 0))


@pytest.mark.parametrize(
    ("left", "right", "dtype", "library"),
    [
        ((64, 512), (512, 512), "float32", False),
        ((50_000, 3), (3, 3), "float64", False),
        ((1, 100), (100, 100), "float32", False),
        ((1, 512), (512, 512), "float32", False),
        ((2048, 1024), (1024, 256), "float32", False),
        ((4, 50_000), (50_000, 4), "float32", False),
        ((64, 64), (64, 64), "complex64", True),
    ],
)
def test_only_the_blas_leaves_its_epilogue_to_another_kernel(generated, left, right, dtype, library):
    a, b, bias = hosts = sample(left, dtype), sample(right, dtype, seed=1), sample(right[1], dtype)
    x, weight, shift = map(fnp.array, hosts)
    fl.synchronize()
    kernels = fl.explain(result := x @ weight + shift).kernels
    assert (kernels[0].source.startswith("BLAS"), len(kernels)) == (library, 1 + library)
    np.testing.assert_array_equal(result, a @ b + bias)


def softmax(xp, x):
    e = xp.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def standardised_sines(xp, x):
    wave, turned = xp.sin(x), xp.cos(xp.roll(x, 3, -1).astype("f8"))
    centred = wave - wave.mean(-1, keepdims=True)
    return centred / xp.sqrt((centred * centred + turned).mean(-1, keepdims=True) + 2) + turned


def mixture(xp, x):
    """A short sum inside each element, which uses the costly value."""
    grown = xp.exp(x)
    inner = (grown[..., None] * xp.tanh(x[..., None] + xp.arange(3, dtype=x.dtype))).sum(-1)
    return (inner + grown) / inner.max(-1, keepdims=True)


def in_place(xp, x):
    xp.exp(x, out=x)
    x /= x.sum(-1, keepdims=True)
    return x


def filled_with_the_mean(xp, x):
    x[:] = x.mean(-1, keepdims=True)
    return x


@pytest.mark.large
@pytest.mark.every_processor
@pytest.mark.parametrize("program", [softmax, standardised_sines, mixture, in_place, filled_with_the_mean])
def test_rows_that_keep_their_costly_values(device, program):
    for shape in [(3, 2, 37), (40, 5456), (3, 5457), (2, 16384), (2, 16385)]:
        x = np.random.default_rng(0).random(shape, np.float32)
        np.testing.assert_allclose(program(fnp, fnp.array(x)), program(np, x.copy()), rtol=1e-5, atol=1e-6)


def test_the_gradient_of_a_function_of_row_sums(generated):
    x = sample((300, 1000))
    gradient = fl.grad(lambda x: (x.sum(-1) ** 2).sum())(fnp.array(x))
    np.testing.assert_allclose(gradient, np.broadcast_to(2 * x.sum(-1, keepdims=True), x.shape), rtol=1e-5)


def test_a_softmax_takes_one_exponential_of_each_element(generated):
    def multiply_adds(length):
        x = fnp.array(sample((20, length)))
        fl.synchronize()
        (kernel,) = fl.explain(softmax(fnp, x)).kernels
        return kernel.source.count("fmuladd") - 1  # and its declaration

    assert 2 * multiply_adds(1000) == multiply_adds(20_000) > 0


def test_a_linker_session_takes_few_libraries_and_its_code_outlasts_it(monkeypatch):
    sessions, create = [], llvm.create_lljit_compiler

    def watched(**options):
        sessions.append(weakref.ref(session := create(**options)))
        return session

    monkeypatch.setattr(llvm, "create_lljit_compiler", watched)
    compiler = LlvmCompiler()
    first = compiler.link(binary := compiler.compile(COUNTING), ["count"])
    for _ in range(3 * _LINKS_A_SESSION):
        compiler.link(binary, ["count"])
    assert [session() is None for session in sessions] == [True, True, True, False]
    cells, counter = np.zeros(5, np.int64), ctypes.c_int64(0)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(first["count"])
    function(cells.ctypes.data, ctypes.addressof(counter), len(cells))
    assert cells.tolist() == [1] * 5


@pytest.mark.parametrize("is_long", [False, True], ids=["short", "long"])
@pytest.mark.parametrize("level", [1, 2, 3])
def test_a_compilation_frees_its_passes_once(monkeypatch, level, is_long):
    """Below level 3, a short kernel gets no passes."""
    dispose = mock.Mock(wraps=llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger)
    monkeypatch.setitem(llvm.ffi.lib._fntab, "LLVMPY_DisposeNewModulePassManger", dispose)
    LlvmCompiler().tuned(Tuning(level=level)).compile(COUNTING + "\n" * _WORTH_TIDYING * is_long)
    assert dispose.call_count == (1 if is_long or level == 3 else 0)


def test_threads_generate_code_side_by_side_and_get_the_same_code(monkeypatch):
    compiler, emit, meeting = LlvmCompiler(), ffi.lib.LLVMPY_TargetMachineEmitToMemory, threading.Barrier(4)
    sources = [thread_pool._source().replace("@run(", f"@run{number}(") for number in range(4)]
    alone = list(map(compiler.compile, sources))

    def together(*args, generate=emit._cfn):
        meeting.wait(30)
        return generate(*args)

    monkeypatch.setattr(emit, "_cfn", together)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(compiler.compile, sources * 5)) == alone * 5
