"""The OpenCL back end. PoCL takes a second or two for each kernel, so most tests share one."""

import dataclasses
import os
import shutil
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.backends import opencl, platforms
from fuseline.codegen import ir
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.codegen.printers.opencl import print_opencl
from fuseline.errors import ArgumentError
from fuseline.graph.ops.scalar import BOOL, F32, F64, I64, INDEX32, Expr, Type, call
from fuseline.runtime.device import device_for

from support import assert_same, backend, counted, run_python, sample

with suppress(ImportError):  # Then there is no device, and no test gets as far as these.
    from fuseline.backends.opencl import devices, queues, vendors
    from fuseline.backends.opencl.backend import OpenCLBackend
    from fuseline.backends.opencl.driver import cl

X = sample(64)
BRIEF = 0.05  # seconds, for a wait that cannot end


@pytest.fixture(autouse=True)
def chosen(device_name):
    fl.configure(device=device_name("opencl"), min_gpu_elements=0)
    return devices.find_devices()[platforms.named("opencl").index]


@pytest.fixture
def pocl(need):
    need(any("Portable Computing Language" in device.identity for device in devices.find_devices()), "PoCL")


def config(**settings):
    return fl.Config(opencl=fl.OpenCLConfig(**settings))


@pytest.fixture
def opened(chosen):
    """Opens the device once more, in a context of its own."""
    return lambda device=chosen, **settings: OpenCLBackend(device, config(**settings))


def kernel_of(compute, type=F32, atomic=False):
    """64 threads, each of which replaces its element x by compute(builder, x, scalar)."""
    builder, memory, thread = ir.Builder(), ir.Memory(type, 0), Expr("thread", INDEX32)
    value = compute(builder, builder.load(memory, thread, None), Expr("scalar", type, detail=0))
    builder.store(memory, thread, value, None, atomic)
    return ir.Kernel(INDEX32, 0, [memory], [type], [builder.function("update", 64)])


SCALE = kernel_of(lambda builder, x, scalar: x * scalar)


def prepared(device, kernel=SCALE, groups=1):
    return device.load(kernel, device.compiler.compile(device.compiler.source(kernel))).prepare([groups], [])


def filled(device, stream, host=X):
    device.upload(host, memory := device.allocate(host.nbytes), stream)
    return memory


