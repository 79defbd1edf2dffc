"""Random programs of views, overlapping writes, reductions, masks, dropped handles and flush points, against NumPy.

They also have real arrays, views that a library holds, callbacks and `try` blocks.
The values are integers, which wrap, so every order of summation gives the same answer.
"""

import math
import os
import random

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.arrays import loop_variant
from fuseline.arrays.costs import Below
from fuseline.graph import resizing
from fuseline.graph.passes import inlining, rematerialisation, stages
from fuseline.numpy.core import creation
from fuseline.numpy.indexing import subscripts
from fuseline.runtime import stepping
from fuseline.runtime.memory import sharing, uploads

from support import assert_same, backend, budget_of, checking_plans, counted, quiet, sample

EXAMPLES = int(os.environ.get("RANDOM_PROGRAMS", "160")) // 4
SHAPES = [(6, 6), (6, 6), (36,), (2, 3, 6), (6,), (40, 6), (6, 1), (6, 40), ()]
MOSTLY = st.sampled_from([True, True, True, False])
SWITCHES = "graph_compilation fusion cache_graphs memory_pool overlap_transfers prefetch pinned_memory"
# Each is NumPy's below a size of its own.
FUNCTIONS = ["xp.sort({}, {axis})", "xp.argsort({}, {axis}, kind='stable')", "xp.cumsum({}, {axis})", "xp.unique({})"]
FUNCTIONS += ["xp.flatnonzero({} | 1)", "xp.searchsorted(xp.arange(-4, 4), {})", "xp.convolve({}.ravel(), [1, 2])"]
FUNCTIONS += ["xp.vdot({0}, {0})", "xp.linalg.norm({} & 1).astype(int)"]
UNTILED = ("matmul", ").copy()]", "xp.arange(", *(text.partition("(")[0] for text in FUNCTIONS))
BINARY = ["{} + {}", "{} - {}", "{} * {}", "xp.maximum({}, {})", "{} ^ {}", "{} // {}", "xp.where({0} > {1}, {0}, 3)"]


