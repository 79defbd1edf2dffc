"""Whole steps: what they copy, where weights live, checkpoints, batches and `fit`."""

import contextlib
import copy
import os
import pickle
import signal
import warnings
import zlib

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors import safe_open
from safetensors.numpy import save_file

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import nn, optim
from fuseline.runtime.device import device_for

from support import assert_same, backend, budget_of, counted, run_python

pytestmark = pytest.mark.filterwarnings("error::fuseline.JitWarning")


def build(seed=0, width=16):
    np.random.seed(seed)
    model = nn.Sequential(nn.Linear(8, width), nn.BatchNorm(width), nn.relu, nn.Dropout(0.2), nn.Linear(width, 3))
    return model, optim.AdamW(model, optim.cosine_decay(0.02, 40))


def data(rows=48):
    x = np.random.default_rng(0).normal(size=(rows, 8)).astype("f4")
    return x, x[:, :3].argmax(1).astype("i4")


def loss(model, x, labels):
    return nn.cross_entropy(model(x), labels)


def stepper(model, optimizer):
    def step(x, labels):
        value, gradients = fl.value_and_grad(loss)(model, x, labels)
        optimizer.step(gradients)
        return value

    return step


def values(*holders):
    return [{name: np.array(x) for name, x in holder.state_dict().items()} for holder in holders]


@pytest.mark.parametrize("jitted", [False, True])
def test_a_steady_step_is_one_replay_and_copies_only_its_batch(device, jitted):
    fl.configure(min_gpu_elements=None, host_fallback="raise")
    step, (x, labels) = stepper(*build()), data()
    step, losses = fl.jit(step) if jitted else step, []
    for _ in range(6):
        with counted() as grown:
            losses.append(float(step(fnp.array(x), fnp.array(labels))))
    assert (grown["plans"], grown["graph_replays"]) == (0, 1) and losses[-1] < losses[0]
    if not backend().host_memory:  # Besides the loss, the verdict on the labels comes back.
        assert grown["bytes_to_host"] <= 4 + 1 and grown["bytes_to_device"] <= x.nbytes + 2 * labels.nbytes


def layers(count, width):
    np.random.seed(0)
    model = nn.Sequential(*[nn.Linear(width, width, False) for _ in range(count)]).eval()
    x = np.ones((2, width), "f4")
    return model, x, np.linalg.multi_dot([x, *(np.asarray(layer.weight).T for layer in model)])


def uploads_of_a_call(model, x, wanted):
    for _ in range(3):
        with counted() as grown:
            assert_same(model(x), wanted, rtol=1e-4)
    return grown["bytes_to_device"] - x.nbytes


@pytest.fixture
def gpu(device):
    if backend().host_memory:
        pytest.skip("the CPU has no memory of its own")


def test_persistent_weights(gpu):
    model, x, wanted = layers(2, 128)
    assert uploads_of_a_call(model, x, wanted) == 0
    with fl.settings(persistent_weights=False):
        assert uploads_of_a_call(model, x, wanted) == 2 * 128 * 128 * 4


def test_weights_spill_last_and_a_model_over_the_budget_still_runs(gpu):
    model, x, wanted = layers(6, 128)
    fl.release_memory()
    others = device_for(fl.get_config()).residency.pool.used
    with budget_of(others + 600_000):
        assert uploads_of_a_call(model, x, wanted) == 0
        with counted() as grown:
            kept = [fl.evaluate(a := fnp.full(16_384, n, np.float32)) or a for n in range(12)]
        assert grown["bytes_spilled"] > 0 == uploads_of_a_call(model, x, wanted) and kept[0][0] == 0
    with budget_of(200_000):
        assert uploads_of_a_call(model, x, wanted) > 0


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
@pytest.mark.parametrize("prefetch", [False, True])
def test_over_the_budget_weights_come_a_layer_ahead(device, prefetch, monkeypatch):
    fl.configure(prefetch=prefetch)
    model, x, wanted = layers(6, 128)
    for layer in model:
        layer.weight = np.array(layer.weight)
    fl.release_memory()
    upload, first, launched = backend().upload, fl.stats().launches, []

    def noted(host, *rest):
        launched.extend([fl.stats().launches - first] * (host.nbytes > x.nbytes))
        return upload(host, *rest)

    monkeypatch.setattr(backend(), "upload", noted)
    with budget_of(200_000):
        assert_same(model(x), wanted, rtol=1e-4)
    assert launched == [max(layer - prefetch, 0) for layer in range(6)]


