#!/usr/bin/env python3
"""Time one card through several platforms, in one run, as `fuseline bench` times systems.

    python benchmarks/platforms.py --devices cuda,opencl,vulkan

The programs are those of that command that are not bound by launches, under jit, and then a float32 matrix
product. Each figure is also given as a share of the first device's speed.
"""

import argparse
import statistics

import fuseline as fl
from fuseline.backends import platforms
from fuseline.cli.bench import timing, workloads
from fuseline.cli.bench.cases import Case, Input
from fuseline.cli.bench.systems import OURS, Setup

LAUNCH_BOUND = ("heat_small", "conjugate_gradient", "mlp")
PRODUCT = Case(lambda xp, a, b: a @ b, lambda n: [Input((n, n), -0.5, 0.5)] * 2, (70, 512, 4096))


def row(name, case, devices, scale):
    inputs, times, reference = case.inputs(scale), [], None
    for device in devices:
        system = OURS["fuseline-jit"](Setup(platforms.named(device)))
        with fl.settings(host_fallback="raise"), system.scope():
            timing.check(system, case, "float32", 1e-4)
            timings, outputs = timing.measure(system, case, inputs, seconds=0.3)
        timing.require_close(outputs, reference := reference or outputs, 1e-3)
        times.append(timings["ms"])
    print(f"{name:20}" + "".join(f"{f'{ms:.3f} ({times[0] / ms:.2f}x)':>20}" for ms in times), flush=True)
    return [times[0] / ms for ms in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--devices", default="cuda,opencl,vulkan")
    parser.add_argument("--scale", choices=["cpu", "gpu"], default="gpu")
    parser.add_argument("--cases", default=",".join(name for name in workloads.CASES if name not in LAUNCH_BOUND))
    args = parser.parse_args()
    devices = args.devices.split(",")
    print(f"{'ms':20}" + "".join(f"{device:>20}" for device in devices))
    shares = [row(name, workloads.CASES[name], devices, args.scale) for name in args.cases.split(",")]
    means = [statistics.geometric_mean(column) for column in zip(*shares, strict=True)]
    print(f"{'geometric mean':20}" + "".join(f"{f'{mean:.2f}x':>20}" for mean in means))
    row("matrix product", PRODUCT, devices, args.scale)


if __name__ == "__main__":
    main()