class Writer:
    """Writes a program line by line, and runs each line in NumPy to learn the shapes."""

    def __init__(self, random, shapes=SHAPES):
        self.random, self.shapes, self.lines = random, shapes, []
        self.names = {"xp": np, "np": np, "sample": sample, "observe": lambda *a: None}
        self.arrays, self.selections = [], []

    def run(self, line):
        self.lines.append(line)
        exec(line, self.names)

    def value(self, text):
        return eval(text, self.names)

    def define(self, text, owner="xp"):
        """With "np" for the owner, the name holds a real array, as a library would."""
        name = self.random.choice(self.arrays) if self.arrays and self.random.random() < 0.3 else f"v{len(self.lines)}"
        self.run(f"{name} = {owner}.asarray({text})")
        self.arrays += [name] * (name not in self.arrays)

    def view(self):
        text = self.random.choice(self.arrays)
        for _ in range(self.random.choice([0, 0, 1, 1, 2])):
            shape = self.value(text).shape
            if shape:
                text += self.random.choice(
                    [self.window(shape), self.window(shape), ".T", "[::-1]", "[-1, ...]", "[..., None]"]
                )
        return text

    def window(self, shape, sizes=None):
        items = []
        for axis, extent in enumerate(shape):
            size = (
                self.random.choice([extent, max(extent - 1, 1), max(extent - 2, 1), 1])
                if sizes is None
                else sizes[axis]
            )
            size = self.random.randint(1, extent) if sizes is None and self.random.random() < 0.3 else size
            step = 2 if 2 * size <= extent and self.random.random() < 0.3 else 1
            start = self.random.randint(0, extent - (size - 1) * step - 1)
            items.append(f"{start}:{start + (size - 1) * step + 1}:{step}")
        return f"[{', '.join(items)}]"

    def fitting(self, shape):
        """An operand that broadcasts to the shape."""
        for _ in range(8):
            text = self.random.choice([self.view(), self.random.choice(self.arrays)])
            have = self.value(text).shape
            if have and len(have) <= len(shape):
                sizes = [want if want <= extent else 1 for extent, want in zip(have, shape[-len(have) :], strict=True)]
                return text + self.window(have, sizes)
            if not have:
                return text
        return str(self.random.randint(-3, 3))

    def expression(self, first, depth=2):
        shape = np.shape(self.value(first))
        for _ in range(self.random.randint(0, depth)):
            first = "(" + self.random.choice(BINARY).format(first, self.fitting(shape)) + ")"
        return first

    def axis(self, text):
        return self.random.randrange(self.value(text).ndim) if self.value(text).ndim else None

    def indices(self, text):
        extent = self.value(text).shape[0]
        return f"xp.array({[self.random.randrange(-extent, extent) for _ in range(3)]}).copy()"

    def element(self, text):
        return f"{text}[{tuple(self.random.randrange(-n, n) for n in self.value(text).shape)}]"

    def select(self, x, e):
        """Start a selection by a mask, or go on with one after whatever has happened to its array and its mask."""
        random, shape = self.random, self.value(x).shape
        if shape and (not self.selections or random.random() < 0.3):
            source, mask, chosen = names = [f"v{letter}{len(self.lines)}" for letter in "ams"]
            rows = "[..., 0]" * (len(shape) > 1 and random.random() < 0.3)
            self.run(f"{source} = {x}; {mask} = {e}{rows} > 0; {chosen} = {source}[{mask}]")
            self.selections.append(names)
        for _ in range(random.randint(0, 3) if self.selections else 0):
            source, mask, chosen = random.choice(self.selections)
            lines = ["{s} = {s} * 3 - 1", "{s} += 2", "{a}[{m}] += 1", "observe({s}.sum(0), True)", "{a} *= 2"]
            lines += [self.element(mask) + " ^= True", "observe({a}[{m}].sum(), False)", "observe({s}, True)"]
            if len(self.value(chosen)) == self.value(mask).sum():
                lines += ["{a}[{m}] = {s}", "{s} = {s} + {a}[{m}]"] * 2
            self.run(random.choice(lines).format(a=source, m=mask, s=chosen))

    def guarded(self, kind, x, e, shape):
        """Something that raises, or may, between writes that must land."""
        other, update = self.view(), f"{self.view()}[...] += 1"
        if kind == "errstate":
            body = f"with xp.errstate(divide='raise'): observe({e} // ({x} & 3), True)"
        elif kind == "callback":
            writes = f"line.__iadd__(1), {other}.__imul__(3), observe({x}, True), 1 // {self.random.choice([0, 1])}"
            body = f"np.apply_along_axis(lambda line: ({writes})[-1], 0, np.asarray({x}).T[..., :2].T[..., :2])"
        else:
            index = f"xp.arange({shape[0]})[::-1] + {self.random.choice([0, 1, 1])}"
            body = self.random.choice([f"observe({e}[{index}], False)", f"{x}[{index}] = 5"])
        self.run(f"try:\n    {body}\n    {update}\nexcept (ArithmeticError, IndexError):\n    {other}[...] ^= 5")

    def step(self):
        random, x = self.random, self.view()
        e, shape = self.expression(x), self.value(x).shape
        axis, small = self.axis(x), math.prod(shape) < 300
        kinds = [
            "map",
            "write",
            "write",
            "update",
            "update",
            "reduce",
            "centre",
            "fill",
            "view",
            "drop",
            "observe",
            "new",
            "copy",
            "element",
            "select",
            "select",
        ]
        kinds += ["roll", "gather", "scatter", "reshape", "product"] * bool(shape) + ["join", "pad", "outer"] * (
            small and 0 < len(shape) < 4
        )
        kinds += ["real", "held", "held", "errstate"] + ["callback", "bad index", "function", "function"] * bool(shape)
        kinds += ["ravel"] * small  # NumPy reuses a large temporary for a result, which then has its layout.
        kind = random.choice(kinds)
        if kind in ("real", "held"):
            self.define(self.fresh() if kind == "real" else x, "np")
        elif kind in ("errstate", "callback", "bad index"):
            self.guarded(kind, x, e, shape)
        elif kind == "ravel":
            self.run(f"{x}.ravel()[0] += 1")
        elif kind in ("write", "update"):
            source = self.expression(self.fitting(shape)) if shape and random.random() < 0.8 else random.randint(-3, 3)
            self.run(f"{x}[...] {'=' if kind == 'write' else random.choice(['+=', '*=', '^='])} {source}")
        elif kind == "element":
            self.run(f"{self.element(x)} {random.choice(['=', '+='])} {self.element(self.view())} + 1")
        elif kind == "select":
            self.select(x, e)
        elif kind == "scatter":
            self.run(f"{x}[{self.indices(x)}] = {self.fitting((3, *shape[1:]))} + 0")
        elif kind == "drop" and len(self.arrays) > 2:
            self.run(f"del {self.arrays.pop(random.randrange(len(self.arrays)))}")
        elif kind in ("drop", "observe"):
            self.run(f"observe({random.choice([x, e])}, {random.random() < 0.5})")
        else:
            self.define(self.result(kind, x, e, shape, axis))

    def result(self, kind, x, e, shape, axis):
        random = self.random
        options = {
            "map": lambda: f"{e} + 1",
            "copy": lambda: f"{x}.copy()",
            "view": lambda: x,
            "new": self.fresh,
            "reduce": lambda: f"xp.{random.choice(['sum', 'max', 'argmin'])}({e}, {random.choice([axis, None])})",
            "centre": lambda: f"(lambda t: t - t.{random.choice(['sum', 'min'])}({axis}, keepdims=True))({e})",
            "fill": lambda: f"(lambda t: xp.zeros_like(t) + t.sum({axis}, keepdims=True))({e})",
            "roll": lambda: f"xp.roll({e}, {random.randint(-3, 3)}, {random.choice([axis, None])})",
            "gather": lambda: f"{e}[{self.indices(x)}]",
            "reshape": lambda: f"{e}.reshape({random.choice([(-1,), shape[::-1], (shape[0], -1)])}) * 1",
            "product": lambda: (
                f"xp.matmul(({e} & 7) * 1.0, ({x}.reshape(-1, {shape[-1]})[:5].T & 7) * 1.0).astype(int)"
            ),
            "join": lambda: f"xp.concatenate([{e}, {x}] * {random.choice([1, 1, 5])}, {axis})",
            "pad": lambda: f"xp.pad({e}, 1, {random.choice(['constant', 'edge', 'wrap'])!r})",
            "function": lambda: random.choice(FUNCTIONS).format(e, axis=axis),
            "outer": lambda: f"{e}[..., None] * {self.view()}.reshape(-1)[:12]",
        }
        return options[kind]()

    def fresh(self):
        shape = self.random.choice(self.shapes)
        made = [f"sample({shape}, int, {len(self.lines)})"] * 3 + [f"xp.full({shape}, 2)", f"xp.zeros({shape}, int)"]
        return self.random.choice([*made, f"xp.arange({math.prod(shape)}).reshape({shape})"])


