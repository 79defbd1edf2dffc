"""Code as people write it compiles whole, and what does not compile still means what it does in Python."""

import re
import sys
import textwrap
from pathlib import Path

import pytest

from fuseline.profiling.loops import reports

from support.loop_outcomes import difference

START = """
import numpy as np
import math
a, b, A = np.arange(12) * 0.5 - 2, np.arange(12.0) % 5, np.arange(144.0).reshape(12, 12) % 7 + 12 * np.eye(12)
"""
VECTOR = """
class Vector:
    def __init__(self, x, y=0.0):
        self.x, self.y = x, y
    def __add__(self, other):
        return Vector(self.x + other.x, y=self.y + other.y)
    def __rmul__(self, scale):
        return Vector(scale * self.x, scale * self.y)
"""
NATIVE = {
    "elements": """
        for i in range(1, 12):
            for j in range(i):
                A[i, j] -= A[i - 1, j] * a[j - 3]
    """,
    "casts of floats that the integer cannot hold": """
        odd = np.repeat([np.nan, np.inf, -np.inf, -1.5, 300, 3e9, -3e9, 1e19], 8)
        wide, narrow, small = np.zeros(64, np.int64), np.zeros(64, np.int32), np.zeros(64, np.uint8)
        with np.errstate(invalid="ignore"):
            for i in range(3):
                wide[:] = odd.astype(np.int64)
                narrow[:] = odd.astype(np.int32)
                small[:] = odd.astype(np.uint8)
    """,
    "changing slices": """
        for k in range(11):
            A[k + 1 :, k:] -= np.outer(A[k + 1 :, k] / A[k, k], A[k, k:])
    """,
    "overlap": """
        for _ in range(4):
            a[1:] += a[:-1]
            b[:] = b[::-1] * 2
    """,
    "while, break, continue and else": """
        n, steps = 27, 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            for i, (x, y) in enumerate(zip(a, b)):
                if x < 0:
                    continue
                if y > n:
                    break
            else:
                steps += 1
    """,
    "an early return": """
        def first(values, limit):
            for i, value in enumerate(values):
                if value > limit:
                    return i
            return -1
        found = [first(a, 1.0), first(a, 9.0)]
    """,
    "an active set": """
        who, died = np.arange(12), np.zeros(12, int)
        for step in range(5):
            out = (a := a * 1.5) > 6
            died[who[out]] = step
            a, who = a[~out], who[~out]
    """,
    "draws": """
        rng, path = np.random.default_rng(3), []
        for _ in range(9):
            path.append(rng.normal(1.0, 2.0) + rng.random() + rng.exponential() + float(rng.integers(9)))
            a[np.random.randint(12)] = np.random.randn() + np.random.exponential(2.0) + np.random.uniform(-1, 1)
    """,
    "attributes": """
        class Model:
            def __init__(self):
                self.u, self.t = a.copy(), 0.0
            @property
            def rate(self):
                return math.sqrt(1 + self.t)
            def step(self):
                self.u, self.t = self.u - self.rate * self.u / 8, self.t + 0.5
        model = Model()
        for _ in range(6):
            model.step()
    """,
    "operators": VECTOR + "place = Vector(1.0)\nfor i in range(6):\n    place = place + 0.5 * Vector(i * 1.0, 2.0)",
    "attributes whose numbers change type": VECTOR
    + """
place, others = Vector(0, False), [Vector(x) for x in (1, 0.5, a[1], np.float32(3))]
for i in range(6):
    place = place + Vector(a[i], b[i] > 2)
    others[3].x = i
    others[2].x = np.float32(others[3].x)
    others[1].x = 0.25
    others[0].x = a[i]
    for other in others:
        other.y = other.x * 3
""",
    "elements of arrays of strings": """
        arrows, bases = np.full((12, 3), "-", "U2"), np.array(list("ACGTACGTAACC"))
        for i in range(12):
            if bases[i] == "A" or bases[i - 1] != bases[i - 5]:
                arrows[i, 0] = "↖↑←"
            last = arrows[i, -1] = bases[-i]
            arrows[i, 1] = max(np.int64(a[i] * 70), 0)
    """,
    "fields": """
        cells = np.ones(12, [("u", "f8"), ("v", "f8")])
        u, v = cells["u"], cells["v"]
        for _ in range(3):
            u[1:-1] += v[2:] - a[:-2]
            v *= u
    """,
    "errstate": """
        for _ in range(3):
            with np.errstate(divide="ignore", invalid="ignore"):
                a = np.where(b > 0, a / b, 0)
    """,
    "a dict of ints": """
        seen = {0: 0.5}
        for i in range(30):
            if i * i % 7 not in seen:
                seen[i * i % 7] = 0.0
            seen[i * i % 7] += 1.5
    """,
    "missing values": """
        a[::3], kept = np.nan, []
        for i in range(12):
            x = a[i]
            y = np.nan if np.isnan(x) else x / 2
            b[i] = y
            A[i] = np.where(b > 1, x, np.nan)
            kept.append(a[i] * 2)
    """,
    "a comprehension": "total = sum(i * i % 7 for i in range(50))\nhalves = [x / 2 + math.sqrt(abs(x)) for x in a]",
}
PYTHONS = {
    "a print": ("for i in range(3):\n    print(i, a[i])\n    a[i] += 1", "a call of print"),
    "a rare function": ("for i in range(3):\n    a[:] = np.sort(-a) + i", "a call of sort"),
}
LEAVING = {
    "an int that outgrows 64 bits": "n = 3\nfor i in range(90):\n    n = n * 7 + i\n    a[i % 12] += 1",
    "an index out of range": "for i in range(20):\n    b[i % 12] = i\n    a[i] = -i",
    "a string beyond its array": "names = np.array(list('abcd'))\nfor i in range(9):\n    names[i] = names[0]",
    "a missing key": "table = {0: 1, 1: 2.5}\nfor i in range(9):\n    a[i] = table[i]",
    "a division by zero": "for i in range(9):\n    a[i] = i\n    b[i] = 1 / (4 - i)",
    "an error in a helper": "def f(i):\n    a[i] = 0\n    return math.sqrt(3 - i)\nfor i in range(9):\n    b[i] = f(i)",
    "an error in a new object": VECTOR + "for i in range(4):\n    place = Vector(1.0) + Vector(1 / (2 - i))",
}


