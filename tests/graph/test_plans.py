"""What is fused and what is stored. A lost fusion fails here."""

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp

import workloads
from support import assert_same, backend, counted, sample


@pytest.fixture(autouse=True)
def nothing_pending(device):
    fl.synchronize()


def given(*shapes, dtype="float32"):
    return [xp.array(sample(shape, dtype, seed)) for seed, shape in enumerate(shapes)]


def templates(*arrays):
    return [kernel.template for kernel in fl.explain(*arrays).kernels]


def written(*arrays):
    return sum(kernel.bytes_written for kernel in fl.explain(*arrays).kernels)


def run_case(name, scale):
    inputs = workloads.CASES[name].inputs(scale)
    return workloads.CASES[name].run(xp, *map(xp.array, inputs))


@pytest.mark.parametrize("scale", ["tiny", "cpu"])
@pytest.mark.parametrize("name", ["option_prices", "softmax", "residual_norm", "nbody", "nearest_centre"])
def test_one_kernel_that_stores_only_its_results(name, scale):
    result = run_case(name, scale)
    (kernel,) = fl.explain(result).kernels
    assert kernel.bytes_written == sum(x.nbytes for x in (result if isinstance(result, tuple) else [result]))


@pytest.mark.parametrize("scale", ["tiny", "cpu"])
@pytest.mark.parametrize("name", ["heat_small", "heat_large"])
def test_a_heat_step_is_one_pass_with_no_copy_back(name, scale):
    u = run_case(name, scale)
    assert len(templates(u)) <= 20 and written(u) <= 20 * u.nbytes


@pytest.mark.parametrize("name", workloads.CASES)
def test_workloads_give_numpys_answers_in_the_launches_explained(name, one_graph):
    case = workloads.CASES[name]
    result = run_case(name, "tiny")
    in_two = ("split", "column") if backend().target.blas else ("split", "column", "matmul")
    launches = sum(1 + (template in in_two) for template in templates())
    with counted() as grown:
        fl.evaluate(result)
    assert_same(result, case.run(np, *case.inputs("tiny")), rtol=1e-4)
    assert 0 < grown["launches"] <= launches and not grown["host_fallbacks"]


def test_named_square_intermediates_are_not_stored_and_can_still_be_read():
    host = sample(600)
    x = xp.array(host)
    gap = x[:, None] - x
    square = gap * gap + 1
    force = (gap / square).sum(1)
    x[:5] = 0
    assert written(force, x) <= 3 * x.nbytes
    before = fl.stats().device_bytes
    fl.evaluate(force)
    for _ in range(2):
        x += 1
        assert_same(square[7].max(), ((host[7] - host) ** 2 + 1).max())
    assert fl.stats().device_bytes - before < gap.nbytes / 20
    assert_same([gap, square], [host[:, None] - host, (host[:, None] - host) ** 2 + 1])


def test_a_rematerialised_value_that_is_read_again_and_again_is_stored():
    x = xp.linspace(0, 1, 100_000)
    with counted() as grown:
        values = [float(x[place]) for place in range(5)]
    assert fl.explain(x).kernels == [] and grown["launches"] and values == np.linspace(0, 1, 100_000)[:5].tolist()


def test_a_rematerialised_value_that_a_library_call_needs_is_stored_once():
    (x,) = given(300)
    table = xp.abs(x[:, None] - x)
    pair = xp.stack([x, x], 1)
    fl.evaluate(table @ pair, pair)
    assert templates(table @ pair) == ["matmul"]


def test_a_row_assignment_costs_a_row():
    a, row = given((500, 100), 100)
    a[7] = row * 2
    a[8] += a[7]
    kept = a[1].copy()
    a[1] = a[2]
    a[2] = kept
    del kept
    assert written() == 5 * row.nbytes


def test_what_nobody_can_reach_is_not_computed():
    (a,) = given(100)
    xp.exp(a).sum() * a
    assert templates() == []


@pytest.mark.parametrize(
    "program",
    [
        lambda a: (a * 2)[1:, ::2].T + 1,
        lambda a: xp.roll(a + 1, 1, 0) - xp.roll(a, -1, 1),
        lambda a: xp.concatenate([a * 2, xp.exp(a)], 1) + 1,
        lambda a: xp.pad(a * a, 1)[2:] - xp.pad(a, 1, "edge")[:-2],
        lambda a: (a * 2).reshape(-1, 8).sum(1),
        lambda a: xp.where(a > 0, a, 0)[..., None] * xp.arange(3),
        lambda a: (a - a.mean(1, keepdims=True)) / a.std(1, keepdims=True),
        lambda a: (lambda z: z.real**2 + z.imag**2)(a * 1j + 1),
        lambda a: (a.min(1), a.max(1), xp.sin(a).sum(1)),
        lambda a: a[xp.array([3, 1, 2])] * 2 + 1,
    ],
)
def test_one_kernel(program):
    assert len(templates(program(*given((64, 64))))) == 1


