"""What only CUDA takes. With no card, a mock of its driver gets the launches."""

import ctypes
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.backends.installation import installed
from fuseline.kernels.raw import RawKernel

from support import assert_same, counted, run_python, sample

TESTS = Path(__file__).parents[1]

PTX = """
.version 6.0
.target sm_50
.address_size 64
.visible .entry mark(.param .u64 out, .param .f32 by, .param .u32 base) .reqntid 32
{
    .reg .b32 %r<4>; .reg .f32 %f<3>; .reg .b64 %a<3>;
    ld.param.u64 %a0, [out]; ld.param.f32 %f0, [by]; ld.param.u32 %r0, [base];
    mov.u32 %r1, %tid.x; add.s32 %r2, %r1, %r0; cvt.rn.f32.s32 %f1, %r2; mul.rn.f32 %f2, %f1, %f0;
    cvta.to.global.u64 %a1, %a0; mad.wide.u32 %a2, %r1, 4, %a1;
    st.global.f32 [%a2], %f2;
    ret;
}"""
ROOMY = """
#include <cuda_fp16.h>
namespace outer { static __global__ void turn(__half* x, short n, float2 by) {
    extern __shared__ float all[];
    __shared__ float fixed[256];
    fixed[threadIdx.x] = by.y;
    for (int i = threadIdx.x; i < n; i += blockDim.x) all[i] = __half2float(x[i]);
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = __float2half(all[n - 1 - i] * by.x + fixed[255]);
} }"""

# It keeps the last launch or update: its shape, and the first bytes of three arguments.
DRIVER = r"""
#define cuGetProcAddress_v2 look_up
#include "support/mock_cuda.c"
#undef cuGetProcAddress_v2
unsigned shape[7];
char arguments[3][8], symbol[256];
int allowed, updates;
static void keep(unsigned *given, char **pointers) {
    memcpy(shape, given, sizeof shape);
    for (int n = 0; n < 3; n++) memcpy(arguments[n], pointers[n], n ? 4 : 8);
}
static int start(void *f, unsigned a, unsigned b, unsigned c, unsigned d, unsigned e,
                 unsigned g, unsigned h, void *s, char **p) {
    keep((unsigned[]){a, b, c, d, e, g, h}, p);
    return launch();
}
static int change(void *graph, void *node, struct { void *function; unsigned shape[7]; char **arguments; } *p) {
    keep(p->shape, p->arguments), updates++;
    return 0;
}
static int limit(int *out, int which, int card) {
    const int limits[] = {1024, 1024, 64, 0x7fffffff, 65535, 65535};
    return which < 2 || which > 7 ? attribute(out, which, card) : (*out = limits[which - 2], 0);
}
static int ask(int *out, int which) { *out = which == 0 ? 512 : which == 1 ? 1024 : -1; return 0; }
static int allow(void *function, int which, int nbytes) { allowed = nbytes; return which != 8; }
static int find(uint64_t *out, void *module, char *name) { strcpy(symbol, name); return make(out); }
static int load(uint64_t *out, char *text, unsigned count, int *options, char **values) {
    if (!strstr(text, "bad")) return make(out);
    if (count == 2 && options[0] == 5 && options[1] == 6) strncpy(values[0], "line 9; unknown", (size_t)values[1]);
    return 218;
}
int cuGetProcAddress_v2(const char *name, void **out, int since, uint64_t flags, int *found) {
    look_up(name, out, since, flags, found);
#define AS(wanted, function) if (!strcmp(name, #wanted)) *out = function;
    AS(cuLaunchKernel, start) AS(cuGraphExecKernelNodeSetParams, change) AS(cuDeviceGetAttribute, limit)
    AS(cuFuncGetAttribute, ask) AS(cuFuncSetAttribute, allow) AS(cuModuleGetFunction, find)
    AS(cuModuleLoadDataEx, load)
    return 0;
}
"""


