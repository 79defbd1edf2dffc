"""Which devices a test runs on.

One that takes `device` runs on the CPU, on the emulated GPU, and on each real GPU's platform. Software drivers
compile slowly, so unless --devices names them they run only the tests marked `every_platform`.
"""

import dataclasses
import gc
import os
import platform
import shutil
import tempfile

import pytest

pytest.register_assert_rewrite("support")
for variable in [name for name in os.environ if name.startswith("FUSELINE_")]:
    del os.environ[variable]
# Idle threads of BLAS and PyTorch would spin, on cores that other workers need.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")  # which saves PoCL one compilation of each kernel

import fuseline as fl  # noqa: E402
from fuseline.backends import platforms  # noqa: E402
from fuseline.backends.cpu.backend import CpuBackend  # noqa: E402
from fuseline.backends.cpu.compiler import LlvmCompiler  # noqa: E402
from fuseline.graph.ops.scalar import F64  # noqa: E402
from fuseline.runtime import device as devices  # noqa: E402
from fuseline.runtime.launch import cpu_fallback, kernels  # noqa: E402
from fuseline.runtime.stepping import steps  # noqa: E402

from support import nvrtc_backlog  # noqa: E402
from support.emulator import Emulator  # noqa: E402

CPU = platforms.host()
# Devices that only tests have, under indices that no machine has.
STAND_INS = {
    "emulated": ("cpu:100", lambda: Emulator(100)),
    "avx2": ("cpu:101", lambda: older_processor(101, "haswell", "+avx,+avx2,+fma,+f16c")),
    "sse2": ("cpu:102", lambda: older_processor(102, "x86-64", "")),
    "wave64": ("cpu:103", lambda: Emulator(103, lanes=64, blas=False)),
    "modest": ("cpu:104", lambda: Emulator(104, lacks=[F64], shuffles=False, blas=False, group=64, largest_group=64)),
}
PORTABLE = ("opencl", "vulkan")  # software drivers can stand in for these


def older_processor(index, name, features):
    return CpuBackend(dataclasses.replace(CPU, index=index), LlvmCompiler(name, features))


def pytest_addoption(parser):
    parser.addoption("--devices", help=f"comma-separated: platforms, or {', '.join(STAND_INS)}")
    parser.addoption("--require-all", action="store_true", help="fail where a missing driver or tool would skip")


def pytest_configure(config):
    config.addinivalue_line("markers", "large: too much work for the emulator")
    config.addinivalue_line("markers", "every_processor: also compile for older x86-64 processors")
    config.addinivalue_line("markers", "every_platform: also run on OpenCL and Vulkan where they have only software")
    if hasattr(config, "workerinput"):
        os.environ["FUSELINE_CACHE_DIR"] = config.workerinput["cache_dir"]
    else:
        folder = os.environ["FUSELINE_CACHE_DIR"] = tempfile.mkdtemp(prefix="fuseline-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    # A child process need not wait for drivers that have no GPU to offer.
    os.environ["FUSELINE_PREFERRED_PLATFORMS"] = platforms.choose(fl.Config(), lambda info: info.platform)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """The workers of one run share its kernels."""
    node.workerinput["cache_dir"] = os.environ["FUSELINE_CACHE_DIR"]


def pytest_generate_tests(metafunc):
    fixed = any(mark.args[0] == "device" for mark in metafunc.definition.iter_markers("parametrize"))
    if "device" not in metafunc.fixturenames or fixed:
        return
    chosen, marker = metafunc.config.getoption("--devices"), metafunc.definition.get_closest_marker
    if chosen:
        names = chosen.split(",")
    else:
        names = ["emulated", *sorted({info.platform for info in fl.devices() if info.kind != "software"})]
        names += [name for name in PORTABLE if marker("every_platform") and name not in names]
    if marker("every_processor") and not chosen and platform.machine() in ("x86_64", "AMD64"):
        names += ["sse2", "avx2"] if "+avx2" in LlvmCompiler().fingerprint else ["sse2"]
    names = [name for name in names if name not in ("emulated", "wave64", "modest") or not marker("large")]
    if "threshold" in metafunc.fixturenames:
        cases = [(name, threshold) for name in names for threshold in (0, None)]
        if marker("large") and not chosen:  # The threshold changes little there, and a software driver is slow.
            cases = [(name, threshold) for name, threshold in cases if name not in PORTABLE or threshold == 0]
        ids = [f"{name}-{'default' if threshold is None else 'compiled'}" for name, threshold in cases]
        metafunc.parametrize(("device", "threshold"), cases, ids=ids, indirect=True)
    else:
        metafunc.parametrize("device", names, indirect=True)


@pytest.fixture(scope="session")
def need(request):
    """Call it with whether a driver or tool is here, and what it is. It skips, or under --require-all fails."""

    def need(present, what):
        if not present:
            (pytest.fail if request.config.getoption("--require-all") else pytest.skip)(f"needs {what}")

    return need


@pytest.fixture(scope="session")
def nvidia_gpu():
    """It skips under --require-all too, since CI has no card."""
    if not any(info.platform == "cuda" for info in fl.devices()):
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def device_name(need):
    """From a test's name for a device to the one that settings take."""

    def device_name(wanted):
        name, make = STAND_INS.get(wanted, (wanted, None))
        if make and name not in devices.opened:
            devices.opened[name] = devices.Device(make(), fl.get_config())
        found = platforms.platform(name.partition(":")[0])
        need(found.discover(), f"a device of the {name} platform. {'' if found.discover() else found.advice()}")
        return name

    return device_name


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """What earlier modules left, libraries and cached kernels, would take each full collection a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def nvrtc_accepts_the_emulators_kernels():
    yield
    nvrtc_backlog.settle()


@pytest.fixture(autouse=True)
def restored_settings():
    before = fl.get_config()
    yield
    fl.configure(before)
    steps.reset()  # One test's loop is not the next one's.


@pytest.fixture(autouse=True)
def no_kernel_is_refused(monkeypatch):
    """The CPU would take it over, and hide the fault."""
    report, refused = cpu_fallback.report, []
    monkeypatch.setattr(cpu_fallback, "report", lambda *args: refused.append(args[1]) or report(*args))
    yield refused
    assert not [lack for lack in refused if lack.startswith(kernels.REFUSED)]


@pytest.fixture
def device(request, device_name):
    """Selects the device, and sends everything through generated kernels."""
    fl.configure(device=device_name(request.param), min_gpu_elements=0)
    return request.param


@pytest.fixture
def threshold(request, device):
    fl.configure(min_gpu_elements=request.param)
    return fl.get_config().min_gpu_elements


@pytest.fixture
def one_graph():
    """Scalars stay lazy on the CPU too, and an error waits for the next read although pytest could catch it."""
    fl.configure(execution_mode="deferred")
