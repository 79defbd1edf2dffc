import itertools
import operator
import platform
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.graph.ops import complex_forms
from fuseline.graph.ops.table import OPS

from support import (
    COMPLEX,
    DTYPES,
    FLOATS,
    INTEGERS,
    assert_same,
    counted,
    flushes_subnormals,
    fuses_multiply_add,
    matches_numpy,
    outcome,
    pending,
    quiet,
    sample,
    ulps,
)

UFUNCS = [op for op in OPS.values() if op.reference is not None]
APPROXIMATE = {op.name for op in UFUNCS if op.cost >= 16} - {"floor_divide", "remainder", "fmod"}
APPROXIMATE |= {"deg2rad", "radians", "rad2deg", "degrees"}
# Which of two equal zeros these give differs between NumPy's own loops.
EITHER_ZERO = {"maximum", "minimum", "fmax", "fmin"}


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [0, 1, 2, 3, 7, 8, 9, 31, 32, 63, 64, 100, -1, -2, -7, -9, low, low + 1, high, high - 1]
        return np.array([value for value in values if low <= value <= high], dtype)
    if dtype.kind == "c":
        parts = [0.0, -0.0, 1.0, -2.5, 0.3, 7.0, np.inf, -np.inf, np.nan]
        return np.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)
    info = finfo(dtype)
    sizes = [
        0,
        0.1,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        10,
        88.5,
        1000,
        info.max,
        info.smallest_normal,
        np.inf,
    ]
    sizes += [] if flushes_subnormals() and dtype != np.float16 else [info.smallest_subnormal]
    return np.array([*map(float, sizes), *(-float(size) for size in sizes), np.nan], dtype)


def edges_of_complex_functions(dtype):
    """NumPy's Windows build has functions of its own, which differ from its others at infinities and NaN."""
    values = edge_values(dtype)
    return values[np.isfinite(values)] if sys.platform == "win32" else values


def reference(function, operands):
    """bfloat16 is float32, rounded. ml_dtypes' own loops differ from NumPy's on a few special values."""
    result = function(*operands)
    return (
        function(*(x.astype("f4") for x in operands)).astype(result.dtype) if operands[0].dtype == bfloat16 else result
    )


def check_ufuncs(operands):
    """Every row of the op table, all fused, against NumPy."""
    arrays, results = [fnp.array(x) for x in operands], {}
    inexact = ("absolute", "sqrt", "sign", *([] if fuses_multiply_add() else ["square", "multiply"]))
    with quiet(), counted() as grown:
        for op in UFUNCS:
            hosts = operands
            if op.reference.nin != len(operands) or isinstance(outcome(lambda: op.reference(*hosts)), str):
                continue
            if hosts[0].dtype.kind == "c" and op.name in (*complex_forms.FUNCTIONS, "power", "float_power"):
                continue  # Together they compile slowly, and each has a test of its own.
            if op.form(op.reference.resolve_dtypes((*(x.dtype for x in hosts), None))[:-1]):
                results[op.name] = getattr(fnp, op.name)(*arrays), reference(op.reference, hosts)
        for name, (got, wanted) in results.items():
            got, loose = (
                np.asarray(got),
                name in APPROXIMATE or (operands[0].dtype.kind == "c" and name in inexact),
            )
            if name in EITHER_ZERO and got.dtype in FLOATS:
                got, wanted = got + got.dtype.type(0), wanted + got.dtype.type(0)
            if name.startswith("logaddexp"):  # The last step may cancel, so the bound is in ULP of the larger term.
                with_floor = np.abs(wanted) < 1
                got, wanted = (np.where(with_floor, x + x.dtype.type(2), x) for x in (got, wanted))
            assert_same(got, wanted, ulp=4 * loose, label=name)
    assert len(results) > 5 and grown["launches"] and not grown["host_fallbacks"]


@pytest.mark.every_processor
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_unary_ufuncs_on_edge_values(device, dtype):
    check_ufuncs([edge_values(dtype)])


