"""Reductions whose rows read the same operands, and what else makes a thread's own loop short."""

import ctypes
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.codegen.printers import cuda
from fuseline.codegen.templates import choice

from support import assert_same, flushes_subnormals, sample


def same_as_numpy(program, *hosts):
    got = program(fnp, *map(fnp.array, hosts))
    fl.evaluate(*got)
    assert_same(got, program(np, *hosts))


def over_pairs(xp, x, y, w):
    gap = x[..., None] - y[..., None, :]
    far = abs(gap).max(-1)
    return (gap * w).sum(-1), ((abs(gap) - far[..., None]) * w).argmin(-1), far


@pytest.mark.parametrize(
    ("lines", "rows", "length", "skip"),
    [((), 4099, 21, 0), ((), 1031, 135, 0), ((), 261, 263, 0), ((), 130, 2051, 1), ((3,), 345, 132, 0)],
    ids=str,
)
def test_rows_and_lengths_that_fill_no_whole_iteration(device, keys, lines, rows, length, skip):
    x, y, w = sample((*lines, rows)), sample((*lines, length), seed=1), sample(length + skip, seed=2)
    same_as_numpy(lambda xp, x, y, w: over_pairs(xp, x, y, w[skip:]), x, y, w)
    if device == "emulated":
        ((_, schedule),) = keys
        assert schedule.rows > 1
        assert (schedule.peeled, schedule.packed) == (length > 32, length > 32 and not skip)


def test_a_sum_down_the_pairs_and_one_over_two_axes(device):
    def program(xp, x, y):
        return abs(y.ravel()[:, None] - x).sum(0), (x[:, None, None] * y[:, 1:]).sum((1, 2))

    same_as_numpy(program, sample(1100), sample((9, 8), seed=1))


@pytest.mark.parametrize(("width", "skip"), [(8, 0), (9, 1)])
def test_a_short_axis_inside_another_moves_in_packs_where_it_is_aligned(device, keys, width, skip):
    def program(xp, points, centres):
        return (((points[:, None, skip:] - centres[:, skip:]) ** 2).sum(-1).argmin(1),)

    same_as_numpy(program, sample((4101, width)), sample((11, width), seed=1))
    if device == "emulated":
        ((_, schedule),) = keys
        assert (schedule.rows, bool(schedule.packed_axes), bool(schedule.contracted)) == (4, not skip, True)


@pytest.mark.large
def test_a_long_float32_sum_over_pairs_keeps_its_digits(device):
    x, y = (np.random.default_rng(0).random(count, np.float32) + 1 for count in (300, 200_001))
    got = (fnp.array(x)[:, None] * fnp.array(y)).sum(1)
    np.testing.assert_allclose(np.asarray(got), x * y.sum(dtype=np.float64), rtol=1e-6)


def test_a_short_axis_inside_another_that_is_short(device):
    def program(xp, points, centres):
        return ((points[:, None] * centres).sum(-1).max(1),)

    same_as_numpy(program, sample((1100, 8)), sample((4, 8), seed=1))


def test_short_rows_are_stored_in_packs(device, keys):
    same_as_numpy(lambda xp, x: (x - x.max(1, keepdims=True),), sample((1500, 8)))
    assert device != "emulated" or keys[0][1].packed_axes


def test_a_sum_of_few_products_has_the_bits_that_numpy_gives(device):
    a, b = np.random.default_rng(0).standard_normal((2, 2000, 7), np.float32)
    assert np.asarray((fnp.array(a) * fnp.array(b)).sum(1)).tobytes() == (a * b).sum(1).tobytes()


@pytest.mark.parametrize("shape", [(7, 5), (7, 300), (4, 40_000)], ids=str)
def test_the_first_extreme_wins_even_where_it_is_the_identity(device, shape):
    x = np.zeros(shape, np.float32)
    x[0], x[1], x[2, [2, -1]], x[3, 3:] = np.inf, -np.inf, np.nan, 1
    same_as_numpy(lambda xp, x, turned: (x.argmin(1), x.argmax(1), turned.argmin(0)), x, x.T.copy())


def floats_of_every_size(shape, seed):
    """Neighbours along the last axis have one exponent, so that whole batches take the short way or the long one."""
    bits = np.random.default_rng(seed).integers(0, 1 << 32, shape, np.uint32)
    bits[..., ::5] |= 0x7FFFF0
    bits[..., 1::5] &= 0xFF800003
    return (bits & 0x807FFFFF | bits[..., :1] & 0x7F800000).view(np.float32)


