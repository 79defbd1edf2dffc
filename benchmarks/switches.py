"""Each execution setting on against off, uploads against CuPy, and data larger than the budget. Needs a GPU.

python benchmarks/switches.py [switches] [upload] [budget]

A time is the median of several runs after warm-up, each ended by a synchronisation. Outputs are checked.
"""

import statistics
import sys
import time

import numpy as np

import fuseline as fl
import fuseline.numpy as xp

import workloads

GIB = 1 << 30


def timed(run, repeats=7, warm=4):
    times = []
    for _ in range(warm + repeats):
        start = time.perf_counter()
        result = run()
        fl.evaluate(result)
        fl.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm:]), result


def workload(name, calls=1):
    def make():
        inputs = [xp.array(a) for a in workloads.CASES[name].inputs("gpu")]

        def run():
            for _ in range(calls):
                fl.evaluate(result := workloads.CASES[name].run(xp, *inputs))
            return result

        return run

    return make


def heavy(x):
    for _ in range(56):
        x = xp.sin(x) + xp.roll(x, 1024) * 0.5  # too far for steps to merge, so they take as long as the upload
    return x.max()


def batches(read_each):
    def make():
        hosts = [np.random.default_rng(n).random(1 << 26, np.float32) for n in range(2)] * 4
        work = fl.jit(heavy)

        def run():
            if read_each:
                return xp.array([float(work(batch)) for batch in fl.prefetch(hosts)])
            return xp.stack([work(xp.array(host)) for host in hosts])

        return run

    return make


def branches():
    case = workloads.CASES["conjugate_gradient"]
    inputs = [list(map(xp.array, case.inputs("gpu", seed))) for seed in range(6)]
    work = fl.jit(lambda systems: [case.run(xp, *system) for system in systems])

    def run():
        for _ in range(20):
            result = work(inputs)
        return result

    return run


SWITCHES = [
    ("deferred", "conjugate_gradient", workload("conjugate_gradient"), {"execution_mode": "eager"}),
    ("deferred", "option_prices", workload("option_prices"), {"execution_mode": "eager"}),
    ("cache_graphs", "conjugate_gradient", workload("conjugate_gradient"), {"cache_graphs": False}),
    ("cuda.graphs", "conjugate_gradient", workload("conjugate_gradient"), {"cuda": {"graphs": False}}),
    ("graph_compilation", "softmax", workload("softmax"), {"graph_compilation": False}),
    ("fusion", "residual_norm", workload("residual_norm"), {"fusion": False}),
    ("overlap_transfers", "8 batches of 256 MiB", batches(False), {"overlap_transfers": False}),
    ("prefetch", "the same, each result read", batches(True), {"prefetch": False}),
    ("pinned_memory", "8 batches of 256 MiB", batches(False), {"pinned_memory": False}),
    ("compute_streams", "six small solvers", branches, {"compute_streams": 1}),
    ("memory_pool", "softmax, 20 calls", workload("softmax", 20), {"memory_pool": False}),
]


def switches():
    print(f"{'setting':20}{'workload':30}{'on, ms':>10}{'off, ms':>10}{'gain':>8}{'allocations on, off':>22}")
    for name, label, make, off in SWITCHES:
        figures, outputs = [], []
        for settings in ({}, off):
            fl.release_memory()
            with fl.settings(**settings):
                run, before = make(), fl.stats().allocations
                seconds, result = timed(run)
                figures.append((seconds * 1e3, fl.stats().allocations - before))
                outputs.append(np.array(result[0] if isinstance(result, tuple | list) else result))
                del result
        np.testing.assert_allclose(*outputs, rtol=1e-3, atol=1e-5)
        (on, few), (without, many) = figures
        print(f"{name:20}{label:30}{on:10.2f}{without:10.2f}{without / on:7.2f}x{few:14}{many:8}", flush=True)


def cupy_time(run):
    import cupy

    def waited():
        result = run()
        cupy.cuda.Device().synchronize()
        return result

    return timed(waited, 5, 2)[0]


def upload():
    import cupy

    host = np.random.default_rng(0).random(GIB // 4, np.float32)
    theirs, (ours, array) = cupy_time(lambda: cupy.asarray(host)), timed(lambda: xp.array(host), 5, 2)
    np.testing.assert_array_equal(array, host)
    print(f"upload of 1 GiB: cupy.asarray {theirs * 1e3:.1f} ms, fuseline {ours * 1e3:.1f} ms, {theirs / ours:.2f}x")


def pinned_speed():
    import cupy
    import cupyx

    host, device = cupyx.zeros_pinned(GIB // 4, np.float32), cupy.empty(GIB // 4, np.float32)
    return GIB / cupy_time(lambda: device.set(host))


def over_budget(label, run, limit):
    run()
    before = fl.stats()
    seconds, result = timed(run, 3, 0)
    after = fl.stats()
    moved = (after.bytes_to_device + after.bytes_to_host - before.bytes_to_device - before.bytes_to_host) / 3
    print(
        f"{label}: {seconds * 1e3:.0f} ms, {moved / GIB:.1f} GiB moved, {moved / seconds / 1e9:.1f} GB/s, "
        f"{moved / seconds / limit:.0%} of pinned speed; peak {after.peak_device_bytes / GIB:.3f} GiB",
        flush=True,
    )
    return result


def budget():
    """The peak counts from the start of the process, so run this part first or alone."""
    limit, piece = pinned_speed(), np.random.default_rng(0).integers(0, 8, GIB // 16).astype(np.float32)
    print(f"pinned copy, one way: {limit / 1e9:.1f} GB/s")
    with fl.settings(memory_limit="2 GiB"):
        arrays = [xp.array(piece) for _ in range(32)]

        def cycle():
            for number, array in enumerate(arrays):
                array += number
            fl.evaluate(arrays)

        over_budget("32 arrays of 256 MiB, each updated", cycle, limit)
        assert all((np.asarray(array) == piece + 4 * number).all() for number, array in enumerate(arrays))
        arrays.clear()
        fl.release_memory()

        large, results = xp.array(np.tile(piece, 32)), []

        def expression():
            results.clear()
            results.append(large * 2 + 1)
            fl.evaluate(results)

        over_budget("x * 2 + 1 on 8 GiB", expression, limit)
        assert all((np.asarray(part) == piece * 2 + 1).all() for part in results[0].reshape(32, -1))
        total = over_budget("x.sum() on 8 GiB", lambda: float(large.sum(dtype=np.float64)), limit)
        assert total == 32 * piece.sum(dtype=np.float64)


def main():
    fl.configure(device="cuda")
    print(fl.devices()[0].name)
    for part in (budget, upload, switches):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()


if __name__ == "__main__":
    main()
