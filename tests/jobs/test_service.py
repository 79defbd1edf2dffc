"""What a job is, what it gets and gives, and how it is batched."""

import asyncio
import concurrent.futures
import itertools
import os
import threading

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline import nn
from fuseline.jobs import Hints, JobError, UnknownJobError

from support import assert_same, sample


def rows(count, width=5):
    return list(sample((count, width)))


def same(got, wanted, **tolerance):
    assert type(got) is type(wanted)
    np.testing.assert_allclose(got, wanted, **{"rtol": 0, "strict": True} | tolerance)


def test_a_function_gets_our_arrays_and_gives_real_ones(service):
    weights = xp.array(sample((5, 3)))

    def job(x, scale, *, pair):
        assert type(x) is type(weights) is xp.ndarray
        return {"y": x @ weights * scale, "rest": [pair[0].sum(), pair[1], None]}

    service.register("job", job)
    for turn in range(4):  # The later ones are replayed.
        x = sample((4, 5), seed=turn)
        found = service.submit("job", x, 2, pair=(xp.array(x), "text")).result()
        same(found["y"], x @ sample((5, 3)) * 2)
        assert found["rest"] == [x.sum(), "text", None] and type(found["rest"][0]) is np.float32


def test_arguments_are_copied_at_the_call(service, gate):
    service.register("job", lambda x, items: (x + 1, items))
    gate.close(service)
    future = service.submit("job", x := sample(5), items := [1, {2}])
    x[:] = 0
    items[1].add(3)
    gate.open()
    same(future.result()[0], sample(5) + 1)
    assert future.result()[1] == [1, {2}]


def test_large_arrays_and_other_dtypes_cross_whole(service):
    service.register("job", lambda *arrays: [x[::-1] for x in arrays])
    arrays = [sample((700, 300)).T, np.arange(1 << 20)[::3], np.array(["a", "bc"]), np.zeros((0, 3)), sample(9, "c8")]
    for got, x in zip(service.submit("job", *arrays).result(), arrays, strict=True):
        np.testing.assert_array_equal(got, x[::-1], strict=True)
        assert got.flags.writeable


def test_models_jitted_functions_and_kernels_are_jobs(service):
    @fl.kernel
    def scaled(x, out, factor):
        out[fl.lang.global_id(0)] = x[fl.lang.global_id(0)] * factor

    @fl.kernel
    def squared(x):
        i, j = fl.lang.global_id(0), fl.lang.global_id(1)
        x[i, j] *= x[i, j]

    model, items = nn.Sequential(nn.Linear(5, 4), nn.relu).eval(), rows(6)
    for name, job in {"model": model, "jitted": fl.jit(lambda x: x - 1), "squared": squared}.items():
        service.register(name, job, batched=True)
    service.register("scaled", scaled)
    same(np.stack(list(service.map("model", items))), np.array(model(np.stack(items))), atol=1e-5)
    same(service.submit("jitted", items[0]).result(), items[0] - 1)
    same(service.submit("squared", items[0]).result()[0], items[0] ** 2)
    same(service.submit("scaled", 5, items[0], np.zeros(5, "f4"), 3).result()[1], items[0] * 3)


def test_futures_are_standard_and_can_be_awaited(service):
    async def main():
        return await asyncio.gather(*(service.submit("job", n) for n in range(3)))

    service.register("job", lambda n: n * 2)
    assert asyncio.run(main()) == [0, 2, 4]
    futures = [service.submit("job", n) for n in range(5)]
    assert sorted(future.result() for future in concurrent.futures.as_completed(futures)) == [0, 2, 4, 6, 8]
    chained = concurrent.futures.Future()
    futures[0].add_done_callback(lambda _: service.submit("job", 7).add_done_callback(chained.set_result))
    assert chained.result(30).result() == 14


