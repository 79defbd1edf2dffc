#!/usr/bin/env python3
"""Time the three kernel examples against the same algorithms in CUDA C, or on the CPU against Numba.

    python benchmarks/own_kernels.py --scale gpu

CUDA C runs through cupy.RawKernel twice: with --fmad=false, which gives the same bits as fuseline and NumPy,
and with CuPy's default, which contracts. A figure is the median of 9 batches, on outputs that were checked.
"""

import argparse
import runpy
import statistics
import time
from pathlib import Path

import numpy as np

import fuseline as fl
import fuseline.numpy as xp

EXAMPLES = {
    name: runpy.run_path(Path(__file__).parent.parent / "examples" / f"{name}.py")
    for name in ("tiled_product", "histogram", "mandelbrot")
}
CUDA_C = r"""
extern "C" __global__ void multiply(const float* a, const float* b, float* out, int rows, int inner, int columns) {
    __shared__ float left[16][16], right[16][16];
    int y = threadIdx.y, x = threadIdx.x, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
    float total = 0;
    for (int start = 0; start < inner; start += 16) {
        left[y][x] = row < rows && start + x < inner ? a[row * inner + start + x] : 0;
        right[y][x] = start + y < inner && column < columns ? b[(start + y) * columns + column] : 0;
        __syncthreads();
        for (int k = 0; k < 16; k++) total += left[y][k] * right[k][x];
        __syncthreads();
    }
    if (row < rows && column < columns) out[row * columns + column] = total;
}
extern "C" __global__ void count(const unsigned char* data, unsigned long long* totals, int n) {
    __shared__ int counts[256];
    counts[threadIdx.x] = 0;
    __syncthreads();
    for (int i = blockIdx.x * 256 + threadIdx.x; i < n; i += gridDim.x * 256) atomicAdd(&counts[data[i]], 1);
    __syncthreads();
    atomicAdd(&totals[threadIdx.x], (unsigned long long)counts[threadIdx.x]);
}
extern "C" __global__ void escape_time(int* out, int rows, int columns, int limit, float across, float down) {
    int i = blockIdx.x * 256 + threadIdx.x, turn = 0;
    if (i >= rows * columns) return;
    float re = (i % columns) * across - 2.25f, im = (i / columns) * down - 1.25f, x = 0, y = 0;
    for (; turn < limit && !(x * x + y * y > 4); turn++) {
        float next = x * x - y * y + re;
        y = 2 * x * y + im;
        x = next;
    }
    out[i] = turn;
}
extern "C" __global__ void bump(float* x, float step) { x[blockIdx.x * 256 + threadIdx.x] += step; }
"""


@fl.kernel
def bump(x, step):
    x[fl.lang.global_id()] += step


def timed(call, wait, count=0):
    """Milliseconds a call, and its result."""

    def batch(count):
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        wait()
        return (time.perf_counter() - start) / count, result

    warm = min(batch(count or 1)[0] for _ in range(4))
    times = [batch(count or max(1, int(0.05 / warm))) for _ in range(9)]
    return 1e3 * statistics.median(seconds for seconds, _ in times), times[-1][1]


def ours(function, *args):
    def call():
        fl.evaluate(result := function(*args))
        return result

    ms, result = timed(call, fl.synchronize)
    return ms, np.asarray(result)