def test_gpu_for_inference(gpu):
    model, x, wanted = layers(2, 128)
    with fl.settings(gpu_for_inference=False):
        assert uploads_of_a_call(model, x, wanted) == -x.nbytes
        assert uploads_of_a_call(model.train(), x, wanted) == 0


def test_training_stays_on_the_gpu_with_a_layer_in_evaluation_mode(gpu):
    fl.configure(gpu_for_inference=False)
    model, optimizer = build()
    model[1].eval()
    step = fl.jit(stepper(model, optimizer))
    for _ in range(3):
        with counted() as grown:
            float(step(*data()))
    assert grown["bytes_to_host"] <= 4 + 1


def test_jit_on_forward_keeps_inference_off_the_gpu(gpu):
    class Quick(nn.Sequential):
        forward = fl.jit(nn.Sequential.forward)

    fl.configure(gpu_for_inference=False)
    model, x, wanted = layers(2, 128)
    assert uploads_of_a_call(Quick(*model).eval(), x, wanted) == -x.nbytes


@pytest.mark.large
def test_resuming_gives_the_same_bits_as_not_stopping(device, threshold, tmp_path):
    whole, first, second = build(), build(), build(seed=1)
    options = {"batch_size": 20, "seed": 3, "progress": False}
    means = nn.fit(whole[0], loss, whole[1], data(), epochs=4, **options)
    nn.fit(first[0], loss, first[1], data(), epochs=2, **options)
    nn.save(tmp_path / "run.safetensors", *first)
    nn.load(tmp_path / "run.safetensors", *second)
    assert nn.fit(second[0], loss, second[1], data(), epochs=4, first_epoch=2, **options) == means[2:]
    assert_same(values(*second), values(*whole))
    assert means[-1] < means[0] and os.listdir(tmp_path) == ["run.safetensors"]


def test_the_first_format_opens(tmp_path):
    tensors = {"weight": np.full((1, 2), 3, "f4"), "optimizer/steps": np.array(7, "i4")}
    tensors |= {"optimizer/mean/weight": np.ones((1, 2), "f4"), "optimizer/mean_square/weight": np.ones((1, 2), "f4")}
    save_file(tensors, tmp_path / "old", {"fuseline_format": "1"})
    nn.load(tmp_path / "old", model := nn.Linear(2, 1, False), optimizer := optim.Adam(model))
    nn.save(tmp_path / "new", model, optimizer)
    assert_same(nn.read_weights(tmp_path / "new"), tensors)
    nn.load(tmp_path / "new", model)


def test_pytorchs_files_load_by_name(torch, tmp_path):
    from safetensors.torch import save_file

    theirs = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3), torch.nn.Dropout())
    save_file(theirs.to(torch.bfloat16).state_dict(), tmp_path / "theirs")
    ours = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm(3), nn.Dropout())
    nn.load(tmp_path / "theirs", ours)
    x = torch.randn(1, 2, 4, 4)
    assert_same(ours.eval()(x.numpy()), theirs.float().eval()(x).detach().numpy(), rtol=1e-5)
    nn.save(tmp_path / "ours", nn.Linear(2, 2, dtype=bfloat16))
    assert nn.read_weights(tmp_path / "ours")["weight"].dtype == bfloat16


def test_a_bad_file_changes_nothing_and_says_why(tmp_path):
    (model, optimizer), path = build(), tmp_path / "weights"
    before = values(model, optimizer)
    nn.save(path, *build(1))
    content, state = path.read_bytes(), values(build(1)[0])[0]
    del state["0.bias"]
    state |= {"extra": np.ones(1), "4.weight": np.ones((3, 15), "f4"), "4.bias": np.ones(3, int)}
    faults = r"(?s)missing: 0.bias, optimizer/steps.*not expected: extra.*4.weight is float32\[3, 15\].*4.bias is int64"
    for words, write in {
        "cut short": lambda: path.write_bytes(content[:-1]),
        "no safetensors file": lambda: path.write_bytes(b""),
        "never opens": lambda: path.write_bytes(pickle.dumps(state, 4)),
        "has format 2": lambda: save_file(state, path, {"fuseline_format": "2"}),
        faults: lambda: save_file(state, path),
    }.items():
        write()
        with pytest.raises(fl.WeightsError, match=words):
            nn.load(path, model, optimizer)
    assert_same(values(model, optimizer), before)
    missing, unexpected = model.load_state_dict({"0.weight": state["0.weight"], "extra": None}, strict=False)
    assert missing[:2] == ["0.bias", "1.weight"] and unexpected == ["extra"]
    assert_same(model[0].weight, state["0.weight"])


