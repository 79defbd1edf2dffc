#!/usr/bin/env python3
"""Time stencil programs against CuPy, or on the CPU against NumPy, with their steps merged and one to a kernel.

    python benchmarks/stencils.py --scale gpu

A figure is the median time of one call of 24 steps under `jit`, with a wait at its end. Outputs have the peer's bits.
"""

import math
import statistics
import time
from functools import partial
from unittest import mock

import numpy as np

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.graph.stencils import chains

from peer import set_up, wait_for_ours

STEPS, CALLS = 24, 24


def advection(xp, u):
    for _ in range(STEPS):
        u[1:] -= 0.4 * (u[1:] - u[:-1])
    return (u,)


def wave(xp, u, old, speed):
    for _ in range(STEPS):
        new = xp.zeros_like(u)
        middle = u[1:-1, 1:-1]
        curvature = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * middle
        new[1:-1, 1:-1] = 2 * middle - old[1:-1, 1:-1] + speed[1:-1, 1:-1] * curvature
        u, old = new, u
    return u, old, speed


def reaction_diffusion(xp, u, v):
    def laplacian(a):
        return xp.roll(a, 1, 0) + xp.roll(a, -1, 0) + xp.roll(a, 1, 1) + xp.roll(a, -1, 1) - 4 * a

    for _ in range(STEPS):
        reaction = u * v * v
        u, v = u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u), v + 0.08 * laplacian(v) + reaction - 0.1 * v
    return u, v


def maxwell(xp, ez, hx, hy):
    for _ in range(STEPS):
        hx[:, :-1] -= 0.5 * (ez[:, 1:] - ez[:, :-1])
        hy[:-1, :] += 0.5 * (ez[1:, :] - ez[:-1, :])
        ez[1:, 1:] += 0.5 * ((hy[1:, 1:] - hy[:-1, 1:]) - (hx[1:, 1:] - hx[1:, :-1]))
    return ez, hx, hy


def poisson(xp, p, source):
    for _ in range(STEPS):
        p[1:-1, 1:-1] = 0.25 * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - source[1:-1, 1:-1])
        p[:, -1], p[0, :], p[-1, :] = p[:, -2], p[1, :], 0
    return p, source


def heat_3d(xp, u):
    for _ in range(STEPS):
        around = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
        u[1:-1, 1:-1, 1:-1] = 0.4 * u[1:-1, 1:-1, 1:-1] + 0.1 * (around + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2])
    return (u,)


# Each with its dtype, how many fields it has, and their shape on a CPU and on a GPU.
CASES = {
    "advection, 1-D": (advection, "float32", 1, (1 << 22,), (1 << 26,)),
    "wave": (wave, "float32", 3, (2048, 2048), (4096, 4096)),
    "wave, float64, odd size": (wave, "float64", 3, (1499, 1511), (4093, 4099)),
    "Gray-Scott, periodic": (reaction_diffusion, "float32", 2, (2048, 2048), (4096, 4096)),
    "Maxwell, three fields": (maxwell, "float32", 3, (2048, 2048), (4096, 4096)),
    "Poisson with boundaries": (poisson, "float64", 2, (1024, 1024), (4096, 4096)),
    "the same, small": (poisson, "float64", 2, (257, 257), (257, 257)),
    "heat, 3-D": (heat_3d, "float32", 1, (160, 160, 160), (384, 384, 384)),
}


def timed(call, arrays, wait, calls):
    """Milliseconds, and the first call's results."""
    times, first = [], None
    for _ in range(calls):
        wait(arrays)
        start = time.perf_counter()
        wait(arrays := call(*arrays))
        times.append(time.perf_counter() - start)
        first = first or [array.copy() for array in arrays]
    return 1e3 * statistics.median(times[calls // 2 :]), first


def main():
    gpu, peer, wait_for_theirs = set_up(__doc__)

    print(f"{'ms':26}{peer.__name__:>10}{'apart':>10}{'merged':>10}{'gain':>8}{'on peer':>9}  launches")
    for name, (program, dtype, fields, *shapes) in CASES.items():
        inputs = [np.random.default_rng(seed).random(shapes[gpu], dtype) / 4 for seed in range(fields)]
        their_ms, wanted = timed(partial(program, peer), [peer.array(x) for x in inputs], wait_for_theirs, 3)
        ours, launches = [], []
        for smallest in (math.inf, chains.SMALLEST_GRID):
            with fl.Accelerator() as accelerator:
                accelerator.reset("context")  # which drops the plans
            before = fl.stats().launches
            with mock.patch.object(chains, "SMALLEST_GRID", smallest):
                ms, got = timed(fl.jit(partial(program, fnp)), [fnp.array(x) for x in inputs], wait_for_ours, CALLS)
            launches.append((fl.stats().launches - before) // CALLS)
            assert all((peer.asarray(np.asarray(a)) == b).all() for a, b in zip(got, wanted, strict=True)), name
            ours.append(ms)
        apart, merged = ours
        print(
            f"{name:26}{their_ms:10.3f}{apart:10.3f}{merged:10.3f}{apart / merged:7.2f}x{their_ms / merged:8.1f}x",
            f" {launches[0]} and {launches[1]}",
            flush=True,
        )


if __name__ == "__main__":
    main()
