"""A GPU runs a loop's control flow too: as a persistent kernel, or with its independent iterations side by side."""

import textwrap

import pytest

import fuseline as fl
from fuseline.loops.kernels import Kernels
from fuseline.loops.model import code
from fuseline.loops.walk import repetition
from fuseline.profiling.loops import reports
from fuseline.runtime.device import device_named

from support import counted
from support.loop_outcomes import difference

START = """
import numpy as np
import math
n = 40
A, B = (np.arange(n * n) % 7 * 1.0).reshape(n, n), np.zeros((n, n))
a, b = np.arange(n) * 0.5, np.ones(n)
v = np.arange(5000) % 13 - 4.0
"""
PERSISTENT = {
    "a stencil with new arrays": """
        for step in range(30):
            old = v.copy()
            v[1:-1] = np.floor((old[2:] + old[:-2]) / 2) + step
            v[0], v[-1] = v[1], v[-2]
    """,
    "a test on the device": """
        x, steps = v * 2.0**30, 0
        while np.abs(x).max() > 1:
            x, steps = np.roll(x, 1) / 2, steps + 1
    """,
    "numbers that join the steps": """
        x, total = v.copy(), 0
        for k in range(30):
            top = x.max()
            x = np.where(x == top, k - top, x)
            total += int(top) + x.sum()
            if total > 1e9:
                break
    """,
    "rows that shrink": """
        for k in range(n - 1):
            A[k + 1 :, k:] = (A[k + 1 :, k:] - np.outer(A[k + 1 :, k], A[k, k:])) % 11
            b[k] = A[k:, k] @ a[k:]
            rest = A[k:].sum(axis=0) + A[:, k:].max(axis=1)
    """,
    "arrays that swap and are kept": """
        x, y, kept = v + 1, v * 2, []
        for k in range(60):
            x, y = y[::-1] % 5 + 1, x
            if k % 29 == 3:
                kept.append(x)
    """,
    "inner loops and elements": """
        for k in range(30):
            j = 0
            while a[j] < k / 4:
                b[j] += b[j - 1] % 3
                j += 1
            a[k:] += 0.25
    """,
    "a loop inside one that needs Python": """
        for epoch in range(2):
            shift = sorted([epoch, 3])[0]
            for k in range(90):
                v[1:] += (v[0] + shift) % 3
    """,
    "rows that trade places": """
        for k in range(30):
            top = k + int(np.argmax(A[k:, k]))
            A[[k, top]] = A[[top, k]]
            b[[top, k, top]] = a[:3] + k
            v[v[:200].astype(int) % 50 + k] = k
    """,
    "a bad index halfway": """
        places = np.arange(5000)
        for k in range(60):
            v += 1
            w = v[places + k // 40]
    """,
    "an int that outgrows 62 bits": """
        big = 1
        for k in range(45):
            v += 1
            big *= 3
    """,
}
SPREAD = {
    "elements": "for i in range(1, n):\n    b[i] = a[i] - a[i - 1]",
    "a search for each": """
        for i in range(n):
            for j in range(i):
                x, k = A[i, j], 0
                while x < 50 and k < 9:
                    x, k = x * x + 1, k + 1
                B[i][j] = k
    """,
    "rows with arrays of their own": """
        for i in range(n):
            d = A - A[i]
            near = (d * d).sum(axis=1)
            B[i] = near + near.max()
    """,
    "arrays that an inner loop rebinds": """
        for i in range(n):
            x = A[i, :3] * 1
            for j in range(i % 5):
                x = x[::-1] + j
            B[i, :3] = x
    """,
    "both triangles": "for i in range(n):\n    B[i:, i] = B[i, i:] = A[:, i] @ A[:, i:]",
    "both triangles by elements": """
        for i in range(n):
            for j in range(i):
                B[i, j] = B[j, i] = abs(A[i] - A[j]).sum()
    """,
    "a variable that only some set": """
        for i in range(n):
            if a[i] < 9:
                last, seen = i, A[i] + 1
            b[i] = i
    """,
    "an error halfway": "for i in range(n):\n    b[i] += 1\n    b[i] += 1 / (30 - i)",
    "an array that outgrows its room": "for i in range(n):\n    t = v[: i**2 // 30 * 90] * 2\n    b[i] += t.sum()",
}
IN_ORDER = {
    "a transpose in place": "for i in range(n):\n    A[i, :] = A[:, i] + 1",
    "triangles that face each other": "for i in range(n):\n    A[i, i:] += 1\n    A[: i + 1, i] *= 2",
}


@pytest.fixture
def kernels(device, device_name, monkeypatch):
    """The names of those that regions have."""
    fl.configure(min_gpu_elements=None)
    if not device_named(device_name(device), fl.get_config()).backend.native_calls():
        pytest.skip("native code cannot call its driver")
    names, load = [], Kernels.__init__

    def noting(self, gpu, own, config):
        names.extend(kernel.functions[0].name for kernel, _ in own)
        load(self, gpu, own, config)

    monkeypatch.setattr(Kernels, "__init__", noting)
    return names


def differs(program, device, adopted=0):
    return difference(START + textwrap.dedent(program), device=device, adopted=adopted, functions=False)


@pytest.mark.parametrize("adopted", [0, 1 << 20], ids=["ours", "real"])
@pytest.mark.parametrize("name", PERSISTENT)
def test_a_persistent_kernel_runs_many_iterations(kernels, device, device_name, name, adopted):
    with counted() as grown:
        assert differs(PERSISTENT[name], device_name(device), adopted) is None
    assert "persistent" in kernels and grown["launches"] < 60


@pytest.mark.parametrize("name", SPREAD)
def test_independent_iterations_are_one_kernel(kernels, device, device_name, name):
    assert differs(SPREAD[name], device_name(device)) is None
    assert "iterations" in kernels
    assert any(report.exits for report in reports.values()) == name.startswith(("an error", "an array that outgrows"))


@pytest.mark.parametrize("name", IN_ORDER)
def test_others_keep_their_order(kernels, device, device_name, name):
    assert differs(IN_ORDER[name], device_name(device)) is None
    assert "iterations" not in kernels


def test_a_launch_ends_when_its_fuel_does(kernels, device, device_name, monkeypatch):
    for module in code, repetition:
        monkeypatch.setattr(module, "FUEL", 2000)
    monkeypatch.setattr("fuseline.loops.lowering.FUEL", 2000)
    with counted() as grown:
        assert differs("for k in range(9):\n    for j in range(20):\n        v += j", device_name(device)) is None
    assert 5 < grown["launches"] < 180 and not grown["loop_exits"]


def test_the_last_bit_of_a_number_is_libms(kernels, device, device_name):
    assert differs("for k in range(1, 20):\n    v[int(math.log10(10.0**k))] += k", device_name(device)) is None


@pytest.mark.parametrize("groups", [0, 1])
def test_with_no_cooperative_launch_the_host_drives(kernels, device, device_name, monkeypatch, groups):
    """With 1, the driver refuses the launch that it seemed to allow."""
    if device != "emulated":
        pytest.skip("it changes the driver")
    backend = device_named(device_name(device), fl.get_config()).backend
    monkeypatch.setattr("fuseline.loops.teams.handover._groups", lambda *_: code.constant(4, code.I64))
    monkeypatch.setattr(backend, "cooperating_groups", groups)
    with counted() as grown:
        assert differs(PERSISTENT["a test on the device"], device_name(device)) is None
    assert ("persistent" in kernels) == bool(groups) and grown["launches"] > 100
