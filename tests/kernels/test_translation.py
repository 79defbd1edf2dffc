"""Each text runs where its language is the platform's own, and where it is translated."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.backends.cuda_family.raw import symbol_of
from fuseline.backends.hip import raw as hip
from fuseline.backends.installation import installed
from fuseline.kernels.raw import RawKernel

from support import amd_code, assert_same, sample
from support.raw import translated

PRODUCT = """
#define AT(m, row, column) m[(row) * n + (column)]
const int TILE = 2 * 4;
__device__ __forceinline__ float dot(const float* row, const float (*tile)[TILE], int column) {
    float sum = 0;
    #pragma unroll
    for (int k = 0; k < TILE; ++k) sum += row[k] * tile[k][column];
    return sum;
}
extern "C" __global__ void __launch_bounds__(TILE * TILE) product(const float* a, const float* b, float* c, int n) {
    if (blockIdx.x * TILE >= n) return;
    const int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
    float local = 0;
    for (int step = 0; step < n; step += TILE) {
        __shared__ float left[TILE][TILE], right[TILE][TILE];
        left[y][x] = row < n && step + x < n ? AT(a, row, step + x) : 0.f;
        right[y][x] = column < n && step + y < n ? AT(b, step + y, column) : 0.f;
        __syncthreads();
        local += dot(left[y], right, x);
        __syncthreads();
    }
    if (row >= n || column >= n) return;
    AT(c, row, column) = local;
}"""

SUMS = """
struct Span { const float* first; int count; };
enum Mode { PLAIN, SQUARED = 4 };
__constant__ float weights[2][2] = {1, 2, 3, 4};
__device__ void add(float* to, const float* from) { *to += *from; }
__device__ float* at(float* base, int i) { return base + i; }
__device__ int twice(int x) { return 2 * x; }
__device__ float twice(float x) { return x + x + 0.5f; }
__global__ void sums(const float* x, int n, float* total, double* wide, unsigned* counts, unsigned long long* large) {
    extern __shared__ float partial[];
    Span span = {x + blockIdx.x * blockDim.x, n - static_cast<int>(blockIdx.x * blockDim.x)};
    float own = 0, *mine;
    mine = at(partial, threadIdx.x);
    if (int(threadIdx.x) < span.count) add(&own, span.first + threadIdx.x);
    *mine = own;
    for (unsigned half = blockDim.x / 2; half; half >>= 1) {
        __syncthreads();
        if (threadIdx.x < half) add(mine, &partial[threadIdx.x + half]);
    }
    switch (threadIdx.x) {
        case PLAIN: atomicAdd(at(total, 0), partial[0]); break;
        case SQUARED: atomicAdd(total + 1, weights[1][0] + twice(1) + twice(1.f));
        default: atomicInc(counts, 6u);
    }
    atomicAdd(wide, (double)own);
    atomicMax(counts + 1, threadIdx.x - 1);
    atomicAdd(large, 1ull << 40);
    float4 four = make_float4(1, 2, own, sizeof(float3));
    if (!blockIdx.x && !threadIdx.x) reinterpret_cast<float4*>(total)[1] = four;
}"""

VECTORS = """
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef struct { float3 position; char tag; } Body;
__constant int table[] = {5, 6, 7};
__constant float BIAS = 0.5f, TWICE = 2 * 0.5f;
inline float4 scaled(float4 v, __global const float* by) { return v * *by; }
__kernel void vectors(__global const float4* x, __global float4* out, volatile __global int* counts, int shift) {
    __local int seen;
    size_t i = get_global_id(0);
    if (get_local_id(0) == 0) seen = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    atomic_inc(&seen);
    barrier(CLK_LOCAL_MEM_FENCE);
    float4 new = scaled(x[i], (__global const float*)x) + (float4)(1, 2, 3, i) - (float4)(BIAS);
    new *= TWICE + 1;
    new = clamp(-new, -20.f, 20.f);
    new.s1 = dot(x[i], x[i]) + vload2(1, (__global const float*)(x + i)).y;
    uchar4 bytes = convert_uchar4(fabs(x[i])) << (uchar4)(shift);
    new.w = bytes.w + step(0.f, x[i].x) + mix(2.f, 4.f, 0.5f);
    vstore4(new, i, (__global float*)out);
    atomic_sub(counts, seen);
    atomic_max(counts + 1, (int)i << shift);
    if (i) return;
    for (uint axis = 0; axis < 3; axis++) counts[2] += get_num_groups(axis) * table[axis];
    counts[3] = sizeof(Body) + (abs(-3) - 4 > 0) + popcount(as_uint(1.f)) + clz(1);
}"""


def test_a_tiled_product(c_device):
    a, b, c = sample((20, 20)), sample((20, 20), seed=1), xp.zeros((20, 20), "f4")
    product = RawKernel(PRODUCT, "product")
    product.launch((20, 20), xp.array(a), xp.array(b), c, 20, group=(8, 8))
    assert_same(c, a @ b)
    with pytest.raises(ValueError, match="takes at most 64"):
        product.launch((20, 20), c, c, c, 20, group=(16, 8))


def test_helpers_take_pointers_to_every_kind_of_memory(c_device):
    x = sample(100)
    outs = [np.zeros(8, "f4"), np.zeros(1), np.zeros(2, "u4"), np.zeros(1, "u8")]
    RawKernel(SUMS, "sums").launch(100, x, 100, *outs, group=32, shared_bytes=128)
    wanted = [[x.sum(), 4 * 7.5, 0, 0, 1, 2, x[0], 12], [x.sum()], [4 * 31 % 7, 2**32 - 1], [128 << 40]]
    assert [out.tolist() for out in outs] == wanted


def test_vectors_and_the_library_of_opencl(c_device):
    x, out, counts = sample((12, 4)), np.zeros((12, 4), "f4"), np.zeros(4, "i4")
    RawKernel(VECTORS, "vectors", "opencl").launch(12, x, out, counts, 39, group=4)
    wanted = np.clip(-2 * (x * x[0, 0] + np.c_[np.ones((12, 3)) * [1, 2, 3], np.arange(12)] - 0.5), -20, 20)
    wanted[:, 1] = (x * x).sum(1) + x[:, 3]
    wanted[:, 3] = (np.abs(x[:, 3]).astype("u1") << 7) + (x[:, 0] >= 0) + 3.0
    np.testing.assert_array_equal(out, wanted)
    assert counts.tolist() == [-48, 11 << 7, 3 * 5 + 6 + 7, 32 + 1 + 7 + 31]


def test_a_function_has_the_precision_that_its_source_gives_it(c_device):
    source = """__global__ void k(const double* x, double* out) {
        out[0] = sqrtf(x[0]), out[1] = sqrt(x[0]), out[2] = min(-1, 1u), out[3] = fmaxf(1, 0.1f / 0.f * 0);
        out[4] = threadIdx.x - 1, out[5] = 0xffffffff + 1, out[6] = 4294967295 + 1;
        out[7] = sizeof('a') + sizeof(1 < 2);
    }"""
    RawKernel(source, "k").launch(1, np.array([0.1]), out := np.zeros(8))
    assert out.tolist() == [np.sqrt(np.float32(0.1)), np.sqrt(0.1), 1, 1, 2**32 - 1, 0, 2**32, 2]


@pytest.mark.parametrize(
    ("language", "before", "body", "message"),
    [
        ("cuda", "", "x[0] = __shfl_down_sync(~0u, x[0], 1);", "'__shfl_down_sync' is a warp intrinsic"),
        ("cuda", "", "x[0] = warpSize;", "'warpSize' is a property of warps"),
        ("cuda", "", 'asm volatile("exit;");', "'asm' is inline assembly"),
        ("cuda", "", "x[0] = std::max(1, 2);", "'std' is C\\+\\+"),
        ("cuda", "", "float& y = x[0];", "a reference"),
        ("cuda", "", "goto end;", "'goto' is a jump"),
        ("cuda", "", "__threadfence();", "a fence between groups"),
        ("cuda", "", "x[0] = normcdff(1);", "'normcdff' is not declared, or is a built-in"),
        ("cuda", "", "__half h;", "half precision"),
        ("cuda", "", "static int n = 0;", "static variable 'n'"),
        ("cuda", "", "int i = 0; x[i++] = i;", "no fixed order"),
        ("cuda", "", "__shared__ float s[4]; volatile float* v = s;", "'volatile'"),
        ("cuda", "", "__shared__ float s[4]; float* p = x[0] ? s : x;", "both to (global|shared) and to"),
        ("cuda", "", "__shared__ float s[4]; float* p = s; p = x;", "both to global and to shared"),
        ("cuda", "", "float y; atomicAdd(&y, 1);", "global or shared memory"),
        ("cuda", "", "int i = threadIdx.x, j; j = i; if (j > 3) return; __syncthreads();", "may return here"),
        ("cuda", "", "for (;;) { __syncthreads(); if (x[threadIdx.x]) return; }", "may return here"),
        ("cuda", "__device__ void wait() { __syncthreads(); }", "if (threadIdx.y) return; wait();", "may return"),
        ("cuda", "", "if (threadIdx.x < 2) __syncthreads(); else return;", "only some threads may reach"),
        ("cuda", "", "for (int i = threadIdx.x; i < 6; i += 4) __syncthreads();", "only some threads"),
        ("cuda", "", "do __syncthreads(); while (x[threadIdx.x]);", "only some threads"),
        ("cuda", "", "for (;;) { __syncthreads(); if (threadIdx.x) break; }", "only some threads"),
        ("cuda", "", "while (*x) { switch (threadIdx.x) { case 0: continue; } __syncthreads(); }", "only some"),
        ("cuda", "", "switch (4) { case 4: if (threadIdx.x) break; return; } __syncthreads();", "may return here"),
        ("cuda", "__device__ int f() { __syncthreads(); return 1; }", "threadIdx.x && f();", "barrier in 'f'"),
        ("cuda", "__device__ int f() { __syncthreads(); return 1; }", "threadIdx.x ? 0 : f();", "barrier in 'f'"),
        ("cuda", "__device__ void f(int n) { if (n) __syncthreads(); }", "f(1); f(threadIdx.x);\n", "only some"),
        (
            "cuda",
            "__device__ int f(int n) { if (n) return 1; return 0; }",
            "if (f(threadIdx.x)) __syncthreads();",
            "only some threads",
        ),
        ("cuda", "__device__ float min(float a, float b) { return a; }", "x[0] = min(1, 2);", "not just one function"),
        ("cuda", "template <class T> __device__ T f(T a) { return a; }", "f(1);\n", "'template' is a template"),
        ("cuda", "template <class T> struct Box { T x; };", "Box<int> b;\n", "'template' is a template"),
        ("cuda", "enum E { A }; __device__ int operator+(E a, E b) { return 1; }", "", "'operator' is C"),
        ("cuda", "struct S { int i; }; __device__ void operator+=(S& a, S b) {}", "S s; s += s;", "on a struct"),
        ("cuda", 'static_assert(sizeof(int) == 8, "no");', "", "static_assert fails"),
        ("cuda", "__device__ int f(int n) { return f(n); }", "f(1);\n", "'f' calls itself"),
        ("cuda", "__device__ void f() { __shared__ int s; }", "f();\n", "only if the kernel itself declares it"),
        ("cuda", "__device__ int counter;", "counter++;\n", "only constants with values"),
        ("cuda", "struct __attribute__((packed)) S { char c; };", "", "attribute 'packed'"),
        ("cuda", "#include <cub/cub.cuh>", "", "cub.cuh>' is a directive"),
        ("cuda", "#error no", "", "'#error no'"),
        ("opencl", "", "float4 v = 0; v.xy = v.zw;", r"the swizzle \.xy"),
        ("opencl", "", "float4 v = 0; int4 t = v < v;", "'<' on a vector"),
        ("opencl", "", "float8 v;", "more than 4 lanes"),
        ("opencl", "", "float4 v = (float4)((float2)(1, 2), 3, 4);", "vector literal"),
        ("opencl", "", "x[0] = convert_uchar_sat(x[0]);", "'convert_uchar_sat'"),
        ("opencl", "", "x[0] = read_imagef(0).x;", "'read_imagef' is an image"),
        ("opencl", "", "x[0] = get_work_dim();", "'get_work_dim'"),
    ],
)
def test_what_has_no_translation_is_refused_by_name_and_line(language, before, body, message):
    head = "__global__ void k(float* x) {" if language == "cuda" else "kernel void k(global float* x) {"
    line = 4 if body.endswith((";", "}")) else 2
    with pytest.raises(fl.CompileError, match=rf"cannot be translated.*\nk\.c:{line}: .*{message}"):
        translated(f"\n{before}\n{head}\n{body}\n}}", language)


def test_barriers_that_all_threads_reach_are_translated():
    translated("""
        __device__ int half_of(int n) { return n / 2; }
        __device__ void wait(int n, int t) { if (n == 0) return; __syncthreads(); }
        __device__ int first(int* s, int own) { s[threadIdx.x] = own; __syncthreads(); return s[0]; }
        __global__ void k(int* x, int n) {
            int t = threadIdx.x;
            if (half_of(n) == 0) return;
            wait(n, t);
            while (first(x, t)) { __syncthreads(); if (t) continue; x[0]--; }
            for (int i = 0; i < n; i++) { switch (t) { case 0: x[0]++; break; } __syncthreads(); }
            if (first(x, t) + t) x[t] = 1;
        }""")


@pytest.mark.parametrize("c_device", ["opencl"], indirect=True)
def test_names_macros_and_intrinsics_mean_what_they_do_in_cuda(c_device):
    source = """
        #include <math_constants.h>
        #if __CUDACC_VER_MAJOR__ >= 9 && 0u - 1 > 0 && !defined M_PI
        #define M_PI 3.f
        #endif
        const float FLT_MAX = 5;
        static_assert(sizeof(int) == 4, "int");
        template <class T> __device__ T unused(T x) { return x; }
        __constant__ float unset[5], too;
        __device__ float3 operator+(const float3& a, float3 b) { return a; }
        __device__ float3 min(float3 a, float3 b) { return a; }
        __device__ float f(float x) { return x / 2; }
        __device__ float g(int n) { return f(n); }
        __device__ float f(int x) { return 100; }
        __global__ void k(double* out, int n) {
            int a = 0, b = 0;
            float s, c;
            n ? a = 1 : b = 2;
            sincosf(0, &s, &c);
            double all[] = {
                M_PI, FLT_MAX, CUDART_INF_F, INT_MIN, min(n, 2), g(n), f(n), a + b, c - s, __brev(n),
                __mul24(-n, 0x1000002), __umul24(n, ~0u), __float2int_rn(2.5f), __float2int_rd(-0.5f),
                __float2int_rz(4e10f), __float2int_ru(CUDART_NAN_F), __float2uint_rz(-2.f * n)};
            for (int i = 0; i < 17; i++) out[i] = all[i];
        }"""
    with fl.settings(translate_languages=True):
        RawKernel(source, "k").launch(1, out := np.zeros(17), 3)
    assert out[:10].tolist() == [3, 5, np.inf, -(2**31), 2, 1.5, 100, 1, 1, 3 << 30]
    assert out[10:].tolist() == [-6, 3 * 0xFFFFFF, 2, -1, 2**31 - 1, 0, 0]


def test_a_device_with_no_doubles_gets_no_narrower_constants():
    assert "double" not in translated("__global__ void k(float* x) { *x *= 0.1f; }", features={})
    with pytest.raises(fl.CompileError, match="no double precision"):
        translated("__global__ void k(float* x) { *x *= 0.1; }", features={})


def test_only_what_the_kernel_reaches_is_translated():
    translated("__global__ void other() { __syncwarp(); }\n__global__ void k(int* x) { *x = 1; }")


@pytest.mark.parametrize("c_device", ["host"], indirect=True)
def test_hip_takes_templates_but_nothing_that_counts_on_warps(c_device):
    source = "template <class T> __device__ T one() { return 1; }\n__global__ void k(int* x) { *x = one<int>(); }"
    RawKernel(source, "k").launch(1, out := np.zeros(1, "i4"))
    assert out == 1
    with pytest.raises(fl.CompileError, match=r"k\.cu:2: '__ballot_sync' is a warp intrinsic"):
        RawKernel(source.replace("one<int>()", "__ballot_sync(~0u, 1)"), "k").launch(1, out)


LIBRARY = """
kernel void k(global float* f, global double* d, global long* q, global uint* u, local float* room) {
    f[0] = cbrt(f[0]) + exp10(f[0]) + sinpi(f[0]) + erfc(f[0]) + lgamma(f[0]) + rint(f[0]) + sqrt(f[0]);
    f[2] = pown(f[0], 2) + ldexp(f[0], 2) + isnan(f[0]) + isinf(f[0]) + isfinite(f[0]) + signbit(f[0]);
    f[1] = fma(f[0], f[1], 2) + hypot(f[0], f[1]) + remainder(f[0], f[1]) + nextafter(f[0], f[1]) + native_exp(room[0]);
    d[0] = pow(d[0], 2) + fdim(d[0], d[1]) + rsqrt(d[0]) + length((double3)(d[0])) + INFINITY + M_PI + popcount(q[0]);
    atom_add(q, 1), atom_sub(q, 1), atom_cmpxchg(q, 1, 2), atom_xor(q, 1), atom_xchg(q, 1);
    atom_max((global ulong*)q, 1);
    atomic_dec(u), atomic_min(u, 1), atomic_xchg(f, 1), mem_fence(CLK_GLOBAL_MEM_FENCE);
}"""


def test_nvrtc_takes_what_the_translator_makes(need):
    need(installed("cuda.bindings"), "NVRTC")
    from fuseline.backends.cuda.compiler import NvrtcCompiler

    for source, name in [(VECTORS, "vectors"), (LIBRARY, "k")]:
        NvrtcCompiler(90).compile(translated(source, "opencl", name=name))


def test_hiprtc_takes_it_too_and_its_kernels_are_found(need):
    source = hip._EXACT + translated(LIBRARY, "opencl") + "namespace a { __global__ void plain(float* x) { *x = 1; } }"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        need(pool.submit(amd_code.installed_major).result(), "hiprtc (Debian's libamdhip64-dev)")
        symbols = hip._KERNELS.findall(pool.submit(amd_code.build, source, "gfx90a", 64).result())
    assert [symbol_of(name, symbols) for name in ("k_", "plain")] == [b"k_", b"_ZN1a5plainEPf"]
