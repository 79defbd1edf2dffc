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
from scipy import special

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
    examples = (
        [x.copy() if axis is None else x[n].copy() for axis, x in zip(axes, args, strict=True)] for n in range(count)
    )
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
    "masks": lambda xp, a, b: b.sum(where=a > 0.5),
    "writes": written,
    "scatters": scattered,
    "at": added_at,
    "by element": by_element,
    "sorts": lambda xp, a, b: xp.sort(a * b, 0) + xp.argsort(a, 1) + xp.median(b) + xp.partition(a, 1)[:, 1:2],
    "scans": lambda xp, a, b: xp.cumsum(a.T, 0).T + xp.cumprod(b).reshape(3, 4),
    "fourier": lambda xp, a, b: xp.fft.irfft(xp.fft.rfft(a) * b[:, :3]) + xp.fft.fft2(b).imag,
    "solve": lambda xp, a, b: xp.linalg.solve(spd(xp, a), b) + xp.linalg.solve(spd(xp, a), b[:, 0])[:, None],
    "factors": lambda xp, a, b: xp.linalg.cholesky(spd(xp, a)) * xp.linalg.det(spd(xp, b)) + xp.linalg.svdvals(a),
    "lstsq": lambda xp, a, b: xp.linalg.lstsq(spd(xp, a), b[:, 0])[0],
    "special": lambda xp, a, b: special.erf(a) * b,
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
@pytest.mark.parametrize("name", ["joins", "products", "stacks", "gathers", "writes", "scatters", "at", "solve"])
def test_examples_share_an_argument(device, name, axes):
    fl.configure(min_gpu_elements=fl.Config().min_gpu_elements)
    check(BODIES[name], axes)


@pytest.mark.large
@pytest.mark.parametrize("name", ["products", "gathers", "scatters", "at", "solve"])
def test_a_batch_is_replayed_and_nested(device, name, traces):
    def body(a, b):
        return BODIES[name](fnp, a, b)

    function = fl.jit(fl.vmap(fl.vmap(body, (0, None)), (None, 0)))
    for seed in (0, 2):
        a, b = values(2, 3, 4, seed=seed), values(3, 3, 4, seed=seed + 1)
        wanted = [[BODIES[name](np, x, y) for x in a] for y in b]
        close(function(fnp.array(a), fnp.array(b)), wanted)
    assert len(traces) == 1


@pytest.mark.large
@pytest.mark.parametrize(
    "name", ["elementwise", "joins", "products", "stacks", "gathers", "writes", "scatters", "sorts"]
)
def test_gradients_pass_through_a_batch_and_are_batched(device, name):
    def loss(a, b):
        return (BODIES[name](fnp, a, b) ** 2).sum() + fnp.cumsum(a * b).sum()

    a, b = fnp.array(values(3, 3, 4)), fnp.array(values(3, 4, seed=1))
    wanted = [np.stack(each) for each in zip(*[fl.grad(loss, (0, 1))(x, b) for x in a], strict=True)]
    for got, each in zip(fl.vmap(fl.grad(loss, (0, 1)), (0, None))(a, b), wanted, strict=True):
        close(got, each)
    of_a, of_b = fl.grad(lambda a, b: fl.vmap(loss, (0, None))(a, b).sum(), (0, 1))(a, b)
    close(of_a, wanted[0])
    close(of_b, wanted[1].sum(0))


@pytest.mark.parametrize("pick", [lambda x, n: x[n, 1], lambda x, n: x[::-1][n, n - 1], lambda x, n: x.T[2:][0, n]])
def test_the_gradient_of_one_element_fuses_with_its_readers(device, pick):
    batch, labels = values(6, 4, 4), np.array([0, 3, -1, 2, -3, 1])
    gradients = fl.jit(fl.vmap(fl.grad(lambda x, label: pick(x * x, label))))
    given, wanted = (fnp.array(batch), fnp.array(labels)), np.zeros((6, 16))
    for example, label in enumerate(labels):
        wanted[example, pick(np.arange(16).reshape(4, 4), label)] = 2 * pick(batch[example], label)
    close(gradients(*given), wanted.reshape(batch.shape))
    with counted() as grown:
        fl.evaluate(gradients(*given))
    assert grown["launches"] <= 4  # The others check the indices.


