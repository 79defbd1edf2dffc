"""Launches of raw kernels. One text serves every platform that can take or translate it."""

import pickle

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.kernels.raw import RawKernel
from fuseline.runtime.log.recorder import release_memory

from support import assert_same, backend, counted, sample

SAXPY = {
    "cuda": """
        __global__ void saxpy(const float* __restrict__ x, float* y, float a, int n) {
            int i = blockIdx.x * blockDim.x + threadIdx.x;
            if (i < n) y[i] = a * x[i] + y[i];
        }""",
    "wgsl": """
        struct Given { a: f32, n: i32 }
        @group(0) @binding(0) var<storage, read> x: array<f32>;
        @group(0) @binding(1) var<storage, read_write> y: array<f32>;
        @group(0) @binding(2) var<uniform> given: Given;
        @compute @workgroup_size(64)
        fn saxpy(@builtin(global_invocation_id) id: vec3<u32>) {
            if i32(id.x) < given.n { y[id.x] = given.a * x[id.x] + y[id.x]; }
        }""",
}
saxpy = RawKernel(SAXPY, "saxpy")
swap = RawKernel(
    {
        "cuda": """__global__ void swap(float* a, float* b) {
            int i = threadIdx.x; float t = a[i]; a[i] = b[i]; b[i] = t;
        }""",
        "wgsl": """
            @group(0) @binding(0) var<storage, read_write> a: array<f32>;
            @group(0) @binding(1) var<storage, read_write> b: array<f32>;
            @compute @workgroup_size(8) fn swap(@builtin(local_invocation_index) i: u32) {
                let t = a[i]; a[i] = b[i]; b[i] = t;
            }""",
    },
    "swap",
)