def read(device, memory, stream):
    device.download(memory, host := np.empty(memory.nbytes // 4, np.float32), stream)
    device.finish(device.record(stream))
    return host


def assert_same_bits(got, wanted):
    np.testing.assert_array_equal(got.view("u4"), wanted.view("u4"))


@contextmanager
def blocked(device, stream):
    """Nothing on the stream runs until the end of the block."""
    gate = cl.UserEvent(device.context)
    try:
        device.queues.submit(stream, "gate", lambda queue, after: cl.enqueue_marker(queue, [gate, *after]))
        yield
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)


def mark(device, stream):
    device.queues.submit(stream, "mark", cl.enqueue_marker)


def with_features(device, **features):
    return dataclasses.replace(device, features=dataclasses.replace(device.features, **features))


@pytest.mark.parametrize("preset", [fl.OpenCLConfig, fl.OpenCLConfig.development, fl.OpenCLConfig.high_performance])
@pytest.mark.parametrize("changes", [{}, {"max_queues": 1, "min_queues": 1, "max_pending_events": 1}], ids=str)
def test_a_program_under_each_preset(preset, changes):
    fl.configure(opencl=preset().replace(**changes), transfer_streams=3)
    hosts = [sample(1_500_000, seed=seed) for seed in range(3)]
    for _ in range(3):
        results = [xp.array(x)[: 1_400_000 + 4 * n] * 3 for n, x in enumerate(hosts)]
        fl.evaluate(*results)
        assert_same(results, [x[: 1_400_000 + 4 * n] * 3 for n, x in enumerate(hosts)])


def test_the_pool_starts_at_its_minimum_and_grows_only_while_all_are_busy(opened):
    assert opened(min_queues=5).queues.size == 5
    device = opened(min_queues=1, max_queues=3)
    first, *others = (device.stream() for _ in range(5))
    for stream in others:
        mark(device, stream)
        device.finish(device.record(stream))
    assert device.queues.size == 1
    with blocked(device, first):
        mark(device, others[0])
        assert device.queues.size == 2


def test_an_exhausted_pool_times_out_and_recovers(opened):
    device = opened(max_queues=1, queue_timeout=BRIEF)
    first, second = device.stream(), device.stream()
    with blocked(device, first), pytest.raises(TimeoutError, match=rf"{BRIEF:g} s .*max_queues at 1.*queue_timeout"):
        mark(device, second)
    device.finish(device.record(first))
    assert_same_bits(read(device, filled(device, second), second), X)


def test_work_in_flight_is_bounded(opened):
    device = opened(max_pending_events=3, operation_timeout=BRIEF)
    with blocked(device, stream := device.stream()):
        mark(device, stream)
        mark(device, stream)
        with pytest.raises(fl.DeviceTimeoutError, match="max_pending_events"):
            mark(device, stream)
    device.configure(config(max_pending_events=3))
    for _ in range(20):
        mark(device, stream)
        assert device.queues.in_flight <= 3


@pytest.mark.parametrize("zero_copy", [False, True])
def test_a_read_past_its_timeout_is_an_error_and_can_be_tried_again(zero_copy):
    fl.configure(opencl={"zero_copy": zero_copy})
    x = xp.array(X) * 3
    fl.evaluate(x)
    fl.synchronize()
    main = device_for(fl.get_config()).residency.order.main
    with fl.settings(opencl={"zero_copy": zero_copy, "operation_timeout": 0.5}), blocked(backend(), main):
        y = x * 3
        for wait in (lambda: np.asarray(y), fl.synchronize):
            with pytest.raises(fl.DeviceTimeoutError, match=r"0.5 s for 'map'.*operation_timeout"):
                wait()
    assert_same([x * 3, y], [X * 9, X * 9])


def test_a_process_with_a_copy_that_never_ends_still_exits(pocl):
    code = """
        import numpy as np, fuseline as fl
        from fuseline.backends import opencl, platforms
        from fuseline.backends.opencl.driver import cl
        config = fl.Config(opencl={"operation_timeout": 0.5, "zero_copy": False})
        device = opencl.open_device(platforms.named("opencl", lambda info: info.kind == "software"), config)
        stream, memory, gate = device.stream(), device.allocate(256), cl.UserEvent(device.context)
        device.queues.submit(stream, "gate", lambda queue, after: cl.enqueue_marker(queue, [gate]))
        device.upload(np.zeros(256, np.uint8), memory, stream)
        print(device.queues.in_flight)
    """
    done = run_python(code=code)
    assert (done.stdout.strip(), done.stderr) == ("2", "")


@pytest.mark.parametrize("out_of_order", [False, True])
def test_events_order_streams_even_across_a_change_of_queues(opened, chosen, out_of_order):
    device = opened(out_of_order=out_of_order, zero_copy=False)
    launch, (first, second, third) = prepared(device), (device.stream() for _ in range(3))
    memory = filled(device, first)
    flag = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    assert bool(first.queue.properties & flag) == (out_of_order and chosen.out_of_order)
    with blocked(device, first):
        launch([memory], [2], first)
        device.configure(config(out_of_order=not out_of_order, zero_copy=False))
        device.upload(X + 1, memory, first)
        device.wait(second, device.record(first))
        device.wait(third, device.record(second))
        launch([memory], [3], third)
        assert not device.done(device.record(third))
    assert_same_bits(read(device, memory, third), (X + 1) * 3)


def test_threads_share_a_small_pool(opened):
    device, results = opened(max_queues=2, max_pending_events=4), {}

    def work(number):
        stream = device.stream()
        results[number] = [read(device, filled(device, stream, X + number), stream) for _ in range(20)]

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number in range(4):
        np.testing.assert_array_equal(results[number], [X + number] * 20)


def test_a_command_cut_off_by_ctrl_c_is_still_waited_for(opened):
    device = opened(out_of_order=True)
    stream, gate = device.stream(), cl.UserEvent(device.context)

    def interrupted(queue, after):
        cl.enqueue_marker(queue, [gate])
        raise KeyboardInterrupt

    try:
        with pytest.raises(KeyboardInterrupt):
            device.queues.submit(stream, "cut off", interrupted)
        assert device.record(stream)
        assert not device.done(device.record(stream))
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    device.finish(device.record(stream))


def test_priority_is_asked_for_only_where_the_device_has_it(chosen):
    def properties(has, priority):
        settings = config(queue_priority=priority, out_of_order=False)
        return queues.queue_properties(vendors.settings_for(dataclasses.replace(chosen, priorities=has), settings))

    assert properties(True, "high") == [cl.queue_properties.PROPERTIES, 0, 0x1096, 1]
    assert properties(True, "normal") == properties(False, "high") == 0


@pytest.mark.parametrize(("root", "own", "on"), [(True, None, True), (False, None, False), (True, False, False)])
def test_profiling_and_validation_follow_the_root_unless_given(root, own, on):
    fl.synchronize()
    fl.configure(profiling=root, validation=root, opencl={"profiling": own, "validation": own})
    with counted() as grown:
        assert_same(xp.array(X) * 3, X * 3)
        fl.synchronize()
    assert (grown["timed_commands"] > 0, backend().queues.settings.validation) == (on, on)


def test_validation_refuses_a_bad_launch_or_copy(opened):
    device, other = opened(), opened()
    launch, stream = prepared(device), device.stream()
    memory, freed = filled(device, stream, np.tile(X, 2)), device.allocate(256)
    device.free(freed)
    unaligned = device.part(memory, 4, 256)
    faults = {
        "takes 1 buffers and 1 scalars, but was given 2 and 1": lambda: launch([memory] * 2, [2], stream),
        "was given 1 and 0": lambda: launch([memory], [], stream),
        "multiple of 256": lambda: launch([unaligned], [2], stream),
        "bytes 512 to 768 of a buffer of 512": lambda: launch([device.part(memory, 512, 256)], [2], stream),
        "has been freed": lambda: launch([freed], [2], stream),
        "not this device's": lambda: launch([other.allocate(256)], [2], stream),
        "at least one group": lambda: prepared(device, groups=0)([memory], [2], stream),
        "has only 8": lambda: device.upload(X, device.part(memory, 0, 8), stream),
    }
    for message, fault in faults.items():
        with pytest.raises(ArgumentError, match=message):
            fault()
    device.configure(config(validation=False))
    launch([unaligned], [2], stream)
    assert_same_bits(read(device, unaligned, stream), np.roll(X, -1) * 2)


def test_validation_refuses_a_group_that_the_kernel_cannot_have(opened, chosen):
    device = opened(dataclasses.replace(chosen, takes_ptx=True, largest_group=32))
    with pytest.raises(ArgumentError, match=r"64 threads.*at most 32; lower work_group_size"):
        prepared(device)([device.allocate(256)], [2], device.stream())


@pytest.mark.parametrize("zero_copy", [False, True])
def test_zero_copy_maps_the_hosts_memory_and_stages_nothing(opened, chosen, zero_copy):
    device, mapped = opened(zero_copy=zero_copy), zero_copy and chosen.shares_memory
    memory = filled(device, stream := device.stream())
    assert memory.host is None
    assert bool(memory.allocation.buffer.flags & cl.mem_flags.ALLOC_HOST_PTR) == mapped
    last = cl.command_type.UNMAP_MEM_OBJECT if mapped else cl.command_type.WRITE_BUFFER
    assert stream.in_flight[-1].event.command_type == last
    assert_same_bits(read(device, device.part(memory, 12, 40), stream), X[3:13])
    assert (device.allocate_pinned(256) is None) == mapped


def test_pinned_copies_do_not_wait_and_an_ordinary_array_may_change_at_once(opened):
    device = opened(zero_copy=False)
    stream, pinned, memory, host = device.stream(), device.allocate_pinned(256), device.allocate(256), X.copy()
    with blocked(device, stream):
        device.upload(host, memory, stream)
        host[:] = 0
        device.download(memory, pinned.host[:256], stream)
    device.finish(device.record(stream))
    assert_same_bits(pinned.host, X)
    device.free(pinned)


def test_addresses_are_aligned_and_never_used_again(opened):
    device, handles = opened(), []
    for nbytes in (256, 2 << 20, 256):
        device.free(memory := device.allocate(nbytes))
        handles.append(memory.handle)
    assert len(set(handles)) == 3
    assert not any(handle % (2 << 20) for handle in handles)


def test_no_room_shows_at_the_allocation(opened, monkeypatch):
    device = opened()
    assert device.allocate(device.target.largest_block + 256) is None
    monkeypatch.setattr(cl, "enqueue_migrate_mem_objects", refusal(cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE))
    assert device.allocate(256) is None


def refusal(code):
    def refuse(*args):
        raise cl.RuntimeError(cl._cl._ErrorRecord("clSomething", code, ""))

    return refuse


def test_a_refused_call_names_its_cause_and_a_lost_device_fails_from_then_on(opened):
    device = opened()
    stream = device.stream()
    with pytest.raises(fl.DeviceError, match=r"could not start 'work'.*INVALID_VALUE"):
        device.queues.submit(stream, "work", refusal(cl.status_code.INVALID_VALUE))
    mark(device, stream)
    with pytest.raises(fl.DeviceLostError, match="DEVICE_NOT_AVAILABLE"):
        device.queues.submit(stream, "work", refusal(cl.status_code.DEVICE_NOT_AVAILABLE))
    for use in (device.active().__enter__, lambda: device.allocate(256), lambda: mark(device, stream)):
        with pytest.raises(fl.DeviceLostError, match="DEVICE_NOT_AVAILABLE"):
            use()


def test_a_failed_event_loses_the_device_and_the_program_goes_on_with_another():
    code = """
        import fuseline as fl, fuseline.numpy as xp
        from fuseline.backends.opencl.driver import cl
        from fuseline.runtime.device import device_for
        device = device_for(fl.get_config())
        event = cl.UserEvent(device.backend.context)
        device.backend.queues.submit(device.residency.order.main, "work", lambda queue, after: event)
        event.set_status(cl.status_code.OUT_OF_RESOURCES)
        for use in (lambda: device.residency.order.drain(), lambda: float(xp.arange(9000).sum())):
            try:
                use()
            except fl.DeviceLostError as error:
                print(error)
        fl.configure(device="cpu")
        print(xp.arange(9000).sum())
    """
    *errors, total = run_python(code=code, FUSELINE_DEVICE="opencl").stdout.splitlines()
    assert ["is lost: 'work' failed with OUT_OF_RESOURCES" in error for error in errors] == [True, True]
    assert int(total) == np.arange(9000).sum()


def test_build_options_reach_the_compiler_and_the_cache_key(opened):
    device = opened()
    before = device.compiler.fingerprint
    device.configure(config(build_options="-D broken=3"))
    assert device.compiler.fingerprint != before
    with pytest.raises(fl.CompileError, match="it is three"):
        device.compiler.compile("#if broken == 3\n#error it is three\n#endif\n")


def test_a_rejected_build_option_is_named_and_the_earlier_settings_hold(opened):
    with pytest.raises(fl.ConfigError, match=r"build_options.*-no-such-option"):
        opened(build_options="-no-such-option")
    assert_same(xp.array(X) * 3, X * 3)
    before = backend().compiler, backend().target, backend().queues.settings
    y = xp.array(X) * 3
    bad = {"build_options": "-no-such-option", "work_group_size": 16, "max_queues": 1}
    with pytest.raises(fl.ConfigError, match="-no-such-option"), fl.settings(opencl=bad):
        np.asarray(xp.array(X) * 3)
    assert (backend().compiler, backend().target, backend().queues.settings) == before
    assert_same(y, X * 3)


def test_work_group_size(opened, chosen):
    fl.configure(opencl={"work_group_size": 16})
    x = sample((5, 300))
    assert_same(xp.array(x).sum(1), x.sum(1))
    assert "reqd_work_group_size(16, 1, 1)" in fl.explain(xp.array(x).sum(1)).kernels[0].source
    with pytest.raises(fl.ConfigError, match=r"work_group_size is 512.*at most 256"):
        opened(dataclasses.replace(chosen, largest_group=256), work_group_size=512)


def as_gpu(device, vendor, **changes):
    info = dataclasses.replace(device.info, vendor=vendor, kind="discrete")
    traits = {"warp": None, "takes_ptx": vendor == "NVIDIA", "out_of_order": True, "largest_group": 1024}
    return dataclasses.replace(device, info=info, **traits | changes)


@pytest.mark.parametrize("has", [True, False])
@pytest.mark.parametrize("vendor", ["NVIDIA", "AMD", "Intel", "Apple"])
def test_the_high_performance_preset_takes_out_of_order_queues_where_there_are_some(chosen, vendor, has):
    device = as_gpu(chosen, vendor, out_of_order=has)
    assert vendors.settings_for(device, fl.Config.high_performance()).out_of_order == has


def test_vendor_defaults_lie_under_the_settings_and_those_under_the_overrides(opened, chosen):
    nvidia, intel = as_gpu(chosen, "NVIDIA"), as_gpu(chosen, "Intel")
    assert [vendors.settings_for(device, config()).out_of_order for device in (nvidia, intel)] == [False, True]
    assert vendors.settings_for(nvidia, config(out_of_order=True)).out_of_order
    both = config(max_queues=8, vendor_overrides={"nvidia": {"max_queues": 1}})
    assert [vendors.settings_for(device, both).max_queues for device in (nvidia, intel)] == [1, 8]
    targets = [opened(as_gpu(chosen, name), out_of_order=False).target for name in ("NVIDIA", "AMD", "Intel", "Apple")]
    assert [(t.lanes, t.shuffles) for t in targets] == [(32, True), (64, False), (16, False), (32, False)]
    assert not opened(nvidia, work_group_size=16).target.shuffles


@pytest.mark.parametrize("type", [BOOL, Type("i", 8), F32, I64, F64], ids=str)
def test_shuffles_compile_to_ptx(need, chosen, type):
    clang = next(filter(shutil.which, ["clang", *(f"clang-{version}" for version in range(14, 25))]), None)
    need(clang, "clang")
    kernel = kernel_of(lambda builder, x, scalar: builder.exchange(x.to(type), 4).to(F32))
    command = [clang, "-x", "cl", "-cl-std=CL1.2", "--target=nvptx64-nvidia-nvcl", "-march=sm_70", "-S", "-o-", "-"]
    source = print_opencl(kernel, chosen.features)
    done = subprocess.run(command, input=source, capture_output=True, text=True, timeout=60, check=False)
    assert "shfl.sync.bfly.b32" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("features", "kernel", "lack"),
    [
        ({"float64": False}, kernel_of(lambda builder, x, scalar: (x.to(F64) * 0.1).to(F32)), "float64"),
        ({"int64": False}, kernel_of(lambda builder, x, scalar: x.to(I64).to(F32)), "int64"),
        ({"atomics64": False}, kernel_of(lambda builder, x, scalar: scalar, I64, atomic=True), "64-bit atomics"),
        ({"shared_bytes": 255}, kernel_of(lambda builder, x, scalar: builder.shared_array(F32, 64) and x), "local"),
    ],
    ids=["float64", "int64", "atomics", "local"],
)
def test_what_a_device_lacks_is_named(chosen, features, kernel, lack):
    modest = with_features(chosen, **features).features
    assert print_opencl(SCALE, modest)
    with pytest.raises(UnsupportedByDevice, match=lack):
        print_opencl(kernel, modest)