def test_quotients_and_roots_in_a_loop_are_rounded_correctly(device, keys):
    if flushes_subnormals():
        pytest.skip("it may flush subnormals")

    @np.errstate(all="ignore")
    def program(xp, a, b):
        a, b = a[..., None], b[:, None]
        digits = (xp.frexp(xp.where(xp.isfinite(x), x, 0))[0] for x in (a / b, xp.sqrt(abs(a * b))))
        return tuple(x.sum(-1, np.float64) for x in digits)

    same_as_numpy(program, floats_of_every_size((300, 32), 0), floats_of_every_size((300, 64), 1))
    if device == "emulated":
        text = "".join(cuda.print_cuda(choice.build(key)) for key in keys)
        assert "= batch_of_roots(" in text
        assert "= batch_of_quotients(" in text


ON_THE_HOST = """
#include <math.h>
#define __device__
#define __CUDA_ARCH__ 900
float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
float rough_inverse(float x) { return flushed(1 / flushed(x)); }
float rough_inverse_root(float x) { return 1 / sqrt((double)flushed(x)); }
%s
extern "C" void run(Batch<4>* a, Batch<4>* b, int count) {
    for (int n = 0; n < count; n++) { b[n] = batch_of_quotients(a[n], b[n]); a[n] = batch_of_roots(a[n]); }
}
"""


@np.errstate(all="ignore")
def test_cudas_batches_go_the_long_way_wherever_the_short_one_leaves_the_range(need, tmp_path):
    need(sys.platform == "linux" and shutil.which("g++"), "g++ on Linux")
    command = ["g++", "-ffp-contract=off", "-shared", "-fPIC", "-o", tmp_path / "batches", "-xc++", "-"]
    subprocess.run(command, input=ON_THE_HOST % cuda.BATCHES, text=True, check=True)
    # Random digits: the hardest ones come out right only from the card's own seeds.
    bits = np.random.default_rng(0).integers(0, 1 << 32, (2, 200_000, 4), np.uint32)
    a, b = (bits & 0x7FFFFF | bits[..., :1] & 0xFF800000).view(np.float32)
    special = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1, 3e38, 2.0**126, 2.0**-126, 1e-45], np.float32)
    a[:100], b[:100] = np.repeat(special, 10)[:, None], np.tile(special, 10)[:, None]
    wanted = np.sqrt(a), a / b
    ctypes.CDLL(tmp_path / "batches").run(*(ctypes.c_void_p(x.ctypes.data) for x in (a, b)), len(a))
    for got, right in zip((a, b), wanted, strict=True):
        np.testing.assert_array_equal(got, right)
        assert np.array_equal(np.signbit(got[got == 0]), np.signbit(right[got == 0]))


EVERY_FLOAT = """
__device__ int differ(float a, float b) { return __float_as_uint(a) != __float_as_uint(b) && (a == a || b == b); }
__global__ void sweep(int* wrong) {
    unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, other = thread, count = 0;
    for (unsigned iteration = 0; iteration < 1024; iteration++) {
        float x = __uint_as_float(iteration << 22 | thread);
        count += differ(batch_of_roots(Batch<1>{{x}}).at[0], __fsqrt_rn(x));
        for (int n = 0; n < 16; n++) {
            other = (other ^ other >> 15) * 2654435761u + iteration + 1;
            float y = __uint_as_float(n == 0 ? other | 0x7FFFFC : n == 1 ? other & 0xFF800003 : other);
            count += differ(batch_of_quotients(Batch<1>{{x}}, Batch<1>{{y}}).at[0], __fdiv_rn(x, y));
            count += differ(batch_of_quotients(Batch<1>{{y}}, Batch<1>{{x}}).at[0], __fdiv_rn(y, x));
        }
    }
    wrong[thread] = count;
}
"""


def test_on_a_card_the_batches_agree_with_its_own_operations_for_every_float(nvidia_gpu):
    fl.configure(device="cuda")
    wrong = fnp.ones(1 << 22, np.int32)
    fl.RawKernel(cuda.SEEDS + cuda.BATCHES + EVERY_FLOAT, "sweep").launch(wrong.size, wrong, group=256)
    assert not wrong.any()
