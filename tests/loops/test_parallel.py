"""Threads share the iterations of a loop only where no program could tell."""

import textwrap

import pytest

import fuseline as fl
from fuseline.profiling.loops import reports
from fuseline.runtime.device import host

from support.loop_outcomes import difference

pytestmark = pytest.mark.skipif(host(fl.Config()).backend.target.threads == 1, reason="needs two cores")

START = """
import numpy as np
import math
n = 67
a, b, A, B = np.arange(n) * 0.5, np.ones(n), np.arange(n * n).reshape(n, n) % 7 * 1.0, np.zeros((n, n))
"""
SHARED = {
    "elements": "for i in range(1, n):\n    b[i] = a[i] - a[i - 1]",
    "backwards in steps": "for _ in range(2):\n    for i in range(n - 1, 0, -3):\n        b[i] += a[i]",
    "columns": "for j in range(n):\n    B[:j, j] = A[j, :j] * a[j]",
    "a search for each": """
        for i in range(n):
            for j in range(n):
                x, k = A[i, j], 0
                while x < 50 and k < 9:
                    x, k = x * x + 1, k + 1
                B[i][j] = k
    """,
    "a variable that only some set": """
        for i in range(n):
            row = B[i]
            if a[i] < 9:
                last, seen = i, row
            row[0] = i
    """,
    "an error halfway": "for i in range(n):\n    b[i] += 1\n    b[i] += 1 / (40 - i)",
    "an index that wraps onto another": "for i in range(-n, n):\n    b[i] += i",
    "an index out of range": "for i in range(n + 9):\n    b[i] += i",
    "a counter in one branch": "k = 0\nfor i in range(n):\n    b[i] += 1\n    if i < 9:\n        k = i\n    b[i] += k",
    "arrays that come to overlap": """
        for step in range(3):
            for i in range(1, 60):
                b[i] = a[i - 1] + 1
            a = b
    """,
}
SERIAL = {
    "a recurrence": "for i in range(1, n):\n    b[i] = b[i - 1] * 0.5",
    "a sum": "total = 0.0\nfor i in range(n):\n    total += a[i] * 0.1",
    "a histogram": "for i in range(n):\n    b[i % 3] += a[i]",
    "a transpose in place": "for i in range(n):\n    A[i, 5] = A[5, i] + 1",
    "a draw": "for i in range(n):\n    b[i] = np.random.rand()",
    "a break": "for i in range(n):\n    b[i] = 0\n    if a[i] > 9:\n        break",
    "an attribute": """
        class Own:
            x = 1.0
        own = Own()
        for i in range(n):
            if i > 9:
                own.x = 2.0
            b[i] = own.x
    """,
}


def is_shared(body):
    found = difference(START + textwrap.dedent(body), functions=False)
    assert found is None, found
    assert any(report.entries for report in reports.values())
    return any(report.is_parallel for report in reports.values())


@pytest.mark.parametrize("name", SHARED)
def test_independent_iterations_are_shared(name):
    assert is_shared(SHARED[name])


@pytest.mark.parametrize("name", SERIAL)
def test_iterations_that_depend_on_each_other_are_not(name):
    assert not is_shared(SERIAL[name])