def agrees(body, functions=False):
    found = difference(START + textwrap.dedent(body), functions=functions)
    assert found is None, found
    return [report for report in reports.values() if report.entries]


@pytest.mark.parametrize("functions", [False, True])
@pytest.mark.parametrize("name", NATIVE)
def test_it_is_all_native_code(name, functions):
    compiled = agrees(NATIVE[name], functions or name == "a comprehension")
    assert compiled and [(report.exits, report.notes) for report in compiled] == [(0, {})] * len(compiled)


@pytest.mark.parametrize("name", PYTHONS)
def test_one_line_of_python_does_not_cost_the_loop(name):
    body, why = PYTHONS[name]
    (report,) = agrees(body)
    assert (report.entries, report.exits, *report.notes.values()) == (1, 0, f"calls out for {why}")


@pytest.mark.parametrize("name", LEAVING)
def test_python_goes_on_from_where_native_code_left(name):
    assert any(report.exits for report in agrees(LEAVING[name]))


def test_a_call_out_whose_result_is_not_as_guessed_is_learnt():
    (report,) = agrees("n = np.float64(12)\nfor i in range(30):\n    a += np.arange(float(n)) * i")
    assert (report.variants, report.exits) == (2, 1)


def test_a_loop_over_an_array_that_native_code_cannot_read_is_pythons():
    assert not agrees("total = 0\nfor v in np.ones(5, [('mass', 'f8'), ('count', 'i4')])['mass']:\n    total += v")


def test_a_writeable_array_whose_rows_overlap_is_left_to_numpy():
    agrees("rows = np.lib.stride_tricks.as_strided(foreign, (9, 9), (8, 8))\nfor i in range(9):\n    rows[i] += 1")


def test_a_draw_in_one_branch_survives_a_branch_that_is_pythons():
    assert agrees("""
        items, history = [1, 2], []
        for i in range(6):
            if i % 3:
                x = np.random.rand()
            else:
                items = sorted(items, key=lambda e: -e)
                x = 0.5
            history.append(x * 1.5)
    """)


def test_the_bounds_of_a_legacy_draw_must_fit_a_c_long():
    assert agrees("total = 0\nfor i in range(12):\n    total += np.random.randint(2**31 - 8 + i)")


SCRIPTS = [text.split(maxsplit=2) for text in Path(__file__).with_name("scripts.txt").read_text().split("\n#--- ")[1:]]


@pytest.mark.parametrize(
    ("body", "mode"), [pytest.param(body, mode, id=f"{name}-{mode}") for name, modes, body in SCRIPTS for mode in modes]
)
@pytest.mark.parametrize("adopted", [0, 2])
def test_a_script_of_objects_matches_numpy(body, mode, adopted):
    if sys.version_info >= (3, 14) and re.search(r"^\w+\.resize\(\d+\)", body, re.MULTILINE):
        pytest.skip("from Python 3.14 NumPy refuses to resize a global array, even if nothing else refers to it")
    assert difference(f"import numpy as np\n{body}\n", functions=mode == "F", adopted=adopted) is None


def test_a_result_that_nothing_foretold_is_learnt_from_the_first():
    source = "def f(i):\n    return peek('x') * i\nx = 1.5\nfor i in range(12):\n    a[i] = f(i)"
    (report,) = agrees(source)
    assert report.variants == 2 and len(report.notes) == 1 and report.exits == 1
