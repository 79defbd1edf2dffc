#!/usr/bin/env python3
"""Time the gradients of two simulations that are plain Python loops, beside the same steps under JAX's `scan`.

    python benchmarks/loop_gradients.py [--device cuda] [--only rk4] [--memory]

`rk4` is 10,000 Runge-Kutta steps of the Lorenz system, in its three parameters. `wave` is 1,000 steps of a wave on a
256 x 256 grid in float32, in the speed at each point. A first call has no compiled code on disk, on either side, and
comes after the device has been opened. A later call is the best of several. The two gradients must agree.

With --memory it gives the peak memory of the wave's gradient under a budget of 256 MiB, for several numbers of steps.
"""

import argparse
import os
import tempfile
import time

import numpy


def lorenz(xp, y, p):
    return xp.stack([p[0] * (y[1] - y[0]), y[0] * (p[1] - y[2]) - y[1], y[0] * y[1] - p[2] * y[2]])


def rk4_step(xp, y, p, dt=2e-4):
    k1 = lorenz(xp, y, p)
    k2 = lorenz(xp, y + dt / 2 * k1, p)
    k3 = lorenz(xp, y + dt / 2 * k2, p)
    k4 = lorenz(xp, y + dt * k3, p)
    return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def wave_inside(u, before, c):
    laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
    return 2 * u[1:-1, 1:-1] - before[1:-1, 1:-1] + c[1:-1, 1:-1] ** 2 * laplacian


def ours(name, steps):
    import fuseline as fl
    import fuseline.numpy as np

    def rk4(p, y):
        for _ in range(steps):
            y = rk4_step(np, y, p)
        return (y**2).sum()

    def wave(c, u):
        before = u.copy()
        for _ in range(steps):
            new = np.zeros_like(u)
            new[1:-1, 1:-1] = wave_inside(u, before, c)
            before, u = u, new
        return (u**2).sum()

    gradient, arrays = fl.jit(fl.grad({"rk4": rk4, "wave": wave}[name])), list(map(np.array, inputs(name)))
    fl.evaluate(np.zeros(1 << 20) + 1)
    return lambda: numpy.array(gradient(*arrays))


def theirs(name, steps):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def rk4(p, y):
        y, _ = jax.lax.scan(lambda y, _: (rk4_step(jnp, y, p), None), y, length=steps)
        return (y**2).sum()

    def wave(c, u):
        def step(state, _):
            before, u = state
            return (u, jnp.zeros_like(u).at[1:-1, 1:-1].set(wave_inside(u, before, c))), None

        (_, u), _ = jax.lax.scan(step, (u, u), length=steps)
        return (u**2).sum()

    gradient, arrays = jax.jit(jax.grad({"rk4": rk4, "wave": wave}[name])), list(map(jnp.array, inputs(name)))
    (jnp.zeros(1 << 20) + 1).block_until_ready()
    return lambda: numpy.array(gradient(*arrays))


def inputs(name):
    if name == "rk4":
        return numpy.array([10, 28, 8 / 3]), numpy.ones(3)
    x = numpy.linspace(-1, 1, 256, dtype="f4")
    return 0.5 + 0.1 * numpy.outer(x, x), numpy.exp(-60 * (x**2 + x[:, None] ** 2))


def seconds(call):
    start, result = time.perf_counter(), call()
    return time.perf_counter() - start, result


def compare(name, steps):
    calls = ours(name, steps), theirs(name, steps)
    (first, got), (their_first, wanted) = map(seconds, calls)
    tolerance = 1e-9 if got.dtype == "f8" else 1e-3
    numpy.testing.assert_allclose(got, wanted, atol=tolerance * abs(wanted).max())
    later, their_later = (min(seconds(call)[0] for _ in range(8)) for call in calls)
    print(
        f"{name:5} first call {first:.2f} s, JAX {their_first:.2f} s ({first / their_first:.2f} times as long); "
        f"later {later * 1e3:.1f} ms, JAX {their_later * 1e3:.1f} ms ({their_later / later:.2f}x)",
        flush=True,
    )


def memory():
    import fuseline as fl

    for steps in (1000, 4000, 16000):
        with fl.settings(memory_limit=256 << 20):
            call = ours("wave", steps)
            fl.release_memory()
            call()
            print(f"{steps:6} steps: {fl.stats().peak_device_bytes / 2**20:.0f} MiB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", choices=("rk4", "wave"))
    parser.add_argument("--memory", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(FUSELINE_DEVICE=args.device, FUSELINE_CACHE_DIR=cache, JAX_PLATFORMS=args.device)
        if args.memory:
            return memory()
        for name, steps in (("rk4", 10_000), ("wave", 1000)):
            if args.only in (None, name):
                compare(name, steps)


if __name__ == "__main__":
    main()