@pytest.mark.large
@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
@pytest.mark.parametrize("name", complex_forms.FUNCTIONS)
def test_complex_functions_on_edge_values_cuts_and_extremes(device, name, dtype):
    draw, edges = np.random.default_rng(0), edges_of_complex_functions(dtype)
    sizes = [1e-30, 1e-5, 0.999, 1, 1.001, 20, 85, 1e30, -1, -3]
    others = [*(draw.normal(size=(500, 2)) @ [2, 2j]), *(complex(*pair) for pair in itertools.product(sizes, sizes))]
    others = np.array(others, dtype)
    if name == "log1p":  # NumPy's own loses digits near 0.
        others = others[abs(others) > 0.1]
    fl.configure(host_fallback="raise")
    with quiet():
        precise = getattr(np, name)(others.astype(np.clongdouble)).astype(dtype)
        wanted = np.concatenate([getattr(np, name)(edges), precise[np.isfinite(precise)]])
        got = getattr(fnp, name)(fnp.array(np.concatenate([edges, others[np.isfinite(precise)]])))
        assert_same(got[: edges.size], wanted[: edges.size], ulp=4)
        is_rough = np.finfo(np.longdouble).eps == np.finfo(dtype).eps  # as on Windows, where tan is 3 ULP off
        assert ulps(np.asarray(got), wanted)[edges.size :].max() <= 4 + is_rough


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
@pytest.mark.parametrize("name", ["power", "float_power"])
def test_complex_powers_of_all_pairs_of_edge_values(device, name, dtype):
    """In NumPy too, the rounding of `b * log(a)` is the relative error of its exponential."""
    values = edges_of_complex_functions(dtype)
    a, b = np.repeat(values, values.size), np.tile(values, values.size)
    with quiet(), counted() as grown:
        got, wanted = np.asarray(getattr(fnp, name)(fnp.array(a), fnp.array(b))), getattr(np, name)(a, b)
        slack = 4 * np.finfo(wanted.dtype).eps * (1 + abs(b * np.log(a))) * abs(wanted)
        assert ((got == wanted) | (abs(got - wanted) <= slack))[np.isfinite(wanted)].all()
    for part in (np.real, np.imag):
        np.testing.assert_array_equal(*(np.where(np.isfinite(part(z)), 0, part(z)) for z in (got, wanted)))
    assert got.dtype == wanted.dtype and grown["launches"] and not grown["host_fallbacks"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_binary_ufuncs_on_all_pairs_of_edge_values(device, dtype):
    values = edge_values(dtype)
    check_ufuncs([np.repeat(values, values.size), np.tile(values, values.size)])


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX, ids=str)
def test_arithmetic_is_bit_for_bit(device, dtype):
    draw = np.random.default_rng(1).normal(size=(4, 5000)) * 3
    a, b = (draw[:2] + 1j * draw[2:] if dtype.kind == "c" else draw[:2]).astype(dtype)

    def program(a, b):
        return (a * b + a) / (b - 0.3) - a * a * 1.7, a**2, 1 / b

    if dtype.kind == "c" and not fuses_multiply_add():
        pytest.skip("NumPy's complex product is fused, and this device's cannot be")
    assert_same(program(fnp.array(a), fnp.array(b)), program(a, b))


def with_a_plain_tail(values):
    """On Arm, NumPy casts an array's last few elements another way, if the integer type cannot hold them."""
    return np.concatenate([values, np.zeros(32, values.dtype)])


@pytest.mark.every_processor
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts(device, source):
    with quiet():
        values = np.concatenate([edge_values(source), (np.random.default_rng(0).normal(size=500) * 50).astype(source)])
        cases = {}
        for target in DTYPES:
            # C leaves a float that no int32 holds undefined, and NumPy's loops differ on it.
            safe = target.kind not in "iu" or source.kind in "biu"
            given = values if safe else values[np.abs(values.real.astype(np.float64)) < 2**31]
            given = with_a_plain_tail(given)
            cases[str(target)] = fnp.array(given).astype(target), reference(lambda x: x.astype(target), [given])
        for name, (got, wanted) in cases.items():
            assert_same(got, wanted, label=name)


