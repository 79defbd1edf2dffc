"""Order, time limits, full queues, lost workers and closing."""

import asyncio
import gc
import os
import random
import threading
import time
import tracemalloc
from collections import Counter
from unittest import mock

import numpy as np
import psutil
import pytest

import fuseline as fl
from fuseline.jobs import Hints, JobTimeoutError, QueueFullError, ServiceClosedError, WorkerLostError
from fuseline.jobs import _pool as pool
from fuseline.jobs import _scheduler as scheduler

URGENT = Hints(high_priority=True)


def note(file, text):
    with open(file, "a") as log:
        log.write(f"{text}\n")


def test_high_priority_goes_first_and_starves_nothing(service, gate, tmp_path):
    service.register("note", note)
    (tmp_path / "other").mkdir()
    (other := type(gate)(tmp_path / "other")).close(service, 1)
    gate.close(service, 1)
    file = str(tmp_path / "order")
    futures = [service.submit("note", file, "o") for _ in range(3)]
    futures += [service.submit("note", file, "u", hints=URGENT) for _ in range(9)]
    gate.open()
    assert [future.result() for future in futures] == [None] * 12
    other.open()
    assert "".join((tmp_path / "order").read_text().split()) == "uuuuouuuuouo"


def test_an_expired_or_cancelled_job_never_runs(service, gate, tmp_path):
    service.register("note", note)
    gate.close(service)
    before, file = service.stats(), str(tmp_path / "ran")
    expired = service.submit("note", file, "expired", hints=Hints(timeout=0.02))
    cancelled, kept = (service.submit("note", file, text) for text in ("cancelled", "kept"))
    assert cancelled.cancel() and cancelled.cancel() and not gate.held[0].cancel()
    with pytest.raises(JobTimeoutError, match=r"'note' passed its timeout of 0\.02 s as it waited"):
        expired.result(30)
    assert service.stats().queued == 1
    gate.open()
    kept.result()
    assert (tmp_path / "ran").read_text() == "kept\n" and service.stats().cancelled == before.cancelled + 1


def test_a_hung_worker_is_replaced_and_the_rest_of_its_batch_runs_again(service, gate, monkeypatch):
    def job(x):
        while (np.asarray(x) == 3).any():
            time.sleep(0.1)
        return x * 2

    monkeypatch.setattr(pool, "_GRACE", 0.1)
    service.register("job", job, batched=True)
    gate.close(service)
    before = sum(worker.restarts for worker in service.stats().workers)
    futures = [service.submit("job", n, hints=Hints(timeout=1 if n == 3 else 60, max_retries=0)) for n in range(6)]
    gate.open()
    with pytest.raises(TimeoutError, match="as it ran"):
        futures.pop(3).result()
    assert [(future.result(), future.metrics.attempts) for future in futures] == [(n, 2) for n in (0, 2, 4, 8, 10)]
    assert sum(worker.restarts for worker in service.stats().workers) == before + 1


def test_a_job_that_kills_its_worker_uses_up_only_its_own_retries(service, gate):
    def job(x):
        if (np.asarray(x) == 2).any():
            psutil.Process().kill()
        return x + 1

    service.register("job", job, batched=True)
    gate.close(service)
    futures = [service.submit("job", n, hints=Hints(max_retries=int(n == 2), timeout=120)) for n in range(5)]
    gate.open()
    with pytest.raises(WorkerLostError, match="'job' lost its worker on cpu:0, after 3 attempts"):
        futures.pop(2).result()
    assert [future.result() for future in futures] == [1, 2, 4, 5]


def test_a_job_whose_reply_is_lost_is_not_blamed_for_the_one_behind_it(
    service, gate, eventually, tmp_path, monkeypatch
):
    def job(n, file):
        while n == 1 and not os.path.exists(file):
            time.sleep(0.002)
        return psutil.Process().kill() if n == 2 else n

    def heard(self, member, reply, hear=pool.WorkerPool.heard):
        if [len(sent.submissions) for sent in member.sent] != [1, 1]:
            hear(self, member, reply)

    service.register("job", job)
    file, hints = str(tmp_path / "go"), Hints(max_retries=0, timeout=120)
    gate.close(service, 1)
    assert service.submit("job", 0, file).result() == 0
    monkeypatch.setattr(service._scheduler.pool.engine, "loses_replies", True)
    monkeypatch.setattr(pool.WorkerPool, "heard", heard)
    monkeypatch.setattr(scheduler, "_QUICK", 1e9)
    innocent, killer = (service.submit("job", n, file, hints=hints) for n in (1, 2))
    eventually(killer.running)
    open(file, "w").close()
    assert innocent.result() == 1
    with pytest.raises(WorkerLostError):
        killer.result()


@pytest.mark.parametrize(
    ("retries", "error", "attempts"), [(None, MemoryError, 3), (1, MemoryError, 2), (3, KeyError, 1)]
)
def test_lack_of_memory_is_retried_with_back_off_and_its_own_exception_is_not(
    service, tmp_path, retries, error, attempts
):
    def job(file):
        note(file, "try")
        with open(file) as log:
            if len(log.readlines()) < 3:
                raise error

    service.register("job", job)
    future = service.submit("job", str(tmp_path / "tries"), hints=Hints(max_retries=retries))
    assert type(future.exception()) is (error if attempts < 3 else type(None)) and future.metrics.attempts == attempts
    assert future.metrics.queue_time >= 0.05 * (2 ** (attempts - 1) - 1)


