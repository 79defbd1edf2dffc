"""CUDA's attention kernels against the composed form in float64: on a card, and with none as C++ on the CPU."""

import ctypes
import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import nn
from fuseline.backends.cuda import attention
from fuseline.backends.installation import installed
from fuseline.graph.ir.routines import Routine
from fuseline.graph.ir.view import View
from fuseline.nn._attention import attend
from fuseline.nn._routines.fused_attention import fused_attention
from fuseline.nn._shards import Shard
from fuseline.runtime import device as devices
from fuseline.runtime.launch.kernels import KernelCache

from support import assert_same, backend, counted

pytestmark = pytest.mark.large
RUNNER = 'extern "C" void run(void (*f)(Arguments), Arguments* a, int blocks, int n) { run_blocks(f, a, blocks, n); }'


BUILT = {}


@pytest.fixture
def ran(device, need, monkeypatch, tmp_path):
    """The names of the routines that have been prepared."""
    own, names = backend(), []
    if own.info.platform not in ("cpu", "cuda"):
        pytest.skip("it has no attention kernels")

    def compiled(self, source, config):
        if source not in BUILT:
            path, header = tmp_path / str(len(BUILT)), Path(__file__).parents[1] / "support" / "warps.h"
            command = ["g++", "-std=c++20", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-include", header]
            subprocess.run([*command, "-o", path, "-xc++", "-"], input=source + RUNNER, text=True, check=True)
            BUILT[source] = bytes(path)
        return BUILT[source]

    def load_on_the_cpu(routine, path):
        library, arguments = ctypes.CDLL(path.decode()), attention.Arguments(routine)

        def launch(buffers, scalars, stream):
            arguments.fill(buffers, scalars)
            for name, blocks, threads in attention.launches(routine):
                library.run(getattr(library, name), ctypes.c_void_p(arguments.address), blocks, threads)

        return launch, 1

    load = load_on_the_cpu if own.host_memory else own.load_routine
    if own.host_memory:
        need(sys.platform == "linux" and shutil.which("g++"), "g++ on Linux")
        monkeypatch.setattr(own, "source_of", lambda routine: attention.source(routine, 90), raising=False)
        monkeypatch.setattr(KernelCache, "binary", compiled)
    monkeypatch.setattr(
        own, "load_routine", lambda routine, binary: names.append(routine.name) or load(routine, binary)
    )
    devices.opened[str(own.info)]._plans.clear()
    yield names
    fl.synchronize()  # What a test leaves pending cannot run on the CPU once these kernels are gone.


def normal(*shape, seed, dtype):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def operands(query, key, width, kind, dtype):
    """The query, key and value, and a float mask if there is to be any."""
    if dtype == "float16" and backend().host_memory:
        pytest.skip("only bfloat16 is emulated")
    arrays = [normal(*shape, seed=n, dtype=dtype) for n, shape in enumerate((query, key, (*key[:-1], width)))]
    return arrays, kind and normal(query[-2], key[-2], seed=3, dtype="f4")


CASES = {
    "causal": ((1, 2, 70, 32), (1, 2, 70, 32), 32, None, True),
    "padded and shared between heads": ((2, 2, 9, 20), (2, 1, 67, 20), 6, "bool", False),
    "wide, with a bias": ((35, 128), (21, 128), 128, "float", True),
}


@pytest.mark.parametrize("dtype", ["float32", bfloat16, "float16"], ids=["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(ran, case, dtype):
    query, key, width, kind, causal = CASES[case]
    arrays, mask = operands(query, key, width, kind, dtype)
    if kind == "bool":
        mask = (mask > 0) & (np.arange(query[-2]) != 2)[:, None]
    elif kind:
        mask[4] = np.finfo("f4").min

    def loss(*given):
        out = nn.attention(*given, mask, causal=causal)
        return (out * normal(*out.shape, seed=4, dtype="f4")).sum(), out

    got, wanted = (
        [np.asarray(x, "f8") for x in (out, *gradients)]
        for given in (arrays, [x.astype("f8") for x in arrays])
        for gradients, out in [fl.grad(loss, (0, 1, 2), has_aux=True)(*given)]
    )
    assert ran == ["attention", "attention_backward"]
    assert_same(got, wanted, rtol=2e-6 if dtype == "float32" else 2e-2)


def test_a_layer_with_a_cache_under_jit(ran):
    layer, x = nn.MultiheadAttention(32, 2), fnp.array(normal(2, 48, 32, seed=0, dtype="f4"))
    cache, twin = layer.cache(2, 50), nn.MultiheadAttention(32, 2, dtype="f8")
    step = fl.jit(lambda part: layer(part, cache=cache))
    parts = [step(x[:, place : place + 8].copy()) for place in range(0, 48, 8)]
    twin.load_state_dict(layer.state_dict())
    assert_same(fnp.concatenate(parts, 1), np.asarray(twin(x, causal=True), "f4"), rtol=1e-5)
    assert set(ran) == {"attention"}


def twins(width, heads, dtype="f4", **options):
    """A layer, and one with the same state in float64, which stores its scores."""
    layer, twin = (nn.MultiheadAttention(width, heads, dtype=kind, **options) for kind in (dtype, "f8"))
    twin.load_state_dict(layer.state_dict())
    return layer, twin


@pytest.mark.parametrize("dtype", ["f4", bfloat16], ids=["float32", "bfloat16"])
def test_the_gradients_of_one_projection_are_written_in_place(ran, dtype, one_graph):
    """Its tiles lie below the diagonal, on it and at the edge."""
    layers, x = twins(64, 2, dtype), normal(2, 140, 64, seed=0, dtype=dtype)
    weights = normal(*x.shape, seed=4, dtype="f4")
    got, wanted = (fl.grad(lambda layer: (layer(x, causal=True) * weights).sum())(layer) for layer in layers)
    kernels = fl.explain(got["in_proj_weight"]).kernels
    assert [kernel.template for kernel in kernels[-2:]] == ["attention_backward", "matmul"]
    got, wanted = ([np.asarray(g, "f8") for g in each.values()] for each in (got, wanted))
    assert_same(got, wanted, rtol=1e-5 if dtype == "f4" else 3e-2)


@pytest.mark.parametrize("starts", [(0, 32, 64), (64, 0, 32), (0, 0, 64), (0, 16, 64)], ids=str)
def test_gradients_of_parts_of_one_array(ran, starts):
    def loss(x):
        return fnp.square(nn.attention(*(x[..., at : at + 32] for at in starts), causal=True)).sum() + x[0].sum()

    x = normal(2, 9, 96, seed=0, dtype="f4")
    assert_same(fl.grad(loss)(x), np.asarray(fl.grad(loss)(x.astype("f8")), "f4"), rtol=1e-5)
    assert ran == ["attention", "attention_backward"]


@pytest.mark.parametrize(
    ("p", "dtype", "queries"),
    [(0.3, "f4", 70), (0.3, bfloat16, 70), (0.1, "f4", 4), (1, "f4", 4)],
    ids=["float32", "bfloat16", "few", "all"],
)
def test_dropout_draws_the_mask_of_the_stored_scores_at_each_replay(ran, p, dtype, queries):
    x, keys = normal(2, queries, 64, seed=0, dtype=dtype), normal(2, 67, 64, seed=1, dtype=dtype)
    found, weights = [], fnp.array(normal(*x.shape, seed=4, dtype="f4"))
    for layer in twins(64, 2, dtype, dropout=p):

        def loss(x, keys, layer=layer):
            out = layer(layer(x, keys, causal=True) + x, keys, causal=True)  # The state moves on before the gradient.
            return (out * weights).sum(), out

        step = fl.jit(fl.grad(loss, (0, 1), has_aux=True))
        given = [fnp.array(array, layer.in_proj_weight.dtype) for array in (x, keys)]
        results = [np.asarray(y, "f8") for _ in range(3) for grads, out in [step(*given)] for y in (out, *grads)]
        found.append((results, np.asarray(layer.dropout.random_state)))
    assert set(ran) == {"attention", "attention_backward"}
    assert_same(found[0][0], found[1][0], rtol=1e-5 if dtype == "f4" else 3e-2)
    assert_same(found[0][1], found[1][1])
    assert np.array_equal(found[0][0][3], found[0][0][6]) == (p == 1)


def test_dropout_in_a_workers_shard_draws_its_part_of_the_batchs_mask(ran):
    (layer, twin), x = twins(64, 2, dropout=0.3), normal(3, 9, 64, seed=0, dtype="f4")
    with Shard(3, 1, 2).in_force():
        got = layer(x[1:], causal=True)
    assert_same(got, np.asarray(twin(x, causal=True), "f4")[1:], rtol=1e-5)
    assert ran == ["attention"]


def test_dropout_of_nothing_draws_nothing(ran):
    (layer, twin), x = twins(64, 2, dropout=0.5), normal(1, 9, 64, seed=0, dtype="f4")
    layer.dropout.p, before = 0, np.array(layer.dropout.random_state)
    assert_same(layer(x, causal=True), np.asarray(twin.eval()(x, causal=True), "f4"), rtol=1e-5)
    assert_same(layer.dropout.random_state, before)
    assert ran == ["attention"]


def test_dropout_beyond_32_bits_of_positions(ran):
    """Only the last query of each head sees a key, which is the first, so its result shows whether that was kept."""
    heads, queries, keys, dropout = 24, 2, 1 << 30, nn.Dropout(0.5)
    q, k = fnp.ones((1, heads, queries, 32), "f4"), fnp.broadcast_to(fnp.ones(32, "f4"), (1, heads, keys, 32))
    state = np.array(dropout.random_state)
    kept = dropout(fnp.broadcast_to(fnp.ones((), "f4"), (1, heads, queries, keys)))
    wanted = kept[..., -1, 0].copy()
    del kept
    dropout.random_state[...] = state
    got = fused_attention(q, k, k, None, fnp.array(1 - queries, "i4"), 1.0, dropout, False)
    assert_same(got[..., -1, 0], np.asarray(wanted))


FEW = {
    "one round": ((1, 2, 1, 64), (1, 2, 96, 64), 64, None, False),
    "parts of several rounds": ((1, 1, 1, 64), (1, 1, 2200, 64), 64, None, False),
    "masked, padded and shared between heads": ((2, 2, 3, 40), (2, 1, 300, 40), 6, "bool", False),
    "wide and causal, with a bias": ((4, 208), (70, 208), 208, "float", True),
    "many sequences": ((65, 2, 4, 16), (65, 2, 5, 16), 16, None, False),
}


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        *((case, "float32") for case in FEW),
        *((case, half) for case in list(FEW)[1:3] for half in (bfloat16, "float16")),
    ],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_few_queries(ran, case, dtype):
    query, key, width, kind, causal = FEW[case]
    arrays, mask = operands(query, key, width, kind, dtype)
    if kind == "bool":
        mask = (mask > 0) & (np.arange(key[-2]) >= np.array([[0], [260], [300]]))
    elif kind:
        mask[2] = np.finfo("f4").min
    wanted = np.asarray(nn.attention(*(x.astype("f8") for x in arrays), mask, causal=causal))
    if causal:  # What no query sees is not read.
        arrays[1][query[-2] :] = arrays[2][query[-2] :] = np.nan
    runs = 1 if backend().host_memory else 20
    got, *again = (np.asarray(nn.attention(*arrays, mask, causal=causal), "f8") for _ in range(runs))
    assert set(ran) == {"attention_decoding"}
    assert_same(got, wanted, rtol=2e-6 if dtype == "float32" else 1e-2)
    assert all(np.array_equal(got, other) for other in again)


@pytest.mark.parametrize(("dtype", "masked"), [("f4", False), (bfloat16, True)], ids=["float32", "bfloat16, masked"])
def test_decoding_extends_a_cache_until_it_is_full(ran, dtype, masked):
    (layer, twin), x = twins(256, 2, dtype), fnp.array(normal(2, 134, 256, seed=0, dtype=dtype))
    mask = fnp.array(normal(2, 1, 1, 134, seed=1, dtype="f4") > -1) if masked else None
    wanted, rtol = np.asarray(twin(x, mask=mask, causal=True)), 1e-5 if dtype == "f4" else 3e-2
    cache = layer.cache(2, 134)
    step = fl.jit(lambda part: layer(part, mask=mask, cache=cache))

    def check(*places):
        for first, stop in itertools.pairwise(places):
            assert_same(np.asarray(step(x[:, first:stop].copy()), "f8"), wanted[:, first:stop], rtol=rtol)
        assert cache.length == places[-1]

    check(0, 1, 126, 130, 131, 132)
    with pytest.raises(IndexError, match="134"):
        np.asarray(step(x[:, :4].copy()))
    check(132, 133, 134)
    with pytest.raises(IndexError, match="134"):
        np.asarray(step(x[:, :1].copy()))
    cache.clear()
    check(0, 4)
    assert set(ran) == {"attention", "attention_decoding"}


def test_a_mask_that_moves_along_in_a_loop(ran):
    q, k = normal(1, 64, seed=0, dtype="f4"), normal(40, 64, seed=1, dtype="f4")
    biases = fnp.array(normal(24, 40, seed=2, dtype="f4"))
    got = [nn.attention(q, k, k, biases[row : row + 1]) for row in range(24)]
    wanted = nn.attention(np.repeat(q, 24, 0).astype("f8"), k.astype("f8"), k.astype("f8"), biases)
    assert_same(fnp.concatenate(got), np.asarray(wanted, "f4"), rtol=1e-5)
    assert set(ran) == {"attention_decoding"}


@pytest.mark.parametrize("queries", [1, 4])
def test_a_step_of_decoding_is_one_launch_between_the_projections(ran, queries, one_graph):
    layer, x = nn.MultiheadAttention(256, 2, bias=False), fnp.array(normal(2, queries, 256, seed=0, dtype="f4"))
    cache = layer.cache(2, 300)
    np.asarray(layer(x, cache=cache))
    kinds = [kernel.template for kernel in fl.explain(layer(x, cache=cache), cache.length).kernels]
    assert kinds[1:-1] == ["attention_decoding"]


def test_no_scores_are_stored(device):
    if backend().info.platform != "cuda":
        pytest.skip("only CUDA stores none")
    x = fnp.array(normal(4096, 32, seed=0, dtype="f4"))
    gradient = fl.grad(lambda x: fnp.square(nn.attention(x, x, x, causal=True)).sum())(x)
    three_gradients_and_row_sums = 3 * x.nbytes + x[:, 0].nbytes
    assert max(kernel.bytes_written for kernel in fl.explain(gradient).kernels) <= three_gradients_and_row_sums
    with counted() as grown:
        assert np.isfinite(np.asarray(gradient)).all()
    assert grown["host_fallbacks"] == 0


@pytest.mark.parametrize(("architecture", "dtype", "width"), [(75, "f4", 128), (80, "f2", 64)])
def test_nvrtc_takes_it(need, architecture, dtype, width):
    need(installed("cuda.bindings"), "cuda-bindings")
    from fuseline.backends.cuda.compiler import NvrtcCompiler

    flags = {"attention": "dropped", "attention_backward": "shifted", "attention_decoding": "cached"}
    for name, flag in flags.items():
        options = tuple(dict.fromkeys(("causal", "biased", flag), True).items())
        routine = Routine(name, (View.dense((1, 1, 8, width), np.dtype(dtype)),), 1, options)
        assert NvrtcCompiler(architecture).compile(attention.source(routine, architecture))


@pytest.mark.parametrize("queries", [2, 9])
def test_queries_that_start_after_earlier_keys(ran, queries):
    q, k, v = (normal(2, count, 32, seed=count + n, dtype="f4") for n, count in enumerate((queries, 20, 20)))
    got = attend(*map(fnp.array, (q, k, v)), None, 7, 0.2, None)
    powers = np.exp(q @ k.mT * 0.2) * np.tri(queries, 20, 7)
    np.testing.assert_allclose(got, powers / powers.sum(-1, keepdims=True) @ v, atol=1e-5)
    assert ran
