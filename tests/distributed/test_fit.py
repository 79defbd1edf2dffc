"""`nn.fit` inside workers, and the layers that see a whole batch through its shards."""

import contextlib
import copy
import warnings

import numpy as np
import psutil
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import distributed, nn, optim
from fuseline.nn._row_means import require_row_mean
from fuseline.nn._shards import Shard, assuming_all_count

from support import assert_same

X = np.random.default_rng(0).normal(size=(9, 3, 4))  # Batches of 7 and 2 rows leave one of three workers with none.
Y = X.sum((1, 2))
THREE = ["cpu"] * 3


@pytest.fixture(autouse=True)
def on_the_cpu():
    fl.configure(device="cpu")


def built(kind, seed=0):
    np.random.seed(seed)
    first = nn.MultiheadAttention(4, 2, 0.25, dtype="f8") if kind == "attention" else nn.BatchNorm(3, dtype="f8")
    model = nn.Sequential(first, nn.tanh, nn.Dropout(0.25), nn.Flatten(), nn.Linear(12, 1, dtype="f8"))
    return model, optim.SGD(model, 0.02, momentum=0.5)


def loss(model, x, y):
    return nn.mse_loss(model(x)[:, 0], y)


def fitted(model, optimizer, **options):
    means = nn.fit(model, loss, optimizer, (X, Y), **{"epochs": 3, "batch_size": 7, "progress": False} | options)
    return {"means": np.array(means)} | model.state_dict() | optimizer.state_dict()


def assert_close(got, wanted):
    assert got.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(got[name], np.asarray(wanted[name]), rtol=1e-11, atol=1e-13, err_msg=name)


def test_workers_start_from_the_firsts_state_and_one_may_have_no_row():
    def train():
        warnings.simplefilter("error", fl.JitWarning)
        return {kind: fitted(*built(kind, distributed.rank())) for kind in ("attention", "norm")}

    wanted = {kind: fitted(*built(kind)) for kind in ("attention", "norm")}
    first, *others = distributed.run(train, THREE)
    assert_same(others, [first] * 2)
    for kind in wanted:
        assert_close(first[kind], wanted[kind])


TOKENS = np.random.default_rng(1).integers(0, 4, (9, 3))
PADDED = np.where(np.arange(3) < np.array([3, 0, 1, 3, 0, 0, 2, 3, 1])[:, None], TOKENS, -100)
LABELLING = {
    "whole": (TOKENS, nn.cross_entropy),
    "two terms": (PADDED, lambda x, y: nn.cross_entropy(x, y) + nn.cross_entropy(x, abs(y) % 4, ignore_index=1)),
    "by example": (np.where(np.arange(3), PADDED, TOKENS), lambda x, y: fl.vmap(nn.cross_entropy)(x, y).mean()),
}


def labelled(targets, criterion):
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 4, dtype="f8"), nn.Dropout(0.25))
    groups = [{"params": "*bias*", "lr": optim.cosine_decay(0.05, 4)}]
    optimizer = optim.SGD(model, 0.02, momentum=0.5, groups=groups)

    def loss(model, x, y):
        return criterion(model(x), y)

    means = nn.fit(model, loss, optimizer, (X, targets), epochs=2, batch_size=7, progress=False)
    return {"means": np.array(means)} | model.state_dict() | optimizer.state_dict()


def test_ignored_targets_give_the_curve_of_one_worker():
    def train():
        warnings.simplefilter("error", fl.JitWarning)
        return {name: labelled(*case) for name, case in LABELLING.items()}

    got = distributed.run(train, THREE)[0]
    for name, wanted in train().items():
        assert np.isfinite(wanted["means"]).all()
        assert_close(got[name], wanted)


def test_no_iteration_of_a_long_loop_hides_its_ignored_targets():
    targets = fnp.array([[0, 1]] * 29 + [[0, -100]])

    def total(logits):
        found = fnp.zeros(())
        for step in range(30):
            found = found + nn.cross_entropy(logits, targets[step])
        return found

    with Shard(4, 0, 2).in_force():
        _, uncounted = assuming_all_count(fl.grad(total), np.eye(2))
    assert [float(each) for each in uncounted] == [0] * 29 + [1]


