"""Where raw kernels run in tests. One takes `c_device`, `wgsl_device`, or `raw_device` for both.

With no card, CUDA C runs on a mock of HIP that builds it for the processor, with a fibre for each thread.
"""

import ctypes
import functools
import os
import re
import shutil
import subprocess
import tempfile

import pytest

import fuseline as fl
from fuseline.backends import clashes, hip
from fuseline.backends.hip import driver, libraries
from fuseline.backends.hip.compiler import HiprtcCompiler
from fuseline.codegen.printers.hip import print_hip
from fuseline.kernels.raw import translation
from fuseline.kernels.raw.preprocessor import Preprocessor
from fuseline.runtime import device as devices

from support.mock_hip import MockHip

_HOST = r"""
#include <ucontext.h>
#define __global__
#define __device__
#define __constant__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
struct { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;
struct alignas(8) float2 { float x, y; };
struct float3 { float x, y, z; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) int2 { int x, y; };
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
template <class T, class U> auto min(T a, U b) { return a < b ? +a : +b; }
template <class T, class U> auto max(T a, U b) { return a > b ? +a : +b; }
template <class T> T abs(T a) { return a < 0 ? -a : a; }
#define ATOMIC(name, form) \
    template <class T, class U> T atomic##name(T* p, U u) { T a = *p, b = u; *p = form; return a; }
ATOMIC(Add, a + b) ATOMIC(Sub, a - b) ATOMIC(Exch, b) ATOMIC(Min, min(a, b)) ATOMIC(Max, max(a, b))
ATOMIC(And, a & b) ATOMIC(Or, a | b) ATOMIC(Xor, a ^ b) ATOMIC(Inc, a >= b ? 0 : a + 1)
template <class T, class U> T atomicCAS(T* p, U old, U b) { T a = *p; if (a == (T)old) *p = b; return a; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
#define isnan __builtin_isnan
extern "C" {
float fmaf(float, float, float), sqrtf(float), fabsf(float), fminf(float, float), fmaxf(float, float);
double sqrt(double), fabs(double), fmin(double, double), fmax(double, double);
}
inline float sqrt(float x) { return sqrtf(x); }
inline float fabs(float x) { return fabsf(x); }
namespace host {
alignas(32) char dynamic[64 << 10], stacks[1024][32 << 10];
ucontext_t scheduler, fibres[1024];
struct Bound { virtual void call() = 0; } *bound;
unsigned current;
bool waiting[1024];
template <class F> struct Closure : Bound { F f; Closure(F f) : f(f) {} void call() { f(); } };
template <class... A> Bound* bind(void (*kernel)(A...), void** args) {
    struct Pack { Bound* made; Pack(void (*kernel)(A...), A... a) : made(new Closure([=] { kernel(a...); })) {} };
    return Pack{kernel, *(A*)*args++...}.made;
}
extern "C" void run(Bound* given, unsigned* grid, unsigned* group) {
    bound = given, gridDim = {grid[0], grid[1], grid[2]}, blockDim = {group[0], group[1], group[2]};
    for (unsigned b = 0, n = group[0] * group[1] * group[2]; b < grid[0] * grid[1] * grid[2]; b++) {
        blockIdx = {b % grid[0], b / grid[0] % grid[1], b / grid[0] / grid[1]};
        for (unsigned t = 0; t < n; t++) {
            getcontext(fibres + t);
            fibres[t].uc_stack = {stacks[t], 0, sizeof *stacks}, fibres[t].uc_link = &scheduler, waiting[t] = true;
            makecontext(fibres + t, [] { bound->call(); }, 0);
        }
        for (bool more = true; more;)
            for (more = false, current = n; current--; more |= waiting[current]) {
                threadIdx = {current % group[0], current / group[0] % group[1], current / group[0] / group[1]};
                if (waiting[current]) waiting[current] = false, swapcontext(&scheduler, fibres + current);
            }
    }
}
}
inline void __syncthreads() {
    using namespace host;
    waiting[current] = true, swapcontext(fibres + current, &scheduler);
}
"""
FEATURES = dict.fromkeys(("cl_khr_fp64", "cl_khr_int64_base_atomics", "cl_khr_int64_extended_atomics"), "1")
_DYNAMIC = re.compile(r"extern __shared__ ([\w ]+?) (\w+)\[\][^;]*;")