@pytest.mark.parametrize("features", [{}, {"exact_division": False, "parameter_bytes": 16}], ids=["own", "modest"])
def test_arithmetic_has_numpys_bits(opened, chosen, features):
    """The modest device divides in float64, and takes its scalars through a buffer."""
    device, x = opened(with_features(chosen, **features)), np.random.default_rng(0).random(64, np.float32)
    launch = prepared(device, kernel_of(lambda builder, x, scalar: call("sqrt", x * x + scalar) / (x + scalar)))
    memory = filled(device, stream := device.stream(), x)
    with blocked(device, stream):
        for scalar in np.float32([0.1, 0.1, 0.7, 1.3]):
            launch([memory], [scalar], stream)
            x = np.sqrt(x * x + scalar) / (x + scalar)
    assert_same_bits(read(device, memory, stream), x)


def test_a_64_bit_atomic_maximum(opened):
    device, x = opened(), X.astype(np.int64) << 40
    memory = filled(device, stream := device.stream(), x)
    prepared(device, kernel_of(lambda builder, x, scalar: scalar, I64, atomic=True))([memory], [1 << 40], stream)
    np.testing.assert_array_equal(read(device, memory, stream).view(np.int64), np.maximum(x, 1 << 40))


def test_a_binary_that_the_driver_refuses_is_compiled_again(opened):
    device = opened()
    memory = filled(device, stream := device.stream())
    device.load(SCALE, b"from another driver" * 8).prepare([1], [])([memory], [2], stream)
    assert_same_bits(read(device, memory, stream), X * 2)


