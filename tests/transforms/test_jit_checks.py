"""A replay does not wait for the last one's tests, and several tests share one array of error flags."""

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.runtime.log import checks, recorder
from fuseline.runtime.log.records import log
from fuseline.transforms.tracing import error_flags, trace

from support import assert_same, counted

pytestmark = [pytest.mark.filterwarnings("error::fuseline.JitWarning"), pytest.mark.every_platform]
pytestmark.append(pytest.mark.usefixtures("one_graph"))
TABLE = np.arange(10) * 3
COUNT = 9


@fl.jit
def look_up(table, indices):
    return [table[index + 0] for index in indices]


def indices(*bad):
    return [xp.array([n, 10 + n if n in bad else 2]) for n in range(COUNT)]


def raises_for_good(array, index):
    for _ in range(2):
        with pytest.raises(IndexError, match=f"{index} is out of bounds"):
            np.asarray(array)


@pytest.mark.parametrize("bad", [0, 4, COUNT - 1])
def test_only_the_faulty_look_up_fails(device, bad):
    table = xp.array(TABLE)
    for _ in range(3):
        found = look_up(table, indices(bad))
        raises_for_good(found.pop(bad), 10 + bad)
        assert_same(found, [TABLE[[n, 2]] for n in range(COUNT) if n != bad])


def test_a_fault_reaches_the_replays_that_were_launched_behind_it(device):
    table, small = xp.array(TABLE), xp.array(np.arange(30) % 10)
    fl.evaluate(look_up(small, look_up(table, indices())), look_up(small, look_up(table, indices())))
    first = look_up(table, indices(3))
    first[5] = xp.array([1, 77])
    try:
        second = look_up(small, first)
    except IndexError:
        assert device in ("cpu", "avx2", "sse2")  # It knows at once.
        second = None
    with pytest.raises(IndexError, match="13 is out of bounds"):
        fl.synchronize()
    if second is not None:
        raises_for_good(second[3], 13)
        raises_for_good(second[5], 77)
        assert_same(second[0], TABLE[[0, 2]] % 10)


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_an_interrupted_wait_loses_no_test_and_no_value(device, monkeypatch):
    table, good = xp.array(TABLE), indices()
    fl.evaluate(look_up(table, good), look_up(table, good))
    with counted() as grown:
        first = look_up(table, indices(1))
    assert grown["bytes_to_host"] == 8 * COUNT

    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checks, "fetch_small", interrupt)
        look_up(table, good)
    raises_for_good(first[1], 11)
    assert_same([first[0], table], [TABLE[[0, 2]], TABLE])


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_a_trace_with_no_room_to_pack_its_error_flags_is_refused(device, monkeypatch):
    def pack_into_a_full_log():
        monkeypatch.setattr(recorder, "_LONGEST_TRACE", len(log.records))
        log.limit = len(log.records)
        error_flags.pack_error_flags()

    monkeypatch.setattr(trace, "pack_error_flags", pack_into_a_full_log)
    table, step = xp.array(TABLE), fl.jit(look_up.__wrapped__)
    with pytest.warns(fl.JitWarning, match="too many operations"):
        for _ in range(2):
            assert_same(step(table, indices()), [TABLE[[n, 2]] for n in range(COUNT)])
