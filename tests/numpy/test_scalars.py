"""Where NumPy gives a scalar, the lazy value must behave as one."""

import copy
import math
import numbers
import pickle

import numpy as np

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
    as_array, reshaped = xp.array(kept), kept.reshape(1)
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