def test_a_second_process_takes_binaries_from_the_disk_and_pyopencl_keeps_none(tmp_path):
    code = """
        import warnings, numpy as np, fuseline as fl, fuseline.numpy as xp
        from fuseline.backends.opencl.compiler import OpenCLCompiler
        builds, build = [], OpenCLCompiler._from_source
        OpenCLCompiler._from_source = lambda *args: builds.append(1) or build(*args)
        warnings.simplefilter("default", RuntimeWarning)  # To raise these would leave the work to NumPy.
        x = np.arange(64, dtype="f4")
        print(np.array_equal(xp.array(x) * 3, x * 3), len(builds), fl.stats().disk_cache_hits)
    """
    variables = {"FUSELINE_DEVICE": "opencl", "FUSELINE_MIN_GPU_ELEMENTS": 0, "FUSELINE_CACHE_DIR": tmp_path / "ours"}
    variables |= {"XDG_CACHE_HOME": tmp_path, "PYTHONWARNINGS": "error"}
    assert [run_python(code=code, **variables).stdout.strip() for _ in range(2)] == ["True 1 0", "True 0 1"]
    assert not list(tmp_path.glob("py*"))


def test_two_devices_exchange_arrays_and_do_not_mix(pocl):
    code = """
        import numpy as np, pytest, fuseline as fl, fuseline.numpy as xp
        first, second = [d for d in fl.devices(all=True) if (d.platform, d.kind) == ("opencl", "software")][:2]
        x = np.arange(64, dtype="f4")
        a = xp.array(x, device=str(first)) * 3
        b = a.to_device(second) * 3
        back = b.to_device(first) * 3
        assert (a.device, b.device, back.device) == (first, second, first)
        np.testing.assert_array_equal(back, x * 27)
        with pytest.raises(fl.MixedDevicesError, match=f"{first}.*{second}"):
            a + b
    """
    run_python(code=code, POCL_DEVICES="pthread pthread", FUSELINE_MIN_GPU_ELEMENTS=0)


