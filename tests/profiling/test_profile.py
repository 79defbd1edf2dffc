"""The profiler. The emulator's clock moves only with its work, so what depends on times is tested there."""

import inspect
import logging
import os
import threading

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.profiling import clock, history, profile

from support import assert_same, backend, budget_of, counted, quiet, run_python, sample

emulated_only = pytest.mark.parametrize("device", ["emulated"], indirect=True)


def marked(function, mark):
    lines, first = inspect.getsourcelines(function)
    (number,) = [first + n for n, line in enumerate(lines) if line.rstrip().endswith(f"# {mark}")]
    return number


def cost_of(found, function, mark):
    (cost,) = [cost for cost in found.lines if cost.line[:2] == (__file__, marked(function, mark))]
    return cost


def two_kernels(a, b):
    centred = a - a.sum(0)  # columns
    return xp.roll(centred, 1, 0) + b  # rolled


@pytest.mark.every_platform
@pytest.mark.parametrize("wrap", [lambda f: f, fl.jit], ids=["plain", "jit"])
def test_each_launch_is_timed_and_the_answers_stay(device, wrap):
    hosts, step = (sample((70, 9)), sample((70, 9), seed=1)), wrap(two_kernels)
    arrays = [xp.array(host) for host in hosts]
    with counted() as grown, fl.profile() as found:
        for _ in range(9):
            assert_same(step(*arrays), np.roll(hosts[0] - hosts[0].sum(0), 1, 0) + hosts[1])
    assert [kernel.count for kernel in found.kernels] == [9, 9] and not [n for n in found.notes if "launches" in n]
    for kernel in found.kernels:
        assert 0 <= kernel.min <= kernel.median <= kernel.p95 <= kernel.p99 <= kernel.max
        assert kernel.mean * 9 == pytest.approx(kernel.seconds) and kernel.source and not kernel.failures
    assert cost_of(found, two_kernels, "rolled").counts["kernel"] == 9
    assert sum(cost.by_kind.get("kernel", 0) for cost in found.lines) == pytest.approx(
        sum(span.seconds for span in found.spans if span.kind == "kernel")
    )
    moved = {kind: stats.nbytes for kind, stats in found.transfers.items()}
    assert (moved.get("upload", 0), moved.get("download", 0)) == (grown["bytes_to_device"], grown["bytes_to_host"])
    assert (found.compiles, len(found.memory)) == (grown["compiles"], 9) and 0 <= found.utilization <= 1


@emulated_only
@pytest.mark.parametrize("streams", [1, 3])
def test_a_replayed_graph_is_timed_inside(device, streams):
    fl.configure(compute_streams=streams)
    arrays = [xp.array(sample((rows, 9))) for rows in (71, 710)]
    step, before = fl.jit(lambda: [two_kernels(a, a) for a in arrays]), backend().graph_launches
    with fl.profile() as found:
        for _ in range(12):
            fl.evaluate(step())
    assert backend().graph_launches - before >= 9 and sum(kernel.count for kernel in found.kernels) == 48
    kernels = [span for span in found.spans if span.kind == "kernel"]
    assert min(span.seconds for span in kernels) > 0 and len({span.track for span in kernels}) == min(streams, 2)
    if streams == 1:  # With more, the emulator's one clock also counts the other streams' work.
        assert len({round(span.seconds, 10) for span in kernels}) <= 4 and found.trend == "steady"


def slow_line(a, small):
    for _ in range(3):
        small = xp.roll(small, 1) + small.sum(0)
        b = a * 2
        b = xp.exp(xp.sin(b)) ** 1.5  # planted
        fl.evaluate(b + 1, small)


def transfer_in_a_loop(a, small):
    for _ in range(3):
        a = a + 1
        small = small + np.array(a)[0, 0]  # planted
    fl.evaluate(small)


def upload_in_a_loop(a, small):
    for _ in range(3):
        a = a * 2
        a = a + np.ones(a.shape, "f8").astype("f4")  # planted
        fl.evaluate(a)


@emulated_only
@pytest.mark.parametrize(
    ("program", "kind"), [(slow_line, "kernel"), (transfer_in_a_loop, "download"), (upload_in_a_loop, "upload")]
)
def test_the_planted_line_comes_first(device, program, kind):
    fl.evaluate(*(arrays := [xp.array(sample(shape)) + 0 for shape in ((256, 256), (8, 8))]))
    with fl.profile() as found:
        program(*arrays)
    first = found.lines[0]
    assert first.line.number == marked(program, "planted") and first.line.text.endswith("# planted")
    assert first.by_kind[kind] > first.seconds / 2


def test_one_plan_from_two_places_counts_for_each(device):
    a = xp.array(sample(333))

    def program():
        for _ in range(2):
            fl.evaluate(a * a)  # here
        fl.evaluate(a * a)  # there

    with fl.profile() as found:
        program()
    assert [cost_of(found, program, mark).counts["kernel"] for mark in ("here", "there")] == [2, 1]


