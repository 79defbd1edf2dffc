#!/usr/bin/env python3
"""Time each example's gradient of an MLP's loss, `jit(vmap(grad(loss)))`, beside JAX.

    python benchmarks/per_sample.py --scale gpu

A figure is milliseconds a call with inputs on the device: the median of five batches of calls, which the systems take
in turn. float32 uses no TF32. Every gradient is checked against JAX's. `norms` gives only each gradient's length, as
differentially private training needs it.
"""

import argparse
import itertools
import os
import statistics
import time

import numpy as np

import fuseline as fl
import fuseline.numpy as fnp

CASES = {  # the widths of the layers, and the number of examples on the CPU and on a GPU
    "small": ((32, 64, 64, 10), 256, 1024),
    "mnist": ((784, 256, 128, 10), 64, 512),
    "norms": ((784, 256, 128, 10), 64, 512),
}
BATCH_SECONDS = 0.1


def per_sample(lib, xp, only_norms):
    def loss(layers, x, label):
        for weight, bias in layers[:-1]:
            x = xp.tanh(weight @ x + bias)
        logits = layers[-1][0] @ x + layers[-1][1]
        return xp.log(xp.exp(logits - logits.max()).sum()) + logits.max() - logits[label]

    def norm(*args):
        return xp.sqrt(sum((array * array).sum() for layer in lib.grad(loss)(*args) for array in layer))

    return lib.jit(lib.vmap(norm if only_norms else lib.grad(loss), (None, 0, 0)))


def inputs(widths, count):
    generator = np.random.default_rng(0)
    layers = [
        (generator.standard_normal((wide, narrow), np.float32) / narrow**0.5, generator.random(wide, np.float32))
        for narrow, wide in itertools.pairwise(widths)
    ]
    return layers, generator.standard_normal((count, widths[0]), np.float32), generator.integers(0, 10, count, np.int32)


def seconds_each(function, args, wait, calls):
    start = time.perf_counter()
    for _ in range(calls):
        result = None  # so that a call can reuse the last one's memory
        result = function(*args)
    wait(result)
    return (time.perf_counter() - start) / calls


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", choices=["cpu", "gpu"], default="cpu")
    gpu = parser.parse_args().scale == "gpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    jax.config.update("jax_platforms", "cuda" if gpu else "cpu")
    jax.config.update("jax_default_matmul_precision", "highest")
    fl.configure(device="cuda" if gpu else "cpu", host_fallback="raise")

    print(f"{'':8}{'examples':>9}{'JAX, ms':>10}{'ours, ms':>10}{'speed':>8}{'first call: JAX, s':>20}{'ours, s':>9}")
    for name, (widths, *counts) in CASES.items():
        given = inputs(widths, counts[gpu])
        systems = [
            (per_sample(lib, xp, name == "norms"), jax.tree.map(xp.array, given), wait)
            for lib, xp, wait in ((jax, jax.numpy, jax.block_until_ready), (fl, fnp, lambda _: fl.synchronize()))
        ]
        first = [seconds_each(*system, 1) for system in systems]
        for theirs, ours in zip(*(jax.tree.leaves(function(*args)) for function, args, _ in systems), strict=True):
            np.testing.assert_array_less(abs(np.array(ours) - np.asarray(theirs)).max(), 1e-4 * abs(theirs).max())
        for system in systems:  # Graphs are captured in the first few calls.
            seconds_each(*system, 10)
        calls = [max(round(BATCH_SECONDS / seconds_each(*system, 10)), 1) for system in systems]
        rounds = [[seconds_each(*system, n) for system, n in zip(systems, calls, strict=True)] for _ in range(5)]
        theirs, ours = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"{name:8}{counts[gpu]:9}{theirs:10.3f}{ours:10.3f}{theirs / ours:7.2f}x{first[0]:20.2f}{first[1]:9.2f}")


if __name__ == "__main__":
    main()
