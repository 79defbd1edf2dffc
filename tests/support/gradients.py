"""Compare a body's first and second gradients with central differences and with JAX's. The body takes `xp`."""

import importlib.util

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import quiet
from support.libraries import noise


@pytest.fixture(scope="module")
def jax(need):
    need(importlib.util.find_spec("jax"), "JAX, which the extra `peers` installs")
    import jax

    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield jax
    jax.config.update("jax_enable_x64", before)


def _projection(arrays, seed):
    """A real number in which each part of each element has a weight of its own."""
    terms = [x * noise(x.shape, x.dtype, seed + place).conj() for place, x in enumerate(arrays)]
    return sum(term.real.sum() for term in terms)


def loss_of(body, xp):
    """It is not linear in the body's results, so that their gradients are differentiated too."""

    def loss(*arrays):
        results = body(xp, *arrays)
        total = _projection(results if isinstance(results, tuple) else [results], 10)
        return total + total * total / 8

    return loss


def _first(body, arrays):
    return fl.grad(loss_of(body, fnp), range(len(arrays)))(*map(fnp.array, arrays))


def _second(body, arrays):
    """The Hessian times the weights of a projection."""
    gradient = fl.grad(loss_of(body, fnp), places := range(len(arrays)))
    return fl.grad(lambda *given: _projection(gradient(*given), 20), places)(*map(fnp.array, arrays))


def _differences(function, arrays, step=1e-6):
    found = [np.zeros_like(array) for array in arrays]
    for number, gradient in enumerate(found):
        for place in np.ndindex(gradient.shape):
            for unit in (1, 1j)[: 1 + (gradient.dtype.kind == "c")]:
                for side in (1, -1):
                    moved = [array.copy() for array in arrays]
                    moved[number][place] += side * unit * step
                    gradient[place] += side * unit * function(*moved) / (2 * step)
    return found


def assert_close(got, wanted, tolerance):
    size = max(np.abs(array).max() for array in wanted)
    for ours, theirs in zip(got, wanted, strict=True):
        np.testing.assert_allclose(np.asarray(ours), theirs, 0, tolerance * size, equal_nan=False, strict=True)


def against_differences(body, *arrays, second=True, step=1e-5):
    with quiet():
        assert_close(_first(body, arrays), _differences(loss_of(body, np), arrays), 1e-6)
        if second:
            ways = [noise(x.shape, x.dtype, 20 + place) for place, x in enumerate(arrays)]
            ends = [_first(body, [x + t * way for x, way in zip(arrays, ways, strict=True)]) for t in (step, -step)]
            wanted = [(np.asarray(a) - np.asarray(b)) / (2 * step) for a, b in zip(*ends, strict=True)]
            assert_close(_second(body, arrays), wanted, 1e-5)


def against_jax(jax, body, *arrays, theirs=None, second=True):
    """JAX's gradient of a complex argument is the conjugate of ours."""
    places = tuple(range(len(arrays)))

    def first(*given):
        return [g.conj() for g in jax.grad(loss_of(theirs or body, jax.numpy), places)(*given)]

    def both(*given):
        return jax.jvp(first, given, tuple(noise(x.shape, x.dtype, 20 + place) for place, x in enumerate(given)))

    compiled = (
        jax.jit(both if second else lambda *given: [first(*given)])
        .lower(*arrays)
        .compile({"xla_backend_optimization_level": 0})
    )
    with quiet():
        for ours, wanted in zip((_first, _second), compiled(*arrays), strict=False):
            assert_close(ours(body, arrays), list(map(np.asarray, wanted)), 1e-10)
