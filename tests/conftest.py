"""Tests that take `device` run on the CPU, on the emulated GPU, and on a real GPU where there is one."""

import os
import platform
import shutil
import tempfile

import pytest

pytest.register_assert_rewrite("support")
for variable in [name for name in os.environ if name.startswith("FUSELINE_")]:
    del os.environ[variable]

import fuseline as fl  # noqa: E402
from fuseline.backends.cpu.backend import CpuBackend  # noqa: E402
from fuseline.backends.cpu.compiler import LlvmCompiler  # noqa: E402
from fuseline.runtime import device as devices  # noqa: E402

from support.emulator import Emulator  # noqa: E402

# Devices that only tests have, under indices that no machine has.
STAND_INS = {
    "emulated": ("cpu:100", Emulator),
    "avx2": ("cpu:101", lambda: CpuBackend(fl.devices()[-1], LlvmCompiler("haswell", "+avx,+avx2,+fma,+f16c"))),
    "sse2": ("cpu:102", lambda: CpuBackend(fl.devices()[-1], LlvmCompiler("x86-64", ""))),
}


def pytest_addoption(parser):
    parser.addoption("--devices", help="comma-separated, from cpu, emulated, cuda, avx2 and sse2")


def pytest_configure(config):
    config.addinivalue_line("markers", "large: too much work for the emulator")
    config.addinivalue_line("markers", "every_processor: also compile for older x86-64 processors")
    folder = os.environ["FUSELINE_CACHE_DIR"] = tempfile.mkdtemp(prefix="fuseline-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_generate_tests(metafunc):
    fixed = any(mark.args[0] == "device" for mark in metafunc.definition.iter_markers("parametrize"))
    if "device" not in metafunc.fixturenames or fixed:
        return
    chosen, marker = metafunc.config.getoption("--devices"), metafunc.definition.get_closest_marker
    names = chosen.split(",") if chosen else ["emulated", *sorted({info.platform for info in fl.devices()})]
    if marker("every_processor") and not chosen and platform.machine() in ("x86_64", "AMD64"):
        names += ["sse2", "avx2"] if "+avx2" in LlvmCompiler().fingerprint else ["sse2"]
    cases = [
        (name, threshold) for name in names for threshold in (0, None) if name != "emulated" or not marker("large")
    ]
    if "threshold" in metafunc.fixturenames:
        ids = [f"{name}-{'default' if threshold is None else 'compiled'}" for name, threshold in cases]
        metafunc.parametrize(("device", "threshold"), cases, ids=ids, indirect=True)
    else:
        metafunc.parametrize("device", list(dict.fromkeys(name for name, _ in cases)), indirect=True)


@pytest.fixture(autouse=True)
def restored_settings():
    before = fl.get_config()
    yield
    fl.configure(before)


@pytest.fixture
def device(request):
    """Selects the device, and sends everything through generated kernels."""
    name, make = STAND_INS.get(request.param, (request.param, None))
    if make and (name, "default") not in devices._chosen:
        devices._chosen[name, "default"] = devices.opened[name] = devices.Device(make(), fl.get_config())
    fl.configure(device=name, min_gpu_elements=0)
    return request.param


@pytest.fixture
def threshold(request, device):
    fl.configure(min_gpu_elements=request.param)
    return fl.get_config().min_gpu_elements