def execute(lines, xp):
    seen = []

    def observe(array, read):
        seen.append(np.array(array)) if read else fl.evaluate(array)

    names = {"xp": xp, "np": np, "sample": sample, "observe": observe}
    exec("\n".join(lines), names)
    return seen, {name: value for name, value in names.items() if name.startswith("v")}


def write_program(seed, shapes=SHAPES, lengths=(4, 10, 25), chance=random.Random):
    writer = Writer(chance(seed), shapes)
    for _ in range(3):
        writer.define(writer.fresh())
    for _ in range(writer.random.choice(lengths)):
        writer.step()
    return writer.lines


CHOICES = {
    "seed": st.integers(0, 2**32),
    "as_if_large": st.booleans(),
    "as_if_looping": st.sampled_from([False, False, True]),
    "budget": st.sampled_from([None, None, 12_000, 40_000]),
    "switches": st.fixed_dictionaries(
        {
            "min_gpu_elements": st.sampled_from([0, 0, 0, 8, 30, 100]),
            "execution_mode": st.sampled_from(["auto"] * 5 + ["eager", "scoped"]),
            "compute_streams": st.sampled_from([3, 3, 1]),
            "transfer_streams": st.integers(1, 3),
            "cuda": st.fixed_dictionaries({"graphs": MOSTLY}),
        }
        | dict.fromkeys(SWITCHES.split(), MOSTLY)
    ),
}


