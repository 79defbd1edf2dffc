"""Gradients against central differences of the same function under NumPy."""

import threading

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.graph.ops.table import OPS
from fuseline.transforms.gradients.derivatives import RULES

from support import assert_same, counted, quiet

pytestmark = pytest.mark.large


def values(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.2, 0.9, shape)


def weighted(xp, result):
    """One number in which each element has a weight of its own."""
    result = xp.array(result)
    return (result * xp.array(values(result.size, seed=9).reshape(result.shape) + 1)).sum()


def differences(function, arrays, step=1e-6):
    found = [np.zeros_like(array) for array in arrays]
    for array, gradient in zip(arrays, found, strict=True):
        for place in np.ndindex(array.shape):
            middle, sides = array[place], []
            for array[place] in (middle + step, middle - step, middle):
                sides.append(function(*[x.copy() for x in arrays]))
            gradient[place] = (sides[0] - sides[1]) / (2 * step)
    return found


def check(body, *arrays, second=False):
    def loss(xp):
        return lambda *given: weighted(xp, body(xp, *given))

    places = range(len(arrays))
    with quiet():
        value, gradients = fl.value_and_grad(loss(fnp), places)(*map(fnp.array, arrays))
        np.testing.assert_allclose(value, loss(np)(*[x.copy() for x in arrays]), rtol=1e-12)
        for got, wanted in zip(gradients, differences(loss(np), arrays), strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(np.asarray(got), wanted, rtol=1e-6, atol=1e-7)
    if second:

        def slope(*given):
            return sum(weighted(fnp, g) for g in fl.grad(loss(fnp), places)(*given))

        wanted = differences(lambda *given: float(slope(*given)), arrays)
        for got, near in zip(fl.grad(slope, places)(*arrays), wanted, strict=True):
            np.testing.assert_allclose(np.asarray(got), near, rtol=1e-5, atol=1e-6)


UFUNCS = [
    op.name
    for op in OPS.values()
    if op.reference and f"{'d' * op.reference.nin}->d" in op.reference.types and op.name not in ("spacing", "nextafter")
]


def test_every_row_of_the_op_table_with_a_real_result_has_a_rule():
    of_floats = {op.name for op in OPS.values() if "f" in op.forms}
    predicates = {op.name for op in OPS.values() if op.reference and not any(t[-1] == "d" for t in op.reference.types)}
    assert of_floats - predicates - {name for name in OPS if name.startswith("logical")} <= RULES.keys()


@pytest.mark.parametrize("name", UFUNCS)
def test_ufuncs(device, name):
    arrays = [values(3) + (name == "arccosh"), values(2, 1, seed=1) * 0.3 + 0.3][: getattr(np, name).nin]
    check(lambda xp, *given: getattr(xp, name)(*given), *arrays, second=name in ("power", "divide", "tanh", "hypot"))


def overwritten(xp, a, b):
    c = a * b
    d = xp.sin(c) * a
    c[1:] = 5
    a *= c
    b[0, ::2] += d[2, ::2] ** 2
    return c * d + a * b


def stencil(xp, a, b):
    for _ in range(3):
        a[1:-1, 1:] = a[:-2, 1:] * a[2:, :-1] + b[1:-1, 1:]
    return a


def by_element(xp, a, b):
    out = xp.zeros(4)
    for i in range(20):
        out[i % 4] = out[(i + 1) % 4] * a[i % 3, 0] + a.ravel()[i % 12] * b[1, i % 4]
    return xp.array([[out[0], 1.0], [sum(x * x for x in out), a[0, 0]]])


def scattered(xp, a, b):
    a[[0, 2, 0], 1:] = b[:, :3] ** 2
    a[b > 0.5] = 3
    a[a < 0.5] = xp.sqrt(b[a < 0.5])
    xp.add.at(a, ([1, 1, 2], [0, 0, 3]), b[0, :3] * a[1, 1])
    return a * a


def overwritten_constants(xp, a, b):
    scale, index, mask = xp.array(values(4)), xp.array([2, 0]), xp.array(values(3, 4) > 0.5)
    result = (a * scale)[index].sum() + xp.where(mask, b * b, a)
    scale[1], index[0], mask[...] = 7, 1, False
    return result


BODIES = {
    "scalars and powers": lambda xp, a, b: (
        2 / a - 3 * b**2 + a**3 - b**4 + a**0.5 + 2**a + a**-1 + a**1.7 + (a - 1) ** 5
    ),
    "views": lambda xp, a, b: a.T[::-1, 1:] * b.reshape(4, 3)[:, ::2] + a[1, 2] + b[None, 0, :, None],
    "a diagonal and a broadcast": lambda xp, a, b: xp.broadcast_to(a.diagonal(), (4, 3)) * b.T,
    "windows": lambda xp, a, b: xp.lib.stride_tricks.sliding_window_view(a * b, (2, 3)) ** 2,
    "sums": lambda xp, a, b: a.sum(0) * b.mean(1, keepdims=True) + a.var() + b.std(0, ddof=1),
    "extremes": lambda xp, a, b: a.max(1)[:, None] * b.min() + xp.clip(a, 0.4, b) + xp.maximum(a * b - 0.3, 0),
    "products with zeros": lambda xp, a, b: xp.prod(a - xp.array(values(3, 4) * (np.tri(3, 4, -1) > 0)), 1) * b.prod(),
    "joins": lambda xp, a, b: xp.concatenate([a, b, a * b], 1) * xp.roll(xp.tile(a, 3), 2) + xp.stack([a, b] * 5).sum(),
    "padding": lambda xp, a, b: xp.pad(a, 1, constant_values=2) * xp.pad(b, 1, "edge") * xp.pad(a, 1, "wrap"),
    "gathers": lambda xp, a, b: a[[0, 2, 0]] ** 2 * b[:, [1, 1, -1, 0]] + a[b > 0.5].sum() * xp.take(b, [3, 3, 0, 1]),
    "matrix products": lambda xp, a, b: (a @ b.T) @ a + a[0] @ b.T @ b + (a[0] @ b[1]) + xp.outer(a[:, 0], b[1]),
    "batches of them": lambda xp, a, b: (c := a.reshape(2, 2, 3)) @ b @ b.T @ c.mT + (b[:2, :2] @ c)[..., :2],
    "einsum and norms": lambda xp, a, b: xp.einsum("ij,kj->ik", a, b) * xp.linalg.norm(a, axis=1) + xp.cov(b),
    "sorts and scans": lambda xp, a, b: xp.sort(a * b, 0).cumsum(1) ** 2 + xp.median(a) + b[a[:, 0].argsort()],
    "differences": lambda xp, a, b: (
        xp.diff(a * b) + xp.gradient(a, axis=1)[:, 1:] + xp.convolve(a[0], b[0, :2], "valid")
    ),
    "a branch that is not taken": lambda xp, a, b: xp.where(a > 0.5, xp.sin(xp.sqrt(a - 0.5)) * b, 0),
    "NaN that is skipped": lambda xp, a, b: xp.nanvar(xp.where(a > 0.8, np.nan, a * b), 1),
    "a branch in Python": lambda xp, a, b: a * b if a.sum() > b.sum() else a / b,
    "one that is unused": lambda xp, a, b: xp.floor(a) + xp.modf(3 * a)[0] + xp.frexp(a)[0] + xp.ldexp(a, 2),
} | {body.__name__: body for body in (overwritten, stencil, by_element, scattered, overwritten_constants)}
TWICE = ("views", "products with zeros", "gathers", "matrix products", "overwritten", "scattered", "sorts and scans")
TWICE += ("a branch that is not taken",)


@pytest.mark.parametrize("name", BODIES)
def test_array_code(device, threshold, name):
    check(BODIES[name], values(3, 4), values(3, 4, seed=1), second=name in TWICE and threshold == 0)


def test_rows_of_a_large_array_in_a_loop(device, threshold):
    def body(xp, a):
        out = xp.zeros((40, 5000))
        for i in range(1, 40):
            out[i] = out[i - 1] + a[i] ** 2
        return out[-1].sum()

    a = values(40, 5000)
    assert_same(fl.grad(lambda a: body(fnp, a))(a), 2 * a * (np.arange(40) > 0)[:, None], ulp=1)


def test_statistics_of_a_scalar():
    for function, slope in ((fnp.mean, 1.0), (fnp.average, 1.0), (fnp.var, 0.0)):
        assert_same(fl.grad(function)(2.0), np.float64(slope))


def test_containers_floats_and_shared_arguments(device, threshold):
    a = fnp.array(values(3).astype("f4"))
    function = fl.value_and_grad(lambda p, q, k: ((p["x"][0] * q * a).sum() * p["x"][1], k), (0, -2), has_aux=True)
    (value, extra), (first, second) = function({"x": [a, 2.0], "y": None}, a, "kept")
    assert extra == "kept" and first["y"] is None and first["x"][0].dtype == np.float32
    wanted = 2 * np.asarray(a) ** 2
    assert_same([first["x"][0], second, 2 * first["x"][1]], [wanted, wanted, np.float64(value)], rtol=1e-6)
    both = fl.grad(lambda p, q: (p + q).sum(), (0, 1))(a, a)
    both[0][...] = 7
    assert_same(both[1], np.ones(3, "f4"))
    assert_same(fl.grad(fl.grad(fl.grad(lambda x: x**4)))(2.0), np.float64(48))
    assert_same(fl.grad(lambda x: x * fl.grad(lambda y: x + y)(1.0))(1.0), np.float64(1))


def test_stop_gradient_and_printing(device, capsys):
    def function(x):
        print(f"{x.sum():.1f}", x, repr(x[0]), bool(x[0]))
        return (x * fl.stop_gradient({"x": x})["x"] * float(fl.stop_gradient(x.max()))).sum()

    assert_same(fl.grad(function)(np.array([1.0, 2.0])), np.array([2.0, 4.0]))
    assert capsys.readouterr().out == "3.0 [1. 2.] np.float64(1.0) True\n"


def test_stop_gradient_copies_and_refuses_what_it_cannot_search():
    x = fnp.ones(2)
    before = fl.stop_gradient(x)
    x += 1
    assert_same(before, np.ones(2))
    with pytest.raises(TypeError, match="inside a Linear"):
        fl.grad(lambda model: fl.stop_gradient(model)(x).sum())(fl.nn.Linear(2, 1))


HUNDREDFOLD = fl.custom_gradient(lambda g, y, x: 100 * g)(lambda x: fnp.array(x))


@pytest.mark.parametrize(("function", "slope"), [(fl.stop_gradient, 0.0), (HUNDREDFOLD, 100.0)])
def test_a_view_that_is_older_than_a_write_is_known_to_be_differentiated(function, slope):
    def loss(x):
        whole = fnp.zeros(3)
        part = whole[1:]
        whole[:] = x
        return function(part).sum()

    assert_same(fl.grad(loss)(np.ones(3)), np.array([0, slope, slope]))


@pytest.mark.parametrize("call", [lambda x: HUNDREDFOLD(x=x), lambda x: HUNDREDFOLD([x, x])])
def test_a_custom_gradient_is_never_passed_over(call):
    with pytest.raises(TypeError, match="by position"):
        fl.grad(lambda x: call(x).sum())(np.ones(2))


def test_lists_of_differentiated_values(device, threshold):
    def body(xp, a):
        b = xp.concatenate([[a[0]], a * [a[1], 2, a[2]]])
        b[1:3] += [a[0], 1]
        b[[0, 3]] = a[1], a[2]
        return b * xp.mean([a[0], a[1]]) + xp.linalg.norm([a, a * a])

    check(body, values(3))


def test_an_empty_part_adds_nothing(device, threshold):
    check(lambda xp, a: xp.concatenate([xp.cumsum(a[:0]), xp.sort(a[3:]), a]) + xp.linalg.norm(a[:0]), values(3))


@pytest.mark.parametrize("function", [fnp.linalg.norm, lambda x: fnp.linalg.norm(x, 3), fnp.std])
def test_a_norm_has_no_slope_at_zero(device, function):
    assert_same(fl.grad(function)(np.zeros(3)), np.zeros(3))


def test_a_running_sum_of_16_bit_floats_adds_its_gradient_in_32_bits(device):
    got = fl.grad(lambda x: fnp.cumsum(x).sum())(fnp.zeros(1024, fnp.bfloat16))
    assert_same(got, np.arange(1024.0, 0, -1).astype(fnp.bfloat16))


@fl.kernel
def _cube(x, out):
    out[fl.lang.global_id()] = x[fl.lang.global_id()] ** 3


def cube(x, scale=1.0):
    _cube.launch(len(x), x, out := fnp.empty_like(x), group=1)
    return out * scale


def test_a_custom_gradient_gets_the_values_as_they_were(device, threshold):
    known = fl.custom_gradient(lambda g, y, x, scale: 3 * g * y / x)(cube)

    def body(xp, a):
        b = known(a, scale=2.0) if xp is fnp else 2 * a**3
        a[0], b[1] = 9, 9
        return a * b

    check(body, values(4), second=True)
    pair = fl.custom_gradient(lambda g, y, x, n: (g[0] * y[1] - g[1] * y[0], None))(
        lambda x, n: (fnp.sin(x), fnp.cos(x))
    )
    check(lambda xp, a: pair(a, 1)[1] if xp is fnp else np.cos(a), values(4))


@fl.custom_gradient(lambda g, y, x, out: (3 * g * x * x, None))
def cube_into(x, out):
    _cube.launch(len(x), x, out, group=1)
    return out


def test_a_custom_gradient_may_fill_an_argument_and_give_it(device, threshold):
    check(lambda xp, a: a * (cube_into(a, fnp.zeros(4)) if xp is fnp else a**3), values(4), second=True)


REFUSED = {
    "what cube_into at test_grad.* writes": lambda x: (cube_into(x, out := fnp.zeros(4)) + out).sum(),
    "cube_into at test_grad.* writes to argument 1": lambda x: cube_into(x, x * 2).sum(),
    "writes to argument 0": lambda x: fl.custom_gradient(lambda g, y, v: g)(lambda v: v.__iadd__(1))(x).sum(),
    "cube at test_grad": lambda x: cube(x).sum(),
    "custom_gradient, or use stop_gradient": lambda x: fl.vectorize(lambda v: np.float16(v))(x).sum(),
    "leaves fuseline at test_grad": lambda x: x.sum() * float(x[0]),
    "leaves fuseline": lambda x: x.sum() * np.asarray(x)[0],
    "i0 at test_grad": lambda x: fnp.i0(x).sum(),
    "(sum|add).* at test_grad": lambda x: fnp.sum(x, initial=x[0]),
    "bits": lambda x: (x.view("i8") + 0).view("f8").sum(),
    "cumsum at test_grad.* bits": lambda x: x.view("c8").cumsum().real.sum(),
    "has no gradient": lambda x: fnp.maximum.accumulate(x).sum(),
    "no argument": lambda x: fl.custom_gradient(lambda g, y, v: g)(lambda v: v * x)(x).sum(),
    "has shape": lambda x: fl.custom_gradient(lambda g, y, v: g[1:])(lambda v: v * 2)(x).sum(),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_has_no_gradient_is_refused(device, threshold, words):
    x = fnp.array(values(4))
    with pytest.raises(fl.GradientError, match=words):
        fl.grad(REFUSED[words])(x)
    assert_same(fl.grad(lambda x: (x * x).sum() + 0 * (cube(x) > 0).sum())(x), 2 * values(4))


def test_bad_calls():
    for function, argument, words in [
        (lambda x: x, np.ones(2), "one number"),
        (lambda x: (x, x), 1.0, "has_aux"),
        (lambda x: x > 0, 1.0, "result is of type bool"),
        (lambda x: 1.0, {"n": 1}, "argument 0 at 'n' is of type int"),
    ]:
        with pytest.raises(fl.FuselineError, match=words):
            fl.grad(function)(argument)
    with pytest.raises(ValueError, match="argnums"):
        fl.grad(lambda x: x, 1)(1.0)


def test_it_fuses_and_replays_under_jit_with_a_changing_float(device):
    def loss(x, power):
        return (fnp.tanh(x * power) ** 2).sum()

    quick, x = fl.jit(fl.grad(loss)), fnp.array(values(5000))
    for power in (1.0, 2.0, 0.5, 3.0):
        with counted() as grown:
            got = quick(x, power)
        t = np.tanh(values(5000) * power)
        assert_same(got, 2 * t * (1 - t * t) * power, rtol=1e-12)
    assert (grown["launches"], grown["plans"]) == (1, 0)
    assert_same(fl.grad(fl.jit(loss))(x, 3.0), np.asarray(got), rtol=1e-12)


def test_threads_take_gradients_at_once(device):
    results = {}

    def work(n):
        results[n] = [float(fl.grad(lambda x: n * x * x)(float(k))) for k in range(20)]

    threads = [threading.Thread(target=work, args=(n,)) for n in range(3)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert results == {n: [2.0 * n * k for k in range(20)] for n in range(3)}


def test_a_models_parameters_in_its_place_do_not_give_zeros():
    model = fl.nn.Linear(2, 1, dtype="f8")
    for transform in (fl.grad, lambda function: fl.jit(fl.grad(function))):
        with pytest.raises(fl.GradientError, match="pass the model"):
            transform(lambda _: model(np.ones(2)).sum())(model.parameters())
    got = fl.grad(lambda parameters: parameters["bias"].sum())(model.parameters())
    assert_same(got, {"weight": np.zeros((1, 2)), "bias": np.ones(1)})
