"""A model is an ordinary module."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import nn, optim
from fuseline.jobs import Service

from support import assert_same, run_python, sample
from support.onnx_models import count_runs, loaded, proto

pytestmark = pytest.mark.filterwarnings("error::fuseline.JitWarning", "error::fuseline.VmapWarning")

MLP = """g (float[n, 4] x) => (float[n, 2] y) {
    ["first"] h = Gemm(x, a, bias) ["relu"] r = Relu(h) ["second"] y = MatMul(r, b) }"""
WEIGHTS = {"a": sample((4, 8), seed=1), "bias": sample(8, seed=2), "b": sample((8, 2), seed=3)}
X = sample((3, 4))


def mlp():
    return loaded(MLP, **WEIGHTS)


def expected(x, **changes):
    weights = WEIGHTS | changes
    return np.maximum(x @ weights["a"] + weights["bias"], 0) @ weights["b"]


@pytest.mark.parametrize("wrap", [lambda model: model, fl.jit, lambda model: fl.jit(lambda x: model(x) + 0)])
def test_it_replays_and_follows_its_weights(device, threshold, wrap, monkeypatch):
    call, runs = wrap(model := mlp()), count_runs(monkeypatch)
    for seed in range(3):
        assert_same(call(x := sample((3, 4), seed=seed)), expected(x))
    model.weights["b"] *= 2
    assert_same(call(X), 2 * expected(X))
    assert len(runs) == 1
    for seed, array in enumerate((fnp.array, fnp.array, np.array, np.array)):
        model.weights["b"] = array(b := sample((8, 2), seed=seed))
        assert_same(call(X), expected(X, b=b))
    model.weights = WEIGHTS.copy()
    assert_same(call(X), expected(X))


def test_many_lengths_keep_few_traces_and_compile_little(monkeypatch):
    fl.configure(device="cpu")
    model, runs = loaded("g (float[n] x) => (float[n] y) { t = Mul(x, x) y = Add(t, x) }"), count_runs(monkeypatch)
    for length in [*range(2, 100)] * 2:
        assert_same(model(x := sample(length)), x * x + x)
    assert len(model._replayed._oldest_first) <= 32
    for _ in range(30):
        model(sample(500))
    runs.clear()
    model(sample(500))
    assert not runs


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_it_runs_with_more_weights_than_the_budget(device):
    weights = {f"w{number}": sample(1 << 16, seed=number) for number in range(6)}
    nodes = " ".join(f"t{number + 1} = Add(t{number}, w{number})" for number in range(6))
    fl.release_memory()
    with fl.settings(memory_limit=1 << 20), fl.profile() as profile:
        model = loaded(f"g (float[1] t0) => (float[n] t6) {{ {nodes} }}", **weights)
        for start in (1, 2):
            assert_same(model([start]), sum(weights.values()) + start)
    assert 0 < max(sample.used for sample in profile.memory) <= 1 << 20


def test_a_profile_has_its_nodes_as_layers(device):
    model = nn.Sequential(mlp())
    model(X)
    with fl.profile() as profile:
        fl.evaluate(model(X))
    assert {("0.first", "Gemm"), ("0.second", "MatMul")} <= {(x.layer.path, x.layer.kind) for x in profile.layers}


def test_stored_tensors_are_weights_buffers_or_constants():
    text = """g (float[1, 2, 40] x) => (float[] y) {
        table = Constant <value = float[40] {TABLE}> ()
        a = BatchNormalization(x, scale, shift, mean, variance) b = Add(a, mask) c = Mul(b, number) d = Add(c, table)
        e = Gather <axis = 2> (d, order) f = MatMul(e, w) g = Add(f, one_bias) y = Resize(g, "", scales) }"""
    tensors = {name: np.ones(2, np.float32) for name in ("scale", "shift", "mean", "variance", "unused")}
    tensors |= {"mask": np.full(40, -np.inf, np.float32), "number": np.float32([2]), "order": np.arange(40)}
    tensors |= {"w": sample((40, 1)), "one_bias": np.float32([1]), "scales": np.float32([1, 1, 2])}
    model = loaded(text.replace("TABLE", ", ".join("1" * 40)), **tensors)
    assert model.weights.keys() == {"scale", "shift", "w", "one_bias"}
    assert model.buffers.keys() == {"mean", "variance", "mask", "table", "order"}
    assert model.parameters().keys() == {f"weights.{name}" for name in model.weights}


def test_erf_has_a_gradient(device):
    model, x = loaded("g (float[4] x) => (float[4] y) { y = Erf(x) }"), sample(4) / 4
    assert_same(fl.grad(lambda x: model(x).sum())(x), np.exp(-x * x) * (2 / np.pi**0.5), rtol=1e-6)


def test_fit_trains_all_but_the_frozen_weights(device):
    model, x = mlp().freeze(only=["b*"]).freeze(False, only="b"), sample((8, 4))
    assert list(nn.Sequential(model).parameters()) == ["0.weights.a", "0.weights.b"]
    with pytest.raises(ValueError, match="'c' fits the name of no weight"):
        model.freeze(only="c")
    model(x)
    data, optimizer = (x, expected(x) / 2), optim.Adam(model, 0.05)
    losses = nn.fit(model, lambda model, x, y: nn.mse_loss(model(x), y), optimizer, data, epochs=4, progress=False)
    assert losses[-1] < 0.8 * losses[0]
    now = {name: x.to_numpy() for name, x in model.weights.items()}
    assert [name for name in now if (now[name] == WEIGHTS[name]).all()] == ["bias"]
    assert_same(model(x), expected(x, **now), rtol=1e-5)
    assert (model.training, model.freeze().parameters(), len(model.freeze(False).parameters())) == (False, {}, 3)


def test_its_state_is_saved_and_loaded(device, tmp_path):
    model, other = mlp().train(), mlp()
    other(X)
    model.weights["b"] *= 2
    nn.save(tmp_path / "state", model)
    assert nn.load(tmp_path / "state", other) == ([], [])
    assert_same([model(X), other(X)], [2 * expected(X)] * 2)
    other.load_state_dict(mlp().state_dict())
    assert_same(other(X), expected(X))


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_weights_of_its_own(device, twin_of):
    text = MLP.replace("Relu(h)", 'ai.onnx.ml.Normalizer <norm = "MAX"> (h)')
    for model in (mlp(), loaded(text, **WEIGHTS)):
        before, twin = model(X).to_numpy(), twin_of(model)
        twin.weights["b"] *= 2
        assert_same([model(X), twin(X)], [before, 2 * before])
        assert twin.inputs == model.inputs


def test_it_moves_to_a_device(device_name):
    fl.configure(device="cpu")
    model, target = mlp(), device_name("emulated")
    model(X)
    for _ in range(2):
        assert_same(y := model.to(target)(X), expected(X))
        assert str(y.device) == target


@pytest.mark.parametrize(
    "nodes",
    [
        "y = MatMul(x, w)",
        "p = Squeeze(x, first) q = Squeeze(w, first) y = Gemm(p, q)",
        "y = Conv(x, w)",
        "s = MatMul(x, w) m = Add(s, mask) p = Softmax(m) y = MatMul(p, x)",
    ],
    ids=["MatMul", "Gemm", "Conv", "attention"],
)
def test_compute_in_rounds_the_factors_of_products(device, nodes):
    text = f"g (float[1, 4, 4] x) => (float[] y) <int64[1] first = {{0}}> {{ {nodes} }}"
    mask = np.float32([0, 0, np.finfo(np.float32).min, 0])
    model = loaded(text, w=sample((1, 4, 4), seed=1) / 3, mask=mask)
    for call in (model, fl.jit(model)):
        exact = call(x := sample((1, 4, 4)) / 7).to_numpy()
        model.compute_in(bfloat16)
        assert_same(rough := call(x).to_numpy(), exact, rtol=0.03)
        assert_same(rough, rough.astype(bfloat16).astype(np.float32))
        assert (rough != exact).any()
        assert fl.grad(lambda model: model(x).sum())(model)["weights.w"].dtype == np.float32
        model.compute_in(None)
        assert_same(call(x), exact)


def test_vmap_batches_it(device):
    assert_same(fl.vmap(mlp())(fnp.array(x := sample((5, 3, 4)))), expected(x))


def test_threads_share_it(device):
    model, inputs = mlp(), [sample((2 + seed % 2, 4), seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(2) as pool:
        assert_same(list(pool.map(lambda x: model(x).to_numpy(), inputs)), list(map(expected, inputs)))


def test_it_runs_under_fuseline_run(tmp_path):
    onnx.save(proto(MLP, **WEIGHTS), tmp_path / "model.onnx")
    (tmp_path / "script.py").write_text(
        "import numpy as np\nimport fuseline.onnx\nmodel = fuseline.onnx.load('model.onnx')\n"
        "for rows, step in [(2, 1), (2, 2), (2, 3), (100_000, 4)]:\n"
        "    print(np.mean(model(np.full((rows, 4), step, np.float32))[-1]))"
    )
    lines = run_python("-m", "fuseline", "run", "script.py", cwd=tmp_path).stdout.split()
    assert list(map(float, lines)) == [expected(np.full(4, step)).mean() for step in range(1, 5)]


def test_it_is_a_services_job():
    with Service(devices=["cpu"]) as service:
        service.register("model", mlp(), batched=True)
        assert_same(list(service.map("model", X)), list(expected(X)))
