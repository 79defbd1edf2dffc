"""Vectorized functions against the same Python, run on each element."""

import math
import pickle

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.kernels import elements

from support import assert_same, counted, sample


def elementwise(function, *hosts):
    return np.array([function(*scalars) for scalars in np.broadcast(*hosts)]).reshape(np.broadcast(*hosts).shape)


def collatz(n):
    """It never ends for 0, which is what a lane beyond the array holds."""
    steps = 0
    while n != 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


@pytest.mark.every_platform
def test_a_loop_runs_only_on_the_programs_own_elements(device):
    def program(library, steps, n):
        return library.concatenate([n, steps(n + 1)]), steps(n[:77].reshape(7, 11)).sum(1), steps(n).max()

    n = np.arange(1, 302, dtype="i4")
    assert_same(program(xp, fl.vectorize(collatz), xp.array(n)), program(np, lambda x: elementwise(collatz, x), n))


def piecewise(x, edge):
    if x < -edge:
        return -x
    elif x > edge and not x > 3:
        y = x * x
    else:
        y = max(x, 0.5)
    return y / 3 if y else 0


@pytest.mark.every_platform
@pytest.mark.parametrize(
    "function", [piecewise, lambda x, edge: collatz(int(abs(x)) + 1) * edge], ids=["branches", "loop"]
)
def test_it_broadcasts_and_fuses_with_its_neighbours(device, function):
    x, edge = sample((50, 1)), sample(60, seed=1)
    result = (fl.vectorize(function)(xp.array(x) + 1, edge) * 2).max(1)
    assert len(fl.explain(result).kernels) == 1
    assert_same(result + 0, (elementwise(function, x + 1, edge).astype("f4") * 2).max(1) + 0)


def smallest(*values):
    best = math.inf
    for value in values:
        if value < best:
            best = value
    return float(best)


TABLE = tuple(range(0, 7000, 7))
CASES = {
    "python's division": (lambda a, b: (a // 3, a % -3, -a // (b or 5), a / (b or 5), divmod(a, 4)[1]), "i8"),
    "numpy's wrap-around": (lambda a, b: (a * b * 100, a << 7, -a, a < -1000, a * 2.5), "i1"),
    "unsigned": (lambda a, b: (a - b, a > -1, ~a, a == 2**64 - 1, a // 3), "u8"),
    "weak scalars": (lambda a, b: (a * 0.1, a * np.float64(0.1), float(a) * 0.1, math.sqrt(abs(a)) * b, a**2), "f4"),
    "halves": (lambda a, b: (a * 0.1 + b, np.float32(a) / 3), "f2"),
    "bools": (lambda a, b: (a + b, a & b, int(a) + b, not a, a != b, -int(a)), "?"),
    "conversions": (lambda a, b: (int(a / 3), round(a / 2), math.floor(a / 3), bool(a), np.int8(a), a and b), "f8"),
    "tuples": (
        lambda a, b: ((3, 5, 8)[a % 3], a in (1, -2), 0 <= a < b, min((a, b, np.int32(2))), np.where(a, b, 0.5)),
        "i4",
    ),
    "guarded division": (
        lambda a, b: (100 // int(b) if int(b) > 0 else 0, int(a) >= 0 and int(b) > 0 and int(a) % int(b) == 0),
        "i8",
    ),
    "mixed extremes": (
        lambda a, b: (
            int(max(a, int(b) + 300)),
            int(min(a, int(b) - 300)),
            np.clip(a, -1, 300),
            np.clip(a, 2, None),
            float(max(a, np.float32(2.5))),
        ),
        "u1",
    ),
    "wrapped sums": (
        lambda a, b: (((int(a) & (2**63 - 1)) + 7 * 2**60) % 8, (a, b) == (1, 2), np.iinfo(a.dtype).max - abs(a)),
        "i8",
    ),
    "tables": (lambda a, b: (TABLE[int(a) * 100], int(a) * 77 in TABLE, smallest(a, b), smallest()), "i4"),
    "complex": (lambda a, b: (a * b + 1j, a.real - b.imag, a.conjugate(), a**2, a == b, complex(a.imag, 2)), "c8"),
}


@pytest.mark.parametrize("name", CASES)
def test_arithmetic_is_pythons_and_numpys(device, name):
    function, dtype = CASES[name]
    a, b = sample(100, dtype), sample(100, dtype, seed=1)
    wanted = [np.array(column) for column in zip(*map(function, a, b), strict=True)]
    got = fl.vectorize(function)(xp.array(a), xp.array(b))
    assert_same([x + x.dtype.type(0) for x in got], [x + x.dtype.type(0) for x in wanted])


def test_math_functions(device):
    def function(x):
        return math.log(x, 3), math.atan2(x, 2) + math.pi, math.erf(x), np.tanh(x), xp.exp(x), x**1.5, math.isnan(x)

    x = np.linspace(0.1, 3, 50)
    with fl.settings(min_gpu_elements=100):
        wanted = [np.array(column) for column in zip(*map(function, x), strict=True)]
    assert_same(fl.vectorize(function)(x), wanted, ulp=6)


def test_scalars_are_arguments_and_keywords_and_lists_work(device):
    @fl.vectorize
    def affine(x, slope, offset=1):
        return x * slope + offset

    assert_same(affine([1, 2], offset=0.5, slope=3), np.array([3.5, 6.5]))
    assert_same([affine(2, 3), affine(xp.ones(3).sum(), 2)], [np.int64(7), np.float64(7)])
    step, x = fl.jit(lambda x, slope: affine(x, slope)), sample(30)
    for turn in range(4):
        with counted() as grown:
            assert_same(step(xp.array(x), turn / 7), x * (turn / 7) + 1)
        assert turn == 0 or not grown["compiles"]
    assert_same(affine(xp.zeros((0, 3), "f4"), 2), np.zeros((0, 3), "f4"))
    with pytest.raises(ValueError, match="broadcast"):
        affine(xp.ones(2), xp.ones(3))
    with pytest.raises(TypeError, match="slope"):
        affine(x)


def test_what_changes_inside_an_outer_value_is_seen_and_a_method_is_lowered_once(monkeypatch):
    table, lowerings, lower = ([1, 2], [3, 4]), [], elements.Lowering.run

    class Scale:
        def by(self, x, *, times=1):
            return x * table[0][0] * times

    scale = Scale()
    monkeypatch.setattr(elements.Lowering, "run", lambda *args: lowerings.append(1) or lower(*args))
    function = fl.vectorize(lambda x: scale.by(x))
    found = [function([1]).item() for _ in range(2)]
    table[0][0] = 7
    found.append(function([1]).item())
    Scale.by.__kwdefaults__["times"] = 2
    assert [*found, function([1]).item()] == [1, 1, 7, 14] and len(lowerings) == 3


def test_it_can_be_pickled():
    assert_same(pickle.loads(pickle.dumps(fl.vectorize(doubled)))([2]), np.array([4]))


def doubled(x):
    return 2 * x
