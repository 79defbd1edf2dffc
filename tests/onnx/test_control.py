import numpy as np
import pytest

import fuseline as fl

from support import assert_same, sample
from support.onnx_models import assert_as_runtime, count_runs, loaded, proto

BRANCHES = """y = If <then_branch = a () => (float[n] t) { t = Add(x, x) },
                      else_branch = b () => (float[n] t) { t = Mul(x, x) }> (c)"""
BY_SHAPE = f"""g (float[n] x) => (float[n] y) <int64 three = {{3}}> {{
    s = Shape(x) c = GreaterOrEqual(s, three) {BRANCHES} }}"""
BY_DATA = f"""g (float[n] x) => (float[n] y) <float zero = {{0}}> {{
    m = ReduceMean <keepdims = 0> (x) c = GreaterOrEqual(m, zero) {BRANCHES} }}"""
DOUBLING = """g (int64 count, bool go, float[2] x) => (float[2] y, float[k, 2] all, int64[k] steps) {
    y, all, steps = Loop <body = b (int64 i, bool c, float[2] v) => (bool more, float[2] w, float[2] seen, int64 at) {
        limit = Constant <value_float = 20.0> ()
        w = Add(v, x) m = ReduceMean <keepdims = 0> (w) more = GreaterOrEqual(limit, m)
        seen = Identity(v) at = Identity(i) }> (INPUTS, x) }"""
SUMS = """g (float[2] s, float[?, ?] a, float[?, ?] b) => (float[2] t, float[?, ?] sums, float[?, ?] products) {
    t, sums, products = Scan <num_scan_inputs = 2, OPTIONS body = b (float[2] v, float[2] p, float[2] q)
        => (float[2] w, float[2] seen, float[2] r) { r = Mul(p, q) w = Add(v, r) seen = Identity(w) }> (s, a, b) }"""


@pytest.fixture(autouse=True)
def no_fallback():
    fl.configure(host_fallback="raise")


def test_a_condition_on_shapes_replays(device, monkeypatch):
    model, runs = loaded(BY_SHAPE), count_runs(monkeypatch)
    for seed in range(3):
        for x in (sample(2, seed=seed), sample(4, seed=seed)):
            assert_same(model(x), x + x if len(x) > 2 else x * x)
    assert len(runs) == 2


@pytest.mark.filterwarnings("ignore::fuseline.JitWarning")
@pytest.mark.parametrize("wrap", [lambda model: model, fl.jit], ids=["plain", "jit"])
def test_a_condition_on_data_is_read_at_each_call(device, threshold, wrap):
    model = wrap(loaded(BY_DATA))
    for sign in (1, 1, -1, -1, 1):
        x = np.float32([1, 3, 4]) * sign
        assert_same(model(x), x + x if sign > 0 else x * x)


@pytest.mark.filterwarnings("ignore::fuseline.VmapWarning")
def test_each_example_of_a_batch_takes_its_own_branch(device, threshold):
    x = np.float32([[1, 3, 4], [-1, -3, -4], [5, 6, 7]])
    assert_same(fl.vmap(loaded(BY_DATA))(x), np.where(x > 0, x + x, x * x))


def test_a_loop_ends_by_its_count_or_its_condition(device, need):
    calls = [(count, go, np.float32([step, 1])) for count, go, step in [(3, True, 2), (50, True, 9), (50, True, 5)]]
    calls += [(0, True, sample(2)), (-1, True, sample(2)), (4, False, sample(2))]
    assert_as_runtime(need, proto(DOUBLING.replace("INPUTS", "count, go")), *calls)
    assert_as_runtime(need, proto(DOUBLING.replace("INPUTS", '"", go')), *calls)


def test_a_loop_with_no_condition_runs_to_its_count(device):
    y, _, steps = loaded(DOUBLING.replace("INPUTS", 'count, ""'))(3, True, [50, 60])
    assert_same((y, steps), (np.float32([200, 240]), np.arange(3)))


def test_nested_loops_over_a_shape_read_outer_values_and_replay(device, need, monkeypatch):
    text = """g (float[n, 2] x) => (float[2] y, float[n, n, 2] z) <int64 zero = {0}, bool yes = {1}> {
        s = Shape(x) n = Gather(s, zero)
        y, z = Loop <body = outer (int64 i, bool c, float[2] v) => (bool d, float[2] u, float[n, 2] rows) {
            d = Identity(c) row = Gather(x, i)
            u, rows = Loop <body = inner (int64 j, bool e, float[2] p) => (bool f, float[2] q, float[2] r) {
                f = Identity(e) other = Gather(x, j) r = Mul(row, other) t = Mul(r, w) q = Add(p, t) }> (n, yes, v)
        }> (n, yes, w) }"""
    runs = count_runs(monkeypatch)
    assert_as_runtime(need, proto(text, w=np.float32([1, 2])), *[[sample((3, 2), seed=seed)] for seed in range(3)])
    assert len(runs) == 1


