import datetime
import fractions

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import counted

SIZE = 200_000


def solve(xp, b):
    x, r, p = 0.0 * b, b, b
    rr = xp.sum(r * r)
    for _ in range(6):
        ap = 2.2 * p - xp.roll(p, 1) - xp.roll(p, -1)
        alpha = rr / (p * ap).sum()
        x, r = x + p * alpha, r - alpha * ap
        rr, previous = r @ r, rr
        p = r + (rr / previous) * p
    return x


def test_a_solvers_scalars_do_not_run_the_log():
    b = np.random.default_rng(0).random(SIZE)
    with fl.settings(device="cpu"):
        ours = fnp.array(b) * 1
        with counted() as grown:
            x = solve(fnp, ours)
        assert grown["launches"] == 0
        np.testing.assert_allclose(x, solve(np, b), rtol=1e-9)


BODIES = """out.append(a.sum())
s = a.sum(); out.append(s)
s = a.sum() * 2; t = s / 3; out.append(t)
s = a.sum(); t, u = s, s + 1; out += [t, u]
s = a.sum(); out += [-s, abs(s), s % 7, s // 7]
s = a.sum() / a.max(); out.append((lambda: s)())
s = a.sum(); t = s * 2; out.append(locals()["s"])
out += list(map(xp.sum, [a, a])) + []
t = 0.0; t += a.mean(); t **= 2; out.append(t)
t = np.float64(2) / a.sum(); out.append(t)
out.append(t := a.sum()); t * 2
out.append(a.sum() * 2 if a.size else 0)
box = {}; box[0] = 1 + a[5]; out.append(box[0])
out.append(datetime.timedelta(1) * a.mean())
out.append(fractions.Fraction(1, 2) + a.max())
out.append([7] * (a > SIZE * 2 - 6).sum())"""


@pytest.mark.parametrize("body", BODIES.splitlines())
def test_a_scalar_that_leaves_the_arithmetic_is_numpys_own(body):
    names = {"np": np, "datetime": datetime, "fractions": fractions, "SIZE": SIZE}
    exec(f"def run(xp, out):\n for _ in range(3):\n  a = xp.arange(SIZE) * 2.0; {body}\n return out", names)
    with fl.settings(device="cpu"):
        got, wanted = names["run"](fnp, []), names["run"](np, [])
    assert [(type(value), value) for value in got] == [(type(value), value) for value in wanted]
