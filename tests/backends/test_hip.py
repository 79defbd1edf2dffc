"""HIP with no AMD card: hiprtc compiles the kernels, the headers check the calls, and a mock takes them."""

import ctypes
import functools
import gc
import multiprocessing
import os
import platform
import re
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.accelerator import Accelerator
from fuseline.backends import clashes, hip
from fuseline.backends.hip import driver, graphs, libraries
from fuseline.backends.hip.compiler import HiprtcCompiler
from fuseline.codegen.printers.hip import ROUNDED_ROOT, print_hip
from fuseline.graph.ops.table import OPS
from fuseline.runtime import device as devices

from support import DTYPES, amd_code, assert_same, backend, counted, hip_headers, kernels, run_python, sample
from support.mock_hip import ILLEGAL_ADDRESS, INVALID, NOT_READY, MockHip
from support.nvrtc_backlog import joined

ROCM_5, ROCM_6 = 50_731_921, 60_241_134
TARGETS = {"gfx90a": 64, "gfx1030": 32}


@pytest.fixture(scope="module")
def rocm(need):
    """Calls a function of `amd_code` in the process that has ROCm."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        need(pool.submit(amd_code.installed_major).result(), "hiprtc (Debian's libamdhip64-dev)")
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture(scope="module")
def cxx(need):
    need(shutil.which("c++"), "a C++ compiler")
    return lambda source, *options: subprocess.run(
        ["c++", "-std=c++17", "-xc++", "-", *options], input=source, text=True, check=True
    )


def compiled(rocm, made, architecture="gfx90a"):
    return rocm(amd_code.build, joined(map(print_hip, made.values())), architecture, TARGETS[architecture])


@pytest.mark.parametrize("architecture", TARGETS)
def test_every_template_compiles(rocm, architecture):
    made = kernels.of_templates(TARGETS[architecture])
    assert {key[1].form for key in made if key[0]} == {"map", "serial", "row", "split", "column"}
    assert {getattr(key[1], "split", "small") for key in made if not key[0]} == {False, True, "small"}
    assert amd_code.modes(compiled(rocm, made, architecture)) == (TARGETS[architecture], True)


def test_every_dtype_compiles(rocm):
    made = kernels.of_dtypes(64) | kernels.of_products(64)
    assert {dtype for spec, _ in made if spec for dtype in spec.buffers} >= set(DTYPES)
    compiled(rocm, made)


def test_every_operation_compiles(rocm):
    made = kernels.of_operations(64) | kernels.of_templates(64)
    used = {step.detail.name for spec, _ in made if spec for step in spec.instructions if step.kind == "op"}
    assert set(OPS) - used <= {"copy"}  # A copy leaves no instruction.
    compiled(rocm, {key: kernel for key, kernel in made.items() if key not in kernels.of_templates(64)})


@pytest.mark.parametrize("architecture", TARGETS)
def test_a_product_and_a_sum_round_apart_and_halves_in_float32(rocm, architecture):
    def program():
        factors = [[xp.array(sample(9, dtype, seed)) for seed in range(3)] for dtype in ("f2", "f4", "f8")]
        return [a * b + c for a, b, c in factors]

    made = kernels.made_by(program, TARGETS[architecture])
    found = " ".join(rocm(amd_code.instructions, compiled(rocm, made, architecture), architecture))
    assert all(re.search(rf"v_{name}", found) for name in ("mul_f32", "add_f32", "mul_f64", "add_f64", "cvt_f16_f32"))
    assert not re.findall(r"v_\w*fma\w*|v_ma[cd]\w*_(?:f|mix)\w*|v_(?:pk_)?(?:mul|add)_f16", found)


@pytest.mark.parametrize(("function", "step"), [(lambda x: 3 / x, "v_div_fixup"), (xp.sqrt, "v_fma")])
def test_quotients_and_roots_are_not_the_bare_estimates(rocm, function, step):
    made = kernels.made_by(lambda: [function(xp.array(sample(9, dtype))) for dtype in ("f4", "f8")], 64)
    found = " ".join(rocm(amd_code.instructions, compiled(rocm, made), "gfx90a"))
    assert all(re.search(rf"{step}\w*_f{bits}", found) for bits in (32, 64))


def test_the_float32_root_is_right_from_an_estimate_one_place_off(cxx, tmp_path):
    if not subprocess.check_output(["c++", "-dumpmachine"], text=True).startswith(platform.machine()):
        pytest.skip("the compiler is for another processor, as under emulation")
    host = """
        #include <math.h>
        #define __device__
        template <typename To, typename From> To bitcast(From x) { return __builtin_bit_cast(To, x); }
        static int off;
        static float estimate(float x) {
            float root = sqrtf(fpclassify(x) == FP_SUBNORMAL ? 0 : x);
            bool between = isnormal(root) && (double)root * root != x && ((double)root * root < x) == (off > 0);
            return off && between ? bitcast<float>(bitcast<int>(root) + off) : root;
        }
        #define sqrtf estimate
    """
    loop = 'extern "C" void roots(float* x, int n, int by) { for (off = by; n--;) x[n] = rounded_root(x[n]); }'
    cxx(host + ROUNDED_ROOT + loop, "-shared", "-fPIC", "-ffp-contract=off", "-o", tmp_path / "roots.so")
    x = np.random.default_rng(0).integers(0, 1 << 32, 300_000, np.uint32).view(np.float32)
    x = np.concatenate([x, np.float32([0, -0.0, 1, 4, np.inf, -np.inf, 1e-45, 2.0**-96, np.finfo("f4").max])])
    for off in (-1, 0, 1):
        got = x.copy()
        ctypes.CDLL(tmp_path / "roots.so").roots(got.ctypes, got.size, off)
        assert_same(xp.array(got), np.sqrt(x))


def test_a_rejected_kernel_gives_the_log(rocm):
    with pytest.raises(fl.CompileError, match="undeclared identifier 'absent'"):
        rocm(amd_code.build, 'extern "C" __global__ void f() { absent(); }', "gfx90a", 64)


def test_the_calls_agree_with_the_headers_and_the_library(rocm, cxx, need):
    folders = [Path(root, "include") for root in (os.environ.get("ROCM_PATH"), "/usr", "/opt/rocm") if root]
    folders = [folder for folder in folders if (folder / "hip/hiprtc.h").exists()]
    need(folders, "HIP's headers (Debian's libamdhip64-dev)")
    cxx(hip_headers.source(rocm(amd_code.installed_major)), "-fsyntax-only", "-w", f"-I{folders[0]}")
    assert rocm(amd_code.missing_functions) <= {"hipGetDevicePropertiesR0600"}
    assert rocm(amd_code.error_name, ILLEGAL_ADDRESS) == "hipErrorIllegalAddress"


@pytest.mark.parametrize("device", ["wave64"], indirect=True)
@pytest.mark.parametrize("shape", [(70, 33), (9, 65), (1300, 100), (67, 1027), (5, 16384), (2, 140_000)], ids=str)
def test_reductions_in_wavefronts_of_64(device, shape):
    def program(x):
        return [(x.sum(axis), x.argmin(axis), x - x.max(axis, keepdims=True)) for axis in (0, 1, None)]

    assert_same(program(xp.array(sample(shape))), program(sample(shape)))


@pytest.mark.skipif(os.path.exists("/dev/kfd") or libraries.WINDOWS, reason="needs a machine with no AMD driver")
def test_with_no_card_nothing_is_loaded_or_printed():
    code = """
        from fuseline.backends import clashes, hip
        assert hip.discover() == [] and "/dev/kfd" in hip.advice() and not hip.libraries.find.cache_info().misses
    """
    done = run_python(code=code)
    assert done.stdout + done.stderr == ""


def test_beside_opencl_it_works_or_is_refused_but_does_not_abort(rocm, device_name):
    device_name("opencl")
    code = """
        import os, fuseline as fl
        from fuseline.backends import hip, opencl
        from fuseline.backends.hip.compiler import HiprtcCompiler

        opencl.discover()
        hip._KERNEL_DRIVER = os.devnull
        try:
            hip.discover()
        except fl.DeviceError as error:
            assert "cannot share a process" in str(error)
        else:
            HiprtcCompiler(hip.libraries.find(), "gfx90a", 64).compile("__global__ void f() {}")
    """
    run_python(code=code)


@pytest.fixture
def mock(request, monkeypatch):
    """The settings select its first card."""
    mock = MockHip(getattr(request, "param", ROCM_6))

    def source(compiler, kernel):
        mock.kernels[text := print_hip(kernel)] = kernel
        return text

    monkeypatch.setattr(HiprtcCompiler, "source", source)
    monkeypatch.setattr(libraries, "_load", lambda places: mock.library)
    monkeypatch.setattr(libraries, "find", functools.cache(libraries.find.__wrapped__))
    monkeypatch.setattr(hip, "discover", hip.discover.__wrapped__)
    monkeypatch.setattr(hip, "_KERNEL_DRIVER", os.devnull)
    monkeypatch.setattr(clashes, "refuse_beside", lambda *args: None)
    monkeypatch.setattr(driver.forks, "_started", False)
    monkeypatch.setattr(devices, "_chosen", {})
    real = {name: devices.opened.pop(name) for name in ("hip:0", "hip:1") if name in devices.opened}
    fl.configure(device="hip:0", min_gpu_elements=0, disk_cache=False)
    yield mock
    for name in ("hip:0", "hip:1"):
        devices.opened.pop(name, None)
    devices.opened.update(real)
    assert not mock.faults


@pytest.mark.parametrize("mock", [ROCM_5, ROCM_6], indirect=True)
@pytest.mark.parametrize(("index", "lanes", "bus"), [(0, 64, "0000:3b:00.0"), (1, 32, "0000:5e:00.0")])
def test_a_program_runs_on_each_card_and_leaves_the_current_one(mock, index, lanes, bus):
    def program(xp):
        x, large, small = (xp.array(a) for a in (sample((40, 300)), sample(600_000), sample(70, "int8")))
        return xp.maximum(x @ x.T - 3, 0), x.argmax(1), (large * 0.5).sum(), large + 1, small * np.int8(-3), small > 0

    fl.configure(device=f"hip:{index}")
    mock.current.device = 1 - index
    assert_same(program(xp), program(np))
    info = backend().info
    assert (info.vendor, info.kind, info.bus_id, backend().target.lanes) == ("AMD", "discrete", bus, lanes)
    assert mock.current.device == 1 - index and "hipHostMalloc" in mock.calls


@pytest.mark.parametrize(
    ("mock", "wanted", "used"), [(ROCM_6, True, True), (ROCM_6, False, False), (ROCM_5, True, False)], indirect=["mock"]
)
def test_graphs_follow_the_version_and_the_setting(mock, wanted, used, monkeypatch):
    def step(xp, u, turn):
        return xp.roll(u - u.sum(0) * turn, 1) % 7 + xp.roll(u, 3).max()

    monkeypatch.setattr(graphs, "_MOST_UPDATES", 3)
    fl.configure(cuda={"graphs": wanted})
    got, expected = [xp.array(sample((90, 8), "int32"))], [sample((90, 8), "int32")]
    for turn in range(2, 16):
        got.append(step(xp, got[-1], turn))
        expected.append(step(np, expected[-1], turn))
        fl.evaluate(got[-1])
    assert_same(got, expected)
    assert ("hipGraphLaunch" in mock.calls) == ("hipGraphExecKernelNodeSetParams" in mock.calls) == used


def test_a_refused_graph_leaves_plain_launches(mock):
    mock.failing["hipGraphInstantiateWithFlags"], x = INVALID, sample((3000, 8), "int32")
    for _ in range(5):
        assert_same(xp.roll(xp.array(x) - xp.array(x).sum(0), 1), np.roll(x - x.sum(0), 1))
    assert "hipGraphInstantiateWithFlags" in mock.calls and "hipGraphLaunch" not in mock.calls


def test_dropped_modules_and_memory_go_back(mock):
    fl.configure(kernel_cache=False, cache_graphs=False)
    for turn in range(40):
        assert int(xp.arange(5).sum()) == 10
        turn == 35 and gc.collect()
    fl.release_memory()
    assert "hipModuleUnload" in mock.calls and not mock.blocks


@pytest.mark.parametrize("allowed", [True, False])
def test_peer_copies_only_where_the_driver_allows_them(mock, allowed):
    mock.peers, x = allowed, sample(1000)
    with counted() as grown:
        assert_same((xp.array(x) + 1).to_device("hip:1") * 2, (x + 1) * 2)
    assert grown["bytes_to_peers"] == x.nbytes * allowed


def test_a_full_card_and_a_refused_call_leave_it_usable(mock):
    mock.room = 1 << 20
    with pytest.raises(fl.OutOfMemoryError):
        np.asarray(xp.arange(1 << 20) + 1)
    mock.failing["hipModuleLaunchKernel"] = INVALID
    with pytest.raises(fl.DeviceError, match="HIP could not launch a kernel: hipErrorInvalidValue"):
        np.asarray(xp.arange(5) + 1)
    mock.failing.clear()
    assert_same(xp.arange(5) + 1, np.arange(5) + 1)


def test_an_event_is_not_ready_or_else_its_error_is_raised(mock):
    with (card := backend()).active():
        event = card.record(card.stream())
        assert card.done(event)
        mock.failing["hipEventQuery"] = NOT_READY
        assert not card.done(event)
        mock.failing["hipEventQuery"] = ILLEGAL_ADDRESS
        with pytest.raises(fl.DeviceLostError):
            card.done(event)


def test_a_lost_card_fails_with_the_first_cause_and_the_other_works_on(mock):
    mock.failing["hipEventSynchronize"] = ILLEGAL_ADDRESS
    with pytest.raises(fl.DeviceLostError, match=r"hip:0 is lost.*hipErrorIllegalAddress"):
        np.asarray(xp.arange(5) + 1)
    mock.failing.clear()
    mock.calls.clear()
    with pytest.raises(fl.DeviceLostError, match="hipErrorIllegalAddress"):
        np.asarray(xp.arange(6) + 1)
    assert not mock.calls
    with fl.settings(device="hip:1"):
        assert_same(xp.arange(5) + 1, np.arange(5) + 1)


def test_nothing_uses_what_a_hard_reset_has_destroyed(mock):
    step, x = fl.jit(lambda x: x - x.sum(0) - x.sum(1)), sample((16, 16))
    with Accelerator() as card:
        stream, kept = card.stream(), xp.array(x)
        for _ in range(2):
            with stream:
                result = [step(kept) for _ in range(5)][-1]
            assert card.reset("hard").streams
            assert_same(result, x - x.sum(0) - x.sum(1))


def test_a_forked_child_is_told_to_spawn(mock, monkeypatch):
    card = backend()
    monkeypatch.setattr(driver.forks, "_inherited", False)
    driver.forks._after_fork()
    with pytest.raises(fl.DeviceError, match="spawn"), card.active():
        pass


def test_advice_says_what_is_missing(mock, monkeypatch):
    rocm, mock.cards = libraries.find(), []
    assert hip.discover() == [] and "HIP_VISIBLE_DEVICES" in hip.advice()
    monkeypatch.setattr(libraries, "WINDOWS", False)  # There the SDK is one download, and needs no permission.
    monkeypatch.setattr(os, "access", lambda *args: False)
    assert "usermod -aG render" in hip.advice()
    monkeypatch.setattr(os, "access", lambda *args: True)
    monkeypatch.setattr(libraries, "find", lambda: rocm._replace(compiler=None))
    assert "not its compiler" in hip.advice()
    monkeypatch.setattr(libraries, "find", lambda: None)
    assert hip.discover() == [] and "apt install" in hip.advice()


def test_the_setting_and_a_streams_priority_reach_the_launch(mock):
    def priority():
        fl.evaluate(xp.arange(10) + 1)
        return mock.priorities[-1]

    with Accelerator() as card:
        assert priority() == 0
        with fl.settings(cuda={"stream_priority": "high"}):
            assert priority() == -1
            with card.stream():
                assert priority() == 0
        with card.stream("high") as stream:
            assert priority() == -1
        assert priority() == 0 and stream.record().elapsed_since(card.record()) == 0.25


@pytest.mark.parametrize("kind", ["pinned", "mapped", "unified"])
def test_an_accelerators_memory(mock, kind):
    with Accelerator() as card:
        info, array = card.info, card.allocate(100, "f4", kind=kind)
        with card.view(array) as view:
            view[...] = sample(100)
        array += 1
        with card.view(array) as view:
            assert_same(view, sample(100) + 1)
        del view
    assert not mock.blocks
    assert (info.architecture, info.warp_size, info.free_memory, info.ecc) == ("gfx90a", 64, mock.room, None)
