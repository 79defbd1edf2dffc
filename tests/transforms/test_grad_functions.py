"""Gradients of complex values, `cumprod`, `interp`, special functions, `vectorize` and `to_device`."""

import importlib
import math

import numpy as np
import pytest
import scipy.special

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.graph.ops.table import OPS, SPECIAL

from support import assert_same, counted
from support.gradients import against_differences, against_jax, assert_close, jax  # noqa: F401
from support.libraries import noise

Z, W, X = noise((2, 3), "c16"), noise((2, 3), "c16", seed=1), noise((2, 3), seed=2)
UFUNCS = [op.reference for op in OPS.values() if op.reference and "c" in op.forms]
UFUNCS = [ufunc for ufunc in UFUNCS if "DD->?" not in ufunc.types and "D->?" not in ufunc.types]


def ufunc_of(xp, name):
    """JAX takes the sign of a complex number for a constant, and negates the slope of arccosh left of 0.

    From version 0.11 it does not order complex numbers.
    """
    mended = {"sign": lambda z: z / abs(z), "arccosh": lambda z: xp.log(z + xp.sqrt(z + 1) * xp.sqrt(z - 1))}
    mended |= dict.fromkeys(("maximum", "fmax"), lambda a, b: xp.where(a.real > b.real, a, b))
    mended |= dict.fromkeys(("minimum", "fmin"), lambda a, b: xp.where(a.real < b.real, a, b))
    return getattr(xp, name) if xp in (np, fnp) or name not in mended else mended[name]


def ufuncs(xp, *given):
    return xp.stack([ufunc_of(xp, each.__name__)(*given[: each.nin]) for each in UFUNCS])


def special(xp, x):
    module = scipy.special if xp in (np, fnp) else importlib.import_module("jax.scipy.special")
    names = [
        name for name in SPECIAL if name not in ("erfcx", "erfcinv", "log_expit", "expm1", "log1p", "exp2", "cbrt")
    ]
    return xp.stack([getattr(module, name)(*[x, x + 1][: getattr(scipy.special, name).nin]) for name in names])


def parts_written(xp, z, x):
    z, pairs = z * z, xp.concatenate([x, x * x], 1)
    z.imag = z.real * x
    z.real[[0, 1, 0], [2, 0, 2]] = x[0]
    pairs.view("c16")[1] *= z[0]
    xp.add.at(z, ([1, 1], [0, 0]), z[0, :2])
    return z, pairs, z.view("f8")[:, [1, 1, 4]], pairs.view("c16")[[1, 1]], z[0, 0].imag


CASES = {
    "complex ufuncs": (ufuncs, Z[0], W[0]),
    "magnitudes": (lambda xp, z: (abs(z), ufunc_of(xp, "sign")(z), xp.exp(z.conj())), Z),
    "parts": (lambda xp, z, x: (z.real * z.imag * x, xp.angle(z), (x + 1j * x * x) * z, z**3 + z**-2 + z**5), Z, X),
    "complex products": (lambda xp, z, x: (z @ z.T.conj() @ x, xp.vdot(z, z * x), z.prod(1), z.std(0)), Z, X),
    "complex indexing": (lambda xp, z, x: (xp.where(x > 0, z, x)[:, np.array([2, 0, 2])], z.cumsum(1)), Z, X),
    "cumprod": (lambda xp, z: z.cumprod(0), noise((5, 2), "c16")),
    "cumprod with zeros": (lambda xp, x: xp.cumprod(x, 1), np.array([[2.0, 0, 3, 5], [2, 0, 0, 3], [0, 0, 2, 0]])),
    "interp": (
        lambda xp, x, knots, values, ends: xp.interp(x, knots, values, ends[0], ends[1]),
        *map(np.array, ([[-1, 0.2, 0.3], [1.1, 2.5, 4]], [0.0, 0.5, 2, 3], [1.0, -2, 0.5, 3], [2.0, 3])),
    ),
    "interp, periodic": (
        lambda xp, x, knots, values: xp.interp(x, knots, values, period=4.0),
        *map(np.array, ([-1.1, 0.2, 5.5, 3.9], [2.0, 0.5, 7], [1.0, -2, 0.5])),
    ),
    "special functions": (special, np.array([0.1, 0.45, 0.8])),
}


@pytest.mark.large
@pytest.mark.parametrize("name", CASES)
def test_against_differences(device, name):
    against_differences(*CASES[name], second=name != "complex ufuncs")


