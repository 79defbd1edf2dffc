"""A compiled loop whose arrays are on a GPU launches a kernel for each nest, and means what it does in NumPy."""

import gc
import signal
import textwrap

import numpy as np
import pytest

import fuseline as fl
from fuseline.loops import places
from fuseline.loops.model.code import Costs
from fuseline.loops.residents import Residents
from fuseline.profiling.loops import reports
from fuseline.runtime.device import device_named

from support import counted
from support.loop_outcomes import difference, outcome

pytestmark = pytest.mark.every_platform
START = """
import numpy as np
a = (np.arange(70 * 90) % 17 * 0.25).reshape(70, 90)
v = np.arange(5000) % 13 - 4
"""
PROGRAMS = {
    "stencil": """
        b = a.copy()
        for step in range(4):
            b[1:-1, 1:-1] = 0.25 * (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])
            b[0] = b[1]
            b[step, -step] += 1
            a, b = b, a
    """,
    "reductions": """
        totals, rows = [], np.zeros((3, 70))
        for k in range(3):
            totals.append((v[k:] * k).sum() + a[:, ::-2].max() + (v > k).all())
            rows[k] = (a * k).sum(axis=1) + a[:, k:] @ a[k, k:]
            columns = a.reshape(7, 10, 90).min(axis=(0, 1)) + a[:0].sum(axis=0)
            z = (v * (1 + 2j)).sum()
    """,
    "convergence": """
        x, steps = a * 64, 0
        while x.max() > 1:
            x, steps = np.where(x > 1, x / 2, x), steps + 1
    """,
    "best": """
        found = []
        for k in range(1, 5):
            found.append((np.argmax(v[k:] * 1.5), a[k:].T.argmin(), np.argmin(np.where(v == k, np.nan, v))))
            tail = a[k:, k:].T * 2
    """,
    "truth": """
        count = 0
        for k in range(8):
            v += 1
            count += 1 if v[:1] > 0 else 10
            count += 100 if v[1:2] else 0
    """,
    "overlap": """
        for k in range(1, 4):
            v[k:] += v[:-k]
            a[:] = np.minimum(a, a[:, k, None] + a[k])
            a[a > 3] = k
    """,
    "bad_index": """
        for k in range(10):
            v += 1
            w = a.ravel()[v * 600]
    """,
    "arrays_in_a_list": """
        parts, total, middles = [v, v[:5000]], 0, []
        for k in range(4):
            v += 1
            total += np.stack(parts)[0, 0] + np.concatenate(parts)[1]
            middles.append(np.median(parts))
    """,
    "call_outs": """
        kept, view = [], a[3]
        for k in range(4):
            a *= 2
            kept.append(a[k])
            scribble(a[1] if k else foreign)
            foreign[:70] += np.sort(a[:, 0]) + view[:70]
            print(foreign[:2], kept[0][:2])
    """,
}


@pytest.mark.parametrize("adopted", [0, 1 << 20], ids=["ours", "real"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_meaning(gpu, name, adopted):
    assert difference(START + textwrap.dedent(PROGRAMS[name]), device=gpu, adopted=adopted, functions=False) is None
    assert any(report.device and report.entries for report in reports.values())


def test_our_arrays_stay_on_the_device(gpu, monkeypatch):
    monkeypatch.setattr("support.loop_outcomes._facts", lambda *args: ())
    with counted() as grown:
        assert difference(START + textwrap.dedent(PROGRAMS["stencil"]), device=gpu, adopted=0, functions=False) is None
    assert (
        grown["bytes_to_device"] + grown["bytes_to_host"] < 100 and grown["launches"] >= 4 and not grown["loop_exits"]
    )


def test_an_iterator_sees_what_native_code_has_written(gpu):
    source = """
        w, seen = v * 1.0, []
        for x in itertools.islice(w, 5):
            seen.append(x)
            for k in range(3):
                w += 1
    """
    assert difference(START + "import itertools" + textwrap.dedent(source), device=gpu, adopted=0) is None


def test_a_block_that_was_garbage_can_be_used_again(gpu):
    device = device_named(gpu, fl.get_config())
    with device.backend.active():
        cycle = [Residents(device, fl.get_config()).new_block(40_000)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    with fl.settings(device=gpu):
        assert (fl.numpy.arange(5000) * 2).to_numpy()[-1] == 9998


def test_threads_that_write_to_parts_of_a_real_array_lose_nothing(gpu):
    source = """
        import threading
        def work(part):
            for k in range(20):
                a[part::3] += k
        threads = [threading.Thread(target=work, args=(part,)) for part in range(3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        del threads
    """
    fl.configure(device=gpu)
    assert difference(START + textwrap.dedent(source), device=gpu, adopted=1 << 20, functions=False) is None


def test_ctrl_c_ends_a_loop_that_never_converges(gpu, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    source = """
        import _thread, threading
        threading.Timer(0.3, _thread.interrupt_main).start()
        try:
            for k in range(10**5):
                if v[:300].sum() > 10**9:
                    break
        except KeyboardInterrupt:
            print("stopped")
        k = 0
    """
    assert outcome(START + textwrap.dedent(source), True, False, 0, gpu)["printed"] == "stopped\n"
    assert np.asarray(fl.numpy.arange(5000)).sum() == 5000 * 4999 // 2


def test_small_work_and_short_scripts_leave_the_gpu_shut(monkeypatch):
    monkeypatch.setattr(places, "opened", {})
    assert places.iterations_for_a_gpu(Costs(native=1e6, largest=1000), 1000) > 1e9
    assert places.iterations_for_a_gpu(Costs(native=1e5, largest=100_000, stays_real=True), 1000) > 1000
    assert 1000 < places.iterations_for_a_gpu(Costs(native=1e6, largest=1000, is_shared=True), 1000) < 1e9
