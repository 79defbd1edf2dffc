"""`jvp`, `vjp`, `jacobian` and `hessian`, against central differences and against JAX."""

import collections
import dataclasses
import re

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import nn, optim

from support.gradients import jax  # noqa: F401

pytestmark = [
    pytest.mark.large,
    pytest.mark.filterwarnings("error::fuseline.VmapWarning", "error::fuseline.JitWarning"),
]


def values(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.2, 0.9, shape)


def close(got, wanted, tolerance=1e-6):
    assert np.shape(got) == np.shape(wanted)
    np.testing.assert_allclose(np.asarray(got), wanted, rtol=tolerance, atol=tolerance)


def differences(function, x, step=1e-5):
    steps = np.eye(x.size).reshape(-1, *x.shape) * step
    slopes = np.stack([np.asarray(function(x + each) - function(x - each)) / (2 * step) for each in steps], -1)
    return slopes.reshape(slopes.shape[:-1] + x.shape)


def stepped(xp, x):
    x = x.copy()
    for _ in range(2):
        x[:, 1:] += xp.sin(x[:, :-1]) * x[0, 0]
    x[[1, 1, 0], [0, 2, 1]] = x[0] ** 2
    return x


BODIES = {
    "products": lambda xp, x: xp.tanh(x @ x.T) @ x / x.sum(0),
    "writes": stepped,
    "indices": lambda xp, x: xp.cumsum(xp.sort(x, 1) * x[[1, 1]], 1) * x.max(),
    "libraries": lambda xp, x: xp.linalg.solve(x @ x.T + xp.eye(2), xp.fft.ifft(x * x + 1j * x).imag),
    "kinks": lambda xp, x: xp.where(x > 0.5, xp.sqrt(abs(x - 0.5)), x * x),
}


@pytest.mark.parametrize("name", BODIES)
def test_derivatives_match_differences(device, name):
    def function(x):
        return BODIES[name](fnp, x)

    x, v = values(2, 3), values(2, 3, seed=1)
    wanted = differences(lambda x: BODIES[name](np, x), x)
    close(fl.jacobian(function)(x), wanted)
    y, tangent = fl.jvp(function, (x,), (v,))
    close(y, BODIES[name](np, x))
    close(tangent, np.tensordot(wanted, v))
    close(fl.vjp(function, x)[1](v)[0], np.tensordot(v, wanted))
    close(fl.hessian(function)(x), differences(fl.jacobian(function), x), 1e-5)


Pair = collections.namedtuple("Pair", "x y")


def compositions(lib, xp):
    def f(p, s):
        return {"u": xp.sin(p.x * s) @ p.y, "v": Pair((p.x**3).sum() * s, None)}

    def g(x):
        return xp.tanh(x * x[::-1]).sum() * x[0]

    def h(x):
        return xp.exp(x * x.sum())

    p, x, xs = Pair(values(3), values(3, 2, seed=1)), values(3, seed=2), values(4, 3, seed=3)
    p, x, xs = Pair(*map(xp.array, p)), xp.array(x), xp.array(xs)
    return {
        "jvp": lambda: lib.jvp(f, (p, 0.5), (Pair(x, p.y), 2.0)),
        "vjp": lambda: lib.vjp(f, p, 0.5)[1]({"u": x[:2], "v": Pair(x[2], None)}),
        "jacobian": lambda: lib.jacobian(f, (0, 1))(p, 0.5),
        "hessian": lambda: lib.hessian(lambda p, s: f(p, s)["u"].sum(), (0, 1))(p, 0.5),
        "jvp of grad": lambda: lib.jvp(lib.grad(g), (x,), (p.x,)),
        "grad of jvp": lambda: lib.grad(lambda x, v: lib.jvp(g, (x,), (v,))[1] ** 2, (0, 1))(x, p.x),
        "jvp of jvp": lambda: lib.jvp(lambda x: lib.jvp(h, (x,), (x,))[1], (x,), (p.x,)),
        "vmap of jvp": lambda: lib.vmap(lambda v: lib.jvp(h, (x,), (v,)), 0, (None, 1))(xs),
        "jvp of vmap": lambda: lib.jvp(lib.vmap(h, 1), (xs,), (xs * xs,)),
        "vmap of a pullback": lambda: lib.vmap(lib.vjp(h, x)[1])(xs),
        "grad of a pullback": lambda: lib.grad(lambda x, c: lib.vjp(h, x)[1](c)[0].prod(), (0, 1))(x, p.x),
        "jit of vmap of hessian": lambda: lib.jit(lib.vmap(lib.hessian(g)))(xs),
        "jacobian of vmap of jit": lambda: lib.jacobian(lib.vmap(lib.jit(h)))(xs),
        "hessian of checkpoint": lambda: lib.hessian(lib.checkpoint(lambda x: g(lib.checkpoint(h)(x / 4))))(x),
        "jvp of checkpoint": lambda: lib.jvp(lib.checkpoint(h), (x,), (p.x,)),
        "checkpoint of grad": lambda: lib.grad(lambda x: lib.checkpoint(lib.grad(g))(x).prod())(x),
        "vmap of grad of checkpoint": lambda: lib.vmap(lib.grad(lib.checkpoint(g)))(xs),
        "grad of checkpoint of vmap": lambda: lib.grad(lambda xs: lib.checkpoint(lib.vmap(g))(xs).prod())(xs),
        "grad of vmap of checkpoint": lambda: lib.grad(lambda xs: lib.vmap(lib.checkpoint(g))(xs).prod())(xs),
    }


