import concurrent.futures
import gc
import itertools
import shutil
import threading

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.arrays import memo
from fuseline.backends.disk_cache import DiskCache
from fuseline.graph.ir.entries import LOG_BOUND
from fuseline.numpy.core import elementwise
from fuseline.runtime.log.records import log

from support import assert_same, counted, run_python

PROGRAM = """
    import fuseline as fl, fuseline.numpy as xp, numpy as np
    def program(xp):
        a = xp.arange(20000).reshape(100, 200)
        return np.asarray((a - a.sum(0)).max(1) * 3)
    assert (program(xp) == program(np)).all()
    print(fl.stats().compiles, fl.stats().disk_cache_hits)
"""


def process(folder, **variables):
    return tuple(map(int, run_python(code=PROGRAM, FUSELINE_CACHE_DIR=folder, **variables).stdout.split()))


@pytest.fixture
def on_disk(fresh):
    if not fresh.backend.has_binaries:
        pytest.skip("this platform leaves binaries to its driver's cache")


def work(function=xp.negative, size=50):
    gc.collect()  # The emulator's launches are in cycles.
    with counted() as grown:
        assert_same(function(xp.array(np.arange(size))), getattr(np, function.__name__)(np.arange(size)))
    return grown


def test_a_second_process_compiles_nothing(tmp_path):
    compiles, hits = process(tmp_path)
    assert compiles > 0 and hits == 0 and process(tmp_path) == (0, compiles)
    assert process(tmp_path, FUSELINE_DISK_CACHE="off") == (compiles, 0)


def test_a_second_process_builds_only_kernels_that_have_no_name_on_disk(tmp_path):
    program = """
        import sys, fuseline as fl, fuseline.numpy as xp, numpy as np
        from fuseline.codegen.templates import choice
        built, build = [], choice.build
        choice.build = lambda key: built.append(key) or build(key)
        x, step = np.arange(20000), STEP
        def shifted(value): return value + step
        for dtype in DTYPES:
            assert (xp.array(x, dtype) * 3 == x.astype(dtype) * 3).all()
        assert (np.asarray(fl.vectorize(shifted)(xp.array(x))) == x + step).all()
        print(len(built))
    """

    def built(step, *dtypes, **variables):
        code = program.replace("STEP", str(step)).replace("DTYPES", str(dtypes))
        return int(run_python(code=code, FUSELINE_CACHE_DIR=tmp_path, FUSELINE_DEVICE="cpu", **variables).stdout)

    first = built(1, "f4")
    assert first > 1 and built(2, "f4") == 1 and built(2, "f4", "i4") == first
    assert built(2, "f4", FUSELINE_FAST_MATH=1) == first