def test_items_are_grouped_by_job_shape_and_dtype(service, gate):
    service.register("a", lambda x, n: (x * 2 + n[:, None], xp.full(len(x), len(x))), batched=True)
    service.register("b", lambda x, n: (x * 3 + n[:, None], xp.full(len(x), len(x))), batched=True)
    kinds = [("a", 5, "f4", 11), ("a", 6, "f4", 3), ("a", 5, "f8", 1), ("b", 5, "f4", 4)]
    gate.close(service)
    items = [(name, sample(width, dtype, n), n, count) for name, width, dtype, count in kinds for n in range(count)]
    items.sort(key=lambda item: item[2])
    futures = [service.submit(name, x, n) for name, x, n, _ in items]
    gate.open()
    for (name, x, n, count), future in zip(items, futures, strict=True):
        same(future.result()[0], x * (2 if name == "a" else 3) + np.int64(n))
        assert future.result()[1] == {11: 16, 3: 4, 1: 1, 4: 4}[count]
        metrics = future.metrics
        assert (metrics.device, metrics.batch_size, metrics.attempts) == ("cpu:0", count, 1)
        assert metrics.queue_time > 0 < metrics.run_time and metrics.gpu_unavailable


def test_varying_sizes_need_few_plans(service, gate):
    service.register("job", lambda x: xp.tanh(x).sum(1), batched=True)
    service.register("plans", lambda: (os.getpid(), fl.stats().plans))
    gate.close(service, 1)
    before = service.submit("plans").result()
    for count in range(1, 33):
        futures = [service.submit("job", np.zeros(5000, "f4")) for _ in range(count)]
        assert not any(future.result() for future in futures)
    after = service.submit("plans").result()
    assert after[0] == before[0] and 0 < after[1] - before[1] <= 12


def test_max_micro_batch_bounds_a_launch_with_its_padding(service, gate):
    service.register("job", lambda x: xp.full(len(x), len(x)), batched=True)
    gate.close(service)
    futures = [service.submit("job", 1.0, hints=Hints(max_micro_batch=6)) for _ in range(11)]
    gate.open()
    assert [(future.result(), future.metrics.batch_size) for future in futures] == [(6, 6)] * 6 + [(6, 5)] * 5


@pytest.mark.parametrize("bad", [[4], [0, 9, 10]])
def test_only_the_item_at_fault_fails(service, gate, bad):
    table = xp.array(sample(50))
    service.register("job", lambda index: table[index + 0], batched=True)
    gate.close(service)
    futures = [service.submit("job", 99 if n in bad else n) for n in range(11)]
    gate.open()
    for n, future in enumerate(futures):
        if n in bad:
            with pytest.raises(IndexError, match="99 is out of bounds") as caught:
                future.result()
            assert "the job 'job' on cpu:0" in caught.value.__notes__[-1] and future.metrics.attempts == 1
        else:
            assert future.result() == sample(50)[n]


def test_a_batch_with_no_room_is_split(service, gate):
    def job(x):
        if len(x) > 4:
            raise fl.OutOfMemoryError("no room")
        return x + 1

    service.register("job", job, batched=True)
    gate.close(service)
    futures = [service.submit("job", n) for n in range(16)]
    gate.open()
    assert [(future.result(), future.metrics.batch_size) for future in futures] == [(n + 1, 4) for n in range(16)]


class Stubborn(Exception):
    def __init__(self, first, second):
        super().__init__(first)


@pytest.mark.parametrize(("job", "batched", "error", "words"), [
    (lambda x: x.sum(), True, ValueError, "a row for each"),
    (lambda x: threading.Lock(), False, TypeError, "pickle"),
    (lambda x: exec("raise SystemExit(3)"), False, JobError, "SystemExit: 3"),
    (lambda x: exec("raise it", {"it": Stubborn("odd", 2)}), False, JobError, "Stubborn: odd"),
])  # fmt: skip
def test_a_job_that_goes_wrong_leaves_its_worker_alone(service, job, batched, error, words):
    before = [worker.pid for worker in service.stats().workers]
    service.register("job", job, batched=batched)
    with pytest.raises(error, match=words):
        service.submit("job", sample(3)).result()
    assert [worker.pid for worker in service.stats().workers] == before


