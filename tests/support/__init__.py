"""Differential testing: one body runs under NumPy and under fuseline, and the outcomes must agree."""

import functools
import inspect
import os
import subprocess
import sys
import textwrap
import warnings
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from ml_dtypes import bfloat16, finfo

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.graph import resizing
from fuseline.graph.ir.target import Target
from fuseline.graph.plan import make_plan
from fuseline.runtime.device import device_for
from fuseline.runtime.log.records import lock

INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype(name) for name in ("float16", bfloat16, "float32", "float64")]
COMPLEX = [np.dtype("complex64"), np.dtype("complex128")]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS, *COMPLEX]


def sample(shape, dtype="float32", seed=0):
    """Small whole numbers, so that sums are exact in any order."""
    values = np.random.default_rng(seed).integers(-4, 5, (2, *np.atleast_1d(shape).astype(int)))
    return np.asarray(values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


def flushes_subnormals():
    """WGSL lets a device read and write a subnormal float as zero, as docs/differences.md says."""
    return fl.get_config().device.startswith(("vulkan", "metal", "d3d12"))


def is_subnormal(x):
    return (x != 0) & (np.abs(x) < finfo(x.dtype).smallest_normal)


def fuses_multiply_add():
    """NumPy's complex product does here. SSE2 and lavapipe cannot."""
    info = backend().info
    return str(info) != "cpu:102" and (info.platform, info.kind) != ("vulkan", "software")


def pending(xp, host):
    """An array with these values that is not on the host, so nothing can look at them early."""
    return xp.array(host).copy("K")


def ulps(got, wanted):
    """The error in units of the last place of `wanted`'s dtype. Complex values are measured as a whole."""
    info, wide = finfo(wanted.dtype), np.clongdouble if wanted.dtype.kind == "c" else np.longdouble
    got, wanted = (x.astype(np.float32) if x.dtype == bfloat16 else x for x in (got, wanted))
    size = np.maximum(np.abs(wanted.astype(wide)), np.longdouble(float(info.smallest_normal)))
    return np.abs(got.astype(wide) - wanted.astype(wide)) / (2 ** np.floor(np.log2(size)) * float(info.eps))


def assert_same(got, wanted, ulp=0, rtol=0, label=""):
    if isinstance(wanted, dict):
        assert got.keys() == wanted.keys()
        for key in wanted:
            assert_same(got[key], wanted[key], ulp, rtol, f"{label}[{key}]")
    elif isinstance(wanted, list | tuple):
        assert len(got) == len(wanted), label
        for place, pair in enumerate(zip(got, wanted, strict=True)):
            assert_same(*pair, ulp, rtol, f"{label}[{place}]")
    elif isinstance(wanted, np.ndarray | np.generic):
        assert isinstance(got, fnp.ndarray) == isinstance(wanted, np.ndarray), f"{label}: one is a scalar"
        with np.errstate(all="ignore"):
            _assert_same_values(np.asarray(got), np.asarray(wanted), ulp, rtol, label)
    else:
        assert got == wanted, label


def _assert_same_values(got, wanted, ulp, rtol, label):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), label
    if wanted.dtype not in FLOATS + COMPLEX:
        return np.testing.assert_array_equal(got, wanted, err_msg=label)
    got, wanted = got.reshape(-1), wanted.reshape(-1)
    right = np.ones(wanted.shape, bool)
    for part in (np.real, np.imag) if wanted.dtype.kind == "c" else (np.asarray,):
        a, b = part(got), part(wanted)
        if flushes_subnormals() and b.dtype != np.float16:
            b = np.where(is_subnormal(b) & (a == 0), a, b)
        right &= ((a == b) & (np.signbit(a) == np.signbit(b))) | (np.isnan(a) & np.isnan(b))
    if ulp:
        right |= (ulps(got, wanted) <= ulp) & (got != wanted)
    if rtol:
        right |= np.abs(got - wanted) <= rtol * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    wrong = np.flatnonzero(~right)[:5]
    assert right.all(), f"{label}: {(~right).sum()} differ; at {wrong} got {got[wrong]}, wanted {wanted[wrong]}"


@contextmanager
def quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def outcome(compute):
    """The value, or the name of the built-in kind of error."""
    try:
        with quiet():
            return compute()
    except (np.exceptions.AxisError, IndexError, OverflowError, TypeError, ValueError) as error:
        kinds = (np.exceptions.AxisError, IndexError, OverflowError, TypeError, ValueError)
        return next(kind.__name__ for kind in kinds if isinstance(error, kind))


def matches_numpy(dtypes=None, ulp=0, rtol=0):
    """The body takes `xp` and returns arrays or containers of them. It runs compiled, and with default settings."""

    def decorate(body):
        @functools.wraps(body)
        def test(device, threshold, **arguments):
            with quiet():
                assert_same(body(fnp, **arguments), body(np, **arguments), ulp, rtol)

        names = ["device", "threshold", *list(inspect.signature(body).parameters)[1:]]
        test.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names])
        return pytest.mark.parametrize("dtype", dtypes, ids=lambda d: np.dtype(d).name)(test) if dtypes else test

    return decorate


@contextmanager
def counted():
    """Afterwards, the dict holds how much each counter grew."""
    grown, before = {}, vars(fl.stats())
    yield grown
    grown.update({name: value - before[name] for name, value in vars(fl.stats()).items()})


@contextmanager
def checking_plans(monkeypatch):
    """Meanwhile each new plan is compared with the planner's, and so is that log's plan for a GPU."""
    plan, gpu = resizing.Planner.plan, Target(True, 32, 1 << 16, long_row=1 << 12, many_rows=64)

    def checked(planner, entries, reachable, wanted, target, options):
        for choices in (gpu, options._replace(streams=3)), (target, options):
            found = plan(planner, entries, reachable, wanted, *choices)
            assert found[0] == make_plan(entries, reachable, wanted, *choices)
            assert "Size object" not in repr(found[0])
        return found

    with monkeypatch.context() as patch:
        patch.setattr(resizing.Planner, "plan", checked)
        yield


def run_python(*args, code=None, cwd=None, check=True, **variables):
    command = [sys.executable, *(["-c", textwrap.dedent(code)] if code else []), *map(str, args)]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def backend():
    with lock:
        return device_for(fl.get_config()).backend


def budget_of(nbytes):
    """Settings with any budget, where `memory_limit` takes none under 1 MiB."""
    return fl.settings(memory_fraction=(nbytes + 0.5) / backend().info.total_memory) if nbytes else fl.settings()