@pytest.mark.large
@pytest.mark.parametrize("name", CASES)
def test_against_jax(device, jax, name):  # noqa: F811
    against_jax(jax, *CASES[name], second=name != "complex ufuncs")


@pytest.mark.large
def test_views_between_complex_numbers_and_their_parts(device, threshold):
    against_differences(parts_written, Z, X, second=threshold == 0)


def test_a_complex_gradient_points_uphill_and_the_result_must_be_real(device):
    assert_same(fl.grad(lambda z: (z * z.conjugate()).real)(np.complex64(3 + 4j)), np.complex64(6 + 8j))
    assert_same(fl.grad(lambda z: abs(z).sum())(np.array([0, 2j], "c8")), np.array([0, 1j], "c8"))
    with pytest.raises(TypeError, match="real floating-point values, but the function's result"):
        fl.grad(lambda x: x * 1j)(1.0)


def test_cumprod_does_not_divide_what_has_underflowed(device):
    x = np.array([1e-30, 1e-30, 1e30], "f4")
    assert_same(fl.grad(lambda x: x.cumprod()[1])(x), np.array([1e-30, 1e-30, 0], "f4"))


def test_interp_on_its_knots_and_beyond_them(device):
    def total(x, knots, values):
        return fnp.interp(x, knots, values).sum()

    x, knots, values = np.array([[-np.inf, 0, 1, 2, 9], [0, 1, 1, 2, 2], [0, 1, 3, 6, 7]], "f4")
    assert_same(fl.grad(total, (0, 2))(x, knots, values), list(np.array([[0, 1, 3, 0, 0], [2, 0, 1, 0, 2]], "f4")))
    with pytest.raises(fl.GradientError, match=r"interp at test_grad_functions.* rises"):
        np.asarray(fl.grad(total)(x, knots[::-1], values))


@pytest.mark.large
def test_every_order_of_gammaln_on_both_sides_of_zero(device):
    x, function = np.array([-20.3, -2.5, -0.001, 1e-5, 1.4616, 7, 1e6]), scipy.special.gammaln
    for order in range(3):
        function = fl.grad(lambda x, function=function: function(x).sum())
        wanted = scipy.special.polygamma(order, x)
        np.testing.assert_allclose(np.asarray(function(x)), wanted, 1e-12, 1e-14 * (order != 1))


def test_slopes_far_out_in_a_normal_tail(device):
    x = np.array([7.0, 9, 1e3, 1e6])
    got = fl.grad(lambda x: scipy.special.log_ndtr(x).sum())(-x.astype("f4"))
    np.testing.assert_allclose(np.asarray(got), math.sqrt(2 / math.pi) / scipy.special.erfcx(x / math.sqrt(2)), 1e-5)
    got = fl.grad(lambda x: scipy.special.erfcx(x).sum())(x.astype("f4"))
    wanted = (scipy.special.erfcx(x * (1 + 1e-5)) - scipy.special.erfcx(x * (1 - 1e-5))) / (2e-5 * x)
    np.testing.assert_allclose(np.asarray(got), wanted, 1e-5)


def branches(x, y):
    if x < 0:
        return math.erf(x * y) + math.lgamma(x), np.logaddexp(y, y * 1)
    root = math.sqrt(x) if y > 0 else x**y
    return max(root, abs(y)) * math.gamma(x) + int(3 * y) * (x % 0.3), np.hypot(x, 0 * y)


def loops(x, y):
    total, count = y, 0
    while abs(total) < 20:
        count += 1
        if count % 3 == 0:
            continue
        for k in range(count % 2 + 1):
            total = total * 1.3 + math.sin(x * k + total / 9) / 9 + y
        if total > 10:
            return total * x
    return total / count


def local_arrays(x, y):
    powers = fl.lang.local_array(4, np.float32)
    for k in range(4):
        powers[k] = powers[k - 1] * x + y
    return powers[3 if x > 0 else 2]


def orbit(z, x):
    for _ in range(2):
        z = z**2 / 4 + complex(x, z.real) * z.conjugate()
    return z


def elementwise(function):
    def body(xp, *given):
        if xp is fnp:
            return compiled(*given)
        found = np.moveaxis(
            [[function(*pair) for pair in zip(*rows, strict=True)] for rows in zip(*given, strict=True)],
            (0, 1),
            (-2, -1),
        )
        return tuple(found) if found.ndim == 3 else found

    compiled = fl.vectorize(function)
    return body


