"""What `fuseline run` costs a script that has nothing to gain, as a ratio to plain Python in the same run.

    python benchmarks/plain_python.py [--runs 7] [--only NAME]

Each figure is the least CPU time of several runs, with a warm cache and with bytecode on disk. The loops run in a
script that also holds a large array and has imported a library.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

WHOLE = {
    "almost nothing": "import numpy as np; print(np.ones(3).sum())",
    "one cached kernel": "import numpy as np; print((np.arange(5e6) * 2).sum())",
}
PREAMBLE = """
import json, math, time
import numpy as np
held = np.ones(1_000_000)

class Particle:
    def __init__(self):
        self.x, self.v, self.visits = 0.0, 1.0, [0] * 16
    def move(self, dt):
        self.x += self.v * dt
        return self.x
    def visit(self, cell):
        self.visits[cell] += 1
    def nothing(self, value):
        pass

def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)
"""
LOOPS = {
    "mixed loop": """
    p, table, cells, total = Particle(), {}, [0.0] * 64, 0.0
    for i in range(n):
        x = p.move(0.01)
        table[i & 255] = x
        cells[i % 64] = table[i & 255] + 1.0
        total += cells[i % 7]
""",
    "objects in a list": """
    particles, dt = [Particle() for _ in range(100)], math.sqrt(1e-4)
    for _ in range(n // 100):
        for p in particles:
            p.visit(int(p.move(dt)) % 16)
""",
    "counting words": """
    words, counts, order = [str(i % 977) for i in range(1000)], {}, []
    for _ in range(n // 1000):
        order.clear()
        for word in words:
            counts[word] = counts.get(word, 0) + 1
            order.append(word.upper())
""",
    "recursion": """
    fib(26)
""",
    "empty method": """
    p = Particle()
    for _ in range(n):
        p.nothing(p)
""",
}
NEIGHBOUR = "in a local module"  # the mixed loop, where others may use the class
TIMING = """
best = math.inf
for _ in range(15):
    start = time.process_time()
    work(100_000)
    best = min(best, time.process_time() - start)
print(best)
"""


def run(command: list[str], folder: str) -> tuple[float, str]:
    """The CPU time, and what was printed."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment |= {"FUSELINE_CACHE_DIR": folder, "OPENBLAS_NUM_THREADS": "1"}  # BLAS's threads spin as they start.
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    printed = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, printed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--only", choices=[*WHOLE, *LOOPS, NEIGHBOUR], action="append")
    options = parser.parse_args()
    scripts = WHOLE | {name: f"{PREAMBLE}\ndef work(n):{body}{TIMING}" for name, body in LOOPS.items()}
    scripts[NEIGHBOUR] = f"import math, time\nfrom neighbour import work\n{TIMING}"
    print(f"{'':20}{'python, ms':>12}{'fuseline run':>14}{'added':>9}{'ratio':>8}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "neighbour.py").write_text(f"{PREAMBLE}\ndef work(n):{LOOPS['mixed loop']}")
        for name in options.only or scripts:
            (path := Path(folder, "script.py")).write_text(scripts[name])
            commands = [sys.executable, str(path)], [sys.executable, "-m", "fuseline", "run", str(path)]
            run(commands[1], folder)
            rounds = [[run(command, folder) for command in commands] for _ in range(options.runs)]
            times = [[1e3 * (whole if name in WHOLE else float(text)) for whole, text in each] for each in rounds]
            theirs, ours = map(min, zip(*times, strict=True))
            print(f"{name:20}{theirs:12.1f}{ours:14.1f}{ours - theirs:9.1f}{ours / theirs:8.2f}", flush=True)


if __name__ == "__main__":
    main()