def test_pocl_without_a_linker_is_passed_over(pocl, monkeypatch):
    monkeypatch.setenv("PATH", "")
    (platform,) = [p for p in cl.get_platforms() if p.name == "Portable Computing Language"][:1]
    monkeypatch.setattr(cl, "get_platforms", lambda: [platform])
    with pytest.raises(fl.DeviceError, match=r"linker.*binutils"):
        devices.find_devices.__wrapped__()


def test_a_broken_driver_hides_no_other(monkeypatch):
    broken = SimpleNamespace(name="Broken", get_devices=refusal(cl.status_code.OUT_OF_HOST_MEMORY))
    working = cl.get_platforms()
    monkeypatch.setattr(devices, "problems", problems := {})
    monkeypatch.setattr(cl, "get_platforms", lambda: [broken, *working])
    assert [device.info for device in devices.find_devices.__wrapped__()] == opencl.discover()
    assert "OUT_OF_HOST_MEMORY" in problems["the OpenCL driver Broken"]
    monkeypatch.setattr(cl, "get_platforms", lambda: [broken])
    with pytest.raises(fl.DeviceError, match="Broken"):
        devices.find_devices.__wrapped__()


def test_no_driver_and_no_pyopencl_are_no_error(monkeypatch):
    monkeypatch.setattr(cl, "get_platforms", refusal(cl.status_code.PLATFORM_NOT_FOUND_KHR))
    assert devices.find_devices.__wrapped__() == []
    code = """
        import sys
        sys.modules["pyopencl"] = None
        from fuseline.backends import opencl
        print(opencl.discover(), opencl.advice())
    """
    assert run_python(code=code).stdout.startswith("[] It needs fuseline's `opencl` extra")


