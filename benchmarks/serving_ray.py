#!/usr/bin/env python3
"""Single-row requests to the eight-layer mlp on the CPU: the local engine, the Ray engine and Ray Serve's batching.

    pip install "ray[serve]"
    scripts/loopback-only python benchmarks/serving_ray.py

Each has one worker and the same largest batch, and is kept four batches ahead by one client. Serve runs the model in
NumPy and is called through a handle, with no HTTP proxy. Every result is checked. A throughput is the median of three
runs after warm-up.
"""

import argparse
import os
import statistics
import sys
import time
from collections import deque

import cloudpickle
import numpy as np
import psutil
import ray
from ray import serve

import fuseline as fl
import fuseline.numpy as xp
from fuseline.jobs import Hints, Service

import workloads

_, *LAYERS = workloads.CASES["mlp"].inputs("cpu")
ROWS = np.random.default_rng(0).uniform(-1, 1, (1024, 512)).astype("f4")
WANTED = workloads.mlp(np, ROWS, *LAYERS)
AHEAD = 4


def measure(title, submit, batch):
    """`submit` gives a future of a row's result and the size of the batch that it ran in."""
    rates = []
    for _ in range(1 + 3):
        start, futures, results = time.perf_counter(), deque(), []
        for row in ROWS:
            futures.append(submit(row))
            if len(futures) == AHEAD * batch:
                results.append(futures.popleft().result())
        results += [future.result() for future in futures]
        rates.append(len(ROWS) / (time.perf_counter() - start))
        rows, sizes = zip(*results, strict=True)
        assert np.abs(np.stack(rows) - WANTED).max() < 1e-4 * np.abs(WANTED).max()
    print(f"{title:14}{statistics.median(rates[1:]):10,.0f} a second, in batches of {np.mean(sizes):.0f}", flush=True)


def ours(engine, batch):
    layers, hints = [xp.array(layer) for layer in LAYERS], Hints(max_micro_batch=batch)
    with Service(engine, devices=["cpu"]) as service:
        service.register("mlp", lambda x: (workloads.mlp(xp, x, *layers), xp.full(len(x), len(x))), batched=True)
        measure(f"{engine} engine", lambda row: service.submit("mlp", row, hints=hints), batch)


def ray_serve(batch):
    @serve.deployment(max_ongoing_requests=2 * AHEAD * batch, logging_config={"enable_access_log": False})
    class Model:
        def __init__(self, layers):
            self.layers = layers

        @serve.batch(max_batch_size=batch, batch_wait_timeout_s=2)  # Long enough for every batch to fill.
        async def __call__(self, rows):
            return [(row, len(rows)) for row in workloads.mlp(np, np.stack(rows), *self.layers)]

    serve.start(proxy_location="Disabled")
    measure("Ray Serve", serve.run(Model.bind(LAYERS), route_prefix=None).remote, batch)
    serve.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int, default=32)
    batch = parser.parse_args().batch
    if {name for name, state in psutil.net_if_stats().items() if state.isup} != {"lo"}:
        sys.exit("run this under scripts/loopback-only, since Ray's own start contacts outside addresses")
    fl.configure(device="cpu")
    for pickler in (cloudpickle, ray.cloudpickle):  # A worker cannot import it by its name.
        pickler.register_pickle_by_value(workloads)
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, Ray {ray.__version__}")
    ours("local", batch)
    ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
    ours("ray", batch)
    ray_serve(batch)


if __name__ == "__main__":
    main()