def arrays(*shapes, dtype="f4"):
    hosts = [sample(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    return hosts, [xp.array(host) for host in hosts]


def test_launches_are_ordered_with_the_operations_around_them(raw_device):
    (x, y), (dx, dy) = arrays(1000, 1000)
    before = dy * 2
    saxpy.launch(1000, dx + 1, dy, 3, 1000)
    dy += 1
    saxpy.launch((1000,), dx, dy, 0.5, np.int64(600), group=(64,))
    wanted = 3 * (x + 1) + y + 1
    wanted[:600] += 0.5 * x[:600]
    assert_same([before, dy, dx], [y * 2, wanted, x])


def test_equal_new_arrays_stay_apart(raw_device):
    x, y, z = (xp.ones(64, "f4") for _ in range(3))
    saxpy.launch(64, x, y, 2.0, 64)
    assert_same([x, y, z], [np.full(64, value, "f4") for value in (1, 3, 1)])


def test_a_loop_compiles_and_plans_once_and_its_scalars_and_arrays_may_change(raw_device):
    (x, other, y), (dx, dother, dy) = arrays(256, 256, 256)
    for step in range(8):
        with counted() as grown:
            saxpy.launch(256, dother if step % 2 else dx, dy, float(step), 256 - step)
            saxpy.launch(256, dx, dy, 1.0, 256)
            fl.evaluate(dy)
        y[: 256 - step] += step * (other if step % 2 else x)[: 256 - step]
        y += x
        assert step < 3 or (grown["compiles"], grown["plans"], grown["launches"]) == (0, 0, 2)
    assert_same(dy, y)


@pytest.mark.filterwarnings("error::fuseline.JitWarning")
def test_under_jit_a_float_is_an_argument_of_the_replay(raw_device):
    calls = []

    def step(x, y, rate):
        saxpy.launch(128, x, y, rate * 2, 128)
        return y + 1

    (x, y), (dx, dy), jitted = *arrays(128, 128), fl.jit(step)
    for rate in (0.5, 1.5, -2.0, 4.0, 8.0):
        with counted() as grown:
            y += 2 * rate * x
            assert_same(jitted(dx, dy, rate), y + 1)
        calls.append(grown["plans"])
    assert len(jitted._traces) == 1 and not any(calls[2:])


@pytest.mark.parametrize("cut", [np.s_[3:, 0], np.s_[::-2, 1], np.s_[2:5], np.s_[:3]], ids=str)
def test_any_view_is_taken_in_c_order_and_written_through(raw_device, cut):
    (x, y), (dx, dy) = arrays((8, 8), (8, 8))
    for _ in range(2):
        saxpy.launch(x[cut].size, dx.T[cut], dy[cut], 2.0, x[cut].size)
        y[cut] += 2 * x.T[cut]
    assert_same(dy, y)


def test_one_storage_may_be_read_and_written(raw_device):
    (x, y), (dx, dy) = arrays(64, 64)
    saxpy.launch(64, dx, dy, 0.0, 64)
    saxpy.launch(64, dy, dy, 2.0, 64)
    saxpy.launch(32, dx[1::2], dx[1::2], 2.0, 32)
    saxpy.launch(32, dx[:32], dx[32:], 1.0, 32)
    x[1::2] *= 3
    x[32:] += x[:32]
    assert_same([dx, dy], [x, y * 3])


def test_two_written_views_must_not_overlap(raw_device):
    (x,), (dx,) = arrays(16)
    swap.launch(8, dx[:8], dx[8:])
    with pytest.raises(fl.FuselineError, match="'a' and 'b' overlap"):
        swap.launch(8, dx[:8], dx[4:12])
    if raw_device in ("vulkan", "metal", "d3d12"):
        with pytest.raises(ValueError, match="overlap"):
            swap.launch(8, dx, dx)
    else:
        swap.launch(8, dx, dx)
    assert_same(dx, np.roll(x, 8))


def test_real_arrays_and_lazy_scalars(raw_device):
    x, y = sample(50), sample(100, seed=1)
    wanted = y.copy()
    wanted[::2] += x.max() * x
    saxpy.launch([50], x, y[::2], xp.array(x).max(), 50)
    np.testing.assert_array_equal(y, wanted)


def test_an_empty_shape_launches_nothing_and_an_empty_array_is_taken(raw_device):
    y, nothing = xp.array(sample(4)), xp.zeros(0, "f4")
    with counted() as grown:
        saxpy.launch((4, 0), y, xp.array(sample(4)), 1.0, 4)
        saxpy.launch(0, nothing, nothing, 1.0, 0)
        fl.synchronize()
    assert grown["launches"] == 0
    saxpy.launch(4, nothing, y, 1.0, 0)
    assert_same(y, sample(4))


def test_blocks_that_are_cut_from_a_reserve(raw_device, monkeypatch):
    (x, y), own = [sample(300, seed=seed) for seed in range(2)], RawKernel(SAXPY, "saxpy")
    fl.synchronize()
    release_memory()
    with fl.settings(initial_pool_size="1MiB"):
        for coarse in (False, True)[: 1 + (raw_device == "opencl")]:
            dx, dy = xp.array(x) + 0, xp.array(y) + 0
            own.launch(300, dx, dy, 2.0, 300)
            own.launch(300, dy, dy, 1.0, 300)
            for built in own._builds.values() if coarse else ():
                monkeypatch.setattr(built.function, "alignment", 1 << 30)
            fl.evaluate(dy)
            assert raw_device != "opencl" or dy._storage.data.buffer.memory.within.handle
            assert_same(dy, 2 * (2 * x + y))


def test_bad_arguments_are_refused_at_the_launch(raw_device):
    _, (x, y) = arrays(64, 64)
    saxpy.launch(64, x, y, 0.0, 64)
    frozen = xp.array(sample(64))
    frozen.flags.writeable = False
    for args, error, message in [
        ((x, y, 1.0), TypeError, r"takes 4 arguments \(x, y, a, n\), but was given 3"),
        ((x.astype("i4"), y, 1.0, 64), TypeError, "'x' of 'saxpy' takes an array of float32, .* int32"),
        ((x, frozen, 1.0, 64), ValueError, "'y'.*read-only"),
        ((x, np.broadcast_to(np.float32(1), 64), 1.0, 64), ValueError, "read-only"),
        ((1.0, y, 1.0, 64), TypeError, "takes an array of numbers, but was given float"),
        ((x, y, x, 64), TypeError, "'a'.*by value"),
        ((x, y, "1", 64), TypeError, "takes numbers, but was given str"),
        ((x, y, 1j, 64), ValueError, "holds 1 number, but was given 2"),
        ((x, y, 1.0, 64.0), TypeError, "'n'.* is int32, but was given a float"),
        ((x, y, 0.0, 1 << 31), OverflowError, "cannot hold 2147483648"),
        ((x, y, 10**400, 1), OverflowError, "cannot hold"),
    ]:
        with pytest.raises(error, match=message) as caught:
            saxpy.launch(64, *args)
        assert isinstance(caught.value, fl.FuselineError)
    for shape, options, message in [
        (-1, {}, "shape is -1"),
        ((1, 1, 1, 1), {}, "one to three"),
        (64.5, {}, "whole numbers"),
        (64, {"group": 1 << 14}, "16384 threads"),
        (64, {"group": (8, 8)}, "has 1 axes"),
        (64, {"group": 0}, "1 or more"),
        ((1, 1 << 50), {}, "makes a grid"),
        (64, {"shared_bytes": -1}, "shared_bytes is -1"),
        (64, {"shared_bytes": 1.5}, "whole number"),
    ]:
        with pytest.raises(fl.FuselineError, match=message):
            saxpy.launch(shape, x, y, 1.0, 64, **options)
    assert_same(y, sample(64, seed=1))


def test_without_validation_an_array_is_taken_as_its_bytes(raw_device):
    (x, y), (dx, dy) = arrays(64, 64)
    with fl.settings(validation=False):
        saxpy.launch(64, dx.view("i4"), dy, 1.0, 64)
        with pytest.raises(TypeError, match="takes 4 arguments"):
            saxpy.launch(64, dx)
    assert_same(dy, x + y)


def test_a_float_that_is_too_large_becomes_infinite(raw_device):
    saxpy.launch(4, xp.ones(4, "f4"), y := xp.zeros(4, "f4"), -1e300, 4)
    assert_same(y, np.full(4, -np.inf, "f4"))


def test_groups_are_whole_or_divide_the_shape(c_device):
    source = """
        __kernel void place(__global int* out) {
            size_t row = get_global_id(2) * get_global_size(1) + get_global_id(1);
            size_t i = row * get_global_size(0) + get_global_id(0);
            out[i] = 1 + get_global_id(0) + 100 * get_global_id(1) + 10000 * get_global_id(2);
        }"""
    place = RawKernel(source, "place", "opencl")
    for shape, group, run in [
        ((7, 5, 3), None, (7, 5, 3)),
        ((7, 5, 3), (4, 2, 2), (8, 6, 4)),
        (263, None, (263, 1, 1)),
    ]:
        place.launch(shape, out := xp.zeros(500, "i4"), group=group)
        z, y, x = np.indices(run[::-1], "i4").reshape(3, -1)
        assert_same(out, np.pad(1 + x + 100 * y + 10000 * z, (0, 500 - x.size)))


def test_a_group_that_the_source_fixes(raw_device):
    sources = {
        "opencl": """__attribute__((reqd_work_group_size(2 * HALF, 2, 1)))
            kernel void size(global uint* out) { out[get_global_id(0)] = get_local_id(0); }""",
        "wgsl": """override HALF: u32 = 1; const WIDTH = 2 * HALF; /* a /* nested */ comment */
            @group(0) @binding(0) var<storage, read_write> out: array<u32>;
            @compute @workgroup_size(WIDTH, 2) fn size(
                @builtin(global_invocation_id) g: vec3u, @builtin(local_invocation_id) l: vec3u) { out[g.x] = l.x; }""",
    }
    size = RawKernel(sources, "size", defines={"HALF": 3})
    size.launch((10, 2), out := xp.zeros(12, "u4"))
    assert_same(out, np.arange(12, dtype="u4") % 6)
    with pytest.raises(ValueError, match=r"fixes it at \(6, 2, 1\)"):
        size.launch((10, 2), out, group=(5, 2))


def test_values_of_every_kind_reach_their_parameters(c_device):
    source = """
        typedef double real;
        typedef struct { char tag; real weight; short pair[2]; } Record;
        #define OUT(type) type* const
        __global__ void keep(bool b, OUT(real) out, signed char c, unsigned short h, long long q, size_t z, float4 v,
                             Record r, const float2* pairs, float3 w, bool* flags) {
            real all[] = {(real)b, (real)c, (real)h, (real)q, (real)z, v.x, v.w, (real)r.tag, r.weight, (real)r.pair[1],
                          pairs[1].y, w.z};
            for (int i = 0; i < 12; i++) out[i] = all[i];
            flags[1] = v.y;
        }"""
    keep, out, flags = RawKernel(source, "keep"), xp.zeros(12), xp.zeros(2, bool)
    record = np.array((-3, 0.1, [4, 5]), [("tag", "i1"), ("weight", "f8"), ("pair", "i2", 2)])[()]
    for struct in (record, (-3, 0.1, (4, 5))):
        args = [
            -128,
            65535,
            -(1 << 40),
            1 << 63,
            (1, 2.5, 3, 4),
            struct,
            xp.array([1, 2 + 7j], "c8"),
            np.arange(3.0),
            flags,
        ]
        keep.launch(1, True, out, *args)
        assert_same(
            [out, flags],
            [np.array([1, -128, 65535, -(2.0**40), 2.0**63, 1, 4, -3, 0.1, 5, 7, 2]), np.array([False, True])],
        )
    with pytest.raises(ValueError, match="elements of 8 bytes"):
        keep.launch(1, True, out, *args[:6], xp.zeros(3, "f4"), *args[7:])


def test_each_local_parameter_gets_the_shared_bytes(c_device):
    source = """
        __kernel void mirror(__global float* x, __local float* a, float by, __local int* b) {
            int i = get_local_id(0), last = get_local_size(0) - 1;
            a[i] = x[get_global_id(0)];
            b[i] = i;
            barrier(CLK_LOCAL_MEM_FENCE);
            x[get_global_id(0)] = a[last - i] * by + b[last - i];
        }"""
    mirror, ((x,), (dx,)) = RawKernel(source, "mirror", "opencl"), arrays((3, 25))
    mirror.launch(75, dx, 2, group=25, shared_bytes=100)
    assert_same(dx, (x * 2 + np.arange(25, dtype="f4"))[:, ::-1])
    for nbytes in (0, 1 << 30):
        with pytest.raises(ValueError, match=f"shared_bytes is {nbytes}, but 'mirror' on .* takes 1 to"):
            mirror.launch(75, dx, 2, group=25, shared_bytes=nbytes)


def test_defines_and_includes_are_in_the_cache_key(c_device, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/types.h").write_text('#pragma once\n#include "value.h"\ntypedef ELEMENT element;\n')
    source = "#include <inner/types.h>\n#include <inner/types.h>\n"
    source += "__global__ void fill(element* out) { out[threadIdx.x] = VALUE * SCALE; }"
    fl.configure(defines={"ELEMENT": "float", "SCALE": 2}, include_dirs=[tmp_path], disk_cache=True, cache_dir=tmp_path)
    for value, own, dtype, hits in [
        (3, {}, "f4", 0),
        (3, {}, "f4", 1),
        (4, {}, "f4", 0),
        (4, {"ELEMENT": "int"}, "i4", 0),
    ]:
        (tmp_path / "inner/value.h").write_text(f"#define VALUE {value}")
        out = xp.array(np.zeros(4, dtype))
        with counted() as grown:
            RawKernel(source, "fill", defines=own).launch(4, out)
        assert (grown["disk_cache_hits"], grown["compiles"]) == (hits, 1 - hits)
        assert_same(out, np.full(4, 2 * value, dtype))


@pytest.mark.parametrize("language", ["cuda", "opencl", "wgsl"])
def test_bad_source_raises_at_the_launch_with_its_own_line(raw_device, language, tmp_path):
    if raw_device == "host" or (language == "wgsl") != (raw_device in ("vulkan", "metal", "d3d12")):
        return
    (tmp_path / "long.h").write_text("\n" * 30)
    heads = {"cuda": "__global__ void bad(int* x) {", "opencl": "kernel void bad(global int* x) {"}
    first = f'#include "long.h"\n{heads[language]}' if language in heads else "\n@compute @workgroup_size(1) fn bad() {"
    bad = RawKernel(f"{first}\n\n    absent = ONE;\n}}", "bad", language, defines={"ONE": 1}, include_dirs=tmp_path)
    with pytest.raises(fl.CompileError, match=r"(?s)(bad\.c[ul]|wgsl)[:(]4\b.*absent|absent.*wgsl:4:"):
        bad.launch(1, xp.zeros(1, "i4"))
    fl.synchronize()


def test_a_missing_kernel_and_one_that_writes_nothing(raw_device):
    with pytest.raises(fl.CompileError, match="no kernel named 'daxpy'; its kernels are: saxpy"):
        RawKernel(SAXPY, "daxpy").launch(1)
    idle = {"cuda": "__global__ void idle() {}", "wgsl": "@compute @workgroup_size(1) fn idle() {}"}
    with pytest.raises(ValueError, match="no array that it can write"):
        RawKernel(idle, "idle").launch(1)


def test_the_settings_choose_the_language(c_device):
    sources = {
        "cuda": "__global__ void which(int* out) { *out = 1; }",
        "opencl": "kernel void which(global int* out) { *out = 2; }",
    }
    which, native = RawKernel(sources, "which"), "opencl" if c_device == "opencl" else "cuda"
    for preferred, wanted in [((), native), (["wgsl", "cuda"], "cuda"), (["opencl", "cuda"], "opencl")]:
        with fl.settings(preferred_languages=preferred):
            which.launch(1, out := xp.zeros(1, "i4"))
            assert f"= {1 + (wanted == 'opencl')};" in fl.explain(out).kernels[-1].source
            assert int(out[0]) == 1 + (wanted == "opencl")
    del sources[native]
    with fl.settings(translate_languages=False), pytest.raises(fl.CompileError, match="with translate_languages"):
        RawKernel(sources, "which").launch(1, out)


def test_a_product_and_a_sum_round_apart(c_device):
    x, y = np.random.default_rng(0).random((2, 256), "f4")
    saxpy.launch(256, xp.array(x), dy := xp.array(y), 1.1, 256)
    assert_same(dy, np.float32(1.1) * x + y)


def test_the_cpu_takes_no_source():
    with fl.settings(device="cpu"), pytest.raises(fl.CompileError, match="cpu:0 cannot run: it takes no raw source"):
        saxpy.launch(1, xp.zeros(1, "f4"), xp.zeros(1, "f4"), 1.0, 1)


@pytest.mark.parametrize(
    ("args", "options"),
    [(("", "k", "c"), {}), (({}, "k"), {}), ((b"", "k"), {}), (("a\0b", "k"), {}), (("", "k"), {"defines": {"1": 1}})],
)
def test_a_bad_kernel_is_refused_when_it_is_made(args, options):
    with pytest.raises(fl.FuselineError):
        RawKernel(*args, **options)


def test_a_kernel_that_has_run_can_be_pickled(wgsl_device):
    (x, y), (dx, dy) = arrays(8, 8)
    saxpy.launch(8, dx, dy, 1.0, 8)
    pickle.loads(pickle.dumps(saxpy)).launch(8, dx, dy, 1.0, 8)
    assert_same(dy, 2 * x + y)


def test_wgsl_bindings_in_several_groups_and_for_several_entry_points(wgsl_device):
    source = """
        alias Row = vec4<Number>;
        struct Given { first: u32, shift: vec3f, last: i32, @align(32) turn: mat2x2<f32>, }
        struct Tally { count: atomic<u32>, marks: array<u32>, }
        @binding(3) @group(1) var<uniform> scale: f32;
        @group(1) @binding(0) var<storage> rows: array<Row, 2>;
        @group(0) @binding(5) var<storage, read_write> out: array<vec2<f32>>;
        @group(0) @binding(1) var<uniform> given: Given;
        @group(0) @binding(0) var<storage, read_write> tally: Tally;
        fn corner() -> f32 { return rows[1].w * scale; }
        @compute @workgroup_size(1) fn gather() {
            out[0] = vec2(f32(given.first) + given.shift.z, f32(given.last));
            out[1] = vec2(given.turn[1].x + corner(), f32(arrayLength(&out)));
        }
        @compute @workgroup_size(4) fn count() { tally.marks[atomicAdd(&tally.count, 1u)] = 9u; }"""
    gather, count = (RawKernel(source, name, "wgsl", defines={"Number": "f32"}) for name in ("gather", "count"))
    rows, out, tally = xp.arange(8, dtype="f4"), xp.zeros(10, "f4"), xp.zeros(5, "u4")
    gather.launch(1, 3, (0, 0, 0.5), -7, [[1, 2], [3, 4]], out[:6], rows, 10)
    count.launch(4, tally)
    assert_same([out[:4], tally], [np.float32([3.5, -7, 73, 3]), np.uint32([4, 9, 9, 9, 9])])
    with fl.settings(validation=False), pytest.raises(ValueError, match=r"'rows'.* needs 32 bytes or more"):
        gather.launch(1, 3, (0, 0, 0.5), -7, [[1, 2], [3, 4]], out, rows[:4], 10)
    with pytest.raises(fl.CompileError, match=r"written in cuda, which .* cannot run: it takes wgsl$"):
        RawKernel(SAXPY["cuda"], "saxpy").launch(1)
    with pytest.raises(ValueError, match=r"binds .* at most"):
        count.launch(4, xp.empty(backend().target.largest_block // 4 + 4096, "u4"))


def test_wgsl_names_keep_their_types_and_scopes(wgsl_device):
    source = """
        @group(0) @binding(0) var<storage, read_write> out: array<f32>;
        @group(0) @binding(1) var<storage> x: array<f32>;
        @group(0) @binding(2) var<storage> y: array<vec2<f32>>;
        override scale = 1.0;
        fn one(x: f32) -> f32 { const N = 1; return N * x; }
        @compute @workgroup_size(1) fn other() { out[0] = x[0]; }
        @compute @workgroup_size(1) fn k() {
            for (var y = 0; y < 1; y++) { let x = 1.0; out[0] = 1 / scale + one(x) + N; }
            let y: ptr<storage, vec2<f32>, read> = &y[0];
            out[1] = (*y).y;
        }"""
    RawKernel(source, "k", "wgsl", defines={"scale": 2, "N": 4}).launch(1, out := xp.zeros(2, "f4"), xp.ones(2, "f4"))
    assert_same(out, np.float32([5.5, 1]))
    with pytest.raises(fl.CompileError, match=r"k\.wgsl:5: write the type of the override 'scale'"):
        RawKernel(source.replace("= 1.0;", "= 1 + 0.5;", 1), "k", "wgsl", defines={"scale": 2}).launch(1, out)


@pytest.mark.parametrize("c_device", ["opencl"], indirect=True)
def test_parameters_are_read_with_the_macros_of_the_compiler(c_device):
    source = """
        #if !defined FLT_MAX
        typedef char T;
        #elif defined CHAR_BIT
        typedef float T;
        #else
        typedef int T;
        #endif
        kernel void k(global float* out, T x) { out[0] = x, out[1] = __LINE__; }"""
    RawKernel(source, "k", "opencl").launch(1, out := xp.zeros(2, "f4"), 3)
    assert_same(out, np.float32([3, 9]))


@pytest.mark.parametrize("c_device", ["opencl"], indirect=True)
def test_images(c_device):
    source = """
        __constant sampler_t edge = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP_TO_EDGE | CLK_FILTER_NEAREST;
        __kernel void shift(read_only image2d_t from, __write_only image2d_t to) {
            int2 at = (int2)(get_global_id(0), get_global_id(1));
            write_imageui(to, at, (uint4)(1, 2, 3, 4) * (uint)read_imagef(from, edge, at + (int2)(1, 0)).x);
        }"""
    shift, x = RawKernel(source, "shift", "opencl"), np.abs(sample((5, 7)))
    dx, out = xp.array(x), xp.full((5, 7, 4), 77, "u1")
    with pytest.raises(ValueError, match="'from' needs the OpenCL setting images"):
        shift.launch((7, 4), dx, out)
    with fl.settings(opencl={"images": True}):
        shift.launch((7, 4), dx, out)
        for bad, message in [
            (dx.ravel(), "height, width"),
            (dx.astype("i4"), "float32 or float16"),
            (dx[:0], "1 bytes"),
        ]:
            with pytest.raises(fl.FuselineError, match=message):
                shift.launch((7, 4), bad, out)
    wanted = (x[:, [1, 2, 3, 4, 5, 6, 6], None] * np.arange(1, 5)).astype("u1")
    wanted[4] = 77
    assert_same(out, wanted)
