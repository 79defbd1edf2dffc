#!/usr/bin/env python3
"""Load `fuseline serve` while its workers are killed at random. The exit status is 1 if a check fails.

    python benchmarks/http_soak.py --minutes 10

Each request has a number of its own, on which its answer depends, and each reply is checked. A second reply would be
read as that of the connection's next request, and the server's counts must equal the client's. One of the three workers
is spared, so that a leak in a worker has time to show. Memory is flat if its peak in the run's last third is within
5% of that in the middle third.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import sys
import time

import numpy as np
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from fuseline.serving import tensors

from http_load import FUSELINE, Client, get, request, running

SAMPLES = 30


@tensors({"x": ("int64", ["batch", "length"])}, {"y": ("float32", ["batch", "length", 64])}, buckets=[16, 32, 64, 128])
def model(x):
    return ((x.cumsum(1)[..., None] + np.arange(64)) % 65521).astype(np.float32)


async def client(port, numbers, end):
    async with Client(port) as connection:
        while time.monotonic() < end:
            x = (number := next(numbers)) + np.arange(random.randint(5, 128))[None]
            echoed, got = await connection.ask(request(str(number), {"x": x}))
            assert echoed == str(number) and np.array_equal(got, model(x)), f"request {number} got a wrong reply"
        with contextlib.suppress(TimeoutError):
            assert not await asyncio.wait_for(connection.reader.read(1), 0.5), "a reply came that nothing asked for"


async def killer(server, spared, every, end):
    kills = 0
    while (pause := random.expovariate(1 / every)) < end - time.monotonic():
        await asyncio.sleep(pause)
        if others := [worker for worker in server.children() if worker != spared]:
            with contextlib.suppress(psutil.NoSuchProcess):
                random.choice(others).kill()
                kills += 1
    return kills


async def memory(server, spared, seconds):
    """MiB of the server and of the spared worker, at even times."""
    samples = []
    for _ in range(SAMPLES):
        await asyncio.sleep(seconds / SAMPLES)
        samples.append([process.memory_info().rss / 2**20 for process in (server, spared)])
    return np.array(samples)


async def soak(server, port, args):
    seconds, numbers, spared = 60 * args.minutes, itertools.count(), server.children()[0]
    end = time.monotonic() + seconds
    clients = [client(port, numbers, end) for _ in range(args.clients)]
    everything = asyncio.gather(killer(server, spared, args.kill_every, end), memory(server, spared, seconds), *clients)
    kills, samples, *_ = await asyncio.wait_for(everything, seconds + 120)
    return next(numbers), kills, samples


def total(port, name, **labels):
    families = text_string_to_metric_families(get(port, "/metrics")[1].decode())
    samples = [sample for family in families for sample in family.samples if sample.name == f"fuseline_{name}"]
    return int(sum(sample.value for sample in samples if labels.items() <= sample.labels.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--kill-every", type=float, default=5, help="seconds, on average")
    args = parser.parse_args()
    with running([*FUSELINE, f"{__file__}:model", *["--device", "cpu"] * 3]) as (server, port):
        before = total(port, "jobs_ended_total")
        sent, kills, samples = uvloop.run(soak(server, port, args))
        replies, jobs = total(port, "http_requests_total", route="infer"), total(port, "jobs_ended_total") - before
        held, restarts = total(port, "http_buffered_bytes"), total(port, "jobs_worker_restarts_total")
    print(f"{sent:,} requests had the right reply. The server counts {replies:,} replies and {jobs:,} jobs.")
    print(f"{kills} kills, {restarts} restarts, and {held} bytes of requests still held")
    peaks = samples.reshape(3, -1, 2).max(1)
    for name, thirds in zip(("The server", "The spared worker"), peaks.T, strict=True):
        print(f"{name}'s peak in each third: {', '.join(f'{peak:.1f}' for peak in thirds)} MiB")
    sys.exit(not (sent == replies == jobs and not held and (peaks[2] <= 1.05 * peaks[1]).all()))


if __name__ == "__main__":
    main()
