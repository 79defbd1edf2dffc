#!/usr/bin/env python3
"""Time health snapshots of an NVIDIA card, idle and under full load, and show the readings beside nvidia-smi's.

    python benchmarks/health.py --devices cuda,opencl,vulkan

The load is large matrix products, and the snapshots come from a second thread. A platform that does not reach
such a card is skipped. The exit status is 1 if any snapshot was not healthy.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import fuseline as fl
import fuseline.numpy as xp
from fuseline.backends import platforms

SMI = {
    "temperature": "temperature.gpu",
    "memory_temperature": "temperature.memory",
    "power": "power.draw",
    "power_limit": "enforced.power.limit",
    "fan": "fan.speed",
    "utilization": "utilization.gpu",
    "memory_utilization": "utilization.memory",
    "clock": "clocks.sm",
    "memory_clock": "clocks.mem",
    "memory_used": "memory.used",
    "memory_total": "memory.total",
    "ecc_corrected": "ecc.errors.corrected.volatile.total",
    "ecc_uncorrected": "ecc.errors.uncorrected.volatile.total",
}


def beside_smi(accelerator, info):
    command = ["nvidia-smi", "-i", info.bus_id or "0", f"--query-gpu={','.join(SMI.values())}", "--format=csv,noheader"]
    told = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip().split(", ")
    theirs, ours = dict(zip(SMI, told, strict=True)), accelerator.sensors().readings
    rows = [(name, str(ours.get(name, "absent")), theirs.get(name, "")) for name in {**SMI, **ours}]
    return [f"    {name:26}{one:>20}{other:>16}" for name, one, other in [("", "fuseline", "nvidia-smi"), *rows]]


def watch(accelerator, info, state, seconds):
    """Whether every snapshot was healthy."""
    times, snapshots, end = [], [], time.monotonic() + seconds
    while time.monotonic() < end:
        start = time.perf_counter()
        snapshots.append(accelerator.health())
        times.append((time.perf_counter() - start) * 1e3)
        time.sleep(0.02)
    statuses = Counter(health.status for health in snapshots)
    throttles = sorted({reason for health in snapshots for reason in health.sensors.throttle_reasons or ()})
    print(f"{info} {state}: {dict(statuses)}, median {statistics.median(times):.2f} ms, worst {max(times):.2f} ms")
    print(f"    throttle reasons: {', '.join(throttles) or 'none'}")
    for reason in dict.fromkeys(reason for health in snapshots for reason in health.reasons):
        print(f"    - {reason}")
    print("\n".join(beside_smi(accelerator, info)), flush=True)
    return set(statuses) == {"healthy"}


def under_load(accelerator, info, seconds):
    size, dtype = (8192, np.float16) if info.platform == "cuda" else (4096, np.float32)
    tile = np.random.default_rng(0).standard_normal((512, size), np.float32).astype(dtype)
    with fl.settings(device=info, host_fallback="raise"), ThreadPoolExecutor(1) as pool:
        a = xp.array(np.tile(tile, (size // 512, 1)))
        fl.evaluate(a @ a)
        fl.synchronize()
        watching = pool.submit(watch, accelerator, info, "under load", seconds)
        while not watching.done():
            for _ in range(16):
                fl.evaluate(a @ a)
            fl.synchronize()
    return watching.result()


def cards(names):
    for name in names:
        try:
            info = platforms.named(name)
        except fl.DeviceError as error:
            print(f"{name}: skipped: {error}")
            continue
        if info.vendor == "NVIDIA":
            yield fl.Accelerator(info), info
        else:
            print(f"{name}: skipped: {info.name} is no NVIDIA card")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--devices", default="cuda,opencl,vulkan")
    parser.add_argument("--seconds", type=float, default=2.0, help="of load on each platform")
    options = parser.parse_args()
    found, well = list(cards(options.devices.split(","))), []
    if not found:
        sys.exit("there is no NVIDIA card")
    for accelerator, info in found:
        start = time.perf_counter()
        accelerator.health()
        print(f"{info} ({info.name}): the first snapshot took {(time.perf_counter() - start) * 1e3:.1f} ms")
        well.append(watch(accelerator, info, "idle", 0.5))
    for accelerator, info in found:
        well.append(under_load(accelerator, info, options.seconds))
        probed = accelerator.health(probe=True)
        print(f"{info} with the probe: {probed.status}; {'; '.join(probed.reasons)}")
        well.append(probed.status == "healthy")
    sys.exit(not all(well))


if __name__ == "__main__":
    main()
