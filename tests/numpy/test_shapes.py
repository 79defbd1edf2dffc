import numpy as np
import pytest

from support import matches_numpy, outcome, sample

VIEWS = [
    "a.T", "a.mT", "a.transpose(1, 0, 2)", "a.transpose((2, 0, 1))", "a.transpose()", "a.swapaxes(0, -1)",
    "xp.moveaxis(a, 0, -1)", "xp.rollaxis(a, 2)", "xp.flip(a)", "xp.flip(a, 1)", "xp.fliplr(a)", "xp.rot90(a)",
    "a[:1].squeeze()", "xp.expand_dims(a, (0, 2))", "a.reshape(6, -1)", "a.reshape((4, 6))", "a.T.reshape(-1)",
    "a[:, ::2].reshape(4, 2, 2)", "a[..., ::2].reshape(-1)", "a[:, 1:].reshape(2, 8)", "a.reshape(4, 6, order='F')",
    "a.T.reshape(-1, order='F')", "a.ravel()", "a.T.ravel()", "a.T.ravel('K')", "a[..., ::2].ravel()", "a.flatten()",
    "xp.split(a, 2, axis=2)[1]", "xp.array_split(a, 2, 1)[0]", "xp.atleast_3d(a[0])", "a.view()", "a.view('u4')",
    "a.view('i2')[..., ::2]", "a.view('i8')", "a.T.view('u4')", "xp.unstack(a)[1]", "xp.asarray(a)", "xp.array(a)",
    "xp.ascontiguousarray(a.T)", "xp.ascontiguousarray(a)", "a.astype('i4', copy=False)", "a.astype('i4')",
    "xp.einsum('ij->ji', a[0])", "xp.real(a)",
    "xp.array(a, copy=None, ndmin=5)", "xp.reshape(a, -1, copy=True)", "xp.trim_zeros(a[0, 0])",
]  # fmt: skip


@matches_numpy()
def test_a_write_goes_through_exactly_where_numpy_gives_a_view(xp):
    results = {}
    for text in VIEWS:
        a = xp.arange(24, dtype="i4").reshape(2, 3, 4) * 1
        view = eval(text, {"a": a, "xp": xp})
        before = view.copy()
        view += 100
        results[text] = before, a, view, xp.shares_memory(a, view)
    return results


@matches_numpy()
def test_read_only_and_repeating_views(xp):
    a = xp.arange(12.0).reshape(3, 4) + 1
    windows = xp.lib.stride_tricks.sliding_window_view(a, 2, axis=1)
    views = a.diagonal(1), xp.broadcast_to(a, (2, 3, 4)), windows, *xp.broadcast_arrays(a[0], a[:, :1])
    a *= 2
    return views, windows.sum(-1), [view.flags.writeable for view in views[:3]]


@matches_numpy()
def test_errors(xp):
    a = xp.zeros((2, 3))
    calls = [
        "a.reshape(4)", "a.reshape(-1, -1)", "a.reshape(2.0, 3)", "a.transpose(0, 0)",
        "a.transpose(0)", "a.swapaxes(0, 2)",
        "a.squeeze(0)", "xp.broadcast_to(a, 3)", "a.T.reshape(6, copy=False)", "xp.split(a, 2, 1)", "a.view('c16')",
        "xp.concatenate([a, a.T])", "xp.concatenate([a, a[0]])", "xp.concatenate([])", "xp.concatenate([a, a], 2)",
        "xp.stack([a, a.T])", "xp.concatenate([a[0, 0], a[0, 0]])", "xp.concatenate([a, a], dtype=int)",
        "xp.roll(a, 1, 2)", "xp.pad(a, -1)", "xp.pad(a, 1.5)", "xp.pad(a, [(1, 1)] * 3)",
        "len(a[0, 0, ...])", "bool(a)",
        "int(a)", "range(a)", "xp.zeros(-1)", "xp.zeros(2.5)", "xp.zeros(3, 'nonsense')", "xp.zeros(2**62)", "hash(a)",
        "xp.full(3, [1, 2])", "xp.array([[1], [1, 2]])", "a.astype(int, casting='safe')", "xp.linspace(0, 1, -1)",
    ]  # fmt: skip
    return {text: outcome(lambda: eval(text, {"a": a, "xp": xp})) for text in calls}


@matches_numpy()
def test_attributes(xp):
    a = xp.zeros((2, 3, 4), "f4")
    b = a[:, ::-2]
    facts = [(x.shape, x.strides, x.ndim, x.size, x.nbytes, x.itemsize, len(x), x.flags.owndata) for x in (a, b, a.T)]
    asked = (
        xp.shape(b),
        xp.ndim(b),
        xp.size(b, 1),
        xp.result_type(b, 1.0, "i8"),
        xp.isscalar(b.sum()),
        xp.iscomplexobj(b),
    )
    identity = b.base is a, b[0].base is a, a.base is None
    a.shape = (6, 4)
    return facts, asked, identity, a.shape


@pytest.mark.parametrize("count", [1, 3, 20])
@matches_numpy()
def test_joining(xp, count):
    parts = [xp.array(sample((40, 3, 50), "i2" if n % 2 else "f4", seed=n)) + 1 for n in range(count)]
    ragged = [part[:, : n % 4] for n, part in enumerate(parts)]
    joined = [xp.concatenate(parts, axis) for axis in (0, -1, None)], xp.concatenate(ragged, 1), xp.stack(parts, 2)
    lines = [part[0, 0] for part in parts]
    stacked = [f(x) for f in (xp.hstack, xp.vstack, xp.dstack, xp.column_stack, xp.array) for x in (parts, lines)]
    return joined, stacked, xp.concatenate(parts, 1)[::-3, 1:].sum(1), xp.append(lines[0], [1, 2])


@matches_numpy()
def test_roll(xp):
    a = xp.array(sample((70, 9, 8))) * 2
    cases = [(1, None), (-1, 0), (0, 1), (9, 1), (-31, 2), ((1, 2), (0, 2)), (3, (1, 1)), (np.int64(2), -1)]
    return [xp.roll(a, *case) for case in cases], xp.roll(a.T, 5)[::2] + 1, xp.roll(a, 2, 0).reshape(7, -1).max(0)


@pytest.mark.parametrize("mode", ["constant", "edge", "wrap", "reflect", "symmetric", "mean"])
@matches_numpy()
def test_pad(xp, mode):
    a = xp.array(sample((60, 70), "i4")) - 1
    return [xp.pad(a, width, mode) for width in (1, (0, 3), ((2, 0), (4, 1)), 65)], xp.pad(a, 2, mode)[2:-2, 1:]


@matches_numpy()
def test_pad_values_tile_and_repeat(xp):
    a = xp.array(sample((60, 70), "u1"))
    padded = [xp.pad(a, 2, constant_values=values) for values in (7, 2.5, (1, 2), ((1, 2), (3, 4)))]
    return (
        padded,
        xp.tile(a, 2),
        xp.tile(a[0], (3, 1, 2)),
        a.repeat(3),
        xp.repeat(a.T, 2, 0),
        xp.repeat(a[0, :2], [1, 2]),
    )
