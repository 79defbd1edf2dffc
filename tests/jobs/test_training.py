"""Data-parallel training on each engine. test_ray.py runs these again on a cluster of two nodes."""

import functools
import os
from pathlib import Path

import numpy as np
import psutil
import pytest

import fuseline as fl
from fuseline import distributed, nn, optim
from fuseline.jobs import WorkerLostError

from support import assert_same, is_gone

X = np.random.default_rng(0).normal(size=(31, 4))  # Batches of 14, 14 and 3 rows leave the workers 1 and 2 of the last.
LABELS = X[:, :3].argmax(1)


@pytest.fixture(autouse=True)
def on_the_cpu():
    fl.configure(device="cpu")


def loss(model, x, labels):
    return nn.cross_entropy(model(x), labels)


def fitted(loss, **options):
    np.random.seed(0)
    layers = nn.Linear(4, 8, dtype="f8"), nn.BatchNorm(8, dtype="f8"), nn.tanh, nn.Dropout(0.3)
    optimizer = optim.SGD(model := nn.Sequential(*layers, nn.Linear(8, 3, False, dtype="f8")), 0.1, momentum=0.9)
    means = nn.fit(model, loss, optimizer, (X, LABELS), epochs=3, batch_size=14, progress=False, **options)
    return {"means": np.array(means)} | {
        n: np.array(x) for n, x in (model.state_dict() | optimizer.state_dict()).items()
    }


def logged_loss(folder, fatal_step, model, x, labels):
    """Each worker notes its process, that one's parent and a draw at each step. The second is killed once."""
    if not model.training:  # The trial of the loss is no step.
        return loss(model, x, labels)
    with open(log := Path(folder, str(distributed.rank())), "a") as file:
        print(os.getpid(), os.getppid(), np.random.randint(1 << 30), file=file)
    if distributed.rank() == 1 and len(log.read_text().splitlines()) == fatal_step:
        psutil.Process().kill()
    return loss(model, x, labels)


@pytest.fixture(scope="module")
def two_workers(engine, tmp_path_factory):
    """It gives the outcome, and for each worker a row of its log for each step."""

    @functools.cache
    def two_workers(fatal_step):
        folder = tmp_path_factory.mktemp("logs")
        outcome = fitted(functools.partial(logged_loss, folder, fatal_step), workers=2, **engine)
        return outcome, [np.loadtxt(folder / name, int) for name in "01"]

    return two_workers


def test_two_workers_give_the_curve_and_the_state_of_one(two_workers, engine):
    (got, logs), wanted = two_workers(None), fitted(loss)
    assert got.keys() == wanted.keys() and wanted["means"][-1] < wanted["means"][0]
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], rtol=1e-11, atol=1e-13, err_msg=name)
    assert (logs[0][0, 1] != logs[1][0, 1]) == bool(engine), "on Ray, each worker is the child of another node"


def test_after_a_killed_worker_fit_goes_on_from_the_last_epoch_with_the_same_bits(two_workers, caplog, eventually):
    got, logs = two_workers(5)
    assert_same(got, two_workers(None)[0])
    assert sorted(np.unique(logs[1][:, 0], return_counts=True)[1]) == [5, 6]
    draws = [list(dict.fromkeys(log[:, 2])) for log in (*logs, *two_workers(None)[1])]
    assert draws[:2] == draws[2:] and len({*draws[0], *draws[1]}) == 18
    assert "worker 1 on cpu:0 was lost" in caplog.text
    eventually(lambda: all(is_gone(int(pid)) for log in logs for pid in log[:, 0]))


def test_a_worker_that_dies_with_no_restart_left_ends_the_others(engine, tmp_path, eventually):
    def train():
        (tmp_path / str(os.getpid())).touch()
        distributed.mean(1.0)
        if distributed.rank() == 1:
            psutil.Process().kill()
        distributed.mean(1.0)

    with pytest.raises(WorkerLostError, match=r"worker 1 on cpu:0 was lost: .*No restart is left"):
        distributed.run(train, 2, max_restarts=0, **engine)
    eventually(lambda: [is_gone(int(pid)) for pid in os.listdir(tmp_path)] == [True, True])


def test_run_gives_each_workers_result_as_arrays_of_the_programs_own(engine):
    def train():
        own = np.arange(100_000.0) * (distributed.rank() + 1)  # It crosses in shared memory, or in Ray's store.
        return distributed.rank(), distributed.size(), distributed.mean(own)

    results = distributed.run(train, 2, **engine)
    assert [result[:2] for result in results] == [(0, 2), (1, 2)]
    for *_, array in results:
        assert type(array) is np.ndarray and array.flags.writeable
        assert_same(array, np.arange(100_000.0) * 1.5)