def test_the_number_of_launches_does_not_grow_with_the_batch(device):
    def function(x, table):
        return fnp.cumsum(fnp.sort(table[x.argmax(0)] * x[0])) + fnp.linalg.solve(spd(fnp, x), x[:, 0]).sum()

    found, table = [], fnp.array(values(3))
    for count in (2, 7):
        batch = fnp.array(values(count, 3, 4))
        with counted() as grown:
            fl.evaluate(fl.vmap(function, (0, None))(batch, table))
        found.append(grown["launches"])
    assert found[1] <= found[0] + 2


Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class State:
    position: object
    pair: object
    name: str = dataclasses.field(default="", metadata={"static": True})


def test_axes_follow_the_containers(device):
    a, b, c = values(3, 5), values(5, 2, seed=1), values(3, seed=2)

    def function(state, shared, *, scale):
        moved = state.position * state.pair.y + shared["c"]
        return {
            "state": State(moved, Pair(state.pair.x * scale, None), state.name),
            "shared": shared["c"] * 2,
            "one": 1.0,
        }

    in_axes, out_axes = (State(-1, Pair(0, None)), None), {"state": State(1, -2), "shared": None, "one": 0}
    got = fl.vmap(function, in_axes, out_axes)(State(a, Pair(b, 3), "first"), {"c": fnp.array(c)}, scale=np.arange(5))
    assert (type(got["state"].pair), got["state"].pair.y, got["state"].name) == (Pair, None, "first")
    close(got["state"].position, a * 3 + c[:, None])
    close(got["state"].pair.x, b * np.arange(5)[:, None])
    close(got["shared"], c * 2)
    close(got["one"], np.ones(5))


@pytest.mark.parametrize("count", [0, 1])
def test_a_batch_may_have_one_example_or_none(device, count):
    close(fl.vmap(lambda x: x.sum(0))(values(count, 3, 2)), values(count, 3, 2).sum(1))
    close(fl.vmap(lambda x: x.sum())(values(3, count)), values(3, count).sum(1))


def test_arguments_and_results_are_arrays_of_their_own(device):
    def function(x):
        x += 1
        return x, x

    given = fnp.zeros((3, 2))
    first, second = fl.vmap(function)(given)
    first += 1
    assert (given.sum(), first.sum(), second.sum()) == (0, 12, 6)