def test_a_resident_is_restored_after_its_worker(service):
    service.register("job", lambda table: (table.sum(), os.getpid()))
    table = service.put(np.arange(9000))
    total, pid = service.submit("job", table).result()
    psutil.Process(pid).kill()
    again, other = service.submit("job", table).result()
    assert total == again == np.arange(9000).sum() and other != pid


@pytest.mark.parametrize("when_full", ["block", "refuse"])
def test_a_full_queue_and_closing(make_service, gate, when_full, eventually):
    service = make_service(max_queued=3, when_full=when_full)
    service.register("job", lambda n: n)
    (worker,) = service.stats().workers
    gate.close(service)
    futures = [service.submit("job", n) for n in range(3)] + [service.submit("job", 3, hints=URGENT)]
    with pytest.raises(QueueFullError, match="3 jobs are waiting"):
        service.submit("job", 9, hints=Hints(timeout=0.02))
    assert (service.stats().queued, service.stats().refused) == (4, 1)
    if when_full == "block":
        threading.Timer(0.05, gate.open).start()
        futures.append(service.submit("job", 4))
        service.close()
        assert [future.result(0) for future in futures] == [0, 1, 2, 3, 4]
    else:
        service.close(cancel=True)
        assert all(future.cancelled() for future in futures)
        assert type(gate.held[0].exception(0)) is ServiceClosedError
    service.close()
    with pytest.raises(ServiceClosedError):
        service.submit("job", 0)
    eventually(lambda: not psutil.pid_exists(worker.pid))


def test_coroutines_wait_for_a_full_queue_and_the_loop_runs_on(make_service, gate):
    async def one(n):
        return await service.submit("job", n)

    async def main():
        tasks = [asyncio.create_task(one(n)) for n in range(20)]
        await asyncio.sleep(0)
        assert service.stats().queued == 20
        tasks.pop().cancel()
        with pytest.raises(JobTimeoutError):
            await service.submit("job", 0, hints=Hints(timeout=0.02))
        # Those that nothing awaits are bounded, and so are a thread's.
        unawaited, short = [service.submit("job", n) for n in (19, 20)], Hints(timeout=0.02)
        with pytest.raises(QueueFullError):
            service.submit("job", 0, hints=short)
        with pytest.raises(QueueFullError):
            await asyncio.to_thread(service.submit, "job", 0, hints=short)
        assert service.stats().queued == 21
        gate.open()
        return await asyncio.gather(*tasks, *unawaited)

    with make_service(max_queued=2) as service:
        service.register("job", lambda n: n)
        gate.close(service)
        assert asyncio.run(main()) == list(range(21))
        assert not any(waiting.extra or waiting.unawaited for waiting in service._scheduler._waiting)


def compile_slowly(x, seconds, then_hang=False):
    """Its one kernel takes that long to compile."""
    from fuseline.backends.cpu.compiler import LlvmCompiler

    def delayed(compiler, source, compile=LlvmCompiler.compile):
        time.sleep(seconds if compiler.tuning.level else 0)  # Level 0 is the thread pool's own code.
        return compile(compiler, source)

    slowly = mock.patch.object(LlvmCompiler, "compile", delayed)
    with slowly, fl.settings(disk_cache=False, kernel_cache=False, cache_graphs=False):
        total = float((x * 2).sum())
    while then_hang:
        time.sleep(1)
    return total


def test_only_compiling_keeps_a_late_job_s_worker_alive(make_service, monkeypatch):
    x, short = np.ones(20_000), Hints(timeout=0.5)

    def restarts_after(*args):
        assert type(service.submit("job", x, *args, hints=short).exception()) is JobTimeoutError
        assert service.submit("job", x, 0, hints=Hints(timeout=120)).result() == 40_000
        return service.stats().workers[0].restarts

    with make_service() as service:
        service.register("job", compile_slowly)
        assert restarts_after(3) == 0
        assert restarts_after(1, True) == 1
        monkeypatch.setattr(pool, "_MOST_EXCUSED", 0.5)
        assert restarts_after(3600) == 2


def test_ten_thousand_jobs_while_workers_are_killed(service, disturb, eventually):
    service.register("job", lambda x, table: x * 2 + table, batched=True)
    table, ends, hints = service.put(np.arange(64)), Counter(), Hints(max_micro_batch=64, timeout=120)
    choice, held, before = random.Random(0), [], service.stats()
    tracemalloc.start()
    try:
        for wave in range(10):
            futures, ended, victim = [], [], choice.randrange(1000)
            for n in range(1000):
                futures.append(service.submit("job", np.full(64, wave * 1000 + n), table, hints=hints))
                futures[-1].add_done_callback(lambda _, n=n: ended.append(n))
                if n == victim and wave % 2:
                    disturb(service, wave, choice)
            for n, future in enumerate(futures):
                assert (future.result() == (wave * 1000 + n) * 2 + np.arange(64)).all()
            eventually(lambda: len(ended) >= 1000)
            ends.update(ended)
            del futures, future
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    eventually(lambda: service.stats().succeeded - before.succeeded >= 10_000)
    after = service.stats()
    assert list(ends.values()) == [10] * 1000 and after.failed == before.failed
    assert sum(w.restarts for w in after.workers) > sum(w.restarts for w in before.workers)
    assert held[-1] - held[3] < 200_000 and after.queued == after.running == 0