@pytest.mark.parametrize(
    ("function", "first"), [(branches, Z.real), (loops, Z.real), (orbit, Z)], ids=["branches", "loops", "complex"]
)
def test_vectorize_against_differences(device, function, first):
    against_differences(elementwise(function), first, X, second=function is loops and device != "emulated")


@pytest.mark.every_platform
def test_vectorize_with_a_local_array(device):
    x = np.array([-1, 2], "f4")
    got = fl.grad(lambda x: fl.vectorize(local_arrays)(x, 3.0).sum())(x)
    assert_same(got, 3 * np.where(x > 0, 3 * x * x + 2 * x + 1, 2 * x + 1))


@pytest.mark.large
def test_vectorize_against_jax(device, jax):  # noqa: F811
    def steps(x, y):
        for _ in range(5):
            x = np.tanh(x * y) + 1 if x < 1 else np.log(x)
        return x

    def theirs(xp, x, y):
        return jax.lax.fori_loop(0, 5, lambda _, x: xp.where(x < 1, xp.tanh(x * y) + 1, xp.log(abs(x))), x)

    against_jax(jax, elementwise(steps), Z.real, X, theirs=theirs)


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_each_ufunc_has_its_own_rule_under_vectorize(device, dtype):
    """The second column has the ties and zeros at which a form takes a special case."""
    real = [
        op.reference for op in OPS.values() if op.reference and f"{'d' * op.reference.nin}->d" in op.reference.types
    ]
    chosen = real if dtype == "f8" else (np.absolute, np.sign, np.exp)
    a, b = np.array([[0.3, 0.5, 1.5, 0], [0.7, 0.5, 0, 1]], dtype)

    def one(ufunc, a, b):
        return ufunc(a, b) if ufunc.nin == 2 else ufunc(a)

    for ufunc in chosen:
        got, wanted = (fl.grad(lambda a, b: f(ufunc, a, b).real.sum(), (0, 1))(a, b) for f in (fl.vectorize(one), one))
        np.testing.assert_allclose(np.asarray(got), np.asarray(wanted), 1e-14, err_msg=ufunc.__name__)


def test_vectorize_keeps_dtypes_whatever_the_functions_name(device, traces):
    @fl.vectorize
    def add(x, scale, count):
        return np.sqrt(x) ** 2 * scale * count if x >= 0 else x

    quick, x = (
        fl.jit(fl.grad(lambda x, scale: add(x, scale, fnp.arange(3).astype(x.dtype)).sum())),
        fnp.array([[-1.0], [0], [4]], "f2"),
    )
    for scale in (1.0, 2.0, 3.0, 4.0):
        with counted() as grown:
            assert_same(quick(x, scale), np.array([[3], [0], [3 * scale]], "f2"))
    assert len(traces) == 1 and not grown["plans"]


def test_a_gradient_goes_back_to_the_device_that_the_array_came_from(device_name):
    first, second = device_name("emulated"), device_name("wave64")
    fl.configure(device=first, min_gpu_elements=0)

    def loss(x):
        far = x.T[1:].to_device(second) ** 3
        far[0] *= 2
        return (far[:, ::2].sum().to_device("cpu") + (x * x).sum()).to_device(second)

    x, weights = fnp.array(X), np.array([[0, 2, 1], [0, 0, 0]])
    got = fl.grad(loss)(x), fl.grad(lambda x: fl.grad(loss)(x).sum())(x)
    assert_close(got, [3 * X * X * weights + 2 * X, 6 * X * weights + 2], 1e-14)
    assert [str(gradient.device) for gradient in got] == [first, first]


@fl.vectorize
def _saturated(x):
    return x / (1 + x) if x > 0 else x


def waves(z, rate):
    history = fnp.zeros(300, z.dtype)
    for k in range(30):
        z = z * fnp.exp(1j * rate * _saturated(z.real))
        history.imag[k] = history.real[k] + z[0].real
        history[k + 1] += z[1]
    return (history * history).real.sum()


def split_steps(z, rate):
    for _ in range(30):
        z = fnp.fft.fft(z * fnp.exp(1j * rate * z.real), norm="ortho")
    return z.real.sum()


@pytest.mark.large
@pytest.mark.parametrize("function", [waves, split_steps])
def test_in_a_long_loop(device, function):
    with counted() as grown:
        got = fl.grad(function, (0, 1))(Z[0], 0.1)
    assert grown["loop_entries"]
    with fl.settings(compile_loops=False):
        assert_close(got, list(map(np.asarray, fl.grad(function, (0, 1))(Z[0], 0.1))), 1e-12)
