"""What is CUDA's own. The rest of the suite runs on it wherever there is a card."""

import re
import shutil
import sys
from pathlib import Path

import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.backends import cuda
from fuseline.backends.installation import installed
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.codegen.printers.cuda import print_cuda
from fuseline.codegen.tuning import Tuning

from support import kernels, nvrtc_backlog, run_python, sample
from support.emulator import Emulator
from support.mock_cuda import copy_between

TESTS = Path(__file__).parents[1]


@pytest.fixture
def card():
    try:
        return cuda.discover()[0]
    except (IndexError, fl.DeviceError):
        pytest.skip("needs an NVIDIA GPU")


def test_the_host_side_against_a_mock_driver(need):
    need(sys.platform == "linux" and shutil.which("cc") and installed("cuda.bindings"), "cc and cuda-bindings on Linux")
    run_python("-m", "support.mock_cuda", cwd=TESTS)


def test_every_template_compiles_alone_and_fully_optimised(need):
    need(nvrtc_backlog.compiler, "NVRTC")
    nvrtc, scan = nvrtc_backlog.compiler.NvrtcCompiler(90), kernels.made_by(lambda: [xp.cumsum(sample(9000))], 32)
    assert scan
    for kernel in (kernels.of_templates(32) | scan).values():
        assert nvrtc.compile(nvrtc.source(kernel)).startswith(b"\x7fELF")


def test_a_kernel_that_may_start_early_waits_before_it_touches_memory(need):
    need(nvrtc_backlog.compiler, "NVRTC")
    nvrtc = nvrtc_backlog.compiler.NvrtcCompiler(90)
    nvrtc._output = "PTX"
    assert nvrtc.waits and not nvrtc_backlog.compiler.NvrtcCompiler(89).waits
    for kernel in kernels.of_templates(32).values():
        for function in nvrtc.compile(nvrtc.source(kernel)).decode().split(".entry")[1:]:
            before, _ = function.split("griddepcontrol.wait")
            assert not re.search(r"\b(ld|st|atom|red)\.(?!param)|\bbra\b", before)
            assert "ld.global.nc" not in function


@pytest.mark.parametrize(("fault", "said"), [("absent();", '"absent" is undefined'), ('asm("absent;");', "ptxas")])
def test_one_bad_kernel_among_the_emulators_is_found_and_its_test_named(need, fault, said):
    need(nvrtc_backlog.compiler, "NVRTC")
    first, second, *_ = map(print_cuda, kernels.of_templates(32).values())
    nvrtc_backlog.add(f"{first}// {fault}\n", Tuning())
    nvrtc_backlog.add(second.replace("Arguments args) {", "Arguments args) {" + fault), Tuning())
    with pytest.raises(fl.CompileError, match=f"(?s)test_one_bad_kernel.*{said}") as refusal:
        nvrtc_backlog.settle()
    assert str(refusal.value).count("NVRTC rejected") == 1


def test_advice_with_no_driver(monkeypatch):
    monkeypatch.setattr(cuda, "_driver_present", lambda: False)
    assert "driver is not installed" in cuda.advice()


@pytest.mark.parametrize(("supported", "extra"), [(13, "[cuda]"), (12, "[cuda12]")])
def test_advice_names_the_extra_that_fits_the_driver(monkeypatch, supported, extra):
    monkeypatch.setattr(cuda, "_driver_present", lambda: True)
    monkeypatch.setattr(cuda, "_driver_major", lambda: supported)
    monkeypatch.setattr(cuda, "discover", cuda.discover.__wrapped__)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert f'pip install ".{extra}"' in cuda.advice()


def test_a_missing_library_is_named_with_its_extra(monkeypatch, need):
    need(installed("cuda.bindings") and installed("cuda.pathfinder"), "cuda-bindings")
    from fuseline.backends.cuda import libraries

    def missing(name):
        raise RuntimeError(name)

    monkeypatch.setattr("cuda.pathfinder.load_nvidia_dynamic_lib", missing)
    monkeypatch.setattr(libraries, "_loaded", libraries._loaded.__wrapped__)
    with pytest.raises(UnsupportedByDevice, match=r'cuFFT .*pip install "\.\[cuda'):
        libraries.optional("cuFFT")


def test_a_card_has_a_place_on_the_bus(card):
    assert re.fullmatch(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.0", card.bus_id)


def test_a_card_opened_twice_copies_to_itself_but_not_from_another_platform(card):
    first, second = (cuda.open_device(card, fl.get_config()) for _ in range(2))
    assert copy_between(first, second)
    assert not copy_between(Emulator(0, blas=False), second)


def test_an_illegal_address_loses_the_card(card):
    code = """
        import pytest, fuseline as fl, fuseline.numpy as xp
        from support import backend

        fl.configure(device="cuda", min_gpu_elements=0)
        fl.evaluate(x := xp.arange(1000) + 1)
        fl.synchronize()
        x._storage.data.buffer.memory.handle = 256
        for read in (lambda: int(x.sum()), lambda: backend().active().__enter__()):
            with pytest.raises(fl.DeviceLostError, match="is lost.*ILLEGAL_ADDRESS"):
                read()
        with fl.settings(device="cpu"):
            assert int(xp.arange(5).sum()) == 10
    """
    run_python(code=code, cwd=TESTS)


def test_after_a_kernel_faults_everything_says_so(card):
    code = """
        import fuseline as fl, fuseline.numpy as xp
        from support.mock_cuda import check_permanent_fault

        wild = fl.RawKernel("__global__ void wild(float* x, long long at) { x[0] = *(volatile float*)at; }", "wild")

        def fault():
            wild.launch(1, x := xp.zeros(4, "f4"), 256)
            fl.evaluate(x)

        check_permanent_fault("cuda:0", fault)
    """
    run_python(code=code, cwd=TESTS)
