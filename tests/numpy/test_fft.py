import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.codegen.printers.base import UnsupportedByDevice

from support import assert_same, backend, budget_of, counted, matches_numpy, outcome
from support.libraries import assert_agree, has_library, library, noise  # noqa: F401

pytestmark = pytest.mark.usefixtures("library")

CASES = [
    ("fft", (3, 8), "c16", {}),
    ("fft", (3, 8), "f4", {"n": 11, "norm": "ortho"}),
    ("fft", (7, 4), "c8", {"axis": 0}),
    ("fft", (3, 8), "i4", {"n": 1}),
    ("ifft", (2, 6, 4), "c16", {"axis": 1, "n": 5}),
    ("ifft", (3, 8), "c8", {"norm": "forward"}),
    ("rfft", (3, 7), "f4", {}),
    ("rfft", (8, 3), "f8", {"axis": 0}),
    ("irfft", (3, 5), "c16", {}),
    ("irfft", (3, 5), "c8", {"n": 7}),
    ("irfft", (3, 5), "c16", {"n": 12, "norm": "ortho"}),
    ("irfft", (3, 5), "c16", {"n": 2}),
    ("hfft", (3, 5), "c16", {}),
    ("ihfft", (3, 8), "f8", {}),
    ("fft2", (3, 4, 6), "c16", {}),
    ("ifft2", (4, 6, 3), "c16", {"axes": (0, 1)}),
    ("rfft2", (3, 4, 5), "f8", {}),
    ("irfft2", (6, 4), "c16", {}),
    ("irfft2", (2, 6, 4), "c16", {"s": (5, 7)}),
    ("fftn", (2, 3, 4, 5), "c16", {}),
    ("ifftn", (3, 8), "c16", {"axes": (1, 1), "s": (-1, 4)}),
    ("rfftn", (3, 4, 6), "f8", {}),
    ("irfftn", (3, 4, 5), "c16", {"norm": "forward"}),
]


@pytest.mark.parametrize(("name", "shape", "dtype", "options"), CASES, ids=lambda x: str(x).replace(" ", ""))
def test_transforms(device, name, shape, dtype, options):
    """The input of an inverse real transform is not Hermitian, and must stay as it was."""

    def body(xp):
        x = xp.array(noise(shape, dtype))
        result = getattr(xp.fft, name)(x, **options)
        return result, x, result.flags.c_contiguous

    assert_agree(body, 1e-5 if dtype in ("f4", "c8") else 1e-13)


@pytest.mark.parametrize("name", ["fft", "rfft"])
def test_views(device, name):
    x = noise((5, 9), "f8" if name == "rfft" else "c16")
    views = [lambda x: x[1:], lambda x: x[2], lambda x: x.T, lambda x: x[:, ::-2]]
    assert_agree(lambda xp: [getattr(xp.fft, name)(view(xp.array(x))) for view in views])


@pytest.mark.large
@pytest.mark.parametrize("shape", [(10_007,), (1 << 18,), (300, 500), (5000, 30)], ids=str)
def test_large_round_trips(device, shape):
    def body(xp):
        spectrum = xp.fft.rfftn(x := xp.array(noise(shape)))
        return spectrum, xp.fft.irfftn(spectrum, shape, range(len(shape))), xp.fft.ifft(xp.fft.fftn(x), axis=0)

    assert_agree(body)


def test_out_may_be_the_input(device):
    x = fnp.array(host := noise((3, 8), "c16"))
    assert fnp.fft.fft(x, out=x) is x
    assert_same(x, np.fft.fft(host), rtol=1e-13)


def test_bad_arguments(device):
    calls = [{"n": 0}, {"axis": 2}, {"n": 3, "axis": 2}, {"norm": "none"}, {"n": 2.5}]
    calls += [{"out": np.empty((3, 7), "c16")}, {"out": np.empty((3, 8))}]
    assert_agree(lambda xp: [outcome(lambda: xp.fft.fft(xp.ones((3, 8)), **options)) for options in calls])
    assert_agree(lambda xp: xp.fft.fftn(xp.ones((3, 8)), (3,), (0, 1)))
    with pytest.warns(DeprecationWarning, match="axes"):
        fnp.fft.fftn(fnp.ones((3, 8), "c16"), (4,))