def drive_the_mock():
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-w", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{TESTS}", "-xc", "-", "-o"]
        subprocess.run([*command, f"{folder}/libcuda.so.1"], input=DRIVER.encode(), check=True)
        library = ctypes.CDLL(f"{folder}/libcuda.so.1")

    def read(name, form):
        return struct.unpack(form, (ctypes.c_char * struct.calcsize(form)).in_dll(library, name))

    def address(array):
        fl.evaluate(array)
        return array._storage.data.buffer.memory.handle

    fl.configure(device="cuda", min_gpu_elements=0)
    turn, x = RawKernel(ROOMY, "turn"), xp.array(sample(64, "f2"))
    for step in range(4):
        for _ in range(4):  # Fewer would not be worth a graph.
            turn.launch((500, 3, 2), x, -step, (step / 2, 0), group=(256, 1, 2), shared_bytes=100_000)
        assert (address(x), -step, step / 2) == read("arguments", "=Qh6xf")
        assert read("shape", "7I") == (2, 3, 1, 256, 1, 2, 100_000)
    assert [read(name, "i")[0] for name in ("allowed", "updates", "graph_launches")] == [100_000, 4, 2]
    assert read("early_launches", "i") == (0,)  # It does not wait for those before it.
    assert read("symbol", "20s")[0].startswith(b"_ZN5outer4turnE")
    for options, message in [({}, "takes 1 to 231424"), ({"group": 1024, "shared_bytes": 8}, "at most 512")]:
        with pytest.raises(ValueError, match=message):
            turn.launch(1024, x, 1, (0, 0), **options)

    RawKernel(PTX, "mark", "ptx").launch(33, x, 2, -5)
    assert (address(x), 2.0, -5) == read("arguments", "=Qf4xi") and read("shape", "7I") == (2, 1, 1, 32, 1, 1, 0)
    with pytest.raises(fl.CompileError, match=r"INVALID_PTX:\nline 9; unknown$"):
        RawKernel(PTX.replace("ret;", "bad;"), "mark", "ptx").launch(32, x, 2, -5)
    with pytest.raises(fl.CompileError, match=r'turn\.cu\(6\): error: identifier "absent"'):
        RawKernel(ROOMY.replace("by.y", "absent"), "turn").launch(1, x, 1, (0, 0))

    local = "kernel void k(global short* x, local int* a, local int* b) { *b = *a; }"
    RawKernel(local, "k", "opencl").launch(1, x.view("i2"), shared_bytes=40)
    assert (address(x), 0, 64) == read("arguments", "=Qi4xi") and read("shape", "7I")[-1] == 128


def test_launches_and_graphs_against_a_mock_driver(need):
    need(sys.platform == "linux" and shutil.which("cc") and installed("cuda.bindings"), "cc and cuda-bindings on Linux")
    run_python(code=f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')", cwd=TESTS)


@pytest.fixture
def card(nvidia_gpu):
    fl.configure(device="cuda", min_gpu_elements=0)


def test_ptx_on_a_card(card):
    RawKernel(PTX, "mark", "ptx").launch(32, out := xp.zeros(32, "f4"), 0.5, -5)
    assert_same(out, (np.arange(32, dtype="f4") - 5) / 2)
    with pytest.raises(fl.CompileError, match="line 11"):
        RawKernel(PTX.replace("st.global", "bad.global"), "mark", "ptx").launch(32, out, 0.5, -5)


def test_more_than_48_kib_of_shared_memory_in_a_graph_on_a_card(card):
    turn, x = RawKernel(ROOMY, "turn"), sample(15_000, "f2")
    dx = xp.array(x)
    with counted() as grown:
        for step in range(5):
            for by in ((-1, step), (1, 1)):
                turn.launch(256, dx, x.size, by, group=256, shared_bytes=4 * x.size)
                x = x[::-1] * by[0] + by[1]
            assert_same(dx, x)
    assert grown["graph_replays"]


if __name__ == "__main__":
    drive_the_mock()