def test_bad_calls_fail_at_once(service):
    service.register("double", lambda x: x * 2, batched=True)
    before = service.stats().submitted
    for call, error, words in [
        (lambda: service.submit("doubel", 1), UnknownJobError, "did you mean 'double'"),
        (lambda: service.map("other", [1]), UnknownJobError, "'other'"),
        (lambda: service.submit("double", 1, hints={"timeout": 1}), TypeError, "must be a Hints"),
        (lambda: service.submit("double", threading.Lock()), TypeError, "cannot be sent"),
        (lambda: service.submit("double", "text"), ValueError, "needs an array or a number"),
        (lambda: service.register("job", 3), TypeError, "a function, a model or a kernel"),
        (lambda: service.register("job", lambda lock=threading.Lock(): 0), TypeError, "cannot be sent"),  # noqa: B008
        (lambda: service.put(["text"]), TypeError, "numbers or bools"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert service.stats().submitted == before


def test_map_is_ordered_and_reads_an_endless_source_only_a_little_ahead(service):
    service.register("job", lambda x, y: x * y, batched=True)
    source, hints = itertools.count(), Hints(max_micro_batch=8)
    results = service.map("job", source, itertools.repeat(3), hints=hints)
    assert list(itertools.islice(results, 500)) == [3 * n for n in range(500)] and next(source) <= 500 + 48
    results.close()
    assert list(service.map("job", range(13), range(13))) == [n * n for n in range(13)]


def test_map_gives_what_came_before_a_fault(service):
    def source():
        yield from range(5)
        raise KeyError("the source")

    service.register("job", lambda n: 12 // (n - 3))
    for items, error, wanted in (
        (source(), ZeroDivisionError, [-4, -6, -12]),
        ((n + 4 for n in source()), KeyError, [12, 6, 4, 3, 2]),
    ):
        got = []
        with pytest.raises(error):
            got.extend(service.map("job", items))
        assert got == wanted


def test_a_resident_is_read_written_and_released(service, gate):
    service.register("job", lambda index, table: table[index], batched=True)
    table, wanted = service.put(sample((40, 3))), sample((40, 3))
    gate.close(service)
    earlier = [service.submit("job", n, table) for n in range(6)]
    threading.Timer(0.05, gate.open).start()
    table.write(7, np.s_[2:4])
    same(np.stack([future.result() for future in earlier]), wanted[:6])
    wanted[2:4] = 7
    same(table.read(), wanted)
    later = [service.submit("job", n, table) for n in range(6)]
    table.release()
    same(np.stack([future.result() for future in later]), wanted[:6])
    assert len({future.metrics.worker for future in later}) == 1
    for call in (table.read, lambda: table.write(0), lambda: service.submit("job", 0, table)):
        with pytest.raises(ValueError, match="has been released"):
            call()


def test_a_resident_is_not_sent_again_nor_changed_by_a_job(service, eventually):
    def job(table, write):
        if write:
            table[0] = 1
        return id(table), fl.stats().device_bytes

    service.register("job", job)
    table = service.put(sample(1 << 18))
    with pytest.raises(ValueError, match="read-only"):
        service.submit("job", table, True).result()
    assert len({future.result()[0] for future in [service.submit("job", table, False) for _ in range(5)]}) == 1
    with pytest.raises(ValueError, match="broadcast"):
        table.write([1, 2])
    assert_same(xp.array(table.read()), sample(1 << 18))


def test_persistent_keeps_a_job_loaded_and_off_releases_it(service, gate):
    calls = []
    service.register("job", lambda x: (calls.append(1), len(calls), float((x * 2).sum()), fl.stats().pooled_bytes)[1:])
    gate.close(service, 1)
    kept, released = (
        [service.submit("job", np.ones(1 << 16), hints=hints).result() for _ in range(3)]
        for hints in (Hints(), Hints(persistent=False))
    )
    assert [each[0] for each in kept + released] == [1, 2, 3, 4, 1, 1] and {each[1] for each in kept} == {1 << 17}
    service.register("idle", lambda: fl.stats().pooled_bytes)
    assert service.submit("idle").result() == 0