@emulated_only
def test_compiles_waits_fallbacks_and_products_have_their_lines(device):
    a = xp.array(sample((40, 40)))
    fl.configure(kernel_cache=False, disk_cache=False, cache_graphs=False)

    def program():
        b = a @ a  # product
        b = xp.maximum(b + a[0].copy(), 0)
        c = xp.arctan(b)  # compiled
        np.asarray(c)  # waits
        xp.i0(c)  # falls back

    with counted() as grown, fl.profile() as found:
        program()
    assert grown["host_fallbacks"] == 1 == cost_of(found, program, "falls back").counts["fallback"]
    assert cost_of(found, program, "compiled").counts["compile"] == 1 and found.compile_seconds > 0
    assert cost_of(found, program, "waits").counts.keys() == {"wait", "download"}
    (product,) = [kernel for kernel in found.kernels if kernel.source.startswith("BLAS")]
    assert product.name == f"matmul at test_profile.py:{marked(program, 'product')}" and len(product.lines) == 2


@emulated_only
def test_no_work_counts_for_a_librarys_line(device):
    a = xp.array(sample(60))

    def program():
        fl.evaluate(fl.grad(lambda x: (x * x).sum())(a))
        np.testing.assert_allclose(a - a, 0)
        list(fl.prefetch([sample(60)]))  # ahead

    with fl.profile() as found:
        program()
    assert {cost.line.file for cost in found.lines} == {__file__} and all(span.lines for span in found.spans)
    assert cost_of(found, program, "ahead").counts["upload"] == 1


def test_a_profile_under_jit_names_its_line(device):
    @fl.jit
    def timed(x):
        with fl.profile():
            return x - x

    with pytest.warns(fl.JitWarning, match=r"takes a profile at test_profile\.py"):
        assert_same(timed(xp.array(sample(60))), np.zeros(60, "f4"))


@emulated_only
def test_plans_count_for_all_their_lines(device):
    a = xp.array(sample(60))

    def program(size):
        b = a[: 30 + size] + 1  # first
        fl.evaluate(b * b, a[: 30 - size] * 2)  # second

    with fl.profile() as found:
        for size in range(-3, 4):
            program(size)
    assert [cost_of(found, program, mark).counts["plan"] for mark in ("first", "second")] == [7, 7]


@emulated_only
def test_a_fallback_that_writes_counts_once(device):
    a = xp.array(sample(60))
    with quiet(), counted() as grown, fl.profile() as found:
        a.byteswap(True)
    assert_same(a, sample(60).byteswap())
    assert grown["host_fallbacks"] == 1 == sum(span.kind == "fallback" for span in found.spans)


@emulated_only
def test_a_copy_whose_timing_events_were_forgotten_still_counts(device, monkeypatch):
    own, upload = fl.runtime.device.opened[str(backend().info)].residency.order.clock, backend().upload
    monkeypatch.setattr(backend(), "upload", lambda *args: (upload(*args), own.forget_timing_events()))
    with fl.profile() as found:
        (a,) = fl.prefetch([sample(60)])
    assert_same(a, sample(60))
    assert (found.transfers["upload"].count, found.transfers["upload"].seconds) == (1, None)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_fork_during_a_snapshot_leaves_no_lock_held(device):
    a, held, done = xp.array(sample(60)), threading.Event(), threading.Event()
    fl.evaluate(a - a)
    own = fl.runtime.device.opened[str(backend().info)].residency.order.clock

    def snapshot():
        with own._lock, history._lock:
            held.set()
            done.wait()

    (thread := threading.Thread(target=snapshot)).start()
    held.wait()
    with quiet():
        child = os.fork()
    if not child:
        os._exit(not (own._lock.acquire(blocking=False) and history._lock.acquire(blocking=False)))
    done.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


@emulated_only
@pytest.mark.parametrize("elements", [1 << 14, 1 << 17], ids=["whole", "tiles"])
def test_spills_are_told(device, elements):
    hosts = [sample(elements, seed=n) for n in range(8 if elements < 1 << 17 else 1)]
    with budget_of(300 << 10), counted() as grown, fl.profile() as found:
        results = [xp.array(host) * 2 for host in hosts]
        fl.evaluate(results)
    assert_same(results, [host * 2 for host in hosts])
    assert found.transfers["spill"].nbytes == grown["bytes_to_host"] > 0
    assert found.transfers["upload"].nbytes == grown["bytes_to_device"]
    (spilling,) = [each for each in found.bottlenecks if each.name == "spilling"]
    assert "xp.array(host) * 2" in spilling.line.text
    assert sum(kernel.count for kernel in found.kernels) == grown["launches"]