def test_a_checkpoint_with_any_damaged_byte_is_refused_or_gives_the_same_values(tmp_path):
    nn.save(path := tmp_path / "weights", source := nn.Linear(2, 2), optim.Adam(source))
    content, wanted = path.read_bytes(), nn.read_weights(path)
    harmless = []
    for place in range(len(content)):
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with contextlib.suppress(fl.WeightsError):
            assert_same(nn.read_weights(path), wanted)
            harmless.append(place)
    assert max(harmless) < content.index(b'"dtype"')  # Those bytes spell the metadata's keys.


@pytest.mark.parametrize("strict", [True, False])
def test_damaged_values_change_nothing(tmp_path, strict):
    (model, optimizer), path = build(), tmp_path / "weights"
    before = values(model, optimizer)
    nn.save(path, *build(1))
    path.write_bytes(path.read_bytes()[:-40] + b"\1" * 40)
    with pytest.raises(fl.WeightsError, match="do not match its checksum"):
        nn.load(path, model, optimizer, strict)
    assert_same(values(model, optimizer), before)


def test_the_checksum_is_as_documented_and_other_readers_take_the_file(tmp_path):
    model = nn.Module()
    model.w, model.empty, model.flag = np.float32([[1, 2], [3, 4]]).T, np.ones((0, 2)), np.array(True)
    nn.save(path := tmp_path / "weights", model)
    stream = b"empty float64 [0, 2]\nflag bool []\n\1w float32 [2, 2]\n" + np.float32([1, 3, 2, 4]).tobytes()
    with safe_open(path, "numpy") as file:
        assert file.metadata() == {"fuseline_format": "1", "fuseline_crc32": f"{zlib.crc32(stream):08x}"}
        assert file.get_tensor("w").tolist() == nn.read_weights(path)["w"].tolist() == [[1, 3], [2, 4]]


def test_one_state_gives_one_file(tmp_path):
    for n in range(20):
        nn.save(tmp_path / str(n), *build())
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


class Scaled(nn.Module):
    def __init__(self, scale):
        self.layer, self.scale = nn.Linear(2, 2), scale


@pytest.mark.parametrize("collect", [nn.Module.parameters, nn.Module.state_dict])
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: np.ones([]) * 3, "scale"),
        (lambda: fnp.ones(200_000).mean(), "scale"),
        (lambda: [1.0, bfloat16(2)], "scale.1"),
        (lambda: {"a": (np.float32(2),)}, "scale.a.0"),
    ],
)
def test_a_numpy_scalar_is_a_constant_and_gets_one_warning(collect, make, name):
    with fl.deferred():
        model = nn.Sequential(Scaled(make()), Scaled(make()))
    with pytest.warns(
        UserWarning, match=rf"nor saved: 0.{name}, 1.{name}\. .*np.array\(value\).*float\(value\)"
    ) as seen:
        for _ in range(2):
            assert list(collect(model)) == [f"{n}.layer.{x}" for n in "01" for x in ("weight", "bias")]
    assert [warning.filename for warning in seen] == [__file__]


@pytest.mark.filterwarnings("error")
def test_both_remedies_and_the_options_of_layers_get_no_warning():
    with fl.deferred():
        scalar, small = fnp.ones(200_000).mean() * 3, np.float32(0.1)
        trained = Scaled(fnp.array(scalar))
    assert float(trained.parameters()["scale"]) == 3
    assert "scale" not in Scaled(float(scalar)).state_dict() | Scaled(np.int64(3)).state_dict()
    norms = nn.LayerNorm(2, small), nn.RMSNorm(2, eps=small), nn.BatchNorm(2, eps=small, momentum=small)
    assert len(nn.Sequential(*norms, nn.Dropout(small), nn.MultiheadAttention(2, 1, dropout=small)).parameters()) == 9


def test_a_model_with_a_scalar_trains_under_jit_and_loads_a_file_without_it(tmp_path):
    model = Scaled(1 / np.sqrt(4))
    save_file({"layer.weight": np.ones((2, 2), "f4"), "layer.bias": np.ones(2, "f4")}, tmp_path / "weights")
    step = fl.jit(lambda x: fl.grad(lambda model: (model.layer(x) * model.scale).sum())(model))
    with pytest.warns(UserWarning, match="nor saved: scale") as seen:
        gradients = [step(fnp.ones(2, "f4")) for _ in range(3)][-1]
        assert nn.load(tmp_path / "weights", model) == ([], [])
    assert len(seen) == 1 and model.scale == 0.5 and gradients["layer.bias"].tolist() == [0.5, 0.5]


