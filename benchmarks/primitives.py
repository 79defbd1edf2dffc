#!/usr/bin/env python3
"""Time sorts, a cumulative sum and boolean selection against CuPy, or on the CPU against NumPy.

    python benchmarks/primitives.py --scale gpu

A figure is the median wall-clock time of one call, with its inputs on the device and a wait at its end. Outputs are
checked against the peer's: exactly, but for the sum, which is held to a float64 one.
"""

import statistics
import time

import numpy as np

import fuseline.numpy as xp

from peer import set_up, wait_for_ours

# Each takes the module, float32 and int32 values, and a mask that is half true.
CASES = {
    "sort float32": lambda np, floats, ints, mask: np.sort(floats),
    "sort int32": lambda np, floats, ints, mask: np.sort(ints),
    "argsort float32": lambda np, floats, ints, mask: np.argsort(floats, kind="stable"),
    "cumsum float32": lambda np, floats, ints, mask: np.cumsum(floats),
    "a[mask]": lambda np, floats, ints, mask: floats[mask],
    "a[a > 0]": lambda np, floats, ints, mask: floats[floats > 0],
}


def timed(module, case, inputs, wait, calls):
    """Milliseconds, and the result. Each call gets a mask that is new, so no count of it is known."""
    times = []
    for _ in range(calls):
        result = None
        wait(mask := inputs[2].copy())
        start = time.perf_counter()
        wait(result := case(module, *inputs[:2], mask))
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[calls // 3 :]), result


def main():
    gpu, peer, wait_for_theirs = set_up(__doc__)
    size, calls, draw = *((1 << 26, 18) if gpu else (1 << 22, 5)), np.random.default_rng(0)
    ints = draw.integers(-(2**31), 2**31, size, np.int32)
    hosts = draw.standard_normal(size, np.float32), ints, (ints & 256) > 0
    theirs, ours = [peer.asarray(host) for host in hosts], [xp.array(host) for host in hosts]

    print(f"{f'{size:,} elements, ms':26}{peer.__name__:>10}{'fuseline':>10}{'ratio':>8}")
    for name, case in CASES.items():
        their_ms, wanted = timed(peer, case, theirs, wait_for_theirs, calls)
        our_ms, got = timed(xp, case, ours, wait_for_ours, calls)
        got = peer.asarray(np.asarray(got))
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
        if name.startswith("cumsum"):
            exact = peer.cumsum(theirs[0], dtype=np.float64)
            assert abs(got - exact).max() <= max(2 * abs(wanted - exact).max(), 1e-6 * abs(exact).max()), name
        else:
            assert (got == wanted).all(), name
        print(f"{name:26}{their_ms:10.3f}{our_ms:10.3f}{their_ms / our_ms:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
