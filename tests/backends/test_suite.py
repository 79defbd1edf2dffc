"""What every back end must do. Each case reaches one more part of a printer or a template, and few repeat one."""

import functools

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

import workloads
from support import DTYPES, assert_same, backend, counted, sample

pytestmark = pytest.mark.every_platform


def agrees(program, *hosts, **tolerance):
    with counted() as grown:
        assert_same(program(fnp, *map(fnp.array, hosts)), program(np, *(x.copy() for x in hosts)), **tolerance)
    assert grown["launches"] and not grown["host_fallbacks"]


def test_copies_of_any_size_and_place_are_ordered_by_events(device):
    host, own = np.random.default_rng(0).integers(0, 256, 70_001, np.uint8), backend()
    with own.active():
        memory, first, second = own.allocate(1 << 17), own.stream(), own.stream()
        own.upload(host, own.part(memory, 512, host.size), first)
        own.wait(second, own.record(first))
        pieces = {(start, size): np.empty(size, np.uint8) for start, size in [(0, 70_001), (1, 1), (3, 6), (69_998, 3)]}
        for (start, size), piece in pieces.items():
            own.download(own.part(memory, 512 + start, size), piece, second)
        own.finish(event := own.record(second))
        assert own.done(event)
        own.free(memory)
    assert_same(list(pieces.values()), [host[start : start + size] for start, size in pieces])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_is_loaded_computed_reduced_and_stored(device, dtype):
    def program(xp, x):
        y = x * x[::-1] + x
        y[1:-2:3] = x[2:-1:3]
        return y, (y + y)[4:20_004], y[:2000].reshape(-1, 40).max(1)

    agrees(program, sample(20_007, dtype) + dtype.type(1))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64"])
def test_integers_wrap_and_round_as_in_numpy(device, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array([v for v in (0, 1, 3, 7, 9, 40, -1, -7, low, high, high - 1) if v >= low], dtype)
    agrees(
        lambda xp, a, b: [
            a * b - a,
            a // b,
            a % b,
            a << b,
            a >> b,
            ~a,
            a < b,
            a.astype("f4"),
            a.astype("i2"),
            a.astype("i8") % b.astype("i4"),
            abs(a),
        ],
        *np.meshgrid(values, values),
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_float_arithmetic_is_bit_for_bit(device, dtype):
    special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 2.5, -0.5])
    a, b = np.hstack(
        [np.reshape(np.meshgrid(special, special), (2, -1)), np.random.default_rng(0).normal(size=(2, 999))]
    )

    def program(xp, a, b):
        return (a * b + a) / b - a * 1.7, (a + b) - b, xp.sqrt(a), xp.rint(a), a % b, xp.isnan(a), a != b, a * 0, -a

    agrees(program, a.astype(dtype), b.astype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("names", ["exp log tanh cbrt", "sin tan", "arccos arcsinh cosh log10", "power arctan2 hypot"])
def test_math_functions_are_within_four_ulp(device, names, dtype):
    draw = np.random.default_rng(0)
    special = [0.0, -0.0, 1, -1, 2, 10, 85, np.inf, -np.inf, np.nan]
    drawn = np.hstack([draw.normal(size=(2, 500)) * size for size in (0.5, 30, 1e5, 1e20)])
    hosts = np.hstack([np.reshape(np.meshgrid(special, special), (2, -1)), drawn]).astype(dtype)
    functions = [getattr(np, name) for name in names.split()]
    got = [getattr(fnp, f.__name__)(*fnp.array(hosts)[: f.nin]) for f in functions]
    assert_same(got, [f(*hosts[: f.nin].astype(np.longdouble)).astype(dtype) for f in functions], ulp=4)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((2000, 3), 1),
        ((70, 33), 1),
        ((130, 1024), 1),
        ((67, 1027), 1),
        ((5, 20_001), 1),
        ((3000, 70), 0),
        ((70_004,), 0),
    ],
    ids=str,
)
def test_row_column_and_split_reductions(device, shape, axis):
    def program(xp, x):
        centred = x - x.max(axis, keepdims=True)
        return centred * centred.sum(axis, keepdims=True), x.argmin(axis), (x > 3).any(axis)

    agrees(program, sample(shape))


@pytest.mark.parametrize(
    ("rows", "inner", "columns", "dtype"),
    [(260, 40, 132, "f4"), (131, 21, 137, "f4"), (9, 700, 12, "f8"), (33, 20, 70, "f2"), (20, 300, 5, "c8")],
)
def test_matrix_products_in_every_layout(device, rows, inner, columns, dtype):
    def program(xp, a, b):
        return (a[0] @ b[0]) + 0, (a.mT.copy().mT @ b.mT.copy().mT) + 0

    agrees(program, sample((2, rows, inner), dtype), sample((2, inner, columns), dtype, seed=1))


@pytest.mark.parametrize("inner", [30, 2000])
def test_a_product_takes_its_bias_and_relu(device, inner):
    def layer(xp, x, weight, bias):
        return xp.maximum(x @ weight + bias, 0)

    hosts = sample((37, inner)), sample((inner, 50), seed=1), sample(50) + 0.5
    hosts[0][3, 4] = np.nan
    agrees(layer, *hosts)
    if backend().target.lanes >= 8 or backend().target.simt:
        assert [kernel.template for kernel in fl.explain(layer(fnp, *map(fnp.array, hosts))).kernels] == ["matmul"]


@pytest.mark.parametrize("dtype", ["bool", "int16", "float32"])
def test_gathers_and_scatters_with_repeated_indices(device, dtype):
    def program(xp, x, index):
        y = x.copy()
        y[index] = x[: len(index)]
        y[index[:99] // 2] = 1
        return y, x[index]

    agrees(program, sample(3000, dtype), np.random.default_rng(0).integers(-500, 500, 2000))


def test_one_block_under_two_names_and_two_dtypes(device):
    def program(xp, x):
        x += 1
        bits = x.view("u1")[::3] + x.view("i4")[:1]
        x[:2000] *= x[2000:]
        return bits, x

    agrees(program, sample(4000))


def test_many_operands_and_scalars(device):
    agrees(lambda xp, *xs: sum(x * (n + 0.5) for n, x in enumerate(xs)), *(sample(300, seed=n) for n in range(60)))


@pytest.mark.filterwarnings("error::fuseline.JitWarning")
@pytest.mark.parametrize("name", workloads.CASES)
def test_the_workloads_replayed_under_jit(device, name):
    case = workloads.CASES[name]
    jitted = fl.jit(functools.partial(case.run, fnp))
    for seed in range(4):
        hosts = case.inputs("tiny", seed)
        with counted() as grown:
            assert_same(jitted(*map(fnp.array, hosts)), case.run(np, *hosts), rtol=1e-4)
        assert not grown["host_fallbacks"]


def test_an_array_larger_than_the_budget(device):
    fl.configure(memory_limit="1 MiB")
    agrees(lambda xp, x: (x * 2 + x[0], x.sum(0)), sample((700, 1001)))


def test_blocks_cut_from_one_allocation(device):
    fl.synchronize()
    fl.release_memory()
    with fl.settings(initial_pool_size="2 MiB"):
        agrees(lambda xp, a, b: (a + b, (a - b).sum()), sample(5001), sample(5001, seed=1))
    fl.release_memory()