def test_eight_processes_share_a_folder(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        totals = {sum(counts) for counts in pool.map(process, [tmp_path] * 8)}
    assert totals == {len(list((tmp_path / "kernels").iterdir()))} and process(tmp_path)[0] == 0


def swap(files):
    first = files[0].read_bytes()
    files[0].write_bytes(files[1].read_bytes())
    files[1].write_bytes(first)


def folder_becomes_a_file(files):
    shutil.rmtree(files[0].parent)
    files[0].parent.write_text("in the way")


DAMAGE = {
    "truncated": lambda files: [file.write_bytes(file.read_bytes()[:-9]) for file in files],
    "emptied": lambda files: [file.write_bytes(b"") for file in files],
    "swapped": swap,
    "folders": lambda files: [(file.unlink(), file.mkdir()) for file in files],
    "vanished": lambda files: shutil.rmtree(files[0].parent.parent),
    "unwritable": folder_becomes_a_file,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_folder_costs_only_a_compilation(on_disk, tmp_path, damage):
    fl.configure(kernel_cache=False, cache_graphs=False)
    assert [work()["compiles"], work(xp.square)["compiles"], work()["disk_cache_hits"]] == [1, 1, 1]
    DAMAGE[damage](list((tmp_path / "kernels").iterdir()))
    assert [work()["compiles"], work(xp.square)["compiles"]] == [1, 1]


def test_a_read_only_folder_is_still_read(on_disk, monkeypatch):
    def refuse(*args, **options):
        raise PermissionError

    fl.configure(kernel_cache=False, cache_graphs=False)
    work()
    for name in ("tempfile.mkstemp", "os.utime"):  # Permissions would not stop root.
        monkeypatch.setattr(name, refuse)
    assert [work()["disk_cache_hits"], work(xp.square)["compiles"], work(xp.square)["compiles"]] == [1, 1, 1]


def test_the_disk_limit_drops_old_entries_and_nothing_else(on_disk, tmp_path):
    work()
    ((first, size),) = DiskCache(tmp_path, 0).entries()
    (stranger := first.with_name("notes.txt")).write_text("mine")
    fl.configure(disk_cache_limit=size * 3 // 2)
    work(xp.invert)
    assert len(DiskCache(tmp_path, 0).entries()) == 1 and not first.exists() and stranger.exists()


def test_kernel_cache_and_its_size(fresh):
    fl.configure(disk_cache=False, cache_graphs=False, kernel_cache_size=2)
    order = [xp.negative, xp.square, xp.negative, xp.invert, xp.negative, xp.square]
    assert [work(function)["compiles"] for function in order] == [1, 1, 0, 1, 0, 1]
    fl.configure(kernel_cache=False)
    assert work(xp.square)["compiles"] == 1


def test_a_kernel_that_a_plan_holds_stays_loaded(fresh):
    fl.configure(disk_cache=False, kernel_cache_size=1)
    assert [work()["compiles"], work(xp.square)["compiles"], work(size=60)["compiles"]] == [1, 1, 0]


def test_plan_cache(fresh):
    assert [work()["plans"], work()["plans"], work()["graph_replays"]] == [1, 0, 1]
    fl.configure(cache_graphs=False)
    assert work()["plans"] == 1


def test_one_plan_serves_scalars_that_compare_equal(device):
    host = np.array([1, 0], np.int8)
    for scalar in (1, 1.0, True, 0.0, -0.0, 0, 1):
        assert_same(xp.array(host) * scalar, host * scalar)


@pytest.mark.parametrize("threads", [1, 2])
def test_max_concurrent_compilations(fresh, monkeypatch, threads):
    meeting, compile, seen = threading.Barrier(threads), fresh.backend.compiler.compile, set()

    def watched(source):
        seen.add(threading.get_ident())
        meeting.wait(60)
        return compile(source)

    monkeypatch.setattr(fresh.backend.compiler, "compile", watched)
    fl.configure(max_concurrent_compilations=threads)
    fl.evaluate([xp.ones(5, dtype) for dtype in ("i1", "i2", "i4", "i8")])
    assert len(seen) == threads


@pytest.mark.large
@pytest.mark.parametrize("period", [1, 7, 23])
def test_a_long_loop_is_cut_where_it_repeats(fresh, period):
    def program(xp):
        x, lengths = xp.zeros(8, int), []
        for step in itertools.islice(itertools.cycle(range(period)), 20 * LOG_BOUND):
            x = x + step if step else x ^ xp.array([5] * 8)
            lengths.append(len(log.records))
        return x, max(lengths)

    with counted() as grown:
        result, longest = program(xp)
        assert_same(result, program(np)[0])
    assert grown["plans"] <= 4 and longest < 2 * LOG_BOUND


@pytest.mark.large
def test_a_rematerialised_value_does_not_move_the_cut(fresh, monkeypatch):
    monkeypatch.setattr("fuseline.runtime.log.records.LOG_BOUND", 100)
    monkeypatch.setattr(log, "limit", 100)

    def program(xp):
        held, x = xp.arange(300)[:, None] * 2 + xp.arange(300), xp.zeros(8, int)
        for step in itertools.islice(itertools.cycle(range(7)), 900):
            x = x + step if step else x ^ 5
        return x, held

    with counted() as grown:
        assert_same(program(xp)[0], program(np)[0])
    assert grown["plans"] <= 4


def test_the_memos_of_all_operations_share_one_budget(monkeypatch):
    monkeypatch.setattr(memo, "_BUDGET", 100)
    with fl.settings(device="cpu", min_gpu_elements=0):
        for size in range(2, 60):
            x = xp.ones(size)
            for name in ("sin", "cos", "exp", "tanh", "sqrt", "negative"):
                getattr(xp, name)(x)
        assert 0 < sum(map(len, elementwise._calls.values())) <= 100
        assert_same(-x, -np.ones(59))
