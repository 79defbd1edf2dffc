"""Seeded calls of the functions that stand on the primitives, over shapes, dtypes, layouts and special values.

Each maker gives a call that takes the array module. `GENERATED_CALLS=200` makes more of each, with new seeds.
"""

import os

import numpy as np
import pytest

import fuseline.numpy as fnp

from support import DTYPES, assert_same, backend, outcome, pending, quiet

PLAIN = [dtype for dtype in DTYPES if dtype.kind != "V"]
SUMMABLE = [dtype for dtype in PLAIN if dtype != np.float16]  # Its sums are not exact.


class Draw:
    def __init__(self, seed, largest):
        self.rng, self.largest = np.random.default_rng(seed), largest
        self.integers = self.rng.integers

    def pick(self, *choices):
        return choices[self.integers(len(choices))]

    def mask(self, shape, share=0.5):
        return np.asarray(self.rng.random(shape) < share)

    def shape(self, axes=None):
        total = self.largest ** self.pick(self.rng.random(), self.rng.uniform(0.85, 1))
        return tuple(max(1, int(total**share)) for share in self.rng.dirichlet([0.6] * (axes or self.pick(1, 1, 2, 3))))

    def whole(self, shape, dtype):
        """Sums of these are exact in any order."""
        imaginary = 1j * self.integers(-4, 5, shape) if np.dtype(dtype).kind == "c" else 0
        return np.asarray(self.integers(-4, 5, shape) + imaginary).astype(dtype)

    def values(self, shape, dtype):
        if (dtype := np.dtype(dtype)).kind == "c":
            return np.stack([self.values(shape, dtype.char.lower()) for _ in range(2)], -1).view(dtype)[..., 0]
        if dtype.kind in "iu" and self.mask(()):
            return self.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        values = self.pick(self.whole(shape, dtype), (100 * self.rng.normal(size=shape)).astype(dtype))
        if dtype.kind == "f" and self.mask(()):
            special = self.mask(shape, 0.1)
            values[special] = self.rng.choice([np.nan, -np.nan, np.inf, -np.inf, -0.0, 0.0], special.sum())
        return values

    def placing(self):
        """A function that gives a module's array with these values, in one of several layouts."""
        layout, on_device = self.integers(5), self.mask(())

        def place(xp, host):
            a = pending(xp, host) if on_device else xp.array(host)
            return a if layout > 1 or not a.ndim else a.T.copy().T if layout else a[::-1].copy()[::-1]

        return place


def scans(draw):
    name = draw.pick("add", "add", "multiply", "maximum", "fmin", "logical_xor", "bitwise_or", "subtract")
    shape, dtype, put = draw.shape(), draw.pick(*SUMMABLE), draw.placing()
    a = (draw.values if dtype.kind in "iu" or name in ("maximum", "fmin") else draw.whole)(shape, dtype)
    if name == "multiply" and dtype.kind in "fc":
        a = np.where(a.real < 0, -1, 1).astype(dtype)
    axis, zero = draw.integers(len(shape)), np.False_  # Adding it hides the sign of a zero, which is unspecified.
    return lambda xp: getattr(xp, name).accumulate(put(xp, a), axis) + zero


def sorts(draw):
    shape, axis, put = draw.shape(), draw.pick(None, -1, 0), draw.placing()
    a, b = draw.values(shape, draw.pick(*PLAIN)), draw.values(shape, "int8")
    return draw.pick(
        lambda xp: xp.sort(put(xp, a), axis, kind="stable"),
        lambda xp: xp.sort(put(xp, a), axis) + np.False_,
        lambda xp: xp.argsort(put(xp, a), axis, stable=True),
        lambda xp: xp.lexsort((put(xp, a), put(xp, b)), axis or 0),
    )


def searches(draw):
    dtype, side, put = draw.pick(*PLAIN), draw.pick("left", "right"), draw.placing()
    table, values = np.sort(draw.values(draw.shape(1), dtype)), draw.values(draw.shape(), draw.pick(dtype, "f4", "i8"))
    return lambda xp: xp.searchsorted(put(xp, table), put(xp, values), side)


