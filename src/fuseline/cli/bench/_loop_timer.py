"""The script that times one function of `programs.py`, which lies beside its copy. Every system runs this same text."""

import importlib
import json
import sys
import time
from pathlib import Path

import numpy as np

if __name__ == "__main__":
    name, arguments, uses_numba, fewest_calls, seconds = json.loads(sys.argv[1])
    program = getattr(importlib.import_module("programs"), name)
    if uses_numba:
        program = importlib.import_module("numba").njit(program)
    times: list[float] = []
    while len(times) < fewest_calls or sum(times[1:]) < seconds:
        start = time.perf_counter()
        result = program(*arguments)
        times.append(time.perf_counter() - start)
        if len(times) == 1:
            np.save(Path(__file__).with_name("first.npy"), result)
    np.save(Path(__file__).with_name("last.npy"), result)
    print(json.dumps(times))
