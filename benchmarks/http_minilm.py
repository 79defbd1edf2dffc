#!/usr/bin/env python3
"""MiniLM over HTTP on the CPU: `fuseline serve` beside ONNX Runtime behind FastAPI and behind LitServe.

    python benchmarks/http_minilm.py

It needs fastapi, litserve and the extras serve, peers and examples. Each of 32 clients sends one sequence of 5 to 128
tokens in JSON, and waits for its hidden states as binary data. Every reply is checked against ONNX Runtime's result for
that sequence alone. Each server runs in several arrangements, one at a time, and its best is compared. The last column
is the processor time of all the server's processes for each request.
"""

import argparse
import asyncio
import itertools
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import uvloop
from huggingface_hub import hf_hub_download

from http_load import FUSELINE, Client, request, running

CORES = len(psutil.Process().cpu_affinity())


def arrangements(model, cores, step, max_batch):
    """For each, its server's name, a description, the command, and the path that tells of readiness."""
    for workers in sorted({1, cores}):
        command = ["env", f"FUSELINE_CPU_THREADS={cores // workers}", *FUSELINE, model, "--name", "model"]
        buckets = ",".join(map(str, range(step, 128 + step, step)))
        command += ["--buckets", buckets, "--max-batch", max_batch, *["--device", "cpu"] * workers]
        yield "fuseline", f"{workers} x {cores // workers} threads", command, "/v2/health/ready"
    peer = [sys.executable, Path(__file__).with_name("http_peers.py")]
    for server, batches in (("fastapi", [1]), ("litserve", [1, 8])):
        for calls, batch in itertools.product(sorted({1, cores}), batches):
            told = f"{calls} x {cores // calls} threads" + f", batches of {batch}" * (batch > 1)
            flags = ["--calls", calls, "--threads", cores // calls, "--batch", batch]
            yield server, told, [*peer, server, model, *flags], "/health"


def cases(model, count=124):
    """Each length once: its id, its request and the right answer."""
    random, session = np.random.default_rng(0), onnxruntime.InferenceSession(model)
    for length in range(5, 5 + count):
        ids = random.integers(1000, 30000, (1, length))
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        yield str(length), request(str(length), inputs), session.run(None, inputs)[0]


async def load(port, known, clients, seconds):
    """The latencies of all the requests, and the seconds until the last had its reply."""
    latencies, start = [], time.perf_counter()

    async def client(seed):
        order = np.random.default_rng(seed).integers(len(known), size=4096).tolist()
        async with Client(port) as connection:
            for name, data, wanted in itertools.cycle([known[place] for place in order]):
                if (began := time.perf_counter()) > start + seconds:
                    return
                echoed, got = await connection.ask(data)
                latencies.append(time.perf_counter() - began)
                assert echoed == name and got.shape == wanted.shape and np.abs(got - wanted).max() < 1e-3, name

    await asyncio.wait_for(asyncio.gather(*map(client, range(clients))), seconds + 120)
    return latencies, time.perf_counter() - start


def processor_time(server):
    return sum(sum(process.cpu_times()[:2]) for process in [server, *server.children(recursive=True)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=20, help="for each figure, after half as long of warm-up")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--cores", type=int, default=CORES, help="that each server's threads are to fill")
    parser.add_argument("--step", type=int, default=4, help="between fuseline's buckets")
    parser.add_argument("--max-batch", type=int, default=1, help="fuseline's")
    parser.add_argument("--only", default="", help="run only the arrangements whose line has this text")
    args = parser.parse_args()
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    known, best = list(cases(model)), {}
    print(f"{'':40}{'requests/s':>12}{'P50 ms':>10}{'P99 ms':>10}{'CPU ms':>10}")
    for name, told, command, ready in arrangements(model, args.cores, args.step, args.max_batch):
        if args.only not in (line := f"{name}, {told}"):
            continue
        with running(command, ready) as (server, port):
            uvloop.run(load(port, known, args.clients, args.seconds / 2))
            before = processor_time(server)
            latencies, seconds = uvloop.run(load(port, known, args.clients, args.seconds))
            cost = (processor_time(server) - before) / len(latencies)
        rate, (median, slowest) = len(latencies) / seconds, np.quantile(latencies, [0.5, 0.99]) * 1e3
        print(f"{line:40}{rate:12.1f}{median:10.0f}{slowest:10.0f}{cost * 1e3:10.1f}", flush=True)
        best[name == "fuseline"] = max(best.get(name == "fuseline", ()), (rate, slowest, line))
    if len(best) == 2:
        (rate, slowest, ours), (their_rate, their_slowest, theirs) = best[True], best[False]
        print(
            f"({ours}) has {rate / their_rate:.2f}x the rate and {slowest / their_slowest:.2f}x the P99 of ({theirs})"
        )


if __name__ == "__main__":
    main()