def test_a_function_that_loads_its_checkpoint_goes_on_after_a_killed_worker(tmp_path):
    path, killed = tmp_path / "run.safetensors", tmp_path / "killed"

    def train():
        model, optimizer = built("norm")
        if path.exists():
            nn.load(path, model, optimizer)
        for epoch in range(start := int(optimizer.state_dict()["steps"]) // 2, 3):
            outcome = fitted(model, optimizer, first_epoch=epoch, epochs=epoch + 1)
            if distributed.rank() == 0:
                nn.save(path, model, optimizer)
                if not killed.exists():
                    killed.touch()
                    psutil.Process().kill()
        return start, outcome

    wanted = fitted(*built("norm"))
    for start, outcome in distributed.run(train, THREE[:2]):
        assert start == 1
        assert_close(outcome, wanted | {"means": wanted["means"][2:]})


def test_after_an_error_the_model_is_as_the_last_whole_epoch_left_it(capsys):
    (model, optimizer), calls = built("norm"), []

    def failing(model, x, y):
        calls.extend([len(x)] * model.training)
        return loss(model, x, y) if len(calls) < 4 else None

    with pytest.raises(TypeError, match="the result of fit's loss must be floats"):
        nn.fit(model.eval(), failing, optimizer, (X, Y), epochs=3, batch_size=7, workers=2)
    wanted = fitted(*built("norm"), epochs=1)
    assert f"loss {wanted.pop('means')[0]:.4g}" in capsys.readouterr().err and not model.training
    assert_close(model.state_dict() | optimizer.state_dict(), wanted)


def test_workers_with_different_data_get_a_named_error():
    def train():
        model, optimizer = built("norm")
        nn.fit(model, loss, optimizer, (X[distributed.rank() :], Y[distributed.rank() :]), progress=False)

    with pytest.raises(distributed.WorkerMismatchError, match=r"in fit: worker 0 .* has 9 rows, but .* has 8 rows"):
        distributed.run(train, THREE[:2])


@pytest.mark.parametrize(("total", "size"), [(7, 3), (2, 5), (8, 4), (1, 2)])
def test_shards_with_a_weight_hold_each_row_once(total, size):
    shards = [Shard(total, rank, size) for rank in range(size)]
    counted = [shard for shard in shards if shard.weights[shard.rank]]
    assert [row for shard in counted for row in shard.rows] == list(range(total))
    assert [shard.weights[shard.rank] for shard in counted] == [len(shard.rows) / total for shard in counted]
    assert all(0 <= shard.rows.start < shard.rows.stop <= total for shard in shards)


@pytest.mark.every_platform
@pytest.mark.parametrize("total", [7, 3 << 22, 1 << 24], ids=["small", "beyond 31 bits", "beyond 32 bits"])
def test_dropout_in_a_shard_draws_its_part_of_the_batchs_mask(device, total):
    dropout, last = nn.Dropout(0.5), Shard(total, total - 1, total)
    twin = copy.deepcopy(dropout)
    twin.load_state_dict(dropout.state_dict())
    wanted = twin(fnp.broadcast_to(fnp.ones((), "f4"), (total, 300)))[-1:].copy()
    with last.in_force():
        got = dropout(fnp.ones((1, 300), "f4"))
    assert_same([got, dropout.random_state], [np.asarray(wanted), np.asarray(twin.random_state)])


@pytest.mark.parametrize("kind", ["GRU", "Transformer"])
def test_layers_whose_batch_is_second_draw_their_part_of_its_masks(kind):
    def outputs(x):
        np.random.seed(0)
        if kind == "GRU":
            return nn.GRU(4, 4, 2, dropout=0.25, dtype="f8")(x)[0]
        return nn.TransformerEncoderLayer(4, 2, 4, 0.25, dtype="f8")(x)

    wanted = outputs(X)[:, 1:]
    with Shard(3, 1, 2).in_force():
        assert_close({"outputs": outputs(X[:, 1:])}, {"outputs": wanted})


def test_workers_that_share_a_gpu_give_the_curve_of_one(nvidia_gpu):
    fl.configure(device="cuda", min_gpu_elements=0)
    for kind in ("attention", "norm"):
        assert_close(fitted(*built(kind), workers=2), fitted(*built(kind)))


LOSSES = {
    "mean": (True, lambda out, y: nn.mse_loss(out, y) + 3),
    "noisy": (True, lambda out, y: nn.mse_loss(out, y + fnp.random.normal(size=len(y)))),
    "sum": (False, lambda out, y: nn.mse_loss(out, y, reduction="sum")),
    "masked": (False, lambda out, y: ((out - y) ** 2 * (y > 0)).sum() / (y > 0).sum()),
    "pairs": (False, lambda out, y: nn.cross_entropy(out[:, None] * y, fnp.arange(len(y)))),
}


@pytest.mark.parametrize("name", LOSSES)
def test_only_a_mean_over_rows_may_be_shared_and_the_trial_changes_nothing(name):
    (model, _), (is_mean, criterion) = built("norm"), LOSSES[name]
    before, state = {name: np.array(x) for name, x in model.state_dict().items()}, np.random.get_state()[1:3]
    with contextlib.nullcontext() if is_mean else pytest.raises(ValueError, match="must be a mean over the rows"):
        require_row_mean(model, lambda x, y: criterion(model(x)[:, 0], y), [X, Y], 9)
    assert_same([model.state_dict(), np.random.get_state()[1:3]], [before, state])
    assert all(each.training for each in model.modules())


def test_workers_refuse_a_summed_loss():
    model, optimizer = built("norm")
    with pytest.raises(ValueError, match="must be a mean over the rows"):
        nn.fit(model, lambda model, x: model(x).sum(), optimizer, (X,), workers=["cpu"] * 2, progress=False)
