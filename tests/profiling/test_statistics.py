"""Figures and advice, from records with known times."""

import dataclasses
from array import array

import numpy as np
import pytest

from fuseline.backends import platforms
from fuseline.profiling import history
from fuseline.profiling.figures import Line
from fuseline.profiling.history import Command, Record, Work
from fuseline.profiling.profile import Profile

GPU = dataclasses.replace(platforms.host(), platform="cuda", kind="discrete")
FIRST, SECOND = Line("a.py", 1, "a"), Line("a.py", 2, "b")


def kernel(line=FIRST, nbytes=1000, identity=None):
    work, made = Work(), history.kernel_for(identity, f"map at {line}", "cuda:0", (line,), None)
    work.kind, work.commands = "kernel", [Command("kernel", made.name, "cuda:0", "0", ((line, 1.0),), made, nbytes)]
    return work


def timed(work, start, seconds, nbytes=0):
    work = history.single(work, work, "cuda:0", "0", SECOND) if isinstance(work, str) else work
    return Record(work, start, array("d", [0]), array("d", [seconds]), nbytes)


def profile_of(records, seconds=1.0):
    found = Profile(0.0)
    found._close(seconds, [GPU], records)
    return found


def test_statistics_match_numpys():
    times = np.random.default_rng(0).integers(1, 10**6, (3, 137)) / 1e9
    works = [kernel(), kernel(identity=2), kernel(SECOND)]
    found = profile_of([timed(work, 0, t) for turn in times.T for work, t in zip(works, turn, strict=True)])
    by_name = {each.name: each for each in found.kernels}
    for name, own in zip(["map at a.py:1", "map at a.py:1 #2", "map at a.py:2"], times, strict=True):
        k = by_name[name]
        wanted = np.quantile(own, [0, 0.5, 0.95, 0.99, 1], method="inverted_cdf")
        np.testing.assert_allclose([k.min, k.median, k.p95, k.p99, k.max], wanted, 1e-12)
        np.testing.assert_allclose([k.mean, k.bandwidth, k.count], [own.mean(), 1000 / own.mean(), 137])


def test_work_side_by_side_counts_once():
    spans = [(0.1, 0.2), (0.15, 0.05), (0.25, 0.15), (0.7, 0.1)]
    found = profile_of([timed(work, *span) for work in (kernel(), "compile") for span in spans])
    assert (found.utilization, found.compile_seconds) == pytest.approx((0.4, 0.4))
    assert profile_of([timed(kernel(), 0, 0.1), Record(kernel(), 0.5)]).utilization is None


@pytest.mark.parametrize(
    ("factor", "later_bytes", "count", "trend"),
    [(1.02, 9, 20, "steady"), (1.5, 9, 20, "slowing"), (0.5, 9, 20, "quickening"), (2, 18, 20, None), (2, 9, 3, None)],
)
def test_trend(factor, later_bytes, count, trend):
    halves = (kernel(nbytes=9), 1e-3), (kernel(nbytes=later_bytes), factor * 1e-3)
    assert profile_of([timed(work, 0, seconds) for work, seconds in halves for _ in range(count)]).trend == trend


@pytest.mark.parametrize(("others", "name", "line"), [
    ([timed("upload", 0, 0.01, 99), timed("compile", 0, 0.2), timed("fallback", 0, 0.01)], None, None),
    ([timed("download", 0, 0.5, 99)], "transfer-bound", SECOND),
    ([timed("compile", n / 10, 0.05) for n in range(5)], "recompiling", SECOND),
    ([timed("compile", 0, 0.05) for n in range(5)], None, None),
    ([timed("plan", n / 10, 0.02) for n in range(9)], "recompiling", SECOND),
    ([timed("spill", 0, 0.001, 99)], "spilling", SECOND),
    ([timed("fallback", 0, 0.3)], "falling back", SECOND),
])  # fmt: skip
def test_advice(others, name, line):
    found = profile_of([timed(kernel(), 0, 0.6), *others])
    assert [(each.name, each.line) for each in found.bottlenecks] == [(name, line)] * bool(name)


def test_plans_that_share_a_line_are_a_fault_whichever_line_leads():
    def plan(lead):
        work, shares = Work(), ((Line("a.py", 10 + lead, "c"), 0.6), (SECOND, 0.4))
        work.kind, work.commands = "plan", [Command("plan", "plan", "host", "main", shares)]
        return work

    (found,) = profile_of([timed(plan(n), n / 10, 0.05) for n in range(7)]).bottlenecks
    assert (found.name, found.line) == ("recompiling", SECOND) and "planned 7 times" in found.evidence


@pytest.mark.parametrize(("seconds", "names"), [(1.0, ["launch-bound"]), (0.0012, [])])
def test_short_kernels_are_a_fault_only_if_the_device_idles(seconds, names):
    work = kernel()
    found = profile_of([timed(work, n * 6e-6, 5e-6) for n in range(200)], seconds)
    assert [each.name for each in found.bottlenecks] == names


def test_an_empty_profile_has_no_figures():
    found = profile_of([])
    assert not (found.kernels or found.lines or found.transfers or found.spans or found.bottlenecks or found.notes)
    assert (found.utilization, found.trend, found.compiles) == (None, None, 0)
