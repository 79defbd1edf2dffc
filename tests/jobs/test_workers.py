"""What happens inside a worker, and on real devices."""

import os
import subprocess
import sys
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import psutil
import pytest
from prometheus_client import CollectorRegistry

import fuseline as fl
from fuseline import nn, prometheus
from fuseline.jobs import Hints, JobError, JobTimeoutError, Service, WorkerLostError

from support import sample

Pair = namedtuple("Pair", "low high")
SOURCE = """
__global__ void wild(float* x, long long at) { x[0] = *(volatile float*)at; }
__global__ void spin(float* x, long long cycles) {
    long long start = clock64();
    while (clock64() - start < cycles) {}
    x[0] = 1.0f;
}
"""


def together(service, gate, job, items, workers=None):
    service.register("job", job, batched=True)
    gate.close(service, workers)
    futures = [service.submit("job", item) for item in items]
    gate.open()
    return futures


def test_named_tuples_and_any_keys_are_dealt_out_by_row(service, gate):
    futures = together(service, gate, lambda n: {1: Pair(n - 1, n + 1), 2: None}, range(3))
    assert [future.result() for future in futures] == [{1: (n - 1, n + 1), 2: None} for n in range(3)]
    assert futures[2].result()[1].high == 3


@pytest.mark.parametrize("job", [lambda x: x.sum(0), lambda x: [x, x], lambda x: str(x)])
def test_no_item_is_given_the_rows_of_others(service, gate, job):
    for future in together(service, gate, job, sample((8, 4))):
        assert "a row for each" in str(future.exception())


def test_a_job_s_settings_end_with_it_and_stop_iteration_is_named(service, gate):
    gate.close(service, 1)
    service.register("job", lambda: (fl.get_config().fast_math, fl.configure(fast_math=True), np.seterr(over="raise")))
    assert service.submit("job").result() == service.submit("job").result()
    service.register("job", lambda: next(iter(())))
    assert type(service.submit("job").exception()) is JobError


def test_a_write_to_a_resident_does_not_wrap(service):
    with pytest.raises(OverflowError):
        service.put(np.zeros(2, "i1")).write(300, 0)


def urgency():
    from fuseline.runtime.launch import streams

    return (chosen := streams.chosen_stream_set.get()) and chosen.urgent


def test_only_high_priority_runs_in_a_stream_of_its_own(service):
    service.register("job", urgency)  # The CPU has no priorities, so there that stream is not urgent.
    assert [service.submit("job", hints=Hints(high_priority=high)).result() for high in (True, False)] == [False, None]


def test_prometheus_has_the_figures(service):
    service.register("job", abs)
    service.submit("job", 1).result()
    (registry := CollectorRegistry()).register(prometheus.Collector())
    stats = service.stats()
    for name, labels, wanted in [
        ("queued", {}, 0),
        ("submitted_total", {}, stats.submitted),
        ("ended_total", {"outcome": "succeeded"}, stats.succeeded),
        ("batch_size", {"quantile": "0.5"}, stats.batch_size[0.5]),
        ("latency_seconds", {"quantile": "0.99"}, stats.latency[0.99]),
        ("worker_up", {"worker": stats.workers[0].name}, 1),
    ]:
        assert registry.get_sample_value(f"fuseline_jobs_{name}", {"service": stats.name} | labels) == wanted


def test_prometheus_tells_apart_services_of_one_name(service, monkeypatch):
    monkeypatch.setattr(prometheus, "services", [service, service])
    (queued,) = [family for family in prometheus.Collector().collect() if family.name == "fuseline_jobs_queued"]
    assert [each.labels["service"] for each in queued.samples] == [service.name, f"{service.name} #2"]


def test_a_real_lack_of_memory_splits_a_batch_on_opencl(gate, device_name):
    @fl.kernel
    def squared(x):
        x[fl.lang.global_id(0), fl.lang.global_id(1)] *= x[fl.lang.global_id(0), fl.lang.global_id(1)]

    devices, items = [device_name("opencl")], sample((16, 1 << 15))
    with fl.settings(device="cpu", memory_limit=1 << 20, min_gpu_elements=0), Service(devices=devices) as service:
        futures = together(service, gate, squared, items, workers=1)
        np.testing.assert_array_equal([future.result()[0] for future in futures], items**2)
        assert 1 < max(future.metrics.batch_size for future in futures) < 16
        assert all(future.metrics.device.startswith("opencl:") for future in futures)


