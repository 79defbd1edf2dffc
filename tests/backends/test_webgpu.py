"""An adapter's limits and gaps do not show in the answers."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.backends import platforms
from fuseline.codegen.math import portable
from fuseline.codegen.printers.wgsl_expressions import Expressions
from fuseline.graph.ops.scalar import F32, F64
from fuseline.runtime import device as devices
from fuseline.runtime import profiling
from fuseline.runtime.launch import cpu_fallback

import workloads
from support import assert_same, counted, sample
from support.interpreter import evaluate

_indices = itertools.count(100)


@pytest.fixture
def adapter(need, monkeypatch):
    """Opens the first adapter afresh, with lower limits or fewer features, and selects it."""
    found = [info for name in ("metal", "d3d12", "vulkan") for info in platforms.platform(name).discover()]
    need(found, "a Vulkan, Metal or Direct3D 12 adapter")
    from fuseline.backends.webgpu.backend import WebGpuBackend

    monkeypatch.setattr(cpu_fallback, "_warned", set())
    name = f"{found[0].platform}:{next(_indices)}"

    def open(without=(), **limits):
        backend = WebGpuBackend(found[0], {key.replace("_", "-"): value for key, value in limits.items()}, without)
        devices.opened[name] = devices.Device(backend, fl.get_config())
        fl.configure(device=name, min_gpu_elements=0)
        return backend

    yield open
    fl.configure(device="cpu")
    fl.evaluate(fnp.ones(1))
    devices.opened.pop(name, None)


def fallbacks(program, *hosts, **tolerance):
    with counted() as grown:
        assert_same(program(fnp, *map(fnp.array, hosts)), program(np, *(x.copy() for x in hosts)), **tolerance)
    return grown["host_fallbacks"]


def test_more_groups_than_one_axis_takes(adapter):
    adapter(max_compute_workgroups_per_dimension=13)
    assert not fallbacks(lambda xp, x: (x[1:] + 1, x.sum(1)), sample((1001, 37)))


def test_arrays_larger_than_a_binding(adapter):
    def program(xp, x, index):
        y = x[::-1] * 2
        y.reshape(-1)[index] = 7
        return y, y.sum(0), y.reshape(-1)[index + 1], (x > 0)[1:], (x.T @ x[:, :9]) + 0

    adapter(max_storage_buffer_binding_size=1 << 17, max_buffer_size=1 << 20)
    assert not fallbacks(program, sample((701, 100)), np.arange(0, 70_000, 11))


def test_more_pieces_than_a_kernel_takes_go_to_the_cpu(adapter):
    adapter(max_storage_buffer_binding_size=1 << 16, max_storage_buffers_per_shader_stage=8)
    with pytest.warns(fl.HostFallbackWarning, match="arrays this large"):
        assert fallbacks(lambda xp, x: x + 1, sample(200_000)) == 1


def test_the_least_that_webgpu_promises(adapter):
    def program(xp, *xs):
        totals = [(xs[0] * x).max() for x in xs] + [xs[0].argmax(), xs[0].argmin()]
        return sum(xs), xp.concatenate(xs[:8]), totals, (xs[0].reshape(200, -1) @ xs[1].reshape(-1, 200)) + 0

    least = {"max_storage_buffers_per_shader_stage": 8, "max_compute_workgroup_storage_size": 16384}
    adapter(max_compute_invocations_per_workgroup=128, **least)
    assert not fallbacks(program, *(sample(20_000, seed=n) for n in range(10)))


def test_float32_needs_no_64_bit_type_and_the_rest_goes_to_the_cpu(adapter):
    def functions(xp, x):
        return [xp.sin(x * 1e5), xp.tan(x), x**x, xp.hypot(x, 3), xp.log10(x), xp.arcsinh(x), x % 0.3]

    adapter(without=("shader-int64", "shader-f64"))
    assert not fallbacks(functions, np.linspace(0.1, 9, 500, dtype="f4"), ulp=4)
    for case in (workloads.CASES[name] for name in ("option_prices", "residual_norm", "column_stats")):
        assert not fallbacks(case.run, *case.inputs("tiny"), rtol=1e-4)
    for dtype in ("float64", "int64"):
        with pytest.warns(fl.HostFallbackWarning, match=f"lacks {dtype}"):
            assert fallbacks(lambda xp, x: x * 3 + 1, sample(500, dtype)) == 1


def _relaxed(xp, u):
    for _ in range(40):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return u


def _masked(xp, x):
    for _ in range(4):
        inside = (x > 0) & (x < 1)
        x = xp.where(inside, x, x / 2) + float(inside.sum() % 3)
    return x


def _jitted(xp, x):
    def step(x):
        return (x - x.mean(0)) @ x.T[:, :600] / 600

    step = step if xp is np else fl.jit(step)
    return [step(x) for _ in range(4)]


def _sorted(xp, x):
    return xp.cumsum(xp.sort(xp.abs(x)), axis=0)


def _scattered(xp, x):
    places = (xp.abs(x).reshape(-1) * 1000).astype(int) % 50
    totals, last = xp.zeros(50), xp.zeros(50)
    xp.add.at(totals, places, xp.abs(x).reshape(-1))
    last[places] = x.reshape(-1)
    return totals, last


def _searched(xp, x):
    return xp.searchsorted(xp.sort(x[0]), x), xp.interp(x, xp.sort(x[0]), x[1] * 0 + 1)


def _counted(xp, x):
    return xp.histogram(x, 20, (-1, 1))[0], xp.histogram(x, np.array([-1, 0, 0.5, 2]))[0]


def _compacted(xp, x):
    return x[x > 0] + 0, xp.flatnonzero((x > 0) & (x < 1))


@pytest.mark.parametrize("program", [_relaxed, _masked, _jitted, _sorted, _scattered, _searched, _counted, _compacted])
def test_without_float64_its_programs_cost_what_they_do_on_the_cpu(adapter, program):
    def costs():
        devices.host(fl.get_config()).drop_plans()
        with counted() as grown:
            result = program(fnp, fnp.array(x))
            fl.evaluate(result)
        assert_same(result, program(np, x.copy()), rtol=1e-9)
        return {name: grown[name] for name in ("plans", "launches", "bytes_to_device", "bytes_to_host")}

    x = sample((600, 600), "f8")
    fl.configure(device="cpu", min_gpu_elements=0, host_fallback="allow")
    on_the_cpu = costs()
    adapter(without=("shader-f64",))
    assert costs() == on_the_cpu


def test_without_float64_a_jitted_loop_over_it_is_native_code(adapter):
    def smoothed(x):
        level = 0.0
        for i in range(len(x)):
            level = level * 0.5 + x[i]
        return level

    adapter(without=("shader-f64",))
    fl.configure(min_gpu_elements=1000)
    with counted() as grown:
        assert float(fl.jit(smoothed)(fnp.array(x := sample(30_000, "f8")))) == smoothed(x)
    assert (grown["compiled_loops"], grown["launches"]) == (1, 0)


def test_a_mask_beside_refused_float64_work_is_still_counted(adapter):
    adapter(without=("shader-f64",))
    fl.configure(host_fallback="raise")
    x = fnp.array(host := sample(5000))
    wide = x.astype("f8") * 2
    assert_same(fnp.flatnonzero(x > 0), np.flatnonzero(host > 0))
    with pytest.raises(fl.HostFallbackError):
        np.asarray(wide)


def test_a_little_float64_leaves_the_rest_on_the_device(adapter):
    queue = adapter(without=("shader-f64",)).active()
    before = queue.submitted
    with pytest.warns(fl.HostFallbackWarning, match="lacks float64"):
        assert fallbacks(lambda xp, x, row: (x * 2, row / 3), sample((90, 80)), sample(80, "f8")) == 1
    assert queue.submitted > before


@pytest.mark.parametrize("kind", ["GPUValidationError", "GPUInternalError"])
def test_a_pipeline_that_the_driver_refuses_runs_on_the_cpu(adapter, monkeypatch, no_kernel_is_refused, kind):
    def refuse(**_):
        raise getattr(pytest.importorskip("wgpu"), kind)(f"too many registers for {kind}")

    monkeypatch.setattr(adapter().active().device, "create_compute_pipeline", refuse)
    with pytest.warns(fl.HostFallbackWarning, match="too many registers"):
        assert fallbacks(lambda xp, x: x * 3 - 1, sample(500)) == 1
    no_kernel_is_refused.clear()


def test_a_pipeline_that_is_refused_only_for_aliased_buffers_runs_on_the_cpu(
    adapter, monkeypatch, no_kernel_is_refused
):
    def compiled(self, layout, source):
        if len(set(layout)) < len(layout):
            raise fl.CompileError("buffers coincide")
        return real(self, layout, source)

    def program(xp, x):
        x *= 3
        return x

    adapter()
    from fuseline.backends.webgpu.launching import Program

    real = Program._compiled
    monkeypatch.setattr(Program, "_compiled", compiled)
    with pytest.warns(fl.HostFallbackWarning, match="buffers coincide"):
        assert fallbacks(program, sample(500))
    no_kernel_is_refused.clear()


def test_metal_keeps_two_of_its_31_buffers_from_a_kernels_arrays(adapter, monkeypatch, need):
    info = adapter().info
    from fuseline.backends.webgpu import backend

    real, metal = backend.adapters()[info], replace(info, platform="metal", kind="integrated")
    need(real.limits["max-storage-buffers-per-shader-stage"] >= 31, "an adapter with 31 bindings")
    monkeypatch.setattr(backend, "adapters", lambda: {metal: real})
    target = backend.WebGpuBackend(metal, {"max-storage-buffers-per-shader-stage": 31}).target
    assert (target.max_buffers, target.pieces) == (29, 29)


def test_a_pass_that_only_takes_the_time_is_not_empty(adapter, monkeypatch, need):
    backend, grids = adapter(("timestamp-query-inside-passes",)), []
    need("timestamp-query" in backend.active().device.features, "an adapter with timestamp queries")
    encoder = pytest.importorskip("wgpu.backends.wgpu_native").GPUComputePassEncoder
    monkeypatch.setattr(encoder, "dispatch_workgroups", lambda _, *grid: grids.append(grid))
    with backend.active():
        backend.finish(backend.record_timed(None))
    assert grids == [(1,)]


def test_a_type_that_computes_wrongly_is_not_used(adapter, monkeypatch):
    arithmetic = Expressions._arithmetic

    def slightly_out(self, expr, args):
        return arithmetic(self, expr, args) + " * 1.000000001lf" * (expr.type == F64)

    monkeypatch.setattr(Expressions, "_arithmetic", slightly_out)
    adapter()
    assert fallbacks(lambda xp, x: x / 3, sample(500, "f8")) == 1


@pytest.mark.parametrize("type", [F32, F64], ids=["float32", "float64"])
def test_a_rough_division_and_root_are_refined_to_the_nearest(type):
    draw, info = np.random.default_rng(0), np.finfo(type.dtype)
    special = np.reshape(np.meshgrid(*[[0.0, -0.0, 3, np.inf, -np.inf, np.nan, info.max, info.tiny]] * 2), (2, -1))
    anywhere = 2 ** draw.uniform(info.minexp, info.maxexp - 1, (2, 20_000)) * draw.choice([-1, 1], (2, 20_000))
    a, b = np.hstack([special, anywhere, draw.normal(size=(2, 20_000))]).astype(type.dtype)
    with np.errstate(all="ignore"):
        normal = ~(np.abs(a / b) < info.tiny) | (a / b == 0)
        assert_same(evaluate(portable, "divide", type, a, b)[normal], (a / b)[normal])
        assert_same(evaluate(portable, "sqrt", type, a), np.sqrt(a))


def test_a_plan_is_one_submit(adapter):
    queue, x = adapter().active(), fnp.array(sample(5000))
    fl.configure(fusion=False)
    fl.evaluate(x + 0)
    with counted() as grown:
        before = queue.submitted
        fl.evaluate(y := (x + 1) * 2 - 3)
    assert (grown["launches"], queue.submitted - before) == (3, 1)
    assert_same(y, (sample(5000) + 1) * 2 - 3)


@pytest.mark.parametrize("without", [(), ("timestamp-query-inside-passes",)])
def test_timing_events_share_submits_and_keep_their_times_while_others_come_and_go(adapter, need, without):
    backend = adapter(without)
    need("timestamp-query" in backend.active().device.features, "an adapter with timestamp queries")
    with backend.active():
        first = backend.record_timed(None)
    fl.evaluate(y := fnp.array(sample(5000)) + 1)
    with backend.active():
        before, events = backend.active().submitted, [backend.record_timed(None) for _ in range(1100)]
        assert backend.active().submitted - before < 5 and not backend.done(events[-1])
        backend.finish(events[-1])
        times = [backend.elapsed(first, event) for event in events]
        assert all(map(backend.done, events)) and times[0] > 0 and times == sorted(times)
        kept, freed = events[0], events[600].page.queries
        del events
        events = [backend.record_timed(None) for _ in range(1100)]
        while not backend.poll(events[-1]):
            pass
        assert any(event.page.queries is freed for event in events)
        assert min(backend.elapsed(first, event) for event in events) >= times[-1]
        assert backend.elapsed(first, kept) == times[0]
    assert_same(y, sample(5000) + 1)


def test_without_timestamps_a_timing_event_is_a_plain_event(adapter):
    backend = adapter(("timestamp-query", "timestamp-query-inside-passes"))
    with backend.active(), pytest.raises(fl.DeviceError, match="cannot time events"):
        backend.finish(event := backend.record_timed(None))
        backend.elapsed(event, event)


def test_a_lost_device_is_an_error_and_the_cpu_still_works(adapter):
    backend, x = adapter(), fnp.array(sample(5000)) + 1
    fl.evaluate(x)
    backend.active().device.destroy()
    for use in (lambda: np.asarray(x * 2), lambda: np.asarray(x), fl.synchronize):
        with pytest.raises(fl.DeviceLostError, match="was lost"):
            use()
    fl.configure(device="cpu")
    assert_same(fnp.arange(5000) * 2, np.arange(5000) * 2)
    fl.synchronize()


def test_a_long_loop_is_right_or_an_error(adapter):
    @fl.vectorize
    def scrambled(x, turns):
        for _ in range(turns):
            x = x * 3 + 1
        return x

    software, x = adapter().info.kind == "software", np.arange(3, dtype="i4")
    assert_same(scrambled(x, 999), scrambled.__wrapped__(x, 999))
    try:
        assert_same(scrambled(x, 70_000), scrambled.__wrapped__(x, 70_000))
    except fl.DeviceLostError as error:
        assert software and "65,535 turns" in str(error)


def test_a_snapshot_waits_for_no_work_and_gives_no_time_to_compiling(adapter, monkeypatch):
    backend, a = adapter(), fnp.array(sample(60))
    with fl.settings(profiling=True):
        fl.evaluate(a - a)
        backend.finish(backend.record(None))
        fl.evaluate(a - a)
        device, waits = devices.opened[fl.get_config().device], []
        with monkeypatch.context() as patch:
            patch.setattr(backend._queue, "_wait", waits.append)
            device.kernels.clock.read_if_free()
        fl.synchronize()
    found = profiling.snapshot(device)
    assert not waits and sum(kernel.count for kernel in found.kernels) == 2
    assert (found.compiles, found.compile_seconds) == (1, None) and "1 compilations were not timed" in str(found)