@matches_numpy()
def test_frequencies_and_shifts(xp):
    x = xp.array(noise((4, 5)))
    bins = [f(n, 0.3) for f in (xp.fft.fftfreq, xp.fft.rfftfreq) for n in (6, 7)]
    return bins, xp.fft.fftshift(x), xp.fft.ifftshift(x, 1), xp.fft.fftfreq(5, device="cpu")


@pytest.mark.parametrize("wrap", [lambda f: f, fl.jit], ids=["replay", "jit"])
def test_a_loop_with_results_that_are_kept(device, wrap):
    """Each step's arrays are somewhere new, and a graph cannot move those of a library call."""

    def step(xp, u, rate):
        return xp.fft.irfft2(xp.fft.rfft2(u) * rate) + xp.fft.fft(u).real

    ours, states = wrap(lambda u, rate: step(fnp, u, rate)), [fnp.array(wanted := noise((6, 8)))]
    for number in range(14):
        states.append(ours(states[-1], 0.5 + number))
        fl.evaluate(states[-1])
        del states[: -1 - number // 4]
        wanted = step(np, wanted, 0.5 + number)
    assert_same(states[-1], wanted, rtol=1e-12)


def test_a_graph_outlives_the_cache_of_plans(device):
    x = fnp.array(host := noise((90,), "c16"))
    for lengths in ([90] * 6, range(2, 90), [90] * 2):
        for n in lengths:
            assert_same(fnp.fft.fft(x[:n]) * 2, np.fft.fft(host[:n]) * 2, rtol=1e-12)
    if device == "emulated":
        assert len(backend().libraries.plans) < 80


def test_the_host_takes_what_a_device_cannot_hold(device):
    host = noise((64, 512), "c16")
    with budget_of(host.nbytes * 3 // 2), fl.settings(host_fallback="allow"), counted() as grown:
        assert_same(fnp.fft.fft(fnp.array(host)), np.fft.fft(host), rtol=1e-13)
    assert grown["host_fallbacks"] == (not backend().host_memory)


@pytest.mark.parametrize("device", ["emulated", "modest"], indirect=True)
def test_the_warning_says_what_a_device_lacks(device, monkeypatch):
    def missing(routine):
        raise UnsupportedByDevice("cuFFT (install it)")

    monkeypatch.setattr(backend(), "prepare_routine", missing)
    fl.configure(host_fallback="warn")
    lack = r"cuFFT \(install it\)" if has_library() else "a library for FFTs and linear algebra"
    with pytest.warns(fl.HostFallbackWarning, match=rf"lacks {lack}, so the CPU runs the work at test_fft\.py"):
        assert_same(fnp.fft.rfft(fnp.array(host := noise((101,), "f4"))), np.fft.rfft(host))


@pytest.mark.every_platform
def test_a_transform_is_one_step_and_a_fallback_only_without_a_library(device):
    x = fnp.array(host := noise((8,), "f4"))
    with counted() as grown:
        result = fnp.fft.rfft(x)
        assert len(fl.explain(result).kernels) == 1
        assert_same(result, np.fft.rfft(host), rtol=1e-6)
    assert grown["host_fallbacks"] == (not has_library())


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_short_work_on_the_cpu_goes_straight_to_numpy(device):
    def body(xp):
        a = xp.array(noise((100, 100)))
        same = xp.linalg.matrix_power(a, 1) is a
        return xp.fft.fft2(a), xp.linalg.svd(a), xp.linalg.qr(a, "raw"), xp.einsum("ij,j", a, a[0]), same

    fl.configure(min_gpu_elements=None)
    with counted() as grown:
        assert_agree(body, rtol=0)
    assert grown["launches"] == 0