X = values(4, 3)
BAD_CALLS = {
    "4 along axis 0 of argument 0, of shape (4, 3); 3 along axis 1 of argument 1 at 'w', of shape (4, 3)": (
        (0, 1),
        0,
        (X, {"w": X}),
    ),
    "axis 2 of argument 0 at '1', but that has shape (4, 3)": (((0, 2),), 0, ((X, X),)),
    "axis 0 of argument 1, but that has shape ()": (0, 0, (X, 2.0)),
    "in_axes has 2 items, but the call has 1 arguments": ((0, 0), 0, (X,)),
    "argument 0 has the items ['b'], but vmap's in_axes has the items ['a'] there": (({"a": 0},), 0, ({"b": X},)),
    "no array to map over": (None, 0, (X,)),
    "must hold ints and None, and not 'rows'": ("rows", 0, (X,)),
    "argument 1, which vmap maps over, must be a number or an array of numbers, but is of type str": (0, 0, (X, "x")),
    "out_axes is 2 for vmap's result at '0', but that has shape (3,)": (0, 2, (X,)),
    "out_axes is None for vmap's result at '0', but that differs between examples": (0, None, (X,)),
    "the result has the items [0], but vmap's out_axes has the items [0, 1] there": (0, (0, 0), (X,)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_axes_that_do_not_match_are_named(message):
    in_axes, out_axes, args = BAD_CALLS[message]
    with pytest.raises(fl.FuselineError, match=re.escape(message)):
        fl.vmap(lambda *args: args, in_axes, out_axes)(*args)


def looping(xp, a, b):
    while a.sum() > 1:
        a = a * 0.9
    return a


def through_a_view(xp, a, b):
    row = b[a[:, 0].argmax()]
    row[:] = 0
    return b


def lent(xp, a, b):
    np.asarray(a)[0] = 5
    return a * b


READERS = {
    "branch": lambda xp, a, b: a if a[0, 0] > 0.5 else b,
    "float": lambda xp, a, b: b * float(a.max()),
    "slice": lambda xp, a, b: b[: a[0].argmax()].sum(),
    "mask": lambda xp, a, b: b[a > 0.5].sum() + len(xp.unique(a.round(1))),
    "fallback": lambda xp, a, b: xp.unwrap(a * 9) + xp.roots(a[0]).sum().real,
    "loop": looping,
    "view": through_a_view,
    "lent": lent,
    "exported": lambda xp, a, b: b * np.from_dlpack(a, device="cpu").sum(),
}


@pytest.mark.large
@pytest.mark.parametrize("name", READERS)
def test_examples_whose_values_are_read_take_turns(device, threshold, name):
    with in_turn(r"it reads a value that differs between examples at test_vmap.py:\d+"):
        check(READERS[name])


def test_examples_that_take_turns_are_differentiated_and_nested(device):
    def function(x):
        return (x**2).sum() if x[0] > 0.5 else x.sum()

    x = values(2, 4, 3)
    wanted = np.where(x[..., :1] > 0.5, 2 * x, 1)
    with in_turn("it reads"):
        close(fl.vmap(fl.vmap(fl.grad(function)))(x), wanted)
    with in_turn("it reads"):
        close(fl.grad(lambda x: fl.vmap(function)(x).sum())(x[0]), wanted[0])


def test_results_that_cannot_be_stacked_are_refused(device):
    with in_turn("it reads"), pytest.raises(ValueError, match=r"shape \(1,\) for example 0 and \(2,\) for example 1"):
        fl.vmap(lambda x: x[x > 0])(fnp.array([[1, 0], [1, 1]]))
    with in_turn("it reads"), pytest.raises(ValueError, match=r"out_axes is None .* differs between examples"):
        fl.evaluate(fl.vmap(lambda x: float(x), 0, None)(fnp.arange(3.0)))


@pytest.mark.parametrize("wrap", [lambda function: function, fl.jit], ids=["plain", "jit"])
def test_writes_to_an_array_from_outside_happen_for_each_example(device, threshold, wrap):
    total, calls = fnp.zeros(3), fnp.zeros(1)

    def accumulate(x):
        total[...] += x
        return total

    def count(x):
        calls[0] += 1
        return x * calls

    for function, wanted in (accumulate, X.cumsum(0)), (count, X * np.arange(1, 5)[:, None]):
        with in_turn("it (writes to|changes) (total|calls)"):
            close(wrap(fl.vmap(function))(fnp.array(X)), wanted)
    close(total, X.sum(0))


def test_changes_to_python_objects_happen_for_each_example(device):
    seen, state = [], {"last": fnp.zeros(3), "count": 0}

    def replace(x):
        state["last"] = state["last"] + x
        return state["last"]

    def count(x):
        state["count"] += 1
        return x * state["count"]

    for function in (lambda x: seen.append(x) or x, replace, count):
        with in_turn("it changes"):
            fl.vmap(function)(X)
    close(np.stack(seen), X)
    close(state["last"], X.sum(0))
    assert state["count"] == 4


def test_lending_a_shared_array_is_no_write():
    matrix = fnp.array(values(3, 3))
    close(
        fl.vmap(lambda x: x @ fnp.linalg.matrix_power(matrix, 2) * np.asarray(matrix)[0])(X),
        X @ values(3, 3) @ values(3, 3) * values(3),
    )


@pytest.mark.parametrize("make", [fnp.random.default_rng, np.random.default_rng, random.Random])
def test_each_example_draws_numbers_of_its_own(device, make):
    generator, twin = make(0), make(0)
    with in_turn("it (draws random numbers|uses)"):
        got = fl.vmap(lambda x: x + generator.random())(X)
    close(got, [x + twin.random() for x in X])


def test_dropout_draws_a_mask_for_each_example(device):
    layer, twin = nn.Dropout(), nn.Dropout()
    twin.load_state_dict(layer.state_dict())
    with in_turn("it writes to .*random_state"):
        close(fl.vmap(layer)(fnp.ones((3, 16))), [twin(fnp.ones(16)) for _ in range(3)])


def test_a_changed_setting_holds_for_each_example(device):
    def function(x):
        with fl.settings(fusion=False):
            return x * 2

    with in_turn("it changes a setting"):
        close(fl.vmap(function)(X), X * 2)


@pytest.mark.parametrize("wrap", [lambda function: function, fl.jit], ids=["plain", "jit"])
def test_every_example_is_checked(device, wrap):
    table, good, bad = fnp.arange(4.0), fnp.array([0, -4, 3]), fnp.array([0, 1, 4])

    def scatter(index):
        out = fnp.zeros(4)
        out[index] = 1
        return out

    checked = {
        r"index 4 is out of bounds for axis 0 with size 4, at test_vmap.py:\d+": lambda index: table[index],
        "index 4 is out of bounds": scatter,
        "no class from 0 to 3": lambda index: nn.cross_entropy(table, abs(index) % 5 + (index < 0) * -1),
        "Singular matrix": lambda index: fnp.linalg.inv(fnp.eye(2) * (index - 4)),
    }
    for message, function in checked.items():
        function = wrap(fl.vmap(function))
        assert np.isfinite(np.asarray(function(good))).all()
        with pytest.raises((IndexError, np.linalg.LinAlgError), match=message):
            np.asarray(function(bad))


def test_a_number_that_an_integer_cannot_hold_is_refused_in_any_example(device):
    def function(x):
        out = fnp.zeros(1, np.int8)
        out[0] = x.sum()
        return out

    with pytest.raises(OverflowError):
        np.asarray(fl.vmap(function)(fnp.array([[1], [-300], [2]])))


def test_a_function_that_catches_an_error_catches_it_for_each_example(device):
    table = fnp.arange(4.0)

    def look_up(index):
        try:
            return table[index]
        except IndexError:
            return -1.0

    def invert(index):
        try:
            return fnp.linalg.inv(fnp.eye(1) * (index - 9))[0, 0]
        except np.linalg.LinAlgError:
            return -1.0

    for function, wanted in (look_up, [1.0, -1]), (invert, [-1 / 8, -1]):
        with in_turn("it could catch an error"):
            close(fl.vmap(function)(fnp.array([1, 9])), wanted)


def test_a_floating_point_error_that_is_asked_for_is_raised_for_any_example(device):
    x = fnp.array([1.0, 0.0])
    with np.errstate(divide="raise"):
        close(fl.vmap(fl.grad(fnp.log))(x), [1, np.inf])  # A gradient is exempt.
        with in_turn("it reads"), pytest.raises(FloatingPointError):
            fl.vmap(fnp.log)(x)


@fl.kernel
def reverse(source, target):
    place = fl.lang.global_id()
    target[len(source) - 1 - place] += source[place]


def test_a_kernel_is_launched_for_each_example(device):
    def function(x):
        out = fnp.ones(3)
        reverse.launch(3, x * 2, out)
        return out

    close(fl.vmap(function)(x := values(20, 3)), x[:, ::-1] * 2 + 1)


def test_a_gradient_through_a_batch_is_refused_at_the_line_of_the_launch(device):
    def function(x):
        reverse.launch(3, x, out := fnp.ones(3))
        return out

    line = function.__code__.co_firstlineno + 1
    with pytest.raises(fl.GradientError, match=f"reverse at test_vmap.py:{line} has no gradient"):
        fl.grad(lambda x: fl.vmap(function)(x).sum())(X)


@fl.kernel
def look_up(table, index, out):
    out[0] = table[index[0]]


def test_a_kernel_checks_the_indices_of_each_example(device):
    def function(index):
        look_up.launch(1, fnp.arange(3.0), index, out := fnp.zeros(1))
        return out

    fl.configure(debug=True)
    with pytest.raises(IndexError, match="look_up"):
        np.asarray(fl.vmap(fl.vmap(function))(fnp.array([[[0], [1]], [[2], [5]]])))


def test_examples_that_are_handed_to_another_thread_take_turns(device):
    with ThreadPoolExecutor(1) as pool, in_turn("it uses"):
        close(fl.vmap(lambda x: pool.submit(fnp.sin, x).result())(X), np.sin(X))


@fl.custom_gradient(lambda g, y, x, w, k: (g * w * k, g * x * 10, None))
def scaled(x, w, k):
    return x * w


def test_a_custom_gradient_serves_a_batch(device):
    w = fnp.array(values(3, seed=1))
    of_x, of_w = fl.grad(lambda x, w: fl.vmap(lambda x: scaled(x, w, 3))(x).sum(), (0, 1))(X, w)
    close(of_x, np.broadcast_to(3 * w, X.shape))
    close(of_w, 10 * X.sum(0))
    close(fl.vmap(fl.grad(lambda w, x: scaled(x, w, 3).sum()), (None, 0))(w, X), 10 * X)


def test_an_example_that_a_gradient_function_holds_is_refused(device):
    def function(x):
        slope = fl.stop_gradient(x * 2)
        return fl.custom_gradient(lambda g, y, x: g * slope)(lambda x: x * x)(x)

    with pytest.raises(fl.LostValueError, match=r"made inside the vmap at test_vmap.py:\d+"):
        fl.grad(lambda x: fl.vmap(function)(x).sum())(X)


class Network(nn.Module):
    def __init__(self):
        self.embed, self.norm = nn.Embedding(5, 4, dtype=float), nn.LayerNorm(4, dtype=float)
        self.attend, self.convolve = nn.MultiheadAttention(4, 2, dtype=float), nn.Conv2d(1, 2, 2, dtype=float)
        self.head = fl.vmap(nn.Linear(2, 3, dtype=float))

    def forward(self, tokens):
        x = self.attend(self.norm(self.embed(tokens[None])), causal=True)
        return self.head(nn.MaxPool2d(2)(nn.gelu(self.convolve(x[None]))).reshape(-1, 2))[0]


@pytest.mark.large
def test_each_example_gets_its_gradient_of_a_model(device, traces):
    def loss(model, tokens, label):
        return nn.cross_entropy(model(tokens), label)

    model, generator = pickle.loads(pickle.dumps(copy.deepcopy(Network()))), np.random.default_rng(0)
    function = fl.jit(fl.vmap(fl.grad(loss), (None, 0, 0)))
    for _ in range(2):
        tokens, labels = fnp.array(generator.integers(0, 5, (3, 5))), fnp.array(generator.integers(0, 3, 3))
        got, wanted = (
            function(model, tokens, labels),
            [fl.grad(loss)(model, *pair) for pair in zip(tokens, labels, strict=True)],
        )
        assert "head.weight" in got
        for name in model.parameters():
            close(got[name], [each[name] for each in wanted])
    assert len(traces) == 1


@pytest.mark.large
def test_a_long_loop_may_be_inside_a_batch_or_have_one_in_its_body(device):
    def step(x, w):
        return x + 0.1 * fnp.sin(x * w).sum()

    def simulate(w, x, step=step):
        for _ in range(30):
            x = step(x, w)
        return x.sum()

    x, w = fnp.array(X), fnp.array(values(3, seed=1))
    each = fl.vmap(fl.grad(simulate), (None, 0))(w, x)
    close(each[2], fl.grad(simulate)(w, x[2]))
    close(fl.grad(lambda w: fl.vmap(simulate, (None, 0))(w, x).sum())(w), each.sum(0))
    with counted() as grown:
        close(fl.grad(simulate)(w, x, fl.checkpoint(fl.vmap(step, (0, None)))), each.sum(0))
    assert grown["loop_entries"]


@pytest.mark.large
def test_threads_map_over_batches_with_one_model(device):
    model = nn.Linear(3, 2, dtype=float)
    function = fl.vmap(fl.grad(lambda model, x: model(x).sum()), (None, 0))
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda scale: np.array(function(model, X * scale)["weight"]), range(12))
        for scale, got in enumerate(found):
            close(got, np.stack([X, X], 1) * scale)


def test_a_replay_sees_new_numbers_axes_and_slices(device):
    data = fnp.array(values(12, 3, 3))
    step = fl.jit(lambda function, start, scale: function(data[start : start + 3], scale))
    for start in range(8):
        axis = int(start == 7)
        function = fl.vmap(lambda x, scale: x[0] * scale, (axis, None))
        close(
            step(function, start, start / 2),
            np.moveaxis(values(12, 3, 3)[start : start + 3], axis, 0)[:, 0] * start / 2,
        )
