"""Where NumPy gives a scalar, the lazy value must behave as one."""

import copy
import math
import numbers
import pickle

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import matches_numpy, outcome, pending


@matches_numpy()
def test_a_float_scalar(xp):
    s = pending(xp, np.array([1.25, 2.5])).sum()
    texts = repr(s), str(s), f"{s:.1f}", "%.3f" % s, f"{s}"  # noqa: UP031
    numbers_ = (
        float(s),
        int(s),
        complex(s),
        bool(s),
        round(s),
        round(s, 1),
        math.floor(s),
        math.ceil(s),
        math.sqrt(s),
        s.item(),
    )
    kinds = [
        isinstance(s, kind) for kind in (float, np.floating, np.generic, numbers.Real, int, xp.ndarray, np.ndarray)
    ]
    copies = (
        copy.copy(s),
        copy.deepcopy(s),
        pickle.loads(pickle.dumps(s)),
        s.astype("f4"),
        s.T,
        s.real,
        s.imag,
        np.float32(s),
    )
    refused = [outcome(f) for f in (lambda: len(s), lambda: iter(s), lambda: [0][s], lambda: s[0])]
    return (
        texts,
        numbers_,
        kinds,
        copies,
        refused,
        {3.75: "found"}[s],
        s.is_integer(),
        max(s, 1),
        xp.array([s, s]),
        s[None],
    )


@matches_numpy()
def test_an_integer_scalar(xp):
    n = pending(xp, np.array([1, 2], "i4")).max()
    table = xp.arange(12).reshape(3, 4)
    table[n][:2] = -1
    return list(range(n)), "abc"[n], [0] * n, n * [0], table, table[:n], xp.zeros(n), xp.arange(n), n // 2, repr(n > 1)


@matches_numpy()
def test_scalars_are_snapshots_and_never_change(xp):
    a = pending(xp, np.arange(4.0))
    first = kept = a[0]
    a[0] = 9
    first += 1
    as_array, reshaped = xp.asarray(kept), kept.reshape(1)
    as_array += 5
    reshaped += 7
    return first, kept, as_array, reshaped, a


@matches_numpy()
def test_iteration_sees_writes_made_by_the_loop(xp):
    a, seen = pending(xp, np.arange(5)), []
    for place, value in enumerate(a):
        seen.append(value)
        a[(place + 1) % 5] += value
    grid = xp.zeros((3, 2))
    for number, row in enumerate(grid):
        row += number
    grid.flat[1] = 7
    return seen, grid, list(grid.flat), 7 in grid, grid.tolist(), repr(grid), str(a)


def test_on_the_cpu_a_scalar_is_numpys_own():
    fl.configure(device="cpu")
    for size in (100, 300_000):
        a, square = fnp.arange(float(size)) + 1, fnp.eye(300) * 2
        scalars = [a.sum(), fnp.mean(a), (a * 2)[3], a @ a, fnp.add.reduce(a), a[a > 9].std(), fnp.median(a + 1)]
        scalars += [fnp.linalg.norm(a + 1), *fnp.linalg.slogdet(square), (a + 1).flat[1], np.max(a + 1)]
        assert {type(scalar) for scalar in scalars} == {np.float64} and type((a + 1).argmax()) is np.intp


@pytest.mark.parametrize("dtype", ["?", "i4", "f4", "f8", "c8"])
def test_a_lazy_scalar_has_a_scalars_attributes_and_no_others(device, one_graph, dtype):
    ours, theirs = fnp.ones(9, dtype).copy()[0], np.ones(9, dtype)[0]
    special = ["__len__", "__iter__", "__setitem__", "__index__", "__round__", "__matmul__", "__iadd__", "__hash__"]
    names = {name for name in (*dir(ours), *dir(theirs), *dir(np.ndarray)) if name[0] != "_"} | {*special}
    assert type(ours) is not type(theirs) and not np.iterable(ours)
    assert {name for name in names if hasattr(ours, name)} == {name for name in names if hasattr(theirs, name)}
    assert np.dtype(type(ours)) == dtype and type(type(ours)(1)) is type(theirs)
    assert fnp.array([ours, "label"]).tolist() == np.array([theirs, "label"]).tolist()
    assert ours.astype(str) == theirs.astype(str)