@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="needs a limit on the size of files")
def test_a_kill_during_saving_leaves_the_last_checkpoint(tmp_path):
    nn.save(path := tmp_path / "weights", nn.Linear(2, 2))
    content = path.read_bytes()
    code = f"""
        import resource, signal, sys
        from fuseline import nn
        model, sys.dont_write_bytecode = nn.Linear(60, 60), True
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        nn.save({str(path)!r}, model)
    """
    assert run_python(code=code, check=False).returncode == -signal.SIGXFSZ
    assert path.read_bytes() == content


def test_batches(device):
    x = np.arange(10)
    found = [tuple(map(np.asarray, batch)) for batch in nn.batches(x, fnp.array(-x), batch_size=4, seed=1)]
    rows = np.concatenate([first for first, _ in found])
    assert [len(a) for a, b in found if (a == -b).all()] == [4, 4, 2] and sorted(rows) == list(x) != list(rows)
    assert [a.tolist() for (a,) in nn.batches(x, batch_size=6, shuffle=False, drop_last=True)] == [list(range(6))]
    with pytest.raises(ValueError, match="one length"):
        nn.batches(x, x[1:], batch_size=2)


def test_fit_shows_progress_and_restores_the_mode(capsys):
    model, optimizer = build()
    (mean,) = nn.fit(model.eval(), loss, optimizer, data())
    assert f"loss {mean:.4g}" in capsys.readouterr().err and not model[3].training


def test_batches_with_no_seed_follow_the_global_stream():
    def order():
        fnp.random.seed(3)
        return next(iter(nn.batches(np.arange(50), batch_size=50)))[0].tolist()

    assert order() == order() != list(range(50))


def test_tied_weights_load_from_either_name_but_not_from_two_values(tmp_path):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, False))
    model[1].weight = model[0].weight
    model.load_state_dict({"1.weight": (wanted := np.float32([[1, np.nan]] * 3))})
    nn.save(tmp_path / "tied", model)
    assert nn.load(tmp_path / "tied", model) == ([], [])
    with pytest.raises(fl.WeightsError, match=r"tied here: 0.weight and 1.weight"):
        model.load_state_dict({"0.weight": np.ones((3, 2)), "1.weight": wanted})
    assert_same(model[0].weight, wanted)


def test_fit_refuses_the_optimiser_of_another_model():
    with pytest.raises(ValueError, match="made from its model"):
        nn.fit(build()[0], loss, build()[1], data(), progress=False)


def test_a_dropout_that_is_made_inside_a_jitted_function_draws_new_masks(device):
    def masks(jit):
        np.random.seed(0)
        drop = jit(lambda x: nn.Dropout(0.5)(x))
        return [np.array(drop(fnp.ones(256, "f4"))).tobytes() for _ in range(5)]

    with warnings.catch_warnings(action="error"):
        assert len(set(found := masks(fl.jit))) == 5
    assert found == masks(lambda function: function)


def test_deep_copies_of_a_dropout_draw_their_own_masks_and_disturb_nothing(device):
    np.random.seed(0)
    layer = nn.Dropout(0.5)
    state, stream = np.array(layer.random_state), np.random.get_state()[2]
    copies = [copy.deepcopy(layer) for _ in range(3)]
    model = nn.Sequential(*copies, *map(copy.deepcopy, copies))
    assert_same([layer.random_state, np.random.get_state()[2]], [state, stream])
    assert float((model(fnp.ones(30_000, "f4")) != 0).mean()) == pytest.approx(0.5**6, rel=0.2)


def test_fit_follows_the_state_of_an_optimiser_of_the_programs_own_class():
    class Decaying:
        def __init__(self, model):
            self._parameters, self.steps = model.parameters(), 0

        def step(self, gradients):
            self.steps += 1
            for name, parameter in self._parameters.items():
                parameter -= gradients[name] / self.steps

    optimizer = Decaying(model := build()[0])
    nn.fit(model, loss, optimizer, data(), epochs=2, batch_size=8, progress=False)
    assert optimizer.steps == 12


def test_a_loss_can_be_cast_outside_jit():
    step = fl.jit(stepper(*build()))
    for _ in range(3):
        wanted = np.float64(float(value := step(*map(fnp.array, data()))))
        assert_same(value.astype(np.float64), wanted)