def test_no_iterations_give_empty_scan_outputs_whose_types_are_not_declared(device):
    model = proto(DOUBLING.replace("INPUTS", "count, go"))
    for value in model.graph.node[0].attribute[0].g.output:
        value.ClearField("type")
    x = sample(2)
    assert_same(fl.onnx.load(model)(0, True, x), (x, np.empty((0, 2), np.float32), np.empty(0, np.int64)))


def test_a_scan_takes_axes_and_directions(device, need):
    options = """scan_input_axes = [0, -1], scan_input_directions = [1, 0], scan_output_axes = [-1, 0],
        scan_output_directions = [0, 1],"""
    model = proto(SUMS.replace("OPTIONS", options))
    ours = assert_as_runtime(
        need, model, *[(sample(2), sample((3, 2), seed=n), sample((2, 3), seed=5)) for n in (1, 2)]
    )
    none = np.empty((0, 2), np.float32)
    assert_same(ours(sample(2), none, none.T), (sample(2), none.T, none))
    with pytest.raises(ValueError, match=r"one length, and not \[3, 4\]"):
        ours(sample(2), sample((3, 2)), sample((2, 4)))


def test_a_scan_of_opset_8_pads_its_shorter_sequences(device, need):
    text = """g (int64[2] lengths, float[2, 2] s, float[2, 3, 2] x) => (float[2, 2] t, float[2, 3, 2] sums) {
        t, sums = Scan <num_scan_inputs = 1, directions = [1], body = b (float[2] v, float[2] p)
            => (float[2] w, float[2] seen) { w = Add(v, p) seen = Identity(w) }> (lengths, s, x) }"""
    calls = [(np.int64(lengths), sample((2, 2)), sample((2, 3, 2))) for lengths in ([3, 1], [2, 3])]
    assert_as_runtime(need, proto(text, 8), *calls)


def test_a_gradient_goes_through_a_scan(device):
    model, a, b = loaded(SUMS.replace("OPTIONS", "")), sample((3, 2)), sample((3, 2), seed=1)
    assert_same(fl.grad(lambda a: model(sample(2), a, b)[1].sum())(a), b * np.float32([[3], [2], [1]]))


def test_sequences_are_split_changed_mapped_and_joined(device, need):
    text = """g (float[5, 2] x, int64 at, seq(float[?, 2]) more) => (float[?, 2] y, int64 n, seq(float[?, 2]) z)
        <int64 two = {2}, int64 first = {-3}> {
        parts = SplitToSequence(x, two) head = SequenceAt(more, at) longer = SequenceInsert(parts, head, at)
        shorter = SequenceErase(longer, first) y = ConcatFromSequence <axis = 0> (shorter) n = SequenceLength(longer)
        z = SequenceMap <body = b (float[?, 2] p, float[2] q) => (float[?, 2] r) { r = Mul(p, q) }> (more, w) }"""
    more = [sample((1, 2)), sample((3, 2))]
    model = assert_as_runtime(need, proto(text, w=sample(2)), *[(sample((5, 2)), at, more) for at in (0, 1, -1)])
    with pytest.raises(IndexError, match="position 2 is out of bounds for a sequence of length 2"):
        model(sample((5, 2)), 2, more)
    with pytest.raises(TypeError, match="'more' must be float32, and not float64"):
        model(sample((5, 2)), 0, [np.ones((1, 2))])
    with pytest.raises(TypeError, match="'more' is a sequence"):
        model(sample((5, 2)), 0, sample((1, 2)))


@pytest.mark.parametrize("node", ["<axis = -1, keepdims = 0> (x)", "<axis = 1> (x)", "<axis = 1> (x, sizes)"])
def test_the_forms_of_a_split(device, need, node):
    text = f"g (float[2, 3] x) => (seq(float[]) y) <int64[3] sizes = {{2, 0, 1}}> {{ y = SplitToSequence {node} }}"
    assert_as_runtime(need, proto(text), [sample((2, 3))])


def test_an_optional_input_may_be_left_out(device):
    model = loaded("""g (float[2] x, optional(float[2]) o) => (float[2] y, optional(float[2]) same) {
        c = OptionalHasElement(o) same = Identity(o)
        y = If <then_branch = a () => (float[2] t) { v = OptionalGetElement(o) t = Add(x, v) },
                else_branch = b () => (float[2] t) { t = Identity(x) }> (c) }""")
    x, other = sample(2), sample(2, seed=1)
    for _ in range(2):
        assert_same([model(x), model(x, other), model(x, None)], [(x, None), (x + other, other), (x, None)])