@pytest.mark.parametrize("name", compositions(fl, np))
def test_transforms_compose_as_in_jax(device, jax, name):  # noqa: F811
    got, structure = jax.tree.flatten(compositions(fl, fnp)[name]())
    with jax.default_device(jax.devices("cpu")[0]):
        wanted, its_structure = jax.tree.flatten(jax.jit(compositions(jax, jax.numpy)[name])())
    assert structure == its_structure
    for ours, theirs in zip(got, wanted, strict=True):
        close(ours, np.asarray(theirs), 1e-9)


def test_a_pullback_keeps_the_values_of_its_call(device, traces):
    x, w = fnp.array(values(3)), fnp.array(values(3, seed=1))
    y, pullback = fl.vjp(lambda x: fnp.exp(x * w), x)
    wanted, replayed = np.array(y * w), fl.jit(pullback)
    for array in (x, w, y):
        array[:] = 0
    for scale in (1.0, 2.0, 3.0):
        close(pullback(np.full(3, scale))[0], scale * wanted)
        close(replayed(fnp.full(3, scale))[0], scale * wanted)
    assert len(traces) == 1


def test_a_replay_has_the_derivatives_of_its_own_arguments(device, traces):
    function = fl.jit(lambda x, s: (fl.jvp(lambda s: fnp.sin(x * s), (s,), (s,))[1], fl.jacobian(fnp.square)(x)))
    for s in (1.0, 2.0, 3.0):
        tangent, jacobian = function(fnp.array(x := values(3) * s), s)
        close(tangent, np.cos(x * s) * x * s)
        close(jacobian, np.diag(2 * x))
    assert len(traces) == 1


def test_results_that_are_constant_or_no_floats_have_no_derivative(device):
    def function(x):
        return x * 2, x.argmax(), 1.0

    x = values(3).astype(np.float32)
    doubled, place, one = fl.jvp(function, (x,), (np.ones(3),))[1]
    assert (doubled.dtype, doubled.sum(), place, one) == (np.float32, 6, 0, 0)
    close(fl.vjp(function, x)[1]((x, None, 5.0))[0], 2 * x)
    close(fl.jacobian(lambda x: fnp.ones(2))(x), np.zeros((2, 3)))
    close(fl.jacobian(lambda x: x[:0])(x), np.zeros((0, 3)))


def test_a_complex_tangent_is_the_derivative_along_it(device):
    z, t = values(3) + 1j * values(3, seed=1), values(3, seed=2) - 1j
    close(fl.jvp(lambda z: z * z * z.conj(), (z,), (t,))[1], 2 * z * t * z.conj() + z * z * t.conj())
    close(fl.vjp(lambda z: z * z, z)[1](t)[0], 2 * z.conj() * t)


def test_a_model_has_derivatives_by_name(device):
    model, x = nn.Linear(3, 2, dtype=float), values(3)
    close(fl.jacobian(lambda model: model(x))(model)["weight"], np.eye(2)[..., None] * x)
    tangents = {"weight": values(2, 3), "bias": np.ones(2)}
    close(fl.jvp(lambda model: model(x), (model,), (tangents,))[1], values(2, 3) @ x + 1)