def test_advice_registers_nvidias_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(opencl, "_REGISTRY", tmp_path)
    monkeypatch.setattr(opencl, "ctypes", SimpleNamespace(CDLL=str))
    assert f"echo libnvidia-opencl.so.1 | sudo tee {tmp_path / 'nvidia.icd'}" in opencl.advice()
    (tmp_path / "any.icd").write_text("libnvidia-opencl.so.1\n")
    assert "apt install" in opencl.advice() and "RUSTICL_ENABLE=radeonsi" in opencl.advice()


def test_the_place_on_the_bus(chosen):
    assert devices._words(chosen.handle, int(cl.device_info.VENDOR_ID), 1) == [chosen.handle.vendor_id]
    nvidia = SimpleNamespace(pci_domain_id_nv=1, pci_bus_id_nv=0x3B, pci_slot_id_nv=2 << 3 | 1)
    assert devices._bus_id(nvidia, {"cl_nv_device_attribute_query"}) == "0001:3b:02.1"
    amd = SimpleNamespace(topology_amd=SimpleNamespace(bus=-61, device=0, function=0))
    assert devices._bus_id(amd, {"cl_amd_device_attribute_query"}) == "0000:c3:00.0"


EVERY_TEMPLATE = """
    import numpy as np, fuseline as fl, fuseline.numpy as xp
    from fuseline.codegen.templates.gpu import simt, simt_stencil
    from fuseline.codegen.templates import choice

    simt._TUNED_FROM, seen, build = 0, set(), choice.build

    def noting(key):
        spec, s = key
        if spec and spec.outline:
            seen.add(f"stencil {s.sets}")
            return build(key)
        seen.add(s.form + " held" * (not s.looped) if spec else "product" + " split" * s.split)
        return build(key)

    def in_place(xp, x):
        x[1:] += x[:-1]
        x *= 2
        x -= x.max(1, keepdims=True)
        return x

    def scatter(xp, x):
        x[xp.array([3, 1, 3, 0, 1])] = x[:5] + 1
        return x

    def steps(xp, x):
        for _ in range(3):
            x[1:-1] = x[2:] - xp.roll(x, 1, 1)[:-2]
        return x

    def steps_on_one_array(xp, x):
        arrange = simt_stencil.arrange
        simt_stencil.arrange = lambda spec, sizes, target: arrange(spec, sizes, target)._replace(
            schedule=arrange(spec, sizes, target).schedule._replace(sets=1)
        )
        return steps(xp, x)

    programs = [
        ((68, 64), steps),
        ((67, 65), steps_on_one_array),
        ((7, 37), lambda xp, x: x[::-1, 1:] * 2 + x[0, :-1].astype("f2") / 4),
        ((70, 5), lambda xp, x: x.sum(1)),
        ((9, 301), lambda xp, x: x.argmax(1)),
        ((5, 520), lambda xp, x: (x - x.max(1, keepdims=True)) * x.sum(1, keepdims=True)),
        ((1, 40_001), lambda xp, x: x.sum()),
        ((700, 9), lambda xp, x: x.min(0)),
        ((35, 21), lambda xp, x: xp.maximum(x @ x.T + x[:, 0], 0)),
        ((200, 12), lambda xp, x: x.T @ x),
        ((6, 100), in_place),
        ((6, 11), scatter),
    ]
    choice.build = noting
    for shape, program in programs:
        x = np.random.default_rng(0).integers(-4, 5, shape).astype("f4")
        np.testing.assert_array_equal(program(xp, xp.array(x)), program(np, x))
    print(*sorted(seen), sep=",")
"""