def check_program(monkeypatch, share, seed, as_if_large, as_if_looping, budget, switches):
    with quiet(), monkeypatch.context() as patch:
        lines = write_program(4 * seed + share)
        if as_if_large:  # Rematerialisation and unrolled reductions start at sizes that would make this slow.
            patch.setattr(rematerialisation, "LARGE", 16)
            patch.setattr(rematerialisation, "EXPANSION", 2)
            patch.setattr(inlining, "LARGE", 16)
            patch.setattr(stages, "UNROLL_FROM", 4)
        if as_if_looping:  # Every region moves, and arrays are fetched after a few steps.
            patch.setattr(loop_variant, "_STENCIL", 0)
            patch.setattr(subscripts, "_regions", {})
            patch.setattr(stepping, "_PATIENCE", [2, 24, 1000][seed % 3])
        wanted = execute(lines, np)
        with fl.settings(**switches), budget_of(budget):
            for _ in range(4 if switches["cache_graphs"] else 1):  # The third run makes a graph.
                try:
                    assert_same(execute(lines, fnp), wanted, label="\n".join(lines) + "\n")
                except fl.OutOfMemoryError:  # A product, gather or scatter cannot be cut into tiles.
                    assert budget and any(word in line for line in lines for word in UNTILED)
                    return


@pytest.mark.every_platform
@pytest.mark.parametrize("share", range(4))
def test_random_programs(device, monkeypatch, share):
    slow = backend().info.kind == "software" and device != "emulated"  # Such a driver takes long over each kernel.
    fixed = "RANDOM_PROGRAMS" not in os.environ
    count = EXAMPLES // 8 if slow and fixed else EXAMPLES
    limits = settings(
        max_examples=count, deadline=None, derandomize=fixed, database=None, suppress_health_check=list(HealthCheck)
    )
    limits(given(**CHOICES)(lambda **chosen: check_program(monkeypatch, share, **chosen)))()


class NearTheEnds(random.Random):
    """It gives one program at every size, but for the numbers in it."""

    def randrange(self, start, stop=None):
        options = range(start) if stop is None else range(start, stop)
        return options[max(-len(options), min(int(self.random() * 6) - 3, len(options) - 1))]


@pytest.mark.large
@pytest.mark.parametrize("share", range(2))
def test_random_programs_get_the_planners_plans_at_new_sizes(device, monkeypatch, share):
    monkeypatch.setattr(resizing._Family, "is_worth_tracing", True)
    seeds = [random.getrandbits(32) for _ in range(int(os.environ.get("RANDOM_PROGRAMS", "0")) // 20)]
    with quiet(), checking_plans(monkeypatch), counted() as grown:
        for seed in seeds or range(share, 12, 2):
            for n in (13, 14, 17, 15, 9, 32, 33, 35, 70, 71):
                shapes = [(n, n), (n, n), (n * n,), (2, 3, n), (n,), (40, n), (n, 1), (n, 40), ()]
                lines = write_program(seed, shapes, (4, 10), NearTheEnds)
                assert_same(execute(lines, fnp), execute(lines, np), label="\n".join(lines) + "\n")
    assert grown["resized_plans"] > grown["plans"] // 4


THRESHOLDS = {*Below} - {Below.ANY_SIZE} | {stepping.TINY, sharing._COPIED_BELOW // 8, uploads.DIRECT_FROM // 8}


@pytest.mark.large
@pytest.mark.parametrize("side", [-1, 0], ids=["below", "at"])
@pytest.mark.parametrize("size", sorted(map(int, THRESHOLDS | {creation._MAPPED_FROM // 8})))
def test_random_programs_on_both_sides_of_every_threshold(device, size, side):
    fl.configure(min_gpu_elements=None)
    size, more = size + side, int(os.environ.get("RANDOM_PROGRAMS", "0")) // 20
    for seed in [random.getrandbits(32) for _ in range(more)] or range(size, size + (3 if size < 1 << 20 else 1)):
        with quiet():
            lines = write_program(seed, [(size,), (size,), (size // 4, 4), (4,)], [12])
            assert_same(execute(lines, fnp), execute(lines, np), label="\n".join(lines) + "\n")