def test_a_loop_from_a_formula_does_not_compute_its_history_in_each_kernel():
    x = xp.linspace(0, 1, 100_000)
    for _ in range(8):
        y = xp.exp(xp.sin(x)) ** 1.5
        x = y / y.max()
    del y
    lengths = [len(kernel.source) for kernel in fl.explain(x).kernels]
    assert max(lengths[-4:]) <= max(lengths[:2])


def test_boundary_conditions_join_the_stencil():
    (u,) = given((64, 64))
    u[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1]
    u[0], u[:, -1] = 1, 0
    assert templates(u) == ["map"]


def test_the_template_follows_the_shape(one_graph):
    tall, long = given((5000, 40), 300_000)
    assert [templates(tall + 1), templates(tall.sum(1)), templates(long.sum())] == [["map"], ["row"], ["split"]]
    assert templates(tall.sum(0)) == templates(tall.T.sum(1)) == ["column"]


def test_a_long_loop_of_large_temporaries_holds_only_a_few():
    (u,) = given((1100, 1000))
    total = xp.zeros_like(u)
    for k in range(30):
        wave = xp.sin(u * k)
        total = total + wave * xp.roll(wave, 1, 0)
    del wave
    with counted() as grown, fl.settings(memory_pool=False):
        fl.evaluate(total)
    assert grown["allocations"] <= 8


def test_explain_names_lines_and_reasons_and_runs_nothing():
    (a,) = given((100, 50))
    with counted() as grown:
        centred = a - a.mean(0)
        explanation = fl.explain(centred)
    first, second = explanation.kernels
    assert [line.text for line in second.lines] == ["centred = a - a.mean(0)"] and first.lines[0].file == __file__
    assert "must finish first" in str(explanation) and "args" in second.source.replace("arguments", "args")
    assert not grown["launches"] and not grown["compiles"]
    fl.evaluate(centred)
    assert fl.explain(centred).kernels == []


def test_fusion_setting():
    (a,) = given(100)
    with fl.settings(fusion=False):
        result = (a + 1) * a - 2
        assert templates(result) == ["map"] * 3
    assert_same(result, (sample(100) + 1) * sample(100) - 2)


def test_repeated_work_is_done_once():
    a, b = given((40, 40), (40, 40))
    first, second = a @ b, a @ b
    total = xp.exp(a).sum(0) + xp.exp(a).sum(0)
    assert templates(first, second).count("matmul") == 1 and templates(total) == ["column"]
    second[0] = 0
    wanted = np.asarray(a) @ np.asarray(b)
    assert_same([first + 0, second[1:] + 0], [wanted + 0, wanted[1:] + 0])


def test_graph_compilation_setting():
    (a,) = given(100)
    with fl.settings(graph_compilation=False):
        xp.exp(a)
        result = xp.abs(a) + xp.abs(a)
        assert templates() == ["map"] * 4
    assert_same(result, 2 * np.abs(sample(100)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(1, 7, 5), (3, 33, 1), (64, 512, 512), (200, 3000, 24), (1030, 96, 1100)], ids=str)
def test_a_product_takes_its_bias_and_relu(device, shape, dtype):
    hosts = [sample(s, dtype, seed) for seed, s in enumerate([shape[:2], shape[1:], shape[2]])]
    hosts[0][-1, 0] = np.nan if shape[0] > 1 else 1
    x, w, b = map(xp.array, hosts)
    layers = [
        lambda x, w, b: xp.maximum(x @ w + b, 0),
        lambda x, w, b: b + x @ w,
        lambda x, w, b: xp.clip(x @ w, 0.0, None),
    ]
    apart = not backend().target.simt and backend().target.lanes < 8  # The host's BLAS has no epilogue.
    for layer in layers:
        result = layer(x, w, b)
        assert (
            shape[2] == 1
            or (shape[0] == 1 and not backend().target.blas)
            or templates(result) == (["matmul", "map"] if apart else ["matmul"])
        )
        with fl.settings(min_gpu_elements=1 << 30):
            assert_same(result + 0, np.asarray(layer(*hosts)) + 0)


def test_an_epilogue_is_not_taken_past_a_write_to_a_factor():
    x, w, b = given((8, 8), (8, 8), 8)
    product = x @ w
    w[0] = 9
    product = product + b
    assert_same(product + 0, sample((8, 8)) @ sample((8, 8), seed=1) + sample(8, seed=2) + 0)


def far_apart(xp, x, w, shift, overwrite):
    """`inner` and `outer` are read on both sides of a product."""
    inner = x.astype("f4") + shift * 2
    outer = inner * inner / (abs(inner) + 3)
    mixed = (outer * inner + outer) @ w
    if overwrite:
        shift[::8] = 7
    return (mixed + outer) * outer / (abs(inner) + 1)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_gpu_computes_again_what_is_larger_than_its_inputs(overwrite):
    hosts = [sample((4200, 32), "f2"), np.eye(32, dtype="f4")[::-1].copy(), sample(32, seed=1)]
    result = far_apart(xp, *(ours := [xp.array(host) for host in hosts]), overwrite)
    if backend().target.simt:
        assert written(result) // result.nbytes == 3  # the factor, the product and the result
    assert_same([result, *ours], [far_apart(np, *hosts, overwrite), *hosts])