@pytest.mark.parametrize("source", ["float16", "float32", "float64", "complex128"])
def test_a_float_that_the_integer_cannot_hold_is_cast_as_on_the_host(device, source):
    sizes = [np.nan, np.inf, 0.5, 1.5, 300, 7e4, 2.0**31, 3e9, 2.0**32, 2.0**63, 1e19, 2.0**64]
    with quiet():
        values = with_a_plain_tail(np.array([*sizes, *(-size for size in sizes)]).astype(source))
        # On x86-64, NumPy's uint32 and uint64 loops also differ with the width of the processor's vectors.
        is_x86 = platform.machine() in ("x86_64", "AMD64")
        targets = [target for target in INTEGERS if not (is_x86 and target in (np.uint32, np.uint64))]
        ours = fnp.array(values)
        assert_same({str(t): ours.astype(t) for t in targets}, {str(t): values.astype(t) for t in targets})


def test_the_reciprocal_of_an_integer_zero(device):
    with quiet():
        hosts = [np.repeat([0, 1], 32).astype(dtype) for dtype in INTEGERS]
        assert_same([fnp.reciprocal(fnp.array(x)) for x in hosts], [np.reciprocal(x) for x in hosts])


@pytest.mark.every_processor
def test_every_float16_and_the_ties_between_them(device):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with quiet():
        wide = halves.astype(np.float64)
        near_ties = (wide[:-1] + wide[1:]) / 2 * np.array([[1], [1 + 2**-40], [1 - 2**-40]])
        assert_same(fnp.array(halves).astype(np.float32), halves.astype(np.float32))
        for values in (near_ties, near_ties.astype(np.float32)):
            assert_same(fnp.array(values).astype(np.float16), values.astype(np.float16))


@matches_numpy()
def test_large_floats_to_64_bit_integers(xp):
    return xp.array([2.0**62, 2.0**63, 1.8e19]).astype(np.uint64), xp.array([-(2.0**63), 9e18]).astype(np.int64)


@matches_numpy(dtypes=["bool", "int8", "uint64", "float16", "float32", "complex64"])
def test_promotion_with_every_dtype(xp, dtype):
    a = xp.array(sample(5, dtype))
    others = [xp.array(sample(5, other, seed=1)) for other in DTYPES]
    return [[outcome(lambda: f(a, b)) for f in (operator.add, operator.lt)] for b in others]


@matches_numpy(dtypes=DTYPES)
def test_scalars_are_weak_and_numpy_scalars_are_not(xp, dtype):
    a = xp.array(sample(5, dtype))
    scalars = [True, 3, -1, 300, 2**63, 2**70, 2.5, 1e300, 2j, np.float32(2), np.int8(3), np.float64(0.1)]
    if dtype in (bool, bfloat16):  # These go through a C long, and what happens beyond it varies.
        scalars = [s for s in scalars if s not in (2**63, 2**70)]
    return [
        [outcome(lambda: f(*pair)) for f in (operator.sub, operator.ge) for pair in ((a, s), (s, a))] for s in scalars
    ]


@matches_numpy(dtypes=["float32", "float64"], ulp=4)
def test_powers_with_a_scalar(xp, dtype):
    a = xp.array(edge_values(np.dtype(dtype)))
    return [a**power for power in (0, 1, 2, 3, 4, 5, -1, -2, 0.5, 2.0, 1.5)], 2**a, 0.5**a


@matches_numpy(dtypes=INTEGERS)
def test_integer_powers(xp, dtype):
    a = xp.array(edge_values(dtype))
    return [a**power for power in (0, 1, 2, 3, 4, 11)], 3 ** (a & 63), outcome(lambda: a**-1), a**0.5 > 3


def test_a_negative_integer_exponent_found_on_the_device_raises(device, one_graph):
    result = fnp.arange(3) ** pending(fnp, np.array([1, -1, 2]))
    for _ in range(2):
        with pytest.raises(ValueError, match="negative integer powers"):
            np.asarray(result)


@matches_numpy()
def test_out_where_dtype_and_casting(xp):
    a, b = xp.array(sample((3, 4))), xp.array(sample(4, seed=1))
    into, wide, whole = xp.ones((3, 4), "f4"), xp.zeros((2, 3, 4)), xp.zeros((3, 4), "i2")
    assert xp.add(a, b, out=into, where=a > 0) is into
    xp.multiply(a, b, wide)
    xp.divide(a, 2, out=(whole,), casting="unsafe")
    real = np.zeros((3, 4), "f4")
    real += a
    errors = [
        outcome(lambda: xp.add(a, b, out=whole)),
        outcome(lambda: xp.add(a, b, out=b)),
        outcome(lambda: a + xp.ones(3)),
        outcome(lambda: a & a),
        outcome(lambda: -(a > 0)),
        outcome(lambda: whole.__iadd__(0.5)),
        outcome(lambda: xp.add(a)),
        outcome(lambda: a + None),
        outcome(lambda: a + "text"),
    ]
    return into, wide, whole, real, xp.add(a, b, dtype=np.float64), divmod(a, 3), xp.subtract.outer(a, b), errors


