"""Gradients that go from card to card: between emulators through a mock of NCCL, and with one rank on a real card."""

import sys
import threading

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import distributed, nn, optim
from fuseline.distributed import _averaging, _nccl, mean, rank
from fuseline.distributed._messages import Purpose
from fuseline.jobs import WorkerLostError

from support import assert_same, counted, mock_nccl

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NCCL is only for Linux")
TERMS = np.float32(np.random.default_rng(0).normal(size=(3, 1000)))


def curve():
    np.random.seed(0)
    model, x = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm(3), nn.Dropout(0.2)), TERMS[0, :14].reshape(7, 2)
    options = {"epochs": 2, "batch_size": 7, "progress": False}
    return np.array(nn.fit(model, lambda model, x: (model(x) ** 3).mean(), optim.SGD(model, 0.1), (x,), **options))


def test_cards_add_in_rank_order_and_nothing_passes_through_the_host(tmp_path):
    def train():
        mock_nccl.install(tmp_path, rank())
        own, found = fnp.array(TERMS[rank()]), []
        for _ in range(2):
            with counted() as grown:
                found.append(mean({"a": own[:990] * 2, "b": own[990:].reshape(2, 5) * 2, "c": own[0].astype("f8")}))
                fl.evaluate(*found[-1].values())
        return found, grown["bytes_to_host"], mock_nccl.Communicator.calls[:4], curve()

    total, wide = (2 * TERMS[0] + 2 * TERMS[1] + 2 * TERMS[2]) / 3, TERMS[:, 0].astype("f8").sum() / 3
    wanted = {"a": total[:990], "b": total[990:].reshape(2, 5), "c": wide}
    calls = [("alltoall", 3 * 1344), ("allgather", 1344), ("alltoall", 3 * 32), ("allgather", 32)]
    for *results, means in distributed.run(train, ["cpu"] * 3):
        assert_same(results, [[wanted] * 2, 0, calls])
        assert_same(means, curve(), rtol=1e-5)


def test_workers_on_one_card_go_through_the_host(tmp_path):
    def train():
        mock_nccl.install(tmp_path, 0)
        return (got := mean(fnp.array(TERMS[rank()]))), str(got.device), mock_nccl.Communicator.calls

    assert_same(distributed.run(train, ["cpu"] * 2), [((TERMS[0] + TERMS[1]) / 2, "cpu:120", [])] * 2)


def test_a_disagreement_is_found_before_a_transfer(tmp_path):
    def train():
        mock_nccl.install(tmp_path, rank())
        return [mean(fnp.ones(3 + step * rank())) for step in range(2)]

    with pytest.raises(distributed.WorkerMismatchError, match=r"float64\[3\], but .* float64\[4\]"):
        distributed.run(train, ["cpu"] * 2)
    assert len(list(tmp_path.iterdir())) == 4


def test_a_transfer_that_fails_or_never_ends_loses_its_worker(tmp_path, caplog):
    def broken(self, sendbuf, recvbuf):
        if rank() == 0 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise RuntimeError("remote process exited")
        threading.Event().wait()

    def train():
        timeout = 0.1 if (tmp_path / "failed").exists() else 600
        mock_nccl.install(tmp_path / str(timeout), rank())
        mean(fnp.ones(3))
        mock_nccl.Communicator.alltoall, _nccl.group.timeout = broken, timeout
        mean(fnp.ones(3))

    with pytest.raises(WorkerLostError, match=r"a transfer through NCCL did not end in 0\.1 s"):
        distributed.run(train, ["cpu"] * 2, max_restarts=1)
    assert "a transfer through NCCL raised RuntimeError('remote process exited')" in caplog.text


def test_without_the_binding_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "nccl.core", None)
    with pytest.raises(fl.DeviceError, match=r'pip install "\.\[nccl\]"'):
        _nccl.Cards(Purpose("mean", ()))


def test_one_rank_on_a_real_card(nvidia_gpu):
    """`mean` does not use NCCL for a single worker, so this calls what it would."""
    pytest.importorskip("nccl.core", reason="needs the extra `nccl`")
    values = np.random.default_rng(0).normal(size=3_000_001)
    cases = [values.astype("f4"), values[:1000], values[:1].astype("c8"), values[:0]]

    def train():
        cards, found = _nccl.connection(purpose := Purpose("mean", ())), []
        for case in cases:
            for step in range(4):  # Later steps replay plans on the same blocks, with other values.
                found.append(_averaging.between_cards(fnp.array(case) * step, cards, purpose) + 1)
        return found

    assert_same(distributed.run(train, ["cuda"]), [[case * step + 1 for case in cases for step in range(4)]])
