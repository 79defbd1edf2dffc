#!/usr/bin/env python3
"""Single-row requests to the eight-layer mlp, through the job service and through a PyTorch loop.

    python benchmarks/serving.py --scale gpu

Rows start and end on the host, and every result is checked. A throughput is the median of five runs after warm-up.
Overload is a thread that keeps 1,024 ordinary jobs waiting, in batches of four, while another sends one of high
priority at a time, 2 ms apart. A round trip is also timed for a job that only doubles its row, which is nearly all the
service's own time.
"""

import argparse
import asyncio
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import torch

import fuseline as fl
import fuseline.numpy as xp
from fuseline.jobs import Hints, Service

import workloads

cloudpickle.register_pickle_by_value(workloads)  # A worker cannot import it by its name.
_, *LAYERS = workloads.CASES["mlp"].inputs("gpu")
ROWS = np.random.default_rng(0).uniform(-1, 1, (16_384, 512)).astype("f4")
OVERLOADED_BATCH = 4  # With large batches the workers outrun one Python thread, and no queue forms.
ROUND_TRIPS = {"back to back": (0, False), "awaited": (0, True), "after 5 ms idle": (0.005, False)}
WANTED = workloads.mlp(np, ROWS, *LAYERS)


def check(results, wanted=WANTED):
    assert np.abs(np.stack(results) - wanted[np.arange(len(results)) % len(ROWS)]).max() < 1e-4 * np.abs(wanted).max()


def throughput(run, count):
    rates, rows = [], list(ROWS[:count])
    for _ in range(3 + 5):
        start = time.perf_counter()
        results = run(rows)
        rates.append(count / (time.perf_counter() - start))
        check(results)
    return statistics.median(rates[3:])


def pytorch_loop(device):
    layers = [torch.tensor(layer, device=device) for layer in LAYERS]

    @torch.inference_mode()
    def one(row):
        x = torch.from_numpy(row)[None].to(device)
        for weight, bias in zip(layers[::2], layers[1::2], strict=True):
            x = torch.addmm(bias, x, weight).relu_()
        return x[0].cpu().numpy()

    return lambda rows: [one(row) for row in rows]


async def round_trips(service, job, pause, awaited):
    times, results = [], []
    for row in ROWS[:400]:
        if pause:
            await asyncio.sleep(pause)
        start, future = time.perf_counter(), service.submit(job, row)
        results.append(await future if awaited else future.result())
        times.append(time.perf_counter() - start)
    check(results, WANTED if job == "mlp" else ROWS * 2)
    return np.quantile(times[100:], [0.5, 0.99])


def overloaded(service, seconds):
    """The latencies of ordinary jobs, and of those of high priority."""
    latencies, futures, end = ([], []), ([], []), time.perf_counter() + seconds

    def send(urgent, outstanding, pause):
        hints, room = Hints(high_priority=urgent, max_micro_batch=OVERLOADED_BATCH), threading.Semaphore(outstanding)
        while room.acquire() and (start := time.perf_counter()) < end:

            def done(_, start=start):
                latencies[urgent].append(time.perf_counter() - start)
                room.release()

            futures[urgent].append(service.submit("mlp", ROWS[len(futures[urgent]) % len(ROWS)], hints=hints))
            futures[urgent][-1].add_done_callback(done)
            if pause:
                time.sleep(pause)

    with ThreadPoolExecutor(2) as clients:
        list(clients.map(send, (False, True), (1024, 1), (0, 0.002)))
    for own in futures:
        check([future.result() for future in own])
    return latencies


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", choices=["cpu", "gpu"], default="cpu")
    device = "cuda" if parser.parse_args().scale == "gpu" else "cpu"
    fl.configure(device="cpu")
    layers = [xp.array(layer) for layer in LAYERS]
    with Service(devices=[device]) as service:
        service.register("mlp", lambda x: workloads.mlp(xp, x, *layers), batched=True)
        loop = throughput(pytorch_loop(device), 1024)
        single = throughput(lambda rows: list(service.map("mlp", rows, hints=Hints(max_micro_batch=1))), 1024)
        mapped = throughput(lambda rows: list(service.map("mlp", rows)), len(ROWS))
        submitted = throughput(lambda rows: [f.result() for f in [service.submit("mlp", r) for r in rows]], len(ROWS))
        print(f"{'PyTorch, one at a time':30}{loop:10,.0f} a second")
        print(f"{'map, max_micro_batch=1':30}{single:10,.0f}")
        print(f"{'map':30}{mapped:10,.0f}  {mapped / single:5.1f}x that")
        print(f"{'submit':30}{submitted:10,.0f}  {submitted / loop:5.1f}x PyTorch")
        service.register("double", lambda x: x * 2, batched=True)
        for job in ("double", "mlp"):
            for title, (pause, awaited) in ROUND_TRIPS.items():
                median, worst = 1e3 * asyncio.run(round_trips(service, job, pause, awaited))
                print(f"A round trip of {job}, {title}: {median:.3f} ms, P99 {worst:.3f}")
        overloaded(service, 1)
        ordinary, urgent = (1e3 * np.quantile(each, 0.99) for each in overloaded(service, 4))
        print(f"P99 under overload: ordinary {ordinary:.1f} ms, high priority {urgent:.1f} ms")
        assert all(worker.restarts == 0 for worker in service.stats().workers)


if __name__ == "__main__":
    main()