def masks(draw):
    shape, put, put_mask = draw.shape(), draw.placing(), draw.placing()
    a, chosen = draw.values(shape, draw.pick(*PLAIN)), draw.mask(shape, draw.pick(0, 0.001, 0.5, 0.99, 1))

    def call(xp):
        x, mask = put(xp, a), put_mask(xp, chosen)
        taken = x[mask]
        x[mask] = taken[::-1]
        return taken, x, xp.nonzero(mask), xp.argwhere(x)

    return call


def _key(draw, shape):
    """Some are wrong for the shape."""
    key, axis, count = [], 0, draw.integers(4)
    while draw.mask((), 0.85 if axis < len(shape) else 0.1):
        extent, covered = max(shape[axis], 1) if axis < len(shape) else 2, shape[axis : axis + draw.integers(3)]
        mask = draw.mask(tuple(n + draw.mask((), 0.03) for n in covered), 0.6)
        item, width = draw.pick(
            *[(mask if covered else draw.pick(True, False, np.True_, mask), len(covered))] * 3,
            (draw.pick(slice(None), slice(None, None, -1), slice(1, None)), 1),
            (int(draw.integers(-1, extent)), 1),
            (draw.integers(0, extent, draw.pick((1,), (count,), (2, 1), ())), 1),
            (None, 0),
            (..., draw.integers(2)),
        )
        key, axis = [*key, item], axis + width
    return key


def keys(draw):
    shape = tuple(draw.integers(not draw.mask((), 0.1), 5, draw.integers(5)))
    a, items, put, form = draw.whole(shape, "float32"), _key(draw, shape), draw.placing(), draw.integers(5)

    def call(xp):
        x = put(xp, a)
        key = tuple(pending(xp, item) if type(item) is np.ndarray and item.dtype == bool else item for item in items)
        got = outcome(lambda: x[key].copy())
        whole = getattr(got, "shape", ())
        part = [whole, None, whole[1:], whole[-1:], (1,) * len(whole)][form]
        value = 77 if part is None else xp.array(10 + np.arange(np.prod(part, dtype=int)).reshape(part))
        return got, outcome(lambda: x.__setitem__(key, value)), x

    return call


def scatters(draw):
    name = draw.pick("add", "add", "add", "subtract", "maximum", "minimum", "multiply", "bitwise_xor")
    shape, count = (min(draw.shape(1)[0], draw.pick(3, 100, 10**6)), *draw.pick((), (3,))), draw.shape(1)[0] // 3 + 1
    dtype, places, put = draw.pick(*SUMMABLE), draw.integers(-shape[0], shape[0], count), draw.placing()
    a, values = draw.whole(shape, dtype), draw.whole(draw.pick((count, *shape[1:]), ()), draw.pick(dtype, dtype, "f8"))
    if name == "multiply":
        values = np.where(values.real < 0, -1, 1).astype(values.dtype)
    elif values.ndim and values.dtype.kind == dtype.kind == "f" and draw.mask(()):
        values[draw.integers(count, size=3)], values[0] = draw.pick(np.nan, np.inf, -np.inf), np.inf

    def call(xp):
        getattr(xp, name).at(x := put(xp, a), put(xp, places), xp.array(values))
        return x + np.False_

    return call


def counts(draw):
    shape, put, least = draw.shape(1), draw.placing(), draw.pick(0, 77)
    places = draw.integers(0, draw.pick(1, 5, 120, 5000, 50_000), shape).astype(draw.pick("i8", "i4", "u2", "?"))
    weights = draw.pick(
        None, draw.whole(shape, "f4"), draw.integers(-(2**20), 2**20, shape) * 2.0 ** draw.pick(-900, 900)
    )
    return lambda xp: xp.bincount(put(xp, places), None if weights is None else put(xp, weights), least)


def ranges(draw):
    shape, name, put = draw.shape(), draw.pick("add", "maximum", "logical_and"), draw.placing()
    a, axis = draw.whole(shape, draw.pick(*SUMMABLE)), draw.integers(len(shape))
    starts = draw.pick(np.sort, np.asarray)(draw.integers(0, shape[axis], draw.pick(1, 3, 20)))
    return lambda xp: getattr(xp, name).reduceat(put(xp, a), put(xp, starts), axis)


