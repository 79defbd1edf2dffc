"""The ufuncs of `scipy.special` that have rows in the op table."""

import numpy as np
import pytest
import scipy.special

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.graph.ops.table import SPECIAL

from support import counted, run_python

EDGES = [0.0, -0.0, 0.3, 0.5, 1, -1, 2, -2, 1e-30, -1e-30, 1e30, -1e30, np.inf, -np.inf, np.nan]
rng = np.random.default_rng(0)
VALUES = np.concatenate([EDGES, rng.uniform(-1, 2, 300), rng.normal(0, 4, 200), 10 ** rng.uniform(-30, 1.4, 100)])


@pytest.mark.every_platform
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", SPECIAL)
def test_values(device, name, dtype):
    if device == "vulkan" and name.startswith("gamma"):
        pytest.skip("WGSL has no gamma function")
    function, x = getattr(scipy.special, name), VALUES.astype(dtype)
    operands = [x] if function.nin == 1 else [x[:40, None], x[:40]]
    with counted() as grown:
        found = np.asarray(function(*map(fnp.array, operands)))
    assert grown["launches"] == 1 and not grown["host_fallbacks"] and found.dtype == dtype
    with np.errstate(all="ignore"):
        expected, info = function(*[each.astype("f8") for each in operands]).astype(dtype), np.finfo(dtype)
        # In the tails, the rounding of x * x shows.
        growth = np.minimum(x * x, 800) if name in ("erfc", "erfcx", "ndtr", "log_ndtr") else 0
        slack = info.eps * (abs(expected) * (12 + 2 * growth) + 16 * (name == "gammaln")) + 1e3 * info.tiny
        is_right = (abs(found - expected) <= slack) | (found == expected) | (np.isnan(found) & np.isnan(expected))
    assert is_right.all(), (
        np.broadcast_to(operands[-1], found.shape)[~is_right],
        found[~is_right],
        expected[~is_right],
    )


@pytest.mark.parametrize("name", SPECIAL)
def test_gradients(device, name):
    function, x = getattr(scipy.special, name), np.linspace(0.1, 0.9, 9)
    total = lambda x: function(*[x, x + 1][: function.nin])  # noqa: E731
    slopes = fl.grad(lambda x: total(x).sum())(fnp.array(x))
    np.testing.assert_allclose(slopes, (total(x + 1e-6) - total(x - 1e-6)) / 2e-6, rtol=1e-6)


def test_a_script_keeps_its_arrays_through_them(tmp_path):
    (script := tmp_path / "main.py").write_text(
        "import numpy as np\nfrom scipy.special import erf, j0\nx = np.linspace(-1, 2, 1 << 20)\n"
        "print(getattr(getattr(erf(x), '_storage', 0), 'data', 0), round(erf(x).sum()), round(j0(x).sum()))"
    )
    assert run_python("-m", "fuseline", "run", script, FUSELINE_MIN_GPU_ELEMENTS="9").stdout.split() == [
        "None",
        *run_python(script).stdout.split()[1:],
    ]
