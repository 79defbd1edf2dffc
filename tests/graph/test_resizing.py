"""A log that differs from earlier ones only in its sizes gets the planner's plan without the planner."""

import dataclasses
import math

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline import nn
from fuseline.graph import resizing
from fuseline.graph.ir.sizes import SizeTape
from fuseline.graph.ir.tape import Mismatch
from fuseline.runtime.device import device_for

from support import assert_same, checking_plans, counted, sample


@pytest.fixture
def planner(device, monkeypatch):
    fl.synchronize()
    monkeypatch.setattr(device_for(fl.get_config()).builder, "_planner", planner := resizing.Planner())
    with checking_plans(monkeypatch):
        yield planner


def planned(program, sizes):
    """The sizes at which the planner ran."""
    found = []
    for size in sizes:
        with counted() as grown:
            assert_same(program(xp, size), program(np, size), rtol=1e-4)
        assert grown["plans"]
        found += [size] * (grown["plans"] > grown["resized_plans"])
    return found


def centred(xp, size):
    x = xp.array(sample((7, size), int))
    return x - x.max(1, keepdims=True)


def eliminated(xp, size):
    a = xp.array(sample((60, 60), int))
    a[size + 1 :, size + 1 :] -= a[size + 1 :, size, None] * a[size, size + 1 :]
    return a


def ragged(xp, size):
    a, b = xp.array(sample(size, int)), xp.array(sample(1000, int, 1))
    return xp.concatenate([a[1:] - a[:-1], b[size:] * 2])[::-1].copy()


@pytest.mark.parametrize("program", [centred, eliminated, ragged])
def test_only_the_first_sizes_are_planned(planner, program):
    assert planned(program, [41, 43, 45, 34, 47, 53, 39]) == [41, 43, 45]


def test_a_size_that_would_be_planned_otherwise_gets_a_variant_of_its_own(planner):
    assert planned(centred, [101, 103, 105, 107, 19, 21, 109, 23]) == [101, 103, 105, 19]


def test_sizes_that_are_one_or_equal_make_another_skeleton(planner):
    assert planned(centred, [9, 10, 11, 1, 7, 13]) == [9, 10, 11, 1, 7]


def test_a_write_races_with_a_read_at_some_sizes_only(planner):
    def shifted(xp, size):
        a = xp.array(sample(400, int))
        a[:300:5] += a[size : size + 300 : 5]
        return a

    assert planned(shifted, [11, 12, 13, 14, 15, 16, 20, 17]) == [11, 12, 13, 15]


def test_a_cached_trace_has_the_skeleton_of_its_function(planner):
    def variance(xp, size):
        x, y = xp.array(sample((7, size))), xp.array(sample((7, size), seed=1))
        return xp.where(x * 2 > 0, xp.var(y, axis=1, keepdims=True), x)

    for size in (111, 113, 115):
        planned(variance, [size])
    with counted() as grown:
        for _ in range(4):
            assert_same(variance(xp, 117), variance(np, 117), rtol=1e-4)
    assert grown["plans"] == grown["resized_plans"]


@pytest.mark.parametrize("wrap", [lambda function: function, fl.jit], ids=["plain", "jit"])
def test_an_encoder_plans_and_compiles_nothing_for_new_lengths(planner, wrap):
    embedding = nn.Embedding(60, 8)
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval()
    encode = wrap(lambda ids: layer(embedding(ids), src_key_padding_mask=ids == 0))
    for lengths in (41, 43, 45, 47), (49, 53):
        with counted() as grown:
            results = [np.asarray(encode(xp.array(np.arange(length)[None]))) for length in lengths]
    assert grown["plans"] == grown["resized_plans"] > 0 and not grown["compiles"]
    with fl.settings(cache_graphs=False):
        assert_same(encode(xp.array(np.arange(53)[None])), results[-1])


@pytest.mark.large
def test_a_softmax_of_many_short_rows_compiles_nothing_for_a_new_length(planner):
    def softmax(xp, size):
        x = xp.array(sample((2000, size)))
        e = xp.exp(x - x.max(1, keepdims=True))
        return e / e.sum(1, keepdims=True)

    planned(softmax, [17, 19, 21])
    with counted() as grown:
        assert not planned(softmax, [23, 25])
    assert not grown["compiles"] + grown["disk_cache_hits"]


@pytest.mark.large
def test_stencils_are_planned_at_each_size(planner, monkeypatch):
    def smoothed(xp, size):
        u = xp.array(sample((size, size)))
        for _ in range(4):
            u = (xp.roll(u, 1, 0) + xp.roll(u, -1, 1)) / 2
        return u

    assert planned(smoothed, range(601, 605)) == [601, 602, 603, 604]
    assert not any(family.traced for family in planner._families.values() if family.has_stencils)
    monkeypatch.setattr(resizing._Family, "is_worth_tracing", True)
    assert planned(smoothed, [605, 606]) == [605, 606]


def test_variants_that_serve_nothing_are_made_ever_more_rarely(planner, monkeypatch):
    figures = resizing._Variant.figures
    made = {}
    monkeypatch.setattr(
        resizing._Variant, "figures", lambda own, n: figures(own, n) if made.setdefault(id(own), n) == n else None
    )
    planned(centred, range(201, 221))
    assert {family.traced for family in planner._families.values()} == {4}


def test_the_skeletons_are_bounded(planner, monkeypatch):
    monkeypatch.setattr(resizing, "_MAX_ENTRIES", 20)
    for count in range(1, 6):
        fl.evaluate(sum([xp.array(sample(77, int))] * count))
    assert 0 < sum(family.weight for family in planner._families.values()) <= 20


def test_debug_reports_a_resized_plan_that_is_not_the_planners(device, monkeypatch):
    fl.configure(debug=True, execution_mode="deferred")
    planned(centred, [301, 303, 305, 307])
    finish = resizing.finish_plan
    monkeypatch.setattr(resizing, "finish_plan", lambda *args: dataclasses.replace(finish(*args), lasting=frozenset()))
    result = centred(xp, 309)
    with pytest.raises(fl.DeviceError, match="resized plan differs"):
        fl.evaluate(result)
    monkeypatch.undo()
    assert_same(result, centred(np, 309))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: max(a, b) - min(a, 7),
        lambda a, b: divmod(100, a)[1] + abs(a - b) * (not a % 2),
        lambda a, b: len({a + 1, b, a * 2 - b}),
        lambda a, b: {0: 5, 1: 6}.get(b - a, a),
        lambda a, b: len(range(a)) + round(b / a) + int(b / 2) + math.isqrt(b),
        lambda a, b: sorted([(b, 0), (a, 1), (5, 2)])[0][1] - (a != b - 2),
    ],
)
def test_a_tape_gives_what_its_function_gives_or_refuses(function):
    pairs = [(a, b) for a in range(2, 9) for b in range(2, 9) if a != b]
    for first in pairs:
        symbolic = SizeTape(first)
        tape, [[cell]] = symbolic.finished([[function(*symbolic.sizes)]])
        for pair in pairs:
            try:
                assert tape.play(pair)[cell] == function(*pair)
            except Mismatch:
                assert pair != first