def test_a_custom_gradient_gives_the_tangent_too(device):
    function = fl.custom_gradient(lambda g, y, x: g[::-1] * x)(lambda x: x * 0)
    x, v = values(3), values(3, seed=1)
    close(fl.jvp(function, (x,), (v,))[1], (v * x)[::-1])
    close(fl.jacobian(function)(x), np.diag(x)[::-1])


@fl.kernel
def double(x):
    x[fl.lang.global_id()] *= 2


def launched(x):
    double.launch(3, x)
    return x


X = values(3)
REFUSED = {
    r"double at test_jacobians.py:\d+ has no gradient": lambda: fl.jvp(launched, (X,), (X,)),
    r"double at test_jacobians.py:\d+ has no gradient. ": lambda: fl.jacobian(launched)(X),
    r"leaves fuseline at test_jacobians.py:\d+": lambda: fl.vjp(lambda x: float(x[0]), X),
    re.escape("the tangent at '0' has shape (2,), but must have shape (3,)"): lambda: fl.jvp(fnp.sin, (X,), (X[:2],)),
    "the tangent has the items .0, 1., but the primal has the items .0.": lambda: fl.jvp(fnp.sin, (X,), (X, X)),
    "takes its primals and tangents in tuples": lambda: fl.jvp(fnp.sin, X, X),
    "the cotangent is of type ndarray, but the function's result has": lambda: fl.vjp(lambda x: [x], X)[1](X),
    "the cotangent has dtype complex128": lambda: fl.vjp(fnp.sin, X)[1](X * 1j),
    "the function's result at 'n' has dtype int64": lambda: fl.jacobian(lambda x: {"n": x.argmax()})(X),
    "argnums is 1": lambda: fl.hessian(fnp.sin, 1)(X),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_has_no_derivative_is_named(message):
    with pytest.raises(fl.FuselineError, match=message):
        REFUSED[message]()


@dataclasses.dataclass
class Line:
    slope: object
    offset: object
    unit: str = dataclasses.field(default="m", metadata={"static": True})

    def __post_init__(self):
        self.unit = self.unit.lower()


@dataclasses.dataclass(frozen=True, slots=True)
class Fit:
    line: Line
    pair: Pair


def test_dataclasses_and_named_tuples_go_into_and_out_of_jit(device, traces):
    @fl.jit
    def step(fit, rate):
        gradient = fl.grad(lambda fit: (fit.line.slope**2 * fit.pair.x).sum())(fit)
        line = Line(fit.line.slope - rate * gradient.line.slope, fit.line.offset, gradient.line.unit)
        return Fit(line, fit.pair), gradient, Pair(rate * 2, None)

    fit = Fit(Line(fnp.ones(2), fnp.zeros(1), "km"), Pair(fnp.ones(2), fnp.ones(3)))
    for rate in (0.25, 0.125, 0.0625, 0.03125):
        wanted = np.array(fit.line.slope) * (1 - 2 * rate)
        fit, gradient, pair = step(fit, rate)
        close(fit.line.slope, wanted)
        close(gradient.pair.y, np.zeros(3))
        assert (type(gradient), fit.line.unit, pair, type(pair.x)) == (Fit, "km", (rate * 2, None), float)
    assert len(traces) <= 2  # The first search of a class shows that all its fields are read.


def test_a_replay_sees_the_fields_that_only_a_transform_reads(device):
    class Unsearched(Line):
        pass

    constant = fl.jit(lambda line: fl.stop_gradient(line))
    for number, unit in enumerate("aaab"):
        got = constant(Unsearched(fnp.full(2, number), float(number), unit))
        assert (got.slope.sum(), got.offset, got.unit) == (2 * number, number, unit)


def test_an_attribute_that_is_no_field_is_refused():
    line = Line(1.0, 2.0)
    line.length = 3.0
    with pytest.raises(TypeError, match=r"Line\.length is no field"):
        fl.grad(lambda line: line.slope)(line)


def test_an_optimiser_trains_a_dataclass(device):
    line = Line(fnp.ones(2), fnp.ones(1))
    optim.SGD(line, 0.25).step(fl.grad(lambda line: (line.slope**2).sum())(line))
    close(line.slope, [0.5, 0.5])


def test_a_result_that_is_a_view_as_another_dtype_is_refused():
    with pytest.raises(fl.GradientError, match="reinterpreted bits"):
        fl.vjp(lambda x: (x * 2).view("f4"), fnp.ones(2))
