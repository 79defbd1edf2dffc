"""Execution modes, graphs and streams."""

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp

from support import assert_same, backend, counted, sample
from support.emulator import Graph

emulated_only = pytest.mark.parametrize("device", ["emulated"], indirect=True)


@pytest.mark.parametrize(
    ("mode", "outside", "inside"), [("auto", 0, 0), ("deferred", 0, 0), ("eager", 3, 3), ("scoped", 3, 0)]
)
def test_execution_modes(device, mode, outside, inside):
    a = xp.array(np.arange(9))
    fl.synchronize()
    fl.configure(execution_mode=mode)
    with counted() as before:
        first = (a + 1) * a - 2
    fl.evaluate(first)
    with counted() as whole, fl.deferred(), counted() as during:
        second = (a + 1) * a - 2
    assert (before["launches"], during["launches"], whole["launches"]) == (outside, inside, inside or 1)
    assert_same(first, np.asarray(second))


def test_eager_raises_a_bad_index_at_the_call(device):
    fl.configure(execution_mode="eager")
    index = xp.arange(4) + 1
    with pytest.raises(IndexError):
        xp.arange(4)[index]


def step(xp, x, w, b, rate):
    hidden = xp.maximum(x @ w + b, 0)
    return xp.roll(hidden, 1, 0) * rate - hidden.max(0), x.sum(0) * rate


@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize("keep", [True, False])
def test_a_replay_sees_new_scalars_and_buffers_and_overwrites_nothing(device, graphs, keep):
    fl.configure(cuda={"graphs": graphs})
    w, b, results = sample((40, 40)), sample(40), []
    ours, inputs = (xp.array(w), xp.array(b)), []
    with counted() as grown:
        for turn, rate in enumerate([1.0, 1.0, 2.0, 0.0, -0.0, 0.0, 3.0] * 4):
            x = sample((50, 40), seed=turn)
            inputs.append(xp.array(x))
            results.append((step(xp, inputs[-1], *ours, rate), step(np, x, w, b, rate)))
            fl.evaluate(results[-1][0])
            if not keep:
                assert_same(*results.pop())
                inputs.clear()
    assert grown["graph_replays"] >= 27 and grown["launches"] >= 28 * 4
    for got, wanted in results:
        assert_same(got, wanted)


def test_fresh_buffers_are_patched_into_a_graph_of_kernels(device):
    u, history, wanted = xp.arange(64), [], [np.arange(64)]
    for turn in range(12):
        u = xp.roll(xp.roll(u + turn, 1) + u * 2, 2) + xp.roll(u, 3).sum()
        history.append(u)
        fl.evaluate(u)
        wanted.append(np.roll(np.roll(wanted[-1] + turn, 1) + wanted[-1] * 2, 2) + wanted[-1].sum())
    assert_same(history, wanted[1:])


def branches(arrays):
    return [xp.roll(a - a.sum(0), 1) for a in arrays]


@emulated_only
@pytest.mark.parametrize(("settings", "streams", "graphs"), [
    ({}, 3, 2), ({"compute_streams": 2}, 2, 2), ({"compute_streams": 1}, 1, 2),
    ({"cuda": {"graphs": False}}, 3, 0), ({"cache_graphs": False}, 1, 0),
], ids=str)  # fmt: skip
def test_independent_kernels_go_on_their_own_streams(device, settings, streams, graphs):
    fl.configure(**settings)
    size = 100 + len(str(settings)) + streams  # a plan that no other test has run
    hosts, before = [sample((size, 9), seed=n) for n in range(6)], backend().graph_launches
    arrays = [xp.array(host) for host in hosts]
    fl.evaluate(arrays[0] + 0)
    for _ in range(4):
        backend().history.clear()
        assert_same(branches(arrays), [np.roll(a - a.sum(0), 1) for a in hosts])
    assert len({stream for kind, stream, _ in backend().history if kind == "launch"}) == streams
    assert backend().graph_launches - before == graphs


@emulated_only
def test_a_failed_capture_falls_back_to_plain_launches(device, monkeypatch):
    monkeypatch.setattr(backend(), "can_capture", False)
    host, before = sample((77, 5)), backend().graph_launches
    for _ in range(5):
        assert_same(branches([xp.array(host)]), [np.roll(host - host.sum(0), 1)])
    assert backend().graph_launches == before


@emulated_only
def test_a_steady_loop_finds_its_addresses_again(device, monkeypatch):
    @fl.jit
    def advance(states, total):
        for state in states:
            state[...] = xp.roll(state, 1) + total[0]
        return sum(states) % 3

    states, total = [xp.arange(40) * n for n in range(5)], xp.ones(40, int)
    hosts, wanted, patches = [np.arange(40) * n for n in range(5)], np.ones(40, int), []
    monkeypatch.setattr(Graph, "update", lambda *args, update=Graph.update: patches.append(turn) or update(*args))
    for turn in range(24):  # noqa: B007
        total, hosts = advance(states, total), [np.roll(host, 1) + wanted[0] for host in hosts]
        wanted = sum(hosts) % 3
    assert_same([total, states], [wanted, hosts])
    assert max(patches, default=0) < 16


@emulated_only
def test_a_later_loop_takes_over_the_graphs_of_earlier_ones(device, monkeypatch):
    step, patches, kept = fl.jit(lambda x, table: xp.roll(x + table.sum(), 1) + x.max()), [], []
    monkeypatch.setattr(Graph, "update", lambda *args, update=Graph.update: patches.append(1) or update(*args))
    for loop in range(4):
        kept.append(xp.full(41, loop) + 0)
        x, wanted = xp.zeros(41, int), np.zeros(41, int)
        for turn in range(16):
            x, wanted = step(x, kept[-1]), np.roll(wanted + 41 * loop, 1) + wanted.max()
            if turn == 11:
                patches.clear()
        assert_same(x, wanted)
        assert not patches