@pytest.fixture(scope="module")
def card(nvidia_gpu):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fuseline.jobs._placement._WORTH_WAITING", 120)  # A slow start must not send jobs to the CPU.
        with fl.settings(device="cpu", min_gpu_elements=0):
            service = Service(devices=["cuda:0"])
        with service:
            service.register("double", lambda x: x * 2, batched=True)
            for name, line in zip(("wild", "spin"), SOURCE.strip().split("\n", 1), strict=True):
                service.register(name, fl.RawKernel(line, name))
            yield service


def doubles(service, count):
    return [service.submit("double", sample(5, seed=n), hints=Hints(timeout=120, max_retries=0)) for n in range(count)]


def assert_doubled(futures):
    for n, future in enumerate(futures):
        np.testing.assert_array_equal(future.result(), sample(5, seed=n) * 2)
        assert future.metrics.device == "cuda:0"


def test_a_model_a_resident_and_the_urgent_stream_on_a_card(card):
    with fl.settings(device="cpu"):
        card.register("model", model := nn.Sequential(nn.Linear(5, 4), nn.relu).eval(), batched=True)
        wanted = np.array(model(sample((9, 5))))
    card.register("look", lambda index, table: table[index], batched=True)
    table = card.put(sample((9, 3)))
    for n in range(9):
        futures = card.submit("model", sample((9, 5))[n]), card.submit("look", n, table)
        np.testing.assert_allclose(futures[0].result(), wanted[n], atol=1e-4)
        np.testing.assert_array_equal(futures[1].result(), sample((9, 3))[n])
        assert {future.metrics.device for future in futures} == {"cuda:0"}
    card.register("urgency", urgency)
    assert card.submit("urgency", hints=Hints.HIGH_PRIORITY_GPU).result() is True


def test_an_illegal_access_fails_only_its_own_job(card):
    before = doubles(card, 4)
    wild = card.submit("wild", 1, np.zeros(4, "f4"), 256, hints=Hints(timeout=120, max_retries=1))
    beside = doubles(card, 4)
    with pytest.raises(WorkerLostError, match=r"'wild' lost its worker on cuda:0.*ILLEGAL_ADDRESS"):
        wild.result()
    for futures in (before, beside, doubles(card, 1)):
        assert_doubled(futures)


def test_a_kernel_that_spins_times_out(card):
    assert card.submit("spin", 1, np.zeros(4, "f4"), 1, hints=Hints(timeout=120)).result()[0][0] == 1
    with pytest.raises(JobTimeoutError, match="as it ran"):
        card.submit("spin", 1, np.zeros(4, "f4"), 5_000_000_000, hints=Hints(timeout=0.5)).result()
    assert_doubled(doubles(card, 1))


def test_a_jobs_child_does_not_hide_a_death_and_two_threads_may_close(make_service):
    def job():
        if sys.platform == "win32":
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], close_fds=False)
        elif not os.fork():
            time.sleep(60)
        os._exit(3)

    service = make_service()
    service.register("job", job)
    with pytest.raises(WorkerLostError, match="exited with 3"):
        service.submit("job", hints=Hints(max_retries=0, timeout=20)).result()
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: service.close(), range(2)))
    assert "closed" in repr(service) and [worker.pid for worker in service.stats().workers] == [None]


def test_one_item_with_no_room_does_not_shrink_later_batches(service, gate):
    def job(x):
        if (np.asarray(x) < 0).any():
            raise MemoryError
        return x

    table = service.put(np.zeros(1))  # It keeps both batches on one worker.
    service.register("job", lambda x, table: job(x), batched=True)
    for items in ([0, 1, 2, -1], [0, 1, 2, 3]):
        gate.close(service)
        futures = [service.submit("job", n, table, hints=Hints(max_retries=0)) for n in items]
        gate.open()
        assert [type(future.exception()) is MemoryError for future in futures] == [n < 0 for n in items]
        wait(gate.held)
    assert [future.metrics.batch_size for future in futures] == [4] * 4


def test_a_worker_does_not_grow_with_each_cpu_only_job(make_service):
    with make_service() as service:
        service.register("total", lambda x: (x * 2 + 1).sum())
        worker, sizes = psutil.Process(service.stats().workers[0].pid), []
        for count in (300, 700):
            for _ in range(count):
                assert service.submit("total", np.ones(20_000), hints=Hints.CPU_ONLY).result() == 60_000
            sizes.append(worker.memory_info().rss)
    assert sizes[1] - sizes[0] < 3 << 20
