"""What the profiler costs on the ten programs, and whether its times are right. Needs an NVIDIA GPU and CuPy.

python benchmarks/profiler.py

Timed and untimed batches take turns, and each figure is the median of fifteen. The counters that are always on cost
less than the noise, so their cost is that of adding one record, times the records that a call adds.
"""

import functools
import statistics
import time
import timeit

import cupy
import numpy as np

import fuseline as fl
import fuseline.numpy as xp
from fuseline.profiling import history

import workloads

LARGE = ("option_prices", "softmax", "residual_norm", "heat_large", "nbody", "nearest_centre", "column_stats")


def caller(name, wrap, scale="gpu"):
    case = workloads.CASES[name]
    function, arrays = wrap(functools.partial(case.run, xp)), [xp.array(array) for array in case.inputs(scale)]

    def call():
        fl.evaluate(result := function(*arrays))
        return result

    return call


def batch(call, count):
    start = time.perf_counter()
    for _ in range(count):
        call()
    fl.synchronize()
    return (time.perf_counter() - start) / count


def check(name, wrap):
    """The fifth call is a replayed graph."""
    results = []
    for profiling in (False, True):
        with fl.settings(profiling=profiling):
            call = caller(name, wrap, "cpu")
            last = [call() for _ in range(5)][-1]
            results.append([np.asarray(each) for each in (last if isinstance(last, tuple) else [last])])
    assert all(map(np.array_equal, *results))


def off_and_on(call):
    times = {False: [], True: []}
    for _ in range(18):
        for profiling, own in times.items():
            with fl.settings(profiling=profiling):
                own.append(batch(call, 20))
    return [statistics.median(own[3:]) for own in times.values()]


def counters_cost(call):
    """Seconds a call."""
    with fl.profile() as found:
        call()
    records = [record for record in found._records if record.work.kind != "wait"]
    scratch, work = history.History(), records[0].work
    each = min(timeit.repeat(lambda: scratch.add(history.Record(work, time.perf_counter())), number=10_000)) / 10_000
    return each * len(records)


def against_events(call, stream):
    """The profile's seconds of kernels a call, and those between two of CuPy's events around twenty calls."""
    start, stop = cupy.cuda.Event(), cupy.cuda.Event()
    call()
    start.record(stream)
    for _ in range(20):
        call()
    stop.record(stream)
    stop.synchronize()
    with fl.profile() as found:
        batch(call, 20)
    return sum(kernel.median * kernel.count for kernel in found.kernels) / 20, cupy.cuda.get_elapsed_time(
        start, stop
    ) / 20e3


def snapshot_time(accelerator):
    def look():
        latest = accelerator.profile()
        return latest.kernels, latest.transfers, latest.trend, latest.bottlenecks, latest.utilization

    return len(look()[0]), statistics.median(timeit.repeat(look, number=1, repeat=51))


def planted_slow_line(x):
    for _ in range(10):
        y = x * 2 + 1
        y = y + xp.sin(y[:, None] * y[:4096]).sum(1)  # planted
        x = y / y.max()
    fl.evaluate(x)


def planted_transfer(x):
    for _ in range(10):
        x = xp.sqrt(x * x + 1)
        top = np.asarray(x).max()  # planted
        x = x / top
    fl.evaluate(x)


def main():
    accelerator = fl.Accelerator("cuda")
    fl.configure(device="cuda")
    stream = cupy.cuda.ExternalStream((xp.ones(1 << 13) + 1).__cuda_array_interface__["stream"])
    for title, wrap in (("no decorator", lambda function: function), ("jit", fl.jit)):
        print(f"{title:20}{'off, ms':>10}{'on':>10}{'cost':>8}{'counters':>10}{'profile':>10}{'by hand':>10}")
        rows = []
        for name in workloads.CASES:
            check(name, wrap)
            rows.append([*off_and_on(call := caller(name, wrap)), counters_cost(call)])
            times = "".join(f"{1e3 * each:10.4f}" for each in against_events(call, stream)) if name in LARGE else ""
            off, on, counters = rows[-1]
            print(f"{name:20}{1e3 * off:10.4f}{1e3 * on:10.4f}{on / off - 1:8.1%}{counters / off:10.2%}{times}")
        off, on, counters = np.sum(rows, 0)
        print(f"{'together':20}{1e3 * off:10.4f}{1e3 * on:10.4f}{on / off - 1:8.1%}{counters / off:10.2%}", flush=True)

    calls = [caller(name, fl.jit) for name in ("heat_small", "conjugate_gradient", "mlp", "softmax")]
    with fl.settings(profiling=True):
        batch(lambda: [call() for call in calls], 100)
    kernels, seconds = snapshot_time(accelerator)
    print(f"A snapshot of a full window, with {kernels} kernels: {1e3 * seconds:.3f} ms")
    for program in (planted_slow_line, planted_transfer):
        fl.evaluate(x := xp.linspace(0, 1, 1 << 20, dtype="f4"))
        program(x)
        with fl.profile() as found:
            program(x)
        print(f"{program.__name__}: `{found.lines[0].line.text}` {[each.name for each in found.bottlenecks]}")
        assert found.lines[0].line.text.endswith("# planted")


if __name__ == "__main__":
    main()