@functools.cache
def _library(source, name):
    source = _HOST + _DYNAMIC.sub(r"\1* \2 = (\1*)host::dynamic;", source)
    source += f'\nextern "C" void* bind(void** args) {{ return host::bind({name}, args); }}'
    options = ["-std=c++17", "-w", "-shared", "-fPIC", "-ffp-contract=off", "-fsigned-char", "-fno-gnu-unique"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["c++", *options, "-xc++", "-", "-o", f"{folder}/kernel.so"], input=source.encode(), check=True)
        return ctypes.CDLL(f"{folder}/kernel.so")


def translated(source, language="cuda", features=FEATURES, name="k"):
    preprocessor = Preprocessor(translation.macros(language), ())
    preprocessor.run(source, "k.c")
    return translation.translate(preprocessor.tokens, name, language, features)[0]


class HostHip(MockHip):
    """Generated kernels still go to the emulator."""

    def hiprtcCompileProgram(self, program, count, options):
        parts = self.objects[program][2]
        if parts[0].decode() not in self.kernels:
            names = re.findall(rb"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\(", parts[0])
            parts.append(b"".join(b"\0%s.kd" % name for name in names))
        super().hiprtcCompileProgram(program, count, options)

    def hipModuleLoadData(self, out, image):
        source = ctypes.string_at(image).decode().split("\n", 1)[1]
        self._make(out, "module", self.kernels.get(source, source))

    def hipModuleGetFunction(self, out, module, name):
        if not isinstance(source := self._get(module, "module"), str):
            return super().hipModuleGetFunction(out, module, name)
        self._make(out, "function", _library(source, name.decode()))

    def hipFuncGetAttribute(self, out, which, function):
        out[0] = (1024, 0)[which]

    def _bind(self, handle, grid, group, shared, parameters, extra):
        if isinstance(library := self._get(handle, "function"), tuple):
            return super()._bind(handle, grid, group, shared, parameters, extra)
        library.bind.restype, axes = ctypes.c_void_p, ctypes.c_uint * 3
        bound = ctypes.c_void_p(library.bind(ctypes.c_void_p(parameters)))
        return functools.partial(library.run, bound, axes(*grid), axes(*group))


@pytest.fixture
def host_hip(monkeypatch, need):
    need(shutil.which("c++") and os.uname().sysname == "Linux", "a C++ compiler on Linux")
    mock = HostHip(60_241_134)

    def source(compiler, kernel):
        mock.kernels[text := print_hip(kernel)] = kernel
        return text

    monkeypatch.setattr(HiprtcCompiler, "source", source)
    monkeypatch.setattr(libraries, "_load", lambda places: mock.library)
    monkeypatch.setattr(libraries, "find", functools.cache(libraries.find.__wrapped__))
    monkeypatch.setattr(hip, "discover", hip.discover.__wrapped__)
    monkeypatch.setattr(hip, "_KERNEL_DRIVER", os.devnull)
    monkeypatch.setattr(clashes, "refuse_beside", lambda *args: None)
    monkeypatch.setattr(driver.forks, "_started", False)
    monkeypatch.setattr(devices, "_chosen", {})
    real = devices.opened.pop("hip:0", None)
    fl.configure(device="hip:0", min_gpu_elements=0, disk_cache=False)
    yield mock
    fl.synchronize()
    devices.opened.pop("hip:0", None)
    devices.opened.update({"hip:0": real} if real else {})
    assert not mock.faults


def _select(request, device_name):
    if request.param == "host":
        request.getfixturevalue("host_hip")
    else:
        fl.configure(device=device_name(request.param), min_gpu_elements=0)
    return request.param


@pytest.fixture
def c_device(request, device_name):
    return _select(request, device_name)


@pytest.fixture
def wgsl_device(request, device_name):
    return _select(request, device_name)


@pytest.fixture
def raw_device(request, device_name):
    return _select(request, device_name)


_C, _WGSL = ("cuda", "hip", "opencl", "host"), ("vulkan", "metal", "d3d12")


def pytest_generate_tests(metafunc):
    for fixture, platforms in {"c_device": _C, "wgsl_device": _WGSL, "raw_device": _C + _WGSL}.items():
        fixed = any(mark.args[0] == fixture for mark in metafunc.definition.iter_markers("parametrize"))
        if fixture in metafunc.fixturenames and not fixed:
            chosen = metafunc.config.getoption("--devices")
            names = chosen.split(",") if chosen else ["opencl", "host", "vulkan", *[x.platform for x in fl.devices()]]
            metafunc.parametrize(fixture, [name for name in dict.fromkeys(names) if name in platforms], indirect=True)
