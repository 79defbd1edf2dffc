"""Gradients of random loops, run as loops and step by step. `RANDOM_LOOP_GRADIENTS=200` runs more, with new seeds."""

import os
import random
import runpy

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.transforms.looping import runs

COUNT = int(os.environ.get("RANDOM_LOOP_GRADIENTS", "0"))
FIRST = random.randrange(1 << 30) if COUNT else 0
VALUES = """{v}; {v}[::-1]; p; big[k]; big[k + 1]; data[k]; s; t; {v}[2]; big[n % 7, ::-1]; {v}[picks]; {v}.sum();
    np.roll({v}, 1); fl.stop_gradient({v}); held[0]; box.x; np.where({v} > 0.3, {v}, p); {v} @ data[:5]"""
STATEMENTS = """{v} = np.tanh({w} + {e}); {v} = {w}; {v}, {w} = {w}, {v}; a, b, c = b, c, a; {v} = {w}.copy();
    {v}[1:] = np.sin({w}[:-1] + {v}[1:]); {v}[k % 5] = s * 0.5; {v} *= 0.8; {v} += 0.1 * np.cos({e}); t += 0.125;
    big[k + 1] = np.sin({e}); big[k] += 0.1 * {w}; big[k + 2, 1:3] = {w}[:2]; s = 0.5 * s + np.mean(p * {e}); n += 2;
    box.x = np.cos(box.x + {e}); held[0][2:4] = {w}[:2] * 0.5; kept.append({w} * 1); {v}[picks[:2]] = p[:2];
    if k % 13 == 5: {v} = {w} * p; if k == 9: continue; if s > 1.5: break; if k > 47: break; {v} = p * 1;
    if k % 17 == 3: kept.append({w})"""
HEADS = ["for k in range(50):", "for k, _ in enumerate(data):", "while k < 45:\n        k += 1"]


def program(seed):
    choose = random.Random(seed).choice

    def filled(templates):
        text = choose(templates.split(";")).strip()
        terms = f"{filled(VALUES)} * {filled(VALUES)}" if "{e}" in text else ""
        return text.format(v=choose("abc"), w=choose("abc"), e=terms)

    body = "\n        ".join(filled(STATEMENTS) for _ in range(choose([2, 3, 4, 6])))
    return f"""
import types, fuseline as fl, fuseline.numpy as np
def loss(a, p, data):
    b, c, s, t, n, k = {choose(["a * 2", "np.ones(5)", "a"])}, p + 1, p[0] * 1, 0.0, 0, 0
    big, picks, kept, held = np.ones((70, 5)) * {choose(["p", "1"])}, np.array([4, 0, 0, 2, 1]), [], [c]
    box, first = types.SimpleNamespace(x=a * 1), [a, b, c]
    {choose(HEADS)}
        {body}
    arrays = [a, b, c, box.x, *first, *kept]
    return sum((x * data[j % 9]).sum() for j, x in enumerate(arrays)) + (big[:50] * data).sum() + s * (t + n + k)
"""


@pytest.mark.parametrize("seed", range(FIRST, FIRST + (COUNT or 6)))
def test_a_loop_gives_what_its_steps_give(tmp_path, monkeypatch, seed):
    fl.configure(device="cpu")
    (path := tmp_path / "program.py").write_text(text := program(seed))
    gradient = fl.value_and_grad(runpy.run_path(str(path))["loss"], (0, 1, 2)[: 1 + seed % 3])
    if seed % 2:
        monkeypatch.setattr(runs, "_STACKS_SHARE", 1 << 60)
    for call in range(2):
        arrays = [np.random.default_rng([call, n]).uniform(0, 1, shape) for n, shape in enumerate((5, 5, (50, 5)))]
        value, found = gradient(*map(fnp.array, arrays))
        with fl.settings(compile_loops=False):
            wanted, expected = gradient(*map(fnp.array, arrays))
        for got, each in zip((value, *found), (wanted, *expected), strict=True):
            np.testing.assert_allclose(got, each, rtol=1e-7, atol=1e-9 * np.abs(each).max(), err_msg=text)
