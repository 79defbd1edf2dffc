"""The scheduler, with an engine whose workers are pretended and answer when a test says so."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fuseline.jobs import Hints, Padding, Service, WorkerLostError, _scheduler
from fuseline.jobs._batching import Batching
from fuseline.jobs._engines.engine import WorkerSlot
from fuseline.jobs._messages import Condition, Hello, Part, WorkerReply

FIRST, URGENT = Hints(preferred_device="cuda:0"), Hints(preferred_device="cuda:0", high_priority=True)


class Link:
    def __init__(self, engine, slot, listener):
        self.later, self.listener, self.batches, self.alive = engine.thread.submit, listener, [], True
        self.condition = Condition(slot.device, "healthy", 1.0, 100, 0)._replace(**engine.facts.get(slot.name, {}))

    def send(self, message):
        if isinstance(message, Hello) or message.batch is None:
            self.later(lambda: self.alive and self.listener.reply(WorkerReply(condition=self.condition)))
        else:
            self.batches.append(message.batch)

    def answer(self, fault=None):
        batch = self.batches.pop(0)
        self.later(
            self.listener.reply, WorkerReply([Part(range(len(batch.time_left)), 0, "array", batch.arrays)], None, fault)
        ).result()
        self.later(int).result()
        return batch.arrays[0].tolist()

    def kill(self):
        if self.alive:
            self.alive = False
            self.later(self.listener.lost, "killed")


class Engine(dict):
    loses_replies = False
    slots = (
        WorkerSlot("cuda:0", "cuda:0", True),
        WorkerSlot("cuda:1", "cuda:1", True),
        WorkerSlot("cpu:0", "cpu:0", False),
    )

    def start(self, slot, listener):
        self[slot.name] = Link(self, slot, listener)
        return self[slot.name]

    def keep(self, values):
        return values

    def close(self):
        self.thread.shutdown()


@pytest.fixture
def pretend(monkeypatch):
    def pretend(facts=(), **options):
        engine.facts, engine.thread = dict(facts), ThreadPoolExecutor(1)
        made.append(service := Service(**options))
        service.register("job", abs, batched=True)
        return service, engine

    engine, made = Engine(), []
    monkeypatch.setattr(Service, "_engine", lambda *args: engine)
    monkeypatch.setattr(_scheduler, "_QUICK", 60)
    monkeypatch.setattr("fuseline.jobs._pool._ASKED_EVERY", 600)
    yield pretend
    made[0].close(cancel=True)


def busy(engine):
    return [name for name, link in engine.items() if link.batches and link.alive]


@pytest.mark.parametrize(("facts", "hints", "wanted"), [
    ({}, Hints(preferred_device="cuda:1"), "cuda:1"),
    ({}, Hints(preferred_device="cpu"), "cpu:0"),
    ({}, Hints(preferred_device=1), "cuda:1"),
    ({"cuda:1": {"free_bytes": 200}}, Hints(preferred_device=0), "cuda:0"),
    ({}, Hints(preferred_device=7), "cuda:0"),
    ({}, Hints(preferred_device="hip"), "cuda:0"),
    ({}, Hints.CPU_ONLY, "cpu:0"),
    ({"cuda:0": {"status": "critical"}}, FIRST, "cuda:1"),
    ({"cuda:0": {"status": "warning", "score": 0.6}}, None, "cuda:1"),
    ({"cuda:1": {"free_bytes": 200}}, None, "cuda:1"),
    ({"cuda:0": {"status": "critical"}, "cuda:1": {"status": "unavailable"}}, None, "cpu:0"),
])  # fmt: skip
def test_where_a_job_goes(pretend, facts, hints, wanted):
    service, engine = pretend(facts)
    future = service.submit("job", 1, hints=hints)
    engine[wanted].answer()
    assert (future.metrics.device, future.metrics.gpu_unavailable) == (wanted, len(facts) == 2)
    assert service.stats().succeeded == 1


def test_a_job_goes_to_its_resident_or_else_to_the_shorter_queue(pretend, eventually):
    service, engine = pretend()
    with ThreadPoolExecutor() as pool:
        table = pool.submit(service.put, [1], hints=Hints(preferred_device="cuda:1"))
        eventually(lambda: busy(engine))
        engine["cuda:1"].batches[0] = engine["cuda:1"].batches[0]._replace(arrays=[np.zeros(1)])
        engine["cuda:1"].answer()
    service.submit("job", 1, table.result())
    service.submit("job", 2, table.result())
    assert busy(engine) == ["cuda:1"]
    service.submit("job", 3)
    assert engine["cuda:0"].answer() == [3]


@pytest.mark.parametrize("jobs", [1, 3])
def test_faults_are_retried_and_only_those_of_different_jobs_rest_a_device(pretend, eventually, jobs):
    service, engine = pretend()
    for _ in range(jobs):
        future = service.submit("job", 1, hints=FIRST.replace(max_retries=3 if jobs == 1 else 0))
        for _ in range(4 if jobs == 1 else 1):
            eventually(lambda: busy(engine))
            engine["cuda:0"].answer("an illegal address")
        assert type(future.exception(30)) is WorkerLostError and "illegal address" in str(future.exception())
    assert (service.stats().workers[0].state == "resting") == (jobs == 3)
    service.submit("job", 2, hints=FIRST)
    eventually(lambda: busy(engine))
    assert busy(engine) == ["cuda:0" if jobs == 1 else "cuda:1"]


def warm(service, engine, hints=FIRST):
    """Leaves the first GPU running a job that is known to be quick."""
    service.submit("job", 0, hints=hints)
    engine["cuda:0"].answer()
    return service.submit("job", 0, hints=hints)


@pytest.mark.parametrize(("wait", "behind"), [(0, [1]), (60, [1, 2, 3])])
def test_batch_wait_holds_a_batch_behind_a_busy_worker_until_it_is_full(pretend, wait, behind):
    service, engine = pretend(batch_wait=wait)
    warm(service, engine)
    for n in range(1, 5):
        service.submit("job", n, hints=FIRST.replace(max_micro_batch=3))
    assert [batch.arrays[0].tolist() for batch in engine["cuda:0"].batches] == [[0], behind]


def test_a_job_behind_a_lost_batch_keeps_its_retries(pretend, eventually):
    service, engine = pretend(batch_wait=0)
    first = warm(service, engine, once := FIRST.replace(max_retries=0))
    second = service.submit("job", 5, hints=once)
    assert second.running()
    engine["cuda:0"].answer("a fault")
    eventually(lambda: busy(engine))
    engine["cuda:0"].answer()
    assert (type(first.exception()), second.result(), second.metrics.attempts) == (WorkerLostError, 5, 1)


def test_quick_work_does_not_shut_out_an_urgent_job_that_has_never_run(pretend):
    service, engine = pretend(batch_wait=0)
    service.register("new", abs, batched=True)
    warm(service, engine)
    for n in range(1, 9):
        service.submit("job", n, hints=FIRST.replace(max_micro_batch=1))
    service.submit("new", 99, hints=URGENT)
    assert [engine["cuda:0"].answer() for _ in range(3)] == [[0], [1], [99]]


def test_ordinary_work_elsewhere_does_not_use_up_a_worker_s_turn(pretend):
    service, engine = pretend(batch_wait=0)
    warm(service, engine)
    for n in range(1, 12):
        service.submit("job", n, hints=URGENT.replace(max_micro_batch=1))
    ordinary = service.submit("job", 99, hints=FIRST)
    for _ in range(7):
        service.submit("job", 0, hints=Hints.CPU_ONLY)
        engine["cpu:0"].answer()
        engine["cuda:0"].answer()
    assert ordinary.result(0) == 99


def test_a_busy_worker_takes_turns_between_a_warm_up_and_its_jobs(pretend, eventually, monkeypatch):
    def answered(name):
        eventually(lambda: engine[name].batches)
        warms_up = engine[name].batches[0].warms_up
        engine[name].answer()
        return "w" if warms_up else "j"

    monkeypatch.setattr("fuseline.jobs._pool._JOBS_FIRST", 0)
    service, engine = pretend({"cuda:1": {"status": "critical"}}, batch_wait=0)
    futures = [service.submit("job", n, hints=FIRST.replace(max_micro_batch=1)) for n in range(3)]
    declared = {"batched": True, "padding": Padding([2, 4], result_axes=0), "batch_sizes": [1]}
    with ThreadPoolExecutor(1) as thread:
        registered = thread.submit(service.register, "new", abs, warm_up=[([1],)], **declared)
        assert [answered("cpu:0") for _ in range(2)] == ["w", "w"]
        order = answered("cuda:0")
        service._pool.members[0].sent[0].began -= 60  # as if this step took a minute
        order += "".join(answered("cuda:0") for _ in range(4))
        registered.result(30)
    assert order == "jwjjw" and [future.result() for future in futures] == [0, 1, 2] and not busy(engine)


def test_a_gpu_computes_spare_rows_and_a_cpu_splits():
    batching = Batching.declared(True, False, Padding([4], result_axes=0), (), None)
    assert [batching.launches(43, 32, gpu) for gpu in (True, False)] == [(32, 16), (8, 8, 8, 8, 8, 2, 1)]


@pytest.mark.parametrize("step", ["_starts", "_send"])
def test_ctrl_c_in_submit_leaves_no_job_that_never_ends(pretend, monkeypatch, eventually, step):
    def interrupt(*args):
        monkeypatch.setattr(service._scheduler, step, real)
        raise KeyboardInterrupt

    service, engine = pretend(batch_wait=60)
    warm(service, engine)
    earlier, real = (
        service.submit("job", 1, hints=(pair := FIRST.replace(max_micro_batch=2))),
        getattr(service._scheduler, step),
    )
    monkeypatch.setattr(service._scheduler, step, interrupt)
    with pytest.raises(KeyboardInterrupt):
        service.submit("job", 2, hints=pair)
    while busy(engine):
        engine["cuda:0"].answer()
    assert earlier.result(0) == 1
    service.close()


def test_a_callback_may_exit_or_close_and_the_other_jobs_still_end(pretend, eventually):
    service, engine = pretend()
    futures = [service.submit("job", n, hints=FIRST) for n in range(2)]
    futures[0].add_done_callback(lambda _: (service.close(), sys.exit()))
    engine["cuda:0"].answer()
    link = engine["cuda:0"]
    link.later(link.listener.reply, WorkerReply([Part([0], 0, "array", link.batches[0].arrays)]))
    assert futures[1].result(30) == 1
    eventually(lambda: "fuseline-close" not in [thread.name for thread in threading.enumerate()])


def test_an_engine_that_cannot_start_a_worker_is_an_error_and_no_hang(pretend, monkeypatch):
    service, _ = pretend()
    service.close()
    monkeypatch.setattr(Engine, "start", lambda *args: open(-1))  # noqa: SIM115
    with pytest.raises(RuntimeError, match=r"did not start.*starting it raised ValueError"):
        pretend()
