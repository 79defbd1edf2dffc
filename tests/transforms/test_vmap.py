"""`vmap` against a loop over the examples under NumPy."""

import collections
import copy
import dataclasses
import pickle
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import nn

from support import counted

# A test that expects the examples to take turns says so.
pytestmark = pytest.mark.filterwarnings("error::fuseline.VmapWarning", "error::fuseline.JitWarning")


def values(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.2, 0.9, shape)


def close(got, wanted, rtol=1e-9):
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_allclose(got, wanted, rtol=rtol, atol=rtol / 100)


def looped(function, axes, *args):
    count = next(len(x) for axis, x in zip(axes, args, strict=True) if axis == 0)
    examples = ([x.copy() if axis is None else x[n].copy() for axis, x in zip(axes, args, strict=True)] for n in range(count))
    return np.stack([np.asarray(function(*example)) for example in examples])


def check(body, axes=(0, 0), wrap=lambda function: function):
    arrays = [values(*[5] * (axis == 0), 3, 4, seed=seed) for seed, axis in enumerate(axes)]
    got = wrap(fl.vmap(lambda a, b: body(fnp, a, b), axes))(*map(fnp.array, arrays))
    close(got, looped(lambda a, b: body(np, a, b), axes, *arrays))


def in_turn(why):
    return pytest.warns(fl.VmapWarning, match=f"one by one, because {why}")


def written(xp, a, b):
    out = xp.zeros((3, 4))
    out[1:, ::2] = a[:2, 1::2]
    before = out * b
    out += b
    out[0, 0] = 7
    return out + before


def scattered(xp, a, b):
    out, rows = xp.ones((3, 4)), xp.argmax(a, 0) % 3
    out[rows] = b[[0, 1, 2, 0]]
    out[b > 0.6] = -1
    out[xp.argmin(a[:, 0])] = b[0]
    return out


def added_at(xp, a, b):
    out = xp.ones(4)
    xp.add.at(out, xp.argmax(a, 1), b[:, 0])
    xp.maximum.at(out, xp.argmin(a, 1), 3 * b[:, 1])
    return out


def by_element(xp, a, b):
    out = xp.zeros(4)
    for i in range(20):
        out[i % 4] = out[(i + 1) % 4] * a[i % 3, 0] + a.ravel()[i % 12] * b[1, i % 4]
    first, second, *_ = out
    return xp.array([[first, 1.0], [second, b[0, 0]]])


def spd(xp, a):
    return a @ a.T + xp.eye(3)


BODIES = {
    "elementwise": lambda xp, a, b: xp.where(a > b, xp.sin(a.T).T * 2, b[::-1, :1]),
    "reductions": lambda xp, a, b: a.sum(0) * b.T.max(1) + (a * b).std() + xp.argmax(a - b) + a[0, 0].sum(),
    "joins": lambda xp, a, b: xp.pad(xp.concatenate([a, xp.roll(b, 1, 1), xp.stack([*a, *b, *a])]), 1),
    "products": lambda xp, a, b: a @ b.T + xp.outer(a @ b[0], a[0] @ b.T) + a[:, :1] @ b[:1, :3] + a[0] @ b[1],
    "stacks": lambda xp, a, b: a.reshape(3, 2, 2) @ b.reshape(3, 2, 2) + xp.einsum("ij,ik->", a, b),
    "gathers": lambda xp, a, b: b[xp.argmax(a, 0)] + xp.take(b, a[0].argmin(), 1)[0] + b[1, a[1].argmax()],
    "masks": lambda xp, a, b: b[a > 0.5].sum(),
    "writes": written,
    "scatters": scattered,
    "at": added_at,
    "by element": by_element,
    "sorts": lambda xp, a, b: xp.sort(a * b, 0) + xp.argsort(a, 1) + xp.median(b) + xp.partition(a, 1)[:, 1:2],
    "scans": lambda xp, a, b: xp.cumsum(a.T, 0).T + xp.cumprod(b).reshape(3, 4),
    "fourier": lambda xp, a, b: xp.fft.irfft(xp.fft.rfft(a) * b[:, :3]) + xp.fft.fft2(b).imag,
    "solve": lambda xp, a, b: xp.linalg.solve(spd(xp, a), b) + xp.linalg.solve(spd(xp, a), b[:, 0])[:, None],
    "factors": lambda xp, a, b: xp.linalg.cholesky(spd(xp, a)) * xp.linalg.det(spd(xp, b)) + xp.linalg.svdvals(a),
    "lstsq": lambda xp, a, b: xp.linalg.lstsq(a.T, b[0])[0],
    "search": lambda xp, a, b: xp.searchsorted(xp.sort(a[0]), b),
    "bits": lambda xp, a, b: (a + 1j * b).view(np.float64) + a.view(np.uint8)[0, 6],
    "constant": lambda xp, a, b: xp.arange(3.0),
    "argument": lambda xp, a, b: xp.broadcast_to(a[1], (2, 4)),
}


@pytest.mark.parametrize("name", BODIES)
def test_each_kind_of_operation_takes_the_whole_batch(device, name):
    check(BODIES[name])


@pytest.mark.large
@pytest.mark.parametrize("axes", [(0, None), (None, 0)])
@pytest.mark.parametrize("name", BODIES)
def test_examples_share_an_argument(device, name, axes):
    fl.configure(min_gpu_elements=fl.Config().min_gpu_elements)
    check(BODIES[name], axes)
