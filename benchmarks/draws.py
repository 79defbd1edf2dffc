#!/usr/bin/env python3
"""Time large draws from NumPy's own streams against NumPy, on the default device.

    python benchmarks/draws.py --size 1e8

Our time is the best of three after a first call, with the numbers left on the device. Each result and the generator's
state afterwards are checked against NumPy's.
"""

import argparse
import time

import numpy

import fuseline as fl

DRAWS = [
    "default_rng(1).random(n)",
    "default_rng(1).standard_normal(n)",
    "default_rng(1).standard_normal(n, 'f4')",
    "default_rng(1).integers(1000, size=n)",
    "RandomState(1).rand(n)",
    "RandomState(1).randn(n)",
    "RandomState(1).randint(600, size=n)",
]


def timed(xp, draw, n):
    """The seconds, the numbers, and the generator's next number."""
    maker, _, call = draw.partition(").")
    generator, start = eval(f"xp.random.{maker})"), time.perf_counter()
    numbers = eval(f"generator.{call}")
    if xp is not numpy:
        fl.evaluate(numbers)
        fl.synchronize()
    return time.perf_counter() - start, numbers, generator.normal()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=float, default=1e8)
    n = int(parser.parse_args().size)
    for draw in DRAWS:
        theirs, expected, following = timed(numpy, draw, n)
        first, numbers, ours_next = timed(fl.numpy, draw, n)
        found = numpy.array(numbers)
        del numbers
        inexact = numpy.flatnonzero(found != expected)
        assert ours_next == following and numpy.allclose(found[inexact], expected[inexact], 1e-6, 0), draw
        del found, expected
        ours = min(timed(fl.numpy, draw, n)[0] for _ in range(3))
        times = f"{theirs / ours:7.1f}x {1e3 * ours:8.2f} ms, at first {1e3 * first:5.0f}"
        print(f"{times}; {len(inexact) / n:.1e} inexact  {draw}")


if __name__ == "__main__":
    main()