@matches_numpy(dtypes=["uint8", "int32", "float32", "float64"])
def test_where_clip_and_round(xp, dtype):
    a = xp.array(sample((4, 5), dtype))
    picked = [
        xp.where(a > 0, a, 0),
        xp.where(a, 1.5, a[0]),
        xp.where(a[:, :1] > 1, 2, False),
        outcome(lambda: xp.where([True], a, -1)),
    ]
    clipped = [xp.clip(a, -1, 2), xp.clip(a, None, 300), a.clip(0.5), xp.clip(a, a[0], 2.5), a.clip(min=1, max=2)]
    return picked, clipped, [xp.round(a / 7 * 100, decimals) for decimals in (0, 2, -1)], a.round()


@matches_numpy(dtypes=COMPLEX, ulp=4)
def test_real_and_imaginary_parts_are_views(xp, dtype):
    z = xp.array(sample((3, 4), dtype)) * 2
    before = z.real * z.imag, xp.angle(z), z.sum().imag
    z.imag[1:] = z.real[:-1]
    z.real += 1
    return before, z, z.conj(), z[::-1].real.T, z.real.imag


@matches_numpy()
def test_operands_of_other_kinds(xp):
    a = xp.array(sample(4))
    masked = np.ma.masked_array(np.ones(4), [0, 1, 0, 0])
    mixed = [a - [1, 2, 3, 4], (1, 2, 3, 4) * a, np.ones(4) - a, a + range(4), np.float32(2) * a, np.square(a)]
    return mixed, (a + masked).filled(9), a == None, xp.sqrt(4), xp.add([1], [2])  # noqa: E711


@matches_numpy()
def test_results_keep_their_operands_memory_order(xp):
    a = xp.array(sample((3, 4, 5)))
    results = [
        a.T + 1,
        a.T + a.T,
        a.transpose(1, 0, 2) * a[:, 0],
        a.T.copy(),
        xp.copy(a.T),
        a.T.sum(1),
        xp.ones_like(a.T),
    ]
    return results, [(r.strides, r.flags.c_contiguous, r.flags.f_contiguous) for r in results]


def test_an_error_comes_from_the_call_and_is_ours(device):
    with pytest.raises(fl.FuselineError, match=r"\(3,\) \(4,\)"):
        fnp.ones(3) + fnp.ones(4)


@matches_numpy(dtypes=["float16", "float32", "float64"])
def test_floats_taken_apart_and_put_together(xp, dtype):
    a = xp.array(edge_values(np.dtype(dtype)))
    powers = xp.array([0, 3, -3, -20, 127, -127, 1023, -1023, 2000, -2000, 1 << 40, -1 << 40])
    mantissas, exponents = xp.frexp(a)
    return xp.modf(a), mantissas, xp.where(xp.isfinite(a), exponents, 0), xp.ldexp(a[:, None], powers), xp.modf(a.max())


@pytest.mark.large
@matches_numpy(dtypes=["complex64"])
def test_whole_powers_of_complex_numbers(xp, dtype):
    z = xp.array(edge_values(np.dtype(dtype)))
    return [z**power for power in (1, 3, 4.0, 7, -3)]


@pytest.mark.parametrize("number", [2, 0.5, True, np.float64(2)])
def test_a_number_in_an_outer_sum_has_the_dtype_that_this_numpy_gives_it(device, number):
    real = np.arange(6, dtype="f4").reshape(2, 3)
    assert_same(fnp.subtract.outer(fnp.array(real), number), np.subtract.outer(real, number))
    assert_same(fnp.subtract.outer(number, fnp.array(real)), np.subtract.outer(number, real))
    assert_same(fnp.subtract.outer(number, 3), np.subtract.outer(number, 3))
