"""A long plan with a check, once it has run often enough to go through its generated function."""

import contextlib
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.errors import LostValueError
from fuseline.runtime.launch import job

from support import assert_same, backend, counted
from support.emulator import Graph

pytestmark = pytest.mark.usefixtures("one_graph")
emulated_only = pytest.mark.parametrize("device", ["emulated"], indirect=True)
TABLE, GOOD, BAD = np.arange(50) * 3, np.arange(40), np.arange(40) + 11


def advance(xp, state, table, index):
    state[...] = (xp.roll(state - state.max(), 1) + table[index]) % 97
    square = state.reshape(5, 8) * 1.0
    return xp.roll(square - square.sum(0), 2, 1).max(1), square.T @ square, (state - state.sum()).min()


class Loop:
    def __init__(self):
        self.jitted, self.wanted = fl.jit(lambda *arrays: advance(xp, *arrays)), np.arange(40)
        self.state, self.table, self.good, self.bad = map(xp.array, (self.wanted, TABLE, GOOD, BAD))
        fl.evaluate(self.bad + self.good)
        for _ in range(10):
            self.step()

    def step(self):
        return self.jitted(self.state, self.table, self.good), advance(np, self.wanted, TABLE, GOOD)


@pytest.mark.parametrize("keeps_the_last", [False, True])
def test_it_needs_no_search_for_blocks(fresh, monkeypatch, keeps_the_last):
    loop, last = Loop(), None
    for turn in range(20):
        if turn == 12:
            monkeypatch.delattr(job, "bind")
            monkeypatch.delattr(Graph, "update")
        last = last if keeps_the_last else None
        last = loop.step()
    monkeypatch.undo()
    assert_same([last[0], loop.state], [last[1], loop.wanted])


@emulated_only
def test_error_flags_follow_the_graph_into_pinned_memory(fresh):
    loop = Loop()
    backend().history.clear()
    graphs = backend().graph_launches
    with counted() as grown:
        for _ in range(3):
            loop.step()
    copies = [each for each in backend().history if each[0] != "launch"]
    assert copies == [("download", fresh.residency.order.main, True)] * 3
    assert backend().graph_launches == graphs + 3
    assert grown["allocations"] == 0 and grown["bytes_to_host"] == 3 * 8


@emulated_only
@pytest.mark.parametrize("later_steps", [0, 1])
def test_a_bad_index_fails_what_follows_it_and_nothing_before(fresh, later_steps):
    loop = Loop()
    before, results = loop.step(), [loop.jitted(loop.state, loop.table, loop.bad)]
    for _ in range(later_steps):
        results.append(loop.step()[0])
    for array in (loop.state, loop.state, *itertools.chain(*results)):
        with pytest.raises(IndexError, match=r"index 50 is out of bounds .* test_steady\.py"):
            np.asarray(array)
    assert_same(*before)


def in_a_thread(step):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(step).result()


def after_a_release(step):
    fl.release_memory()
    return step()


def under(context):
    def run(step):
        with context():
            return step()

    return run


def test_it_gives_way_to_whatever_is_unusual(fresh):
    loop, kept = Loop(), []
    fl.evaluate(ballast := xp.arange(1 << 17) + 1)  # It alone fills the smallest budget.
    for interlude in (
        in_a_thread,
        after_a_release,
        under(lambda: fl.settings(memory_pool=False)),
        under(lambda: fl.settings(pinned_memory=False)),
        under(lambda: fl.settings(memory_limit=1 << 20)),
        under(lambda: fl.settings(cuda={"graphs": False})),
        under(fl.profile),
    ):
        kept.append(interlude(lambda: [loop.step() for _ in range(3)][-1]))
        for _ in range(4):
            loop.step()
    assert_same([loop.state, *(got for got, _ in kept)], [loop.wanted, *(wanted for _, wanted in kept)])
    assert_same(ballast, np.arange(1 << 17) + 1)


@emulated_only
def test_no_interrupt_hides_a_bad_index(fresh):
    def interrupt(frame, event, argument):
        nonlocal countdown
        is_ours = all("fuseline" in str(each.f_globals.get("__package__")) for each in (frame, frame.f_back or frame))
        if event == "call" and is_ours and frame.f_code.co_name not in ("__del__", "__init__", "<genexpr>"):
            countdown -= 1
            if countdown == 0:
                countdown = -1
                raise KeyboardInterrupt

    loop, outcomes = Loop(), set()
    for place in itertools.count(1):
        loop.state, loop.wanted, countdown = xp.array(GOOD) + 0, GOOD.copy(), place
        loop.step()
        sys.setprofile(interrupt)
        with contextlib.suppress(KeyboardInterrupt, IndexError):
            loop.jitted(loop.state, loop.table, loop.bad)
        sys.setprofile(None)
        with contextlib.suppress(IndexError):
            fl.synchronize()
        try:
            assert_same(loop.state, loop.wanted, label=str(place))
            outcomes.add(None)
        except (IndexError, LostValueError) as error:
            outcomes.add(isinstance(error, IndexError))
        if countdown > 0:
            break
    assert outcomes == {None, True, False}


def test_a_graph_with_a_library_call_serves_recordings_and_replays_in_turn(fresh):
    def work(xp, x, scale):
        for _ in range(3):
            x = (x @ x) * scale
        return x

    x = np.random.default_rng(0).random((6, 6))
    ours = xp.array(x)
    for scale in np.linspace(0.1, 0.9, 8).tolist():
        jitted = fl.jit(lambda x: work(xp, x, scale))
        for _ in range(2):
            np.testing.assert_allclose(jitted(ours), work(np, x, scale))