@pytest.fixture
def under_oclgrind(need, tmp_path):
    """Runs code, and returns its output and Oclgrind's log. Its exit status says nothing."""
    need(shutil.which("oclgrind"), "Oclgrind")

    def run(code):
        log = tmp_path / "log"
        command = ["oclgrind", "--data-races", "--log", log, sys.executable, "-c", textwrap.dedent(code)]
        settings = {"DEVICE": "opencl", "MIN_GPU_ELEMENTS": "0", "OPENCL_WORK_GROUP_SIZE": "64", "DISK_CACHE": "off"}
        settings["MAX_CONCURRENT_COMPILATIONS"] = "1"  # Oclgrind is not thread-safe.
        variables = os.environ | {f"FUSELINE_{name}": value for name, value in settings.items()}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip(), log.read_text()

    return run


def test_every_template_is_clean_under_oclgrind(under_oclgrind):
    assert under_oclgrind(EVERY_TEMPLATE) == (
        "column,map,product,product split,row,row held,serial,split,stencil 1,stencil 2",
        "",
    )


def test_oclgrind_finds_a_missing_barrier(under_oclgrind):
    code = """
        import numpy as np, fuseline.numpy as xp
        from fuseline.codegen.printers.opencl import OpenCLPrinter
        OpenCLPrinter.cooperate = lambda self, exchange: None
        print(xp.array(np.arange(600, dtype="f4").reshape(2, -1)).sum(1))
    """
    assert "data race" in under_oclgrind(code)[1]
