"""Generated code reaches its constants and the C library, and follows the system's calling convention."""

import ctypes
import dataclasses
import math
import platform
import re

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.backends import platforms
from fuseline.backends.cpu.backend import CpuBackend
from fuseline.backends.cpu.compiler import LlvmCompiler
from fuseline.errors import CompileError
from fuseline.runtime import device as devices

# What the printers call by name, and what LLVM calls where the processor has no instruction.
UNARY = """sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf
    erfc lgamma tgamma floor ceil trunc rint"""
BINARY = "atan2 pow hypot fmod nextafter"
IN_PYTHON = {"tgamma": math.gamma, "rint": round}
NOT_FROM_C = ("tgamma", "lgamma", "hypot")  # Python has code of its own for these.


@pytest.fixture(scope="module")
def compiler():
    return LlvmCompiler()


@pytest.mark.parametrize(("element", "suffix"), [("double", ""), ("float", "f")])
def test_each_math_function_links_and_is_the_one_that_python_calls(compiler, element, suffix):
    arities = dict.fromkeys(UNARY.split(), 1) | dict.fromkeys(BINARY.split(), 2)
    source = ""
    for name, arity in arities.items():
        function, args = f"{element} @{name}{suffix}", ", ".join(f"{element} %x{n}" for n in range(arity))
        source += f"declare {function}({args})\ndefine {element} @our_{name}({args}) {{\n"
        source += f"%y = call {function}({args}) nobuiltin\nret {element} %y\n}}\n"
    library = compiler.link(compiler.compile(source), [f"our_{name}" for name in arities])
    number, draw = getattr(ctypes, f"c_{element}"), np.random.default_rng(0)
    for name, arity in arities.items():
        ours = ctypes.CFUNCTYPE(number, *[number] * arity)(library[f"our_{name}"])
        theirs = IN_PYTHON.get(name) or getattr(math, name)
        cases = (draw.uniform(0.01, 0.99, (2000, arity)) + (name == "acosh")).astype("f4").tolist()
        slack = 1e-5 if suffix else 1e-12 if name in NOT_FROM_C else 0
        np.testing.assert_allclose([ours(*x) for x in cases], [theirs(*x) for x in cases], slack, err_msg=name)


def test_a_frame_of_many_pages_can_be_filled_and_copied(compiler):
    """Windows grows a stack a page at a time, through a function that LLVM calls."""
    source = """
        define void @sevens(ptr %out, i64 %count) {
          %frame = alloca [200000 x i8]
          call void @llvm.memset.p0.i64(ptr %frame, i8 7, i64 %count, i1 true)
          call void @llvm.memcpy.p0.p0.i64(ptr %out, ptr %frame, i64 %count, i1 true)
          ret void
        }
    """
    library, out = compiler.link(compiler.compile(source), ["sevens"]), np.zeros(200_000, np.uint8)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library["sevens"])(out.ctypes.data, out.size)
    assert (out == 7).all()


def test_a_function_that_no_library_has_is_a_compile_error(compiler):
    binary = compiler.compile("declare void @nowhere()\ndefine void @f() {\ncall void @nowhere()\nret void\n}")
    with pytest.raises(CompileError, match="could not load"):
        compiler.link(binary, ["f"])


@pytest.mark.large
@pytest.mark.parametrize(("name", "dtype"), [("hypot", "float32"), ("abs", "complex64")])
def test_kernels_that_call_hypotf(device, name, dtype):
    fl.configure(host_fallback="raise")
    operands = [np.linspace(0.5, 9, 1001).astype(dtype)] * getattr(np, name).nin
    found = getattr(fnp, name)(*map(fnp.array, operands))
    np.testing.assert_allclose(found, getattr(np, name)(*operands), rtol=4 * np.finfo(dtype).eps)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86-64 processor")
@pytest.mark.parametrize(("name", "dtype"), [("log", "float64"), ("power", "float32")])
def test_kernels_for_avx512_load(monkeypatch, one_graph, name, dtype):
    """The power has a relocation with a negative addend. Nothing is run, so the processor need not have AVX-512."""
    compiler = LlvmCompiler("skylake-avx512", "+avx,+avx2,+fma,+f16c,+avx512f,+avx512dq,+avx512vl,+avx512bw")
    backend = CpuBackend(dataclasses.replace(platforms.host(), index=130), compiler)
    monkeypatch.setitem(devices.opened, "cpu:130", devices.Device(backend, fl.get_config()))
    fl.configure(device="cpu:130", min_gpu_elements=0)
    operands = [fnp.array(np.linspace(0.5, 9, 1001, dtype=dtype)) for _ in range(getattr(np, name).nin)]
    (kernel,) = fl.explain(getattr(fnp, name)(*operands)).kernels
    functions = re.findall(r"define void @(\w+)", kernel.source)
    assert functions and compiler.link(compiler.compile(kernel.source), functions)[functions[0]]