def against_cupy():
    import cupy

    draw, n, limit, wait = np.random.default_rng(0), 4096, 500, cupy.cuda.Device().synchronize
    (a, b), data = draw.random((2, n, n), np.float32), draw.integers(0, 256, 1 << 28, np.uint8)
    theirs, i4 = list(map(cupy.asarray, (a, b, data))), np.int32

    def product(kernel):
        kernel((n // 16, n // 16), (16, 16), (*theirs[:2], out := cupy.empty((n, n), "f4"), i4(n), i4(n), i4(n)))
        return out

    def histogram(kernel):
        kernel((2048,), (256,), (theirs[2], out := cupy.zeros(256, "i8"), i4(data.size)))
        return out

    def picture(kernel):
        sizes = i4(n), i4(n), i4(limit), np.float32(3 / n), np.float32(2.5 / n)
        kernel((n * n // 256,), (256,), (out := cupy.empty((n, n), "i4"), *sizes))
        return out

    print(f"{'ms':16}{'fuseline':>10}{'CUDA C':>10}{'ratio':>8}{'contracted':>12}{'with fast_math':>16}{'ratio':>8}")
    for example, name, peer, args in [
        ("tiled_product", "multiply", product, (xp.array(a), xp.array(b))),
        ("histogram", "count", histogram, (xp.array(data),)),
        ("mandelbrot", "escape_time", picture, (n, n, limit)),
    ]:
        ms, result = ours(EXAMPLES[example][peer.__name__], *args)
        with fl.settings(fast_math=True):
            fast, close = ours(EXAMPLES[example][peer.__name__], *args)
        kernels = [cupy.RawKernel(CUDA_C, name, options) for options in (("--fmad=false",), ())]
        (exact, wanted), (contracted, _) = (timed(lambda k=kernel, f=peer: f(k), wait) for kernel in kernels)
        np.testing.assert_array_equal(result, wanted.get())
        assert np.isclose(close, result, rtol=1e-4).mean() > 0.98
        row = f"{example:16}{ms:10.3f}{exact:10.3f}{ms / exact:8.2f}"
        print(f"{row}{contracted:12.3f}{fast:16.3f}{fast / contracted:8.2f}")

    peer, raw = cupy.RawKernel(CUDA_C, "bump"), fl.RawKernel(CUDA_C, "bump")
    x, y, z, step = cupy.zeros(1024, "f4"), xp.zeros(1024, "f4"), xp.zeros(1024, "f4"), np.float32(1)
    base = timed(lambda: peer((4,), (256,), (x, step)), wait, 20_000)[0]
    print(f"a repeated launch: CuPy {1e3 * base:.2f} µs")
    for name, kernel, array in (("fl.kernel", bump, y), ("fl.RawKernel", raw, z)):
        ms = timed(lambda k=kernel, a=array: k.launch(1024, a, 1.0, group=256), fl.synchronize, 20_000)[0]
        np.testing.assert_array_equal(array, x.get())
        print(f"a repeated launch: {name} {1e3 * ms:.2f} µs, {ms / base:.2f}x")


def against_numba():
    import numba

    @numba.njit(parallel=True)
    def picture(re, im, limit):
        out = np.empty((im.size, re.size), np.int32)
        for row in numba.prange(im.size):
            for column in range(re.size):
                x = y = np.float32(0)
                turn = 0
                while turn < limit and not x * x + y * y > 4:
                    x, y = x * x - y * y + re[column], np.float32(2) * x * y + im[row]
                    turn += 1
                out[row, column] = turn
        return out

    n, limit = 1024, 500
    re, im = np.arange(n, dtype="f4") * (3 / n) - 2.25, np.arange(n, dtype="f4") * (2.5 / n) - 1.25
    ms, result = ours(EXAMPLES["mandelbrot"]["picture"], n, n, limit)
    numba.set_parallel_chunksize(4)  # Its default of equal shares leaves most threads idle on this picture.
    peer, wanted = timed(lambda: picture(re, im, limit), lambda: None)
    np.testing.assert_array_equal(result, wanted)
    print(
        f"mandelbrot: fuseline {ms:.1f} ms, Numba {peer:.1f} ms on {numba.get_num_threads()} threads, {ms / peer:.2f}x"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", choices=["cpu", "gpu"], default="cpu")
    gpu = parser.parse_args().scale == "gpu"
    fl.configure(device="cuda" if gpu else "cpu")
    against_cupy() if gpu else against_numba()


if __name__ == "__main__":
    main()