def sets(draw):
    dtype, put, flags = draw.pick(*PLAIN), draw.placing(), draw.mask(3).tolist()
    a, b = draw.values(draw.shape(), dtype), draw.values(draw.pick((3,), draw.shape()), draw.pick(dtype, dtype, "i2"))
    a, b = (np.nan_to_num(x + np.False_) if dtype.kind == "c" else x + np.False_ for x in (a, b))
    rows = draw.whole((a.size // 3 + 1, 3), "int16")
    function = draw.pick(
        lambda xp, x, y: xp.unique(x, *flags),
        lambda xp, x, y: xp.unique(put(xp, rows), *flags, axis=0),
        lambda xp, x, y: tuple(xp.unique_all(x)),
        lambda xp, x, y: tuple(xp.unique_counts(x)),
        lambda xp, x, y: xp.isin(x, y, invert=flags[0]),
        lambda xp, x, y: xp.intersect1d(x, y, return_indices=flags[0]),
        lambda xp, x, y: xp.union1d(x, y),
        lambda xp, x, y: xp.setdiff1d(x, y),
        lambda xp, x, y: xp.setxor1d(x, y),
    )
    return lambda xp: function(xp, put(xp, a), put(xp, b))


def picks(draw):
    shape, dtype, put = (
        tuple(draw.integers(1, 7, draw.integers(1, 4))),
        draw.pick("f4", "i8", "?", "c8"),
        draw.placing(),
    )
    a, axis, mask, mode = draw.whole(shape, dtype), draw.pick(None, 0, -1), draw.mask(shape), draw.pick("raise", "wrap")
    n, values = a.size if axis is None else shape[axis], draw.pick(3, [1, 2], draw.whole(50, dtype), [])
    places = draw.integers(-n, n, draw.pick((), (1,), (4,), (2, 2))) + 9 * (mode != "raise")
    which = draw.pick(0, -1, n, n + 1, [0, 0, -1], slice(1, 3), slice(None, None, 2), [], draw.mask(n), [n, 0])
    repeats, along = draw.integers(0, 4, draw.pick(n, n, 1)), draw.integers(0, n, (3,) if axis is None else shape)
    choices, kept = draw.integers(0, draw.pick(3, 3, 4), shape), draw.mask(draw.integers(1, n + 1))
    new = draw.pick(5, [1, 2, 3], [[1], [2]], np.ones(shape[1:]))
    function = draw.pick(
        lambda xp, x: xp.compress(kept, x, axis),
        lambda xp, x: xp.extract(put(xp, mask), x),
        lambda xp, x: xp.place(x, put(xp, mask), values),
        lambda xp, x: xp.putmask(x, put(xp, mask), values),
        lambda xp, x: x.put(places, values, mode),
        lambda xp, x: x.take(places, axis, mode=mode),
        lambda xp, x: xp.take_along_axis(x, put(xp, along), axis),
        lambda xp, x: xp.put_along_axis(x, put(xp, along), 1, axis),
        lambda xp, x: xp.choose(choices, [x, 2, x[0]], mode=mode),
        lambda xp, x: xp.delete(x, which, axis),
        lambda xp, x: xp.insert(x, which, new, axis),
        lambda xp, x: xp.repeat(x, put(xp, repeats), axis),
        lambda xp, x: xp.digitize(x, [[-1, 0, 2.5], [3, 1, 1, -2], [1, 0, 1]][n % 3], axis is None),
    )

    def call(xp):
        x = put(xp, a)
        return outcome(lambda: function(xp, x)), x

    return call


MAKERS = {scans: 8, sorts: 8, searches: 4, masks: 4, keys: 60, scatters: 8, counts: 4, ranges: 4, sets: 9, picks: 40}


@pytest.mark.large
@pytest.mark.parametrize("make", MAKERS, ids=lambda make: make.__name__)
def test_generated_calls(device, threshold, make):
    more = int(os.environ.get("GENERATED_CALLS", "0"))
    first = int.from_bytes(os.urandom(4)) if more else 0
    for seed in range(first, first + (more or MAKERS[make])):
        with quiet():
            call = make(Draw(seed, 100_000 if backend().target.simt else 600_000))
        got, wanted = outcome(lambda call=call: call(fnp)), outcome(lambda call=call: call(np))
        assert (type(got) is str) == (type(wanted) is str), f"seed {seed}: {got} and {wanted}"
        assert_same(got, wanted, label=f"seed {seed}")
