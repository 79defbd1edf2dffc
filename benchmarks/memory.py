"""Whether resident memory stays flat in long runs on the CPU. Each run has a new process and an empty disk cache.

python benchmarks/memory.py [jobs] [kernels] [mixed]
"""

import contextlib
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings

import numpy as np
import psutil

import fuseline as fl
import fuseline.numpy as xp
from fuseline import nn, optim
from fuseline.jobs import Hints, Service

SAMPLES = 10
OPERATIONS = (xp.add, xp.subtract, xp.multiply, xp.maximum, xp.minimum)


def report(name, process, warm_up, stretch):
    """`stretch` does a tenth of the measured work, and returns its count of steps."""

    def resident():
        return process.memory_info().rss / 2**20

    warm_up()
    sizes, steps = [resident()], 0
    for _ in range(SAMPLES):
        steps += stretch()
        sizes.append(resident())
    print(f"{name}: {steps:,} steps, at most {max(sizes) - sizes[0]:+.1f} MiB:", *(f"{size:.1f}" for size in sizes))


def repeated(step, count):
    def stretch():
        for _ in range(count):
            step()
        return count

    return stretch


def lasting(step, seconds):
    def stretch():
        count, end = 0, time.monotonic() + seconds
        while time.monotonic() < end:
            step()
            count += 1
        return count

    return stretch


def jobs():
    with Service(devices=["cpu"]) as service:
        service.register("total", lambda x: (x * 2 + 1).sum())

        def step():
            assert service.submit("total", np.ones(20_000), hints=Hints.CPU_ONLY).result() == 60_000

        worker = psutil.Process(service.stats().workers[0].pid)
        report("CPU_ONLY jobs", worker, repeated(step, 2000), repeated(step, 20_000 // SAMPLES))


def kernels():
    x, y, chains = xp.ones(20_000), xp.full(20_000, 2.0), itertools.product(OPERATIONS, repeat=6)

    def step():
        result, compiles = x, fl.stats().compiles
        for operation in next(chains):
            result = operation(result, y)
        fl.evaluate(result)
        assert fl.stats().compiles > compiles

    report("distinct kernels", psutil.Process(), repeated(step, 1500), repeated(step, 5000 // SAMPLES))


def kinds_of_work():
    """Each takes a size, which changes at every step."""
    generator, data = xp.random.default_rng(0), xp.linspace(0, 1, 60_000)
    model = nn.Sequential(nn.Linear(16, 32), nn.relu, nn.Linear(32, 1))
    optimizer, rows = optim.Adam(model), generator.random((4000, 16), xp.float32)
    jitted = fl.jit(lambda x, scale: xp.tanh(x * scale).sum())

    def shapes(n):
        return xp.sqrt(xp.ones((n // 50, 50 + n % 7)) + n).sum(n % 2).max()

    def slices(n):
        x = data.copy()
        x[n % 100 : n] += data[: n - n % 100]
        return x[:: 1 + n % 3].mean()

    def jit(n):
        return jitted(data[: n if n % 2 else 10_000], n / 7)

    def grad(n):
        return fl.grad(lambda x: (xp.sin(x[1:]) * x[:-1]).sum())(data[:n])[0]

    def training(n):
        loss, gradients = fl.value_and_grad(lambda model: (model(rows[: n // 16]) ** 2).mean())(model)
        optimizer.step(gradients)
        return loss

    def masks(n):
        x = data[:n] * 2
        x[x > 1] = 0
        return x[x < 0.5].sum()

    def draws(n):
        return generator.normal(size=n).std() + data[generator.integers(0, n, n)].sum()

    def crossings(n):
        real = np.asarray(data[:n] + 1)
        return (xp.asarray(real) * 2).sum() + np.from_dlpack(data[:n] - 1)[0] + xp.sort(xp.fft.rfft(real).real)[0]

    def errors(n):
        with contextlib.suppress(IndexError):
            float(data[xp.arange(n) + len(data)].sum())
        with contextlib.suppress(ValueError):
            data[:n] + data[: n + 1]
        return 0

    return shapes, slices, jit, grad, training, masks, draws, crossings, errors


def mixed():
    choice, kinds = random.Random(0), kinds_of_work()

    def step():
        float(choice.choice(kinds)(choice.randrange(1000, 50_000)))

    warnings.simplefilter("ignore")
    report("mixed loop", psutil.Process(), lasting(step, 90), lasting(step, 300 / SAMPLES))


RUNS = {"jobs": jobs, "kernels": kernels, "mixed": mixed}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        RUNS[sys.argv[2]]()
    else:
        for name in sys.argv[1:] or RUNS:
            with tempfile.TemporaryDirectory() as folder:
                variables = os.environ | {"FUSELINE_DEVICE": "cpu", "FUSELINE_CACHE_DIR": folder}
                subprocess.run([sys.executable, __file__, "--here", name], env=variables, check=True)
