"""Small calls go straight to NumPy, and keep its values, layout, aliasing and writes."""

import numpy
import pytest

import fuseline as fl
import fuseline.numpy as np

CALLS = """
    np.linalg.cholesky(m); np.linalg.eigh(m); np.linalg.slogdet(m); np.linalg.solve(m, a[:3]); np.linalg.norm(m, 1, 0)
    np.unique(a, return_counts=True); np.nonzero(m); np.where(a); np.where(a > 2, a, 0); np.clip(a, 1, 2, a)
    np.concatenate([a, [1, 2]]); np.concatenate((m.T, m.T), 1); np.concatenate((a[:3], a[:3]), 0, a); np.stack([a, a])
    np.diff(a, 0); np.diff(m, axis=0); np.append(a, 1); np.interp([0.5], a, a); np.gradient(m); np.polyval(a, m)
    np.einsum("ii->i", m); np.einsum("ij->ji", m); np.einsum("i,i->i", a, a, out=a); np.kron(a, a); np.tile(a, (2, 1))
    np.fft.fft(a, 8); np.fft.irfft(a); np.eye(3, order="F"); np.full((2, 3), a[:3]); np.arange(9, 0, -2); np.arange(0)
    np.sin(a); np.sin(a, a); np.add(m.T, [1, 2, 3]); np.divmod(a, 4); np.add(a, 1, dtype="f4"); np.isclose(a, 1)
    np.ravel(m); np.transpose(m); np.round(a, 1); np.zeros_like(m.T); np.std(a, correction=1); np.sum(m, 0); np.sort(a)
    a.astype(str); a.astype(float, copy=False); m.T.astype("f4"); m.T.flatten(); m.flatten("F"); np.allclose(a, a)
"""


def outcome(xp, made_by, call):
    a, m = made_by.arange(6.0) + 0, made_by.eye(3) * 4 + made_by.tri(3) + made_by.tri(3).T
    result = eval(call, {"np": xp, "a": a, "m": m})
    parts = [numpy.asarray(part) for part in (result if isinstance(result, tuple) else [result])]
    before = [(part.tolist(), part.dtype, part.flags.c_contiguous, part.flags.f_contiguous) for part in parts]
    a += 1
    m += 1
    return before, [part.tolist() for part in (*parts, a, m)], result is a


@pytest.mark.parametrize("made_by", [np, numpy], ids=["ours", "real"])
@pytest.mark.parametrize("call", [call.strip() for line in CALLS.strip().splitlines() for call in line.split(";")])
def test_a_small_call_is_numpys(call, made_by):
    with fl.settings(min_gpu_elements=4096):
        assert outcome(np, made_by, call)[: 2 + (made_by is np)] == outcome(numpy, numpy, call)[: 2 + (made_by is np)]


@pytest.mark.parametrize("call", ["np.add(a[:, None], a)", "np.outer(a, a)", "np.where(a[:, None] > 1, a, 0)"])
def test_a_large_result_of_small_arguments_is_recorded(call):
    with fl.settings(min_gpu_elements=4096):
        assert fl.explain(eval(call, {"np": np, "a": np.arange(1000.0)})).kernels


def test_a_ufunc_of_the_programs_runs_once():
    seen = []
    np.frompyfunc(seen.append, 1, 1)(np.arange(3.0))
    assert seen == [0, 1, 2]