@pytest.mark.every_platform
@pytest.mark.parametrize("profiling", [False, True])
def test_an_accelerators_profile_has_times_only_if_they_were_taken(device, profiling):
    a = xp.array(sample(500))
    with fl.Accelerator(fl.get_config().device) as accelerator, fl.settings(profiling=profiling):
        accelerator.synchronize()
        before = accelerator.metrics()
        for _ in range(history.WINDOW):
            fl.evaluate(a + a)
        accelerator.synchronize()
        latest, metrics = accelerator.profile(), accelerator.metrics()
    (kernel,) = latest.kernels
    assert history.WINDOW - 8 <= kernel.count <= history.WINDOW and kernel.nbytes == 4000
    assert metrics["kernels_total"] - before["kernels_total"] == history.WINDOW
    assert {kernel.median is not None, latest.utilization is not None, "utilization" in metrics} == {profiling}
    assert any("launches" in note for note in latest.notes) != profiling
    with pytest.raises(fl.DeviceError, match="closed"):
        accelerator.profile()


@emulated_only
def test_a_kernel_that_fails_is_counted(device, monkeypatch, one_graph):
    table = xp.array(sample(30))
    with fl.profile() as found:
        for index in (3, 40, 50):
            result = table[xp.array([index]) + 0] * 2
            outcome = pytest.raises(IndexError) if index > 30 else np.errstate()
            with outcome:
                np.asarray(result)
    assert sorted(kernel.failures for kernel in found.kernels)[-1] == 2 == sum(k.failures for k in found.kernels)


@emulated_only
def test_a_device_with_no_clock_still_counts(device, monkeypatch):
    def refuse(*marks):
        raise fl.DeviceError("cannot time events")

    own = fl.runtime.device.opened[str(backend().info)].residency.order.clock
    monkeypatch.setattr(backend(), "elapsed", refuse)
    monkeypatch.setattr(own, "_origin", None)
    monkeypatch.setattr(own, "_able", True)
    with fl.profile() as found:
        assert_same(xp.array(sample(50)) + 1, sample(50) + 1)
    (kernel,) = found.kernels
    assert (kernel.count, kernel.mean, found.utilization, found.transfers["upload"].seconds) == (1, None, None, None)
    assert "1 launches were not timed" in found.notes[0]


@emulated_only
def test_everything_is_bounded_and_the_lines_keep_their_totals(device, monkeypatch):
    monkeypatch.setattr(profile, "_KEPT", 16)
    monkeypatch.setattr(clock, "_UNREAD", 8)
    a, own = xp.array(sample(60)) + 0, fl.runtime.device.opened[str(backend().info)].residency.order.clock

    def program():
        for _ in range(50):
            fl.evaluate(a - a)  # often
            assert len(own._unread) <= 4

    with fl.profile() as found:
        program()
    assert len(found.spans) <= 16 and cost_of(found, program, "often").counts["kernel"] == 50
    assert "only in the lines' totals" in found.notes[0]


def test_blocks_nest_cover_all_threads_and_end_on_an_error(device):
    a, config = xp.array(sample(64)), fl.get_config()
    earlier = a + 5

    def work():
        with fl.settings(config):
            fl.evaluate(a * 3)

    with pytest.raises(KeyError), fl.profile() as outer:
        with pytest.raises(ValueError, match="until its `with` block has ended"):
            outer.kernels  # noqa: B018
        with fl.profile() as inner:
            (thread := threading.Thread(target=work)).start()
            thread.join()
        later = a / 7
        raise KeyError
    assert [len(each.kernels) for each in (inner, outer)] == [1, 2] and not history.listeners
    assert_same([earlier, later], [sample(64) + 5, sample(64) / 7])
    with counted() as grown:
        np.asarray(a + 9)
        fl.synchronize()
    assert not grown["timed_commands"]


@emulated_only
@pytest.mark.parametrize("level", ["context", "hard"])
def test_a_reset_inside_a_profile_loses_no_time(device, level):
    a = xp.array(sample((72, 9)))
    with fl.Accelerator(fl.get_config().device) as accelerator, fl.profile() as found:
        for turn in range(10):
            fl.evaluate(two_kernels(a, a))
            if turn == 5:
                assert accelerator.reset(level).kernels
    assert [kernel.count for kernel in found.kernels] == [10, 10] and not found.notes


@emulated_only
@pytest.mark.parametrize("verbose", [False, True])
def test_verbose_logs_choice_placement_transfers_and_times(device, verbose, caplog):
    fl.synchronize()
    with caplog.at_level(logging.INFO, "fuseline"), fl.settings(verbose=verbose, preferred_platforms=["hip"]):
        np.asarray(xp.array(sample(99)) * 2)
        fl.synchronize()
    for words in (
        "is cpu:100 (emulator)",
        "cpu:100 ran 1 kernel: map at test_profile.py",
        "upload of 396 bytes",
        " ms",
    ):
        assert (words in caplog.text) == verbose


def test_verbose_needs_no_logging_set_up():
    code = "import fuseline.numpy as np; float((np.ones(9999) * 2).sum())"
    said = run_python(code=code, FUSELINE_VERBOSE="on", FUSELINE_DEVICE="cpu").stderr
    assert "fuseline: device='cpu' is cpu:0" in said and "fuseline: cpu:0 ran 1 kernel" in said
